"""Hopper's matmul for operands of 16 or 8 bits, which need no decoding and go from memory to the matrix unit as boxes.

Blocks are persistent. One thread asks the copy engine for each operand, and is already fetching the next tile while
the other waves finish this one. The blocks of a cluster work on neighbouring tiles, and fetch what they share once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from treadle.lang import (
    BoxRing,
    Index,
    Pointer,
    Value,
    Variable,
    as_value,
    await_predecessor,
    block_index,
    copy_box,
    f16,
    f32,
    i32,
    join,
    join_cluster,
    lane_index,
    loop,
    otherwise,
    parameter,
    pointer,
    prefetch_map,
    release_successor,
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
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.matmul.boxed import PANEL_BYTES, Boxed
from treadle.motifs.matmul.product import Epilogue, Product, in_neighbourhoods
from treadle.motifs.matmul.stretches import Rounds, Streamed, Stretch

WAVE_TOKENS = 16


@dataclass(frozen=True)
class DenseTiling:
    #: A block's tile: slots by bands of weights.
    tokens: int
    bands: int
    #: The ring's slots, and the panels in each.
    slots: int
    panels: int = 1
    #: A cluster's blocks: along the tokens, and along the bands.
    tall: int = 1
    wide: int = 1
    #: With two, a block leaves room for one of the next launch, which then fetches its first weights early.
    residency: int = 1
    stream_k: bool = False

    @property
    def rows(self) -> int:
        return self.bands * TILE_ROWS

    @property
    def blocks(self) -> int:
        return self.tall * self.wide

    @property
    def consumers(self) -> int:
        """Waves that multiply. They come in fours, and with few tokens the spare ones take weights for tokens."""
        return max(self.tokens // WAVE_TOKENS, 4)

    @property
    def is_heavy(self) -> bool:
        """The consumers need more than an equal share of the registers, which only four waves together can give."""
        return self.consumers > 4 and self.rows >= 128 and self.residency == 1

    @property
    def chunk(self) -> int:
        """The rows whose sums a wave passes through shared memory at a time."""
        return next(size for size in (64, 48, 32, 16) if self.rows % size == 0 and size * self.residency <= 64)

    @property
    def step_bytes(self) -> int:
        return PANEL_BYTES * self.panels * (self.tokens + self.rows)

    @property
    def staging_bytes(self) -> int:
        return 4 * self.tokens * (self.chunk + 4)

    def __str__(self) -> str:
        notes = f", clusters of {self.wide}x{self.tall}" * (self.blocks > 1) + ", two resident" * (self.residency > 1)
        how = "stream-K" if self.stream_k else "persistent"
        return f"{self.rows}x{self.tokens} {how}, {self.slots} slots of {self.panels}{notes}"


class Job(NamedTuple):
    """A stretch of a cluster's tile: which of slots and of rows that is, its matrix, and its used slots."""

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
    #: Parameters: the counts of the tiles of slots and of the clusters, the rows' factors, and stream-K's memory.
    tiles: str
    clusters: str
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
        join_cluster(tiling.blocks)
        release_successor()
        with when(role == 0):
            for operand in (self.x, *self.weights):
                prefetch_map(operand.name)
        ring, rounds = BoxRing(tiling.step_bytes, tiling.slots, 2, tiling.consumers), self.rounds()
        staging = shared(f32, tiling.staging_bytes // 4)
        with when(role >= 0):
            if tiling.is_heavy:
                warpgroup.keep_registers(40)
            for fetcher, is_input in enumerate((False, True)):
                with when((role == fetcher) & (lane_index() == 0)):
                    self.produce(ring, rounds, is_input)
        with otherwise():
            if tiling.is_heavy:
                warpgroup.keep_registers(232)
            await_predecessor()
            taken = variable(0)
            for job in self.jobs(rounds):
                self.epilogues(job, 0, tiling.bands, staging, Epilogue.prefetch)
                sums = self.multiply(ring, taken.get(), job.stretch.end - job.stretch.first)
                taken += job.stretch.end - job.stretch.first
                wave, waves = block_index() % tiling.blocks * tiling.consumers + wave_index(), tiling.consumers
                with when(self.own_slots(job)[1] > 0), rounds.completed(job.stretch, sums, wave, waves * tiling.blocks):
                    self.finish(sums.get(), staging, job)
        ring.close()

    @property
    def places(self) -> tuple[Value, Value]:
        """This block's place in its cluster, along the tokens and along the bands."""
        rank = block_index() % self.tiling.blocks
        return rank % self.tiling.tall, rank // self.tiling.tall

    @property
    def bands_each(self) -> int:
        return self.tiling.bands * self.tiling.wide

    def rounds(self) -> Rounds:
        items = parameter(self.tiles).to(i32) * self.product.starts(self.bands_each)[-1]
        sizes = items, self.steps, block_index() // self.tiling.blocks, parameter(self.clusters).to(i32)
        return Streamed(*sizes, *self.workspace) if self.workspace else Rounds(*sizes)

    def jobs(self, rounds: Rounds) -> Iterator[Job]:
        tiles, blocks = parameter(self.tiles).to(i32), self.product.starts(self.bands_each)[-1]
        for stretch in rounds.stretches():
            tile, block = in_neighbourhoods(stretch.item, tiles, blocks, 16 // self.tiling.tall)
            matrix, used = self.product.tokens.tile(tile, self.tiling.tokens * self.tiling.tall)
            with when(used > 0):
                yield Job(stretch, tile, block, matrix, used)

    def produce(self, ring: BoxRing, rounds: Rounds, is_input: bool) -> None:
        """A slot holds the input's panels, and then those of the weights."""
        tiling, (down, across), taken = self.tiling, self.places, variable(0)
        if is_input or not self.product.is_early:
            await_predecessor()

        def fetch(operand: Boxed, job: Job, first: Index, matrix: Index) -> None:
            size, start = operand.rows * PANEL_BYTES, 0 if is_input else tiling.panels * tiling.tokens * PANEL_BYTES
            sharing = [down + tiling.tall * i if is_input else across * tiling.tall + i for i in range(operand.parts)]
            blocks = sum(as_value(1) << block for block in sharing) if operand.parts > 1 else None
            for step in loop(job.stretch.first, job.stretch.end):
                with ring.fill(taken + step - job.stretch.first, tiling.panels * size) as (buffer, signal):
                    for panel in range(tiling.panels):
                        boxes = operand.boxes(first, step * tiling.panels + panel, matrix, across if is_input else down)
                        for corner, offset in boxes:
                            copy_box(operand.name, corner, buffer + (start + panel * size + offset), signal, blocks)

        for job in self.jobs(rounds):
            if not is_input:
                segments = self.product.each_segment(job.block, self.bands_each)
                for (_, index), operand in zip(segments, self.weights, strict=True):
                    fetch(operand, job, (index * tiling.wide + across) * tiling.rows, job.matrix)
            elif self.x.order == "stages":
                fetch(self.x, job, down * tiling.tokens, job.tile)
            else:
                first = self.product.tokens.first_in_matrix(job.tile, tiling.tokens * tiling.tall)
                fetch(self.x, job, first + down * tiling.tokens, job.matrix)
            taken += job.stretch.end - job.stretch.first

    def multiply(self, ring: BoxRing, taken: Value, steps: Index) -> Variable:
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

    def own_slots(self, job: Job) -> tuple[Value, Value]:
        """This wave's first slot, and how many of its slots are used."""
        tiling, own = self.tiling, wave_index() * WAVE_TOKENS
        first = self.places[0] * tiling.tokens + own
        used = smaller(smaller(job.used - first, tiling.tokens - own), WAVE_TOKENS)
        return job.tile * (tiling.tokens * tiling.tall) + first, used

    def epilogues(self, job: Job, first: Index, bands: int, sums: Pointer, act: Callable[[Epilogue], None]) -> None:
        """Acts on this wave's epilogue for some of the block's bands, whose sums are in shared memory."""
        tiling, (slot, used) = self.tiling, self.own_slots(job)

        def read(token: Index, place: Index, lanes: int) -> Value:
            values = (sums + token * (tiling.chunk + 4) + place).load(lanes)
            return values * pointer(self.factors, f32)[slot + token] if self.factors else values

        for segment, index in self.product.each_segment(job.block, self.bands_each):
            band = (index * tiling.wide + self.places[1]) * tiling.bands + first
            with when(band < segment.bands):
                act(Epilogue(segment, self.product.tokens, band, bands, slot, used, read, 8, by_wave=True))

    def finish(self, sums: Value, staging: Pointer, job: Job) -> None:
        """Each wave passes its sums through its own shared memory, a chunk at a time."""
        tiling, pitch = self.tiling, self.tiling.chunk + 4
        own, (row, column) = staging + wave_index() * (WAVE_TOKENS * pitch), target().matrices[f16].c(lane_index(), 0)
        bands, batch = tiling.chunk // TILE_ROWS, min(tiling.chunk // TILE_ROWS, 4 if tiling.rows <= 128 else 2)
        for chunk in loop(tiling.rows // tiling.chunk):
            for number, values in enumerate(sums.split(tiling.chunk // 2)):
                with when(chunk == number):
                    for place, pair in enumerate(values.split(2)):
                        (own + row * pitch + column + (place % 2 * 8 * pitch + place // 2 * 8)).store(pair)
                    warpgroup.held(pair)  # LLVM would otherwise share the stores, and move every sum to feed them.
            wave_barrier()
            self.epilogues(job, chunk * bands, bands, own, lambda epilogue: epilogue.run(batch))
            wave_barrier()
