"""The CPU's matmul: one register-blocked schedule, whose tiling makes it vector, skinny or tiled.

Each lane of a vector owns one row of the weights, so no sum ever crosses lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from treadle.lang import (
    Index,
    Pointer,
    Value,
    as_value,
    block_index,
    borrowed_shared,
    f32,
    first_on_this_worker,
    fma,
    fold,
    in_order,
    join,
    loop,
    otherwise,
    select,
    shared,
    smaller,
    target,
    u8,
    variable,
    waiting_turn,
    when,
    zeros,
)
from treadle.motifs.formats import Dense
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.formats.strips import Strip
from treadle.motifs.matmul.cpu_stage import Stage
from treadle.motifs.matmul.forms import FloatRows, Sums
from treadle.motifs.matmul.prepare import Input, PreparedRows
from treadle.motifs.matmul.product import Epilogue, Product, Share
from treadle.motifs.matmul.weights import PackedStrips, PlainStrips

#: What a waiting worker prefetches in a turn: about as many lines as a core can have in flight.
_EARLY_LINES = 16


@dataclass(frozen=True)
class CpuTiling:
    #: The register tile: bands of 16 rows, by tokens. Its bands are far apart, so each is a memory stream of its own.
    streams: int
    tokens: int
    #: A task: bands of each stream, by slots.
    bands: int
    slots: int
    #: If not zero, weights are decoded into cache this many columns at a time, and serve all the task's slots.
    depth: int = 0
    #: How many bytes ahead each stream is prefetched.
    ahead: int = 2048
    #: Smaller register tiles, for the last few tokens. Each adds code, so they are used only where tokens are few.
    tails: tuple[int, ...] = ()

    def __str__(self) -> str:
        staged = f", staged {self.depth} deep" * bool(self.depth)
        rows = self.streams * TILE_ROWS
        return f"registers {rows}x{self.tokens}, tasks {rows * self.bands}x{self.slots}{staged}"


@dataclass(frozen=True)
class CpuMatmul:
    name: str
    product: Product
    tiling: CpuTiling
    form: FloatRows
    #: Rows that an earlier launch prepared, or the input itself, which each worker then prepares for itself.
    activations: PreparedRows | Input
    threads, residency = 1, 1

    def body(self) -> None:
        if self.tiling.depth or not self.product.is_early:
            return self.work()
        with when(waiting_turn() < 0):
            self.work()
        with otherwise():
            self.anticipate(waiting_turn())

    def anticipate(self, turn: Value) -> None:
        """Each turn asks for a little more of every stream, so that memory is busy between launches too."""
        each, size = self.tiling.streams * self.tiling.bands, _EARLY_LINES // self.tiling.streams * 64
        for share in self.product.each_format(block_index() % self.product.starts(each)[-1], each, 0):
            assert isinstance(share.strips, PackedStrips)
            for band in self.bands_of(share)[1](as_value(0)):
                for line in range(0, size, 64):
                    (share.strips.tile(band, 0) + turn * size + line).prefetch()

    def work(self) -> None:
        product, tiling = self.product, self.tiling
        each = tiling.streams * tiling.bands
        tile, block = block_index() // product.starts(each)[-1], block_index() % product.starts(each)[-1]
        matrix, used = product.tokens.tile(tile, tiling.slots)
        sums = shared(f32, (tiling.slots + tiling.tokens) * self.pitch)
        rows = self.prepared_rows(tile, used)
        with when(used > 0):
            for share in product.each_format(block, each, matrix):
                with borrowed_shared():
                    is_along = type(share.strips) is PlainStrips
                    (self.staged if tiling.depth else self.along if is_along else self.direct)(share, rows, used, sums)
            for segment, index in product.each_segment(block, each):
                length = -(-segment.bands // tiling.streams)
                for stream in loop(tiling.streams):
                    for step in loop(smaller(tiling.bands, length - index * tiling.bands)):
                        start = sums + (stream * tiling.bands + step) * TILE_ROWS
                        band = stream * length + index * tiling.bands + step

                        def read(slot: Index, row: Index, lanes: int) -> Value:
                            return (start + slot * self.pitch + row).load(lanes)

                        Epilogue(
                            segment, product.tokens, band, 1, tile * tiling.slots, used, read, target().lanes
                        ).run()

    @property
    def pitch(self) -> int:
        return (self.tiling.streams * self.tiling.bands + 1) * TILE_ROWS

    def prepared_rows(self, tile: Value, used: Value) -> Pointer:
        if isinstance(self.activations, PreparedRows):
            return self.activations.row(tile * self.tiling.slots)
        rows = shared(u8, (self.tiling.slots + self.tiling.tokens) * self.form.row_bytes)
        with when(first_on_this_worker()):
            for slot in loop(used):
                self.activations.write(self.form, slot, rows + slot * self.form.row_bytes, 1)
        return rows

    def bands_of(self, share: Share) -> tuple[Value, Callable[[Value], list[Value]]]:
        """How many steps this task takes, and the band of each stream at a step."""
        tiling = self.tiling
        length, first = (share.bands + tiling.streams - 1) // tiling.streams, share.index * tiling.bands
        return smaller(tiling.bands, length - first), lambda step: [
            smaller(stream * length + first + step, share.bands - 1) for stream in range(tiling.streams)
        ]

    def strips(self, share: Share, bands: Sequence[Value], step: Value) -> list[Strip]:
        """Prefetches go out one by one among the loads. In a burst they would fill the queue, and stall the core."""
        source, found = share.strips, list[Strip]()
        for band in bands:
            own = [source.strip(band, step, row) for row in range(0, TILE_ROWS, target().lanes)]
            if isinstance(source, PackedStrips):
                ahead = source.tile(band, step) + self.tiling.ahead
                lines = [ahead + line for line in range(0, source.layout.tile_bytes, 64)]
                own[0] = own[0].between_loads(map(Pointer.prefetch, lines))
            found += own
        return found

    def sweep_tokens(
        self,
        used: Value,
        sums: Pointer,
        resume: Value | None,
        steps: Index,
        multiply: Callable[[Sums, Value, Sequence[Index]], Sums],
    ) -> None:
        """For each register tile of tokens, runs `multiply` over `steps` and leaves the sums in memory."""
        tiling, lanes = self.tiling, target().lanes
        places = [
            stream * tiling.bands * TILE_ROWS + row
            for stream in range(tiling.streams)
            for row in range(0, TILE_ROWS, lanes)
        ]
        for first, tokens in self.register_tiles(used):
            slots = [first + token for token in range(tokens)]
            cells = [
                [sums + first * self.pitch + (token * self.pitch + place) for token in range(tokens)]
                for place in places
            ]
            totals = [
                [
                    variable(zeros(f32, lanes) if resume is None else select(resume, cell.load(lanes), 0.0))
                    for cell in row
                ]
                for row in cells
            ]
            for step in loop(steps):
                for row, updated in zip(
                    totals, multiply([[total.get() for total in row] for row in totals], step, slots)
                ):
                    for total, value in zip(row, updated):
                        total.set(value)
            for row, own in zip(totals, cells):
                for total, cell in zip(row, own):
                    cell.store(total)

    def register_tiles(self, used: Value) -> Iterator[tuple[Value, int]]:
        """The first token and the size of each. The last may reach past the tokens that are used."""
        size, tails = self.tiling.tokens, self.tiling.tails
        most = max(tails, default=0)
        for first in loop(0, used - most, size):
            yield first, size
        left = used % size
        for fewer, tail in pairwise([0, *tails]):
            with when((left > fewer) & (left <= tail)):
                yield used - left, tail

    def activations_at(self, rows: Pointer, slots: Sequence[Index], column: Index) -> list[Pointer]:
        first = rows + slots[0] * self.form.row_bytes + self.form.offset(column)
        return [first + token * self.form.row_bytes for token in range(len(slots))]

    def direct(self, share: Share, rows: Pointer, used: Value, sums: Pointer) -> None:
        """Few tokens: weights are decoded in registers as they stream past."""
        span, (count, bands_at) = share.strips.layout.span, self.bands_of(share)
        for index in loop(count):
            bands = bands_at(index)

            def multiply(totals: Sums, step: Value, slots: Sequence[Index]) -> Sums:
                strips = self.strips(share, bands, step)
                return self.form.multiply(totals, strips, self.activations_at(rows, slots, step * span), span)

            self.sweep_tokens(used, sums + index * TILE_ROWS, None, share.strips.steps, multiply)

    def along(self, share: Share, rows: Pointer, used: Value, sums: Pointer) -> None:
        """Few tokens, and weights that lie row by row: turning them would cost more than summing across the lanes."""
        source, lanes, (count, bands_at) = share.strips, target().lanes, self.bands_of(share)
        assert isinstance(source, PlainStrips)
        height = 8 if self.tiling.tokens == 1 else 4 if 4 * self.tiling.tokens < target().registers else 2
        whole = source.columns - source.columns % lanes
        for item in loop(count * (self.tiling.streams * TILE_ROWS // height)):
            index, row = item // (self.tiling.streams * TILE_ROWS // height), item % (TILE_ROWS // height) * height
            stream = item // (TILE_ROWS // height) % self.tiling.streams
            band = sum(select(stream == own, band, 0) for own, band in enumerate(bands_at(index)))
            for first, tokens in self.register_tiles(used):
                totals = [[variable(zeros(f32, lanes)) for _ in range(height)] for _ in range(tokens)]

                def add(column: Index, is_inside: bool) -> None:
                    weights = [source.run(band * TILE_ROWS + row + i, column, lanes, is_inside) for i in range(height)]
                    for own, x in zip(totals, self.activations_at(rows, [first] * tokens, column)):
                        for total, weight in zip(own, weights):
                            total.set(in_order(fma(weight.to(f32), x.cast(f32).load(lanes), total)))

                for column in loop(0, whole, lanes):
                    add(column, True)
                if whole < source.columns:
                    add(as_value(whole), False)
                for token, own in enumerate(totals):
                    place = (first + token) * self.pitch + (stream * self.tiling.bands + index) * TILE_ROWS + row
                    (sums + place).store(join(fold(total.get()) for total in own))

    def staged(self, share: Share, rows: Pointer, used: Value, sums: Pointer) -> None:
        """Many tokens: a stretch of weights is decoded once, and stays in the first cache while they all pass."""
        layout, form, (count, bands_at) = share.strips.layout, self.form, self.bands_of(share)
        stage = Stage(form, layout.format, self.tiling.streams * TILE_ROWS // target().lanes, self.tiling.depth)
        depth, pieces = self.tiling.depth // layout.span, layout.span // form.step
        for first in loop(0, share.strips.steps, depth):
            steps = smaller(depth, share.strips.steps - first)
            for index in loop(count):
                bands = bands_at(index)
                for step in loop(steps):
                    for panel, strip in enumerate(self.strips(share, bands, first + step)):
                        for piece in range(pieces):
                            stage.part(step * pieces + piece, panel).fill(strip, piece * form.step)

                is_last = index + 1 == count
                next_bands, next_step = bands_at(select(is_last, 0, index + 1)), select(is_last, first + depth, first)

                def multiply(totals: Sums, piece: Value, slots: Sequence[Index]) -> Sums:
                    at = self.activations_at(rows + form.offset(first * layout.span), slots, piece * form.step)
                    if isinstance(share.strips, PackedStrips) and isinstance(layout.format, Dense):
                        # The next stretch comes from memory meanwhile, a line at a time. Codes are too few to matter.
                        line = as_value(slots[0]) // self.tiling.tokens * (depth * pieces) + piece
                        for band in next_bands:
                            place = smaller(64 * line, depth * layout.tile_bytes - 1)
                            (share.strips.tile(band, next_step) + place).prefetch(for_later=True)
                    return form.multiply(
                        totals, [stage.part(piece, panel) for panel in range(stage.panels)], at, form.step
                    )

                self.sweep_tokens(used, sums + index * TILE_ROWS, first > 0, steps * pieces, multiply)
