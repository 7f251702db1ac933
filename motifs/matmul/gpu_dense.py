"""Hopper's matmul for operands of 16 or 8 bits, which need no decoding and go from memory to the matrix unit as boxes.

Blocks are persistent. One thread asks the copy engine for each operand, and is already fetching the next tile while
the other waves finish this one. Clusters that fetch a shared operand once measured no faster.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from treadle.graph import Cursor
from treadle.lang import (
    FilledRing,
    Index,
    Pointer,
    Value,
    Variable,
    await_predecessor,
    block_index,
    f16,
    f32,
    i32,
    join,
    lane_index,
    loop,
    otherwise,
    parameter,
    pointer,
    prefetch_boxes,
    prefetch_map,
    release_successor,
    select,
    shared,
    smaller,
    target,
    variable,
    warpgroup,
    wave_barrier,
    wave_index,
    when,
    zeros,
)
from treadle.lang.boxes import Boxes
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.matmul.boxed import PANEL_BYTES, Boxed
from treadle.motifs.matmul.product import Epilogue, Product, in_neighbourhoods
from treadle.motifs.matmul.stretches import Rounds, Streamed, Stretch
from treadle.motifs.rows.sweep import read_along_rows

#: A wave's slots, and the rows whose sums it passes through shared memory at a time.
WAVE_TOKENS, _CHUNK = 16, 64
#: The most panels in a short tile.
_SHORT = 8


@dataclass(frozen=True)
class DenseTiling:
    #: A block's tile: slots by bands of weights.
    tokens: int
    bands: int
    #: The ring's slots, and the panels in each.
    slots: int
    panels: int = 1
    #: The blocks on each multiprocessor.
    residency: int = 1
    stream_k: bool = False

    @property
    def rows(self) -> int:
        return self.bands * TILE_ROWS

    @property
    def consumers(self) -> int:
        """Waves that multiply. They come in fours, and with few tokens the spare ones take weights for tokens."""
        return max(self.tokens // WAVE_TOKENS, 4)

    @property
    def is_heavy(self) -> bool:
        """The consumers need more than an equal share of the registers, which only four waves together can give."""
        return self.consumers > 4 and self.rows >= 128 and self.residency == 1

    @property
    def step_bytes(self) -> int:
        return PANEL_BYTES * self.panels * (self.tokens + self.rows)

    @property
    def staging_bytes(self) -> int:
        return 4 * self.tokens * _CHUNK

    def __str__(self) -> str:
        notes = f", {self.residency} resident" * (self.residency > 1)
        how = "stream-K" if self.stream_k else "persistent"
        return f"{self.rows}x{self.tokens} {how}, {self.slots} slots of {self.panels}{notes}"


class Job(NamedTuple):
    """A stretch of a tile: which of slots and of rows that is, its matrix, and its used slots."""

    stretch: Stretch
    tile: Value
    block: Value
    matrix: Index
    used: Value


@dataclass(frozen=True)
class DenseMatmul:
    name: str
    product: Product
    tiling: DenseTiling
    #: The input, each segment's weights, and the steps along them.
    x: Boxed
    weights: tuple[Boxed, ...]
    steps: int
    #: Parameters: the counts of the tiles of slots and of the blocks, the rows' factors, and stream-K's memory.
    tiles: str
    blocks: str
    factors: str | None
    workspace: tuple[str, ...]

    @property
    def threads(self) -> int:
        return 32 * (self.tiling.consumers + (4 if self.tiling.is_heavy else 2))

    @property
    def residency(self) -> int:
        return self.tiling.residency

    def body(self) -> None:
        tiling, role = self.tiling, wave_index() - self.tiling.consumers
        release_successor()
        with when(role == 0):
            for operand in (self.x, *self.weights):
                prefetch_map(operand.name)
        ring, rounds = FilledRing(tiling.step_bytes, tiling.slots, 2, tiling.consumers), self.rounds()
        staging = shared(f32, tiling.staging_bytes // 4)
        with when(role >= 0):
            if tiling.is_heavy:
                warpgroup.keep_registers(40)
            with when((role == 0) & (lane_index() == 0)):
                self.produce(ring, rounds, False, staging)
            with when(role == 1):
                self.produce(ring, rounds, True, staging)
        with otherwise():
            if tiling.is_heavy:
                warpgroup.keep_registers(232)
            await_predecessor()
            taken = variable(0)
            for job in self.jobs(rounds):
                places = self.loaded_places(job, staging)
                sums = self.multiply(ring, taken.get(), job.stretch.end - job.stretch.first)
                taken += job.stretch.end - job.stretch.first
                with when(wave_index() * WAVE_TOKENS < job.used):
                    with rounds.completed(job.stretch, sums, wave_index(), tiling.consumers):
                        self.finish(sums.get(), staging, job, places)

    def rounds(self) -> Rounds:
        items = parameter(self.tiles).to(i32) * self.product.starts(self.tiling.bands)[-1]
        sizes = items, self.steps, block_index(), parameter(self.blocks).to(i32)
        return Streamed(*sizes, *self.workspace) if self.workspace else Rounds(*sizes)

    def jobs(self, rounds: Rounds, only_first: bool = False) -> Iterator[Job]:
        tiles, blocks = parameter(self.tiles).to(i32), self.product.starts(self.tiling.bands)[-1]
        for stretch in rounds.stretches(only_first):
            tile, block = in_neighbourhoods(stretch.item, tiles, blocks, 16)
            matrix, used = self.product.tokens.tile(tile, self.tiling.tokens)
            with when(used > 0):
                yield Job(stretch, tile, block, matrix, used)

    def sources(self, job: Job, is_input: bool) -> Iterator[tuple[Boxed, Callable[[Value], Boxes]]]:
        """Branches to a job's operand, and gives its boxes for each step. A slot holds the input's panels first."""
        tiling, start = self.tiling, 0 if is_input else self.tiling.tokens * self.tiling.panels

        def boxes(operand: Boxed, first: Index, matrix: Index, step: Value) -> Boxes:
            for panel in range(tiling.panels):
                for corner, offset in operand.boxes(first, step * tiling.panels + panel, matrix):
                    yield corner, (start + panel * operand.rows) * PANEL_BYTES + offset

        if is_input:
            first = self.product.tokens.first_in_matrix(job.tile, tiling.tokens)
            yield self.x, partial(boxes, self.x, first, job.tile if self.x.order == "stages" else job.matrix)
        else:
            for (_, index), own in zip(self.product.each_segment(job.block, tiling.bands), self.weights, strict=True):
                yield own, partial(boxes, own, index * tiling.rows, job.matrix)

    def produce(self, ring: FilledRing, rounds: Rounds, is_input: bool, staging: Pointer) -> None:
        """Short tiles are mostly latency, so the first is brought to the cache early. A long one would be held up."""
        if is_input or not self.product.is_early:
            for job in self.jobs(rounds, True) if self.product.tokens.known_early and self.steps <= 2 else ():
                for operand, boxes in self.sources(job, is_input):
                    for step in loop(lane_index(), self.steps, 32 if is_input else 1):
                        prefetch_boxes(operand.name, boxes(step))
            await_predecessor()
        taken = variable(0)
        for job in self.jobs(rounds):
            with when(lane_index() == 0):
                for operand, boxes in self.sources(job, is_input):
                    size = self.tiling.panels * operand.rows * PANEL_BYTES
                    for step in loop(job.stretch.first, job.stretch.end):
                        ring.fill(taken + step - job.stretch.first, operand.name, boxes(step), size)
            taken += job.stretch.end - job.stretch.first
            if is_input:  # What the epilogue reads would not stay in the cache for a whole tile.
                wave_barrier()
                for epilogue in self.epilogues(job, 0, self.tiling.tokens, 0, self.tiling.bands, staging):
                    epilogue.prefetch()

    def multiply(self, ring: FilledRing, taken: Value, steps: Index) -> Variable:
        tiling, x, weights = self.tiling, self.x, self.weights[0]
        kinds, turned = (x.kind, weights.kind), (x.order == "turned", weights.order == "turned")
        sums = variable(zeros(i32 if x.kind == "int8" else f32, tiling.rows // 2))

        def operands(data: Pointer, row: int) -> list[tuple[Value, Value]]:
            return [
                (
                    x.descriptor(data + panel * tiling.tokens * PANEL_BYTES, wave_index() // 4 * 64, depth),
                    weights.descriptor(
                        data + (tiling.panels * tiling.tokens + panel * tiling.rows) * PANEL_BYTES, row, depth
                    ),
                )
                for panel in range(tiling.panels)
                for depth in range(4)
            ]

        if x.kind in ("fp8", "bf8"):  # The unit keeps too few bits of a long sum of these, so each step starts anew.
            lanes = sums.lanes // (1 + (tiling.rows > 128))
            part = variable(zeros(f32, lanes))
            for step in loop(steps):
                data, totals = ring.acquire(taken + step), sums.get().split(lanes)
                for half, total in enumerate(totals):
                    part.set(warpgroup.multiply_tiles(part, operands(data, 2 * lanes * half), kinds, turned, False))
                    warpgroup.wait()
                    part.set(warpgroup.held(part))
                    if half == len(totals) - 1:
                        ring.release(taken + step)
                    totals[half] = warpgroup.held(total + part)
                sums.set(join(totals))
            return sums
        for step in loop(steps):
            sums.set(warpgroup.multiply_tiles(sums.get(), operands(ring.acquire(taken + step), 0), kinds, turned))
            warpgroup.wait(1)
            with when(step > 0):
                ring.release(taken + step - 1)
        warpgroup.wait()
        ring.release(taken + steps - 1)
        return variable(warpgroup.held(sums.get()).to(f32))

    def epilogue_over(self, job: Job, first: Index, slots: int, sums: Pointer) -> Callable[..., Epilogue]:
        """A wave's, for some of the block's slots, whose sums are in shared memory. It takes a segment and bands."""
        slot, used = job.tile * self.tiling.tokens + first, smaller(job.used - first, slots)

        def read(token: Index, place: Index, lanes: int) -> Value:
            values = join(_staged(sums, token, place + start).load(min(lanes, 4)) for start in range(0, lanes, 4))
            return values * pointer(self.factors, f32)[slot + token] if self.factors else values

        return lambda segment, band, bands: Epilogue(
            segment, self.product.tokens, band, bands, slot, used, read, 8, True
        )

    def epilogues(
        self, job: Job, first: Index, slots: int, band: Index, bands: int, sums: Pointer
    ) -> Iterator[Epilogue]:
        """Branches to the block's segment. `band` counts from the block's first."""
        epilogue = self.epilogue_over(job, first, slots, sums)
        for segment, index in self.product.each_segment(job.block, self.tiling.bands):
            start = index * self.tiling.bands + band
            with when(start < segment.bands):
                yield epilogue(segment, start, bands)

    def loaded_places(self, job: Job, staging: Pointer) -> list[tuple[Cursor, Value]]:
        """A thread's places in a short tile of one chunk, with their reads under way. Other tiles have none here.

        That saves a trip to the cache at the end. For longer or narrower tiles it measured slower.
        """
        tiling, (segment, *others) = self.tiling, self.product.segments
        is_small = self.steps * tiling.panels <= _SHORT and tiling.rows == _CHUNK and not tiling.stream_k
        if others or not is_small or not read_along_rows(segment.sinks):
            return []
        first = select(wave_index() * WAVE_TOKENS < job.used, wave_index() * WAVE_TOKENS, 0)
        band = job.block * tiling.bands
        own = self.epilogue_over(job, first, WAVE_TOKENS, staging + first * _CHUNK)(segment, band, tiling.bands)
        if own.lanes < 8:
            return []
        places = [own.place(lane_index() + item) for item in range(0, own.across * WAVE_TOKENS, 32)]
        for at, _ in places:
            at.load_operands(segment.sinks)
        return places

    def finish(self, sums: Value, staging: Pointer, job: Job, places: list[tuple[Cursor, Value]]) -> None:
        """Each wave passes its sums through its own shared memory, a chunk at a time."""
        first, (row, column) = wave_index() * WAVE_TOKENS, target().matrices[f16].c(lane_index(), 0)
        own, (whole, left) = staging + first * _CHUNK, divmod(self.tiling.rows, _CHUNK)

        def stage(chunk: int) -> None:
            for place, pair in enumerate(sums[chunk * _CHUNK // 2 : (chunk + 1) * _CHUNK // 2].split(2)):
                (_staged(own, row, column + place // 2 * 8) + place % 2 * 8 * _CHUNK).store(pair)
            warpgroup.held(pair)  # LLVM would otherwise share the stores, and move every sum to feed them.

        def run(chunk: Index, rows: int) -> None:
            wave_barrier()
            band = chunk * (_CHUNK // TILE_ROWS)
            for epilogue in self.epilogues(job, first, WAVE_TOKENS, band, rows // TILE_ROWS, own):
                if places:
                    epilogue.write(places)
                else:
                    epilogue.run(min(-(-epilogue.across * WAVE_TOKENS // 32), 4 if self.tiling.rows <= 128 else 2))
            wave_barrier()

        for chunk in loop(whole) if whole else ():
            for number in range(whole):
                with when(chunk == number):
                    stage(number)
            run(chunk, _CHUNK)
        if left:
            stage(whole)
            run(whole, left)


def _staged(memory: Pointer, token: Index, place: Index) -> Pointer:
    """Four tokens' runs of eight sums are written at once, and one token's halves of eight runs are read at once.
    This order of the halves gives each a bank of its own."""
    half = place // 4 % 2
    return memory + (token * _CHUNK + 32 * half + 4 * (place // 8 ^ (token % 4 * 2 + half)) + place % 4)
