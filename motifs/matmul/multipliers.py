"""How a GPU wave multiplies its bands of weights by a *stage* of activations in shared memory.

A stage is 64 columns: 16 from each of a tile's four strips. A sum does not care about the order of its terms,
so each lane feeds the matrix unit from its own strips, and the activations are stored in the matching order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from treadle.lang import (
    DType,
    Index,
    Pointer,
    Tile,
    Value,
    across_lanes,
    f16,
    f32,
    fma,
    join,
    lane_index,
    run,
    target,
    u32,
    variable,
    warpgroup,
    zeros,
)
from treadle.motifs.formats import Dense
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.formats.strips import Strip

PARTS, DEPTH = 4, 16
STAGE_COLUMNS = PARTS * DEPTH


@dataclass(frozen=True)
class StageOrder:
    """Where a stage keeps each of a token's 64 values. Runs of `run` values stay together."""

    dtype: DType
    run: int
    #: (part, place among its 16) -> place among the 64.
    place: Callable[[Any, Any], Any]
    #: Rows of 16-bit values are swizzled, which spreads a wave's reads over the banks. A box gets that on its way.
    swizzled: bool = True

    @property
    def row_bytes(self) -> int:
        return STAGE_COLUMNS * self.dtype.size

    def address(self, stage: Pointer, token: Index, place: Index) -> Pointer:
        swizzled = place ^ token % 8 * 8 if self.swizzled and self.dtype.bits == 16 else place
        return stage.cast(self.dtype) + (token * STAGE_COLUMNS + swizzled)

    def operands(self, stage: Pointer, first: int, token: Index, part: Index, place: int, tokens_on: int) -> Pointer:
        """Eight values from `place` on, of the stage that starts at column `first` of the strips."""
        return self.address(stage, token, part * DEPTH + place) + tokens_on * STAGE_COLUMNS


@dataclass(frozen=True)
class StripOrder(StageOrder):
    """All the stages of a tile are together, as each token's four strips in turn."""

    def operands(self, stage: Pointer, first: int, token: Index, part: Index, place: int, tokens_on: int) -> Pointer:
        return Tile(stage.cast(self.dtype), 0).at(token * PARTS + part, first + place, tokens_on * PARTS)


def _by_part(part: Any, place: Any) -> Any:
    return part * DEPTH + place


def _as_warpgroups_read(part: Any, place: Any) -> Any:
    return place // 4 * 16 + place // 2 % 2 * 8 + part * 2 + place % 2


def _by_fours(part: Any, place: Any) -> Any:
    return place // 4 * 16 + part * 4 + place % 4


class Widener:
    """Makes 16-bit weights of a strip's codes, divided by the row's magnitude so that they fit.

    Where the matrix unit honours subnormals, a masked code already is one, and a single multiply-add finishes it.
    """

    def __init__(self, magnitude: Value | None) -> None:
        self.subnormal = "subnormal-matrix" in target().features
        self.gain = 2.0**14 if self.subnormal else 2.0**6
        self.inverse = 1.0 if magnitude is None else (0x7F000000 - magnitude.view(u32)).view(f32) * self.gain
        #: What the finished sums must be multiplied by.
        self.restore = 1.0 if magnitude is None else magnitude * ((2.0**24 if self.subnormal else 1) / self.gain)

    def __call__(self, strip: Strip, first: int) -> Value:
        format = strip.layout.format
        if isinstance(format, Dense):
            return join(strip.contents()).view(format.dtype)[first : first + DEPTH]
        format, (scale, offset) = strip.format, strip.affine(first // strip.format.group)
        zero, unit = format.byte_zero, self.inverse * 2.0**-24 if self.subnormal else self.inverse
        scale, offset = scale * self.inverse, None if offset is None else offset * unit
        if self.subnormal and zero:
            offset = scale * (-zero * 2.0**-24) if offset is None else fma(scale, -zero * 2.0**-24, offset)
        scale, offset = scale.spread(2).to(f16), None if offset is None else offset.spread(2).to(f16)
        # Odd quads lie four bits up. Where a half has room for that, a smaller scale is cheaper than a shift.
        can_stay = self.subnormal and format.codes.width <= 6 and not format.codebook
        pairs = []
        for quad, shift in product(range(first // 4, (first + DEPTH) // 4), (0, 8)):
            raised = 16 if can_stay and quad % 2 else 1
            if can_stay:
                codes = strip.spaced_codes(quad, 0x00010001 * raised, shift)
            elif shift and target().has("permute_nibbles"):
                codes = run("permute_nibbles", strip.quad(quad), 0, 0x4341)
            else:
                codes = strip.quad(quad) >> shift & 0x00FF00FF
            pair = codes.view(f16) if self.subnormal else (codes | 0x64006400).view(f16) - (1024 + zero)
            own = scale * (1 / raised) if raised > 1 else scale
            pairs.append(pair * own if offset is None else fma(pair, own, offset))
        return join(pairs)


class Multiplier:
    """Holds the sums of `bands` bands by `tokens` tokens."""

    #: How many stages it may still be reading when `multiply` returns.
    lag = 0
    #: The strips of a tile that this lane reads.
    strips: Sequence[Index]

    def __init__(self, order: StageOrder, bands: int, tokens: int) -> None:
        self.order, self.bands, self.tokens = order, bands, tokens

    def multiply(
        self, strips: Sequence[Sequence[Strip]], wideners: Sequence[Sequence[Widener]], first: int, stage: Pointer
    ) -> None:
        """Adds the products of columns `first` to `first + 16` of each band's strips."""
        raise NotImplementedError

    def settle(self) -> None:
        """Comes before and after a run of `multiply`, in the same branch."""

    def results(self) -> Iterator[tuple[Index, Index, Value, Value | bool]]:
        """Each sum that this lane holds: its row from the first band, its token, itself, and whether to store it."""
        raise NotImplementedError


class ScalarMultiplier(Multiplier):
    """Plain f32 multiply-adds, for f32 weights and for exact precision."""

    def __init__(self, order: StageOrder, bands: int, tokens: int) -> None:
        super().__init__(order, bands, tokens)
        self.strips = [lane_index() + start for start in range(0, TILE_ROWS * PARTS, target().wave)]
        self.sums = [variable(zeros(f32, bands * len(self.strips))) for _ in range(tokens)]

    def multiply(
        self, strips: Sequence[Sequence[Strip]], wideners: Sequence[Sequence[Widener]], first: int, stage: Pointer
    ) -> None:
        for place in range(0, DEPTH, 4):
            weights = [join(strip.weight(first + place + i) for band in strips for strip in band) for i in range(4)]
            for token, total in enumerate(self.sums):
                for own, x in zip(
                    weights, self.order.address(stage, token, _by_fours(lane_index() % PARTS, place)).load(4)
                ):
                    total.set(fma(own, x, total))

    def results(self) -> Iterator[tuple[Index, Index, Value, Value | bool]]:
        rows = [band * TILE_ROWS + strip // PARTS for band in range(self.bands) for strip in self.strips]
        for token, total in enumerate(self.sums):
            for row, value in zip(rows, across_lanes(total.get(), lanes=PARTS)):
                yield row, token, value, lane_index() % PARTS == token % PARTS


class WaveMultiplier(Multiplier):
    """A wave's own matrix instruction. Everything here follows from the record's lane layouts."""

    def __init__(self, order: StageOrder, bands: int, tokens: int) -> None:
        super().__init__(order, bands, tokens)
        self.matrix = matrix = target().matrices[order.dtype]
        places = [matrix.a(0, slot) for slot in range(matrix.slots("a"))]
        rows, depths = (sorted({place[axis] for place in places}) for axis in (0, 1))
        self.a_slots = [(rows.index(row), depths.index(depth)) for row, depth in places]
        self.b_slots = [depths.index(matrix.b(0, slot)[0]) for slot in range(matrix.slots("b"))]
        # Lanes that share a row divide its depth between them, and so divide its strips.
        starts = np.unique(np.asarray(matrix.a(np.arange(target().wave), 0)[1]))
        self.parts, self.depth = PARTS // len(starts), len(depths)
        row, start = matrix.a(lane_index(), 0)
        self.part = start // int(starts[1]) * self.parts if len(starts) > 1 else 0
        self.strips = [(row + below) * PARTS + self.part + part for below in rows for part in range(self.parts)]
        self.sums = [self.new_sums() for _ in range(bands)]

    def new_sums(self) -> list[Any]:
        return [variable(zeros(f32, self.matrix.slots("c"))) for _ in range(self.tokens // self.matrix.columns)]

    def fragments(self, strips: Sequence[Strip], wideners: Sequence[Widener], first: int) -> list[Value]:
        """A band's A operand for each step of a stage."""
        values, row = join(widen(strip, first) for strip, widen in zip(strips, wideners)), self.parts * DEPTH
        return [values[[r * row + start + depth for r, depth in self.a_slots]] for start in range(0, row, self.depth)]

    def multiply(
        self, strips: Sequence[Sequence[Strip]], wideners: Sequence[Sequence[Widener]], first: int, stage: Pointer
    ) -> None:
        matrix, weights = self.matrix, [self.fragments(*band, first) for band in zip(strips, wideners)]
        token = matrix.b(lane_index(), 0)[1]
        for column in range(self.tokens // matrix.columns):
            values = join(
                self.order.operands(stage, first, token, self.part, start, column * matrix.columns).load(8)
                for start in range(0, self.parts * DEPTH, 8)
            )
            for step, activations in enumerate(values.split(self.depth)):
                for sums, own in zip(self.sums, weights):
                    sums[column].set(run(matrix.instruction, sums[column], own[step], activations[self.b_slots]))

    def results(self) -> Iterator[tuple[Index, Index, Value, Value | bool]]:
        places = [self.matrix.c(lane_index(), slot) for slot in range(self.matrix.slots("c"))]
        for band, sums in enumerate(self.sums):
            for index, value in enumerate(join(sums)):
                column, slot = divmod(index, len(places))
                yield places[slot][0] + band * TILE_ROWS, places[slot][1] + column * self.matrix.columns, value, True


class WarpgroupMultiplier(WaveMultiplier):
    """Hopper's asynchronous instruction. One band is widened while the one before it is multiplied."""

    lag = 1

    def new_sums(self) -> list[Any]:
        return [variable(zeros(f32, self.tokens // 2))]

    def multiply(
        self, strips: Sequence[Sequence[Strip]], wideners: Sequence[Sequence[Widener]], first: int, stage: Pointer
    ) -> None:
        activations = Tile(stage.cast(self.order.dtype), self.tokens)
        for (sums,), band, widen in zip(self.sums, strips, wideners):
            steps = [
                (own, activations.descriptor(0, 16 * i)) for i, own in enumerate(self.fragments(band, widen, first))
            ]
            sums.set(warpgroup.multiply(sums.get(), steps))
            warpgroup.wait(int(self.bands * band[0].layout.strip > DEPTH))

    def settle(self) -> None:
        warpgroup.wait()
        for (sums,) in self.sums:
            sums.set(warpgroup.held(sums.get()))


#: By name: the multiplier, and the order of its stages.
MULTIPLIERS: dict[str, tuple[type[Multiplier], int, Callable[[Any, Any], Any]]] = {
    "scalar": (ScalarMultiplier, 4, _by_fours),
    "wave": (WaveMultiplier, 8, _by_part),
    "warpgroup": (WarpgroupMultiplier, 2, _as_warpgroups_read),
}
