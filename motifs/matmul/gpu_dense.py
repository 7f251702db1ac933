"""Hopper's matmul for 16-bit weights, which need no decoding and go straight from shared memory to the matrix unit.

Blocks are persistent. Producer waves copy both operands into a ring, and are already fetching the next tile while
the other waves finish this one. An input that is in memory in the weights' type is read where it lies.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from treadle.graph import Operand
from treadle.lang import (
    DType,
    Index,
    Pointer,
    ProducedRing,
    Tile,
    Value,
    Variable,
    await_predecessor,
    block_index,
    constant,
    f32,
    i32,
    lane_index,
    loop,
    otherwise,
    parameter,
    pointer,
    run,
    select,
    shared,
    smaller,
    target,
    thread_index,
    variable,
    warpgroup,
    wave_barrier,
    wave_index,
    when,
    zeros,
)
from treadle.lang.tiles import PANEL
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.matmul.product import Epilogue, Product, Share, in_neighbourhoods
from treadle.motifs.matmul.stages import PreparedStages

WAVE_TOKENS = 16
#: The bytes of a block's first weights that are prefetched while the previous launch runs.
_EARLY_BYTES = 96 << 10


@dataclass(frozen=True)
class DenseTiling:
    #: A tile: slots by bands of weights.
    tokens: int
    bands: int
    slots: int
    #: The columns in a step.
    depth: int = PANEL
    producers = 4

    @property
    def rows(self) -> int:
        return self.bands * TILE_ROWS

    @property
    def consumers(self) -> int:
        """Waves that multiply. They come in fours, and with few tokens the spare ones repeat the first's work."""
        return max(self.tokens // WAVE_TOKENS, 4)

    @property
    def chunk(self) -> int:
        """The rows whose sums a wave passes through shared memory at a time."""
        return next(size for size in (64, 48, 32, 16) if self.rows % size == 0)

    @property
    def step_bytes(self) -> int:
        return 2 * self.depth * (self.tokens + self.rows)

    @property
    def staging_bytes(self) -> int:
        return 4 * self.tokens * (self.chunk + 4)

    def __str__(self) -> str:
        waves = f"{self.consumers}+{self.producers} waves"
        return f"{self.rows}x{self.tokens} persistent, {waves}, {self.slots} slots of {self.depth}"


@dataclass(frozen=True)
class DenseMatmul:
    name: str
    product: Product
    tiling: DenseTiling
    dtype: DType
    x: Operand | PreparedStages
    #: The parameters that count the tiles of slots, and the blocks.
    tiles: str
    blocks: str
    residency = 1

    @property
    def threads(self) -> int:
        return 32 * (self.tiling.consumers + self.tiling.producers)

    @property
    def columns(self) -> int:
        return self.product.segments[0].shape.columns

    def body(self) -> None:
        tiling, steps = self.tiling, -(-self.columns // self.tiling.depth)
        ring, taken = ProducedRing(tiling.step_bytes, tiling.slots, tiling.producers), variable(0)
        staging = shared(f32, tiling.staging_bytes // 4)
        if self.product.tokens.known_early:
            with when(parameter(self.tiles) == 1):  # With more, arithmetic sets the pace and this only delays it.
                self.prefetch_first_weights()
        await_predecessor()
        with when(wave_index() >= tiling.consumers):
            self.keep_registers(88)
            for tile, block, matrix, used in self.work():
                for share in self.product.each_format(block, tiling.bands, matrix):
                    for step in loop(steps):
                        ring.produce(taken + step, partial(self.pieces, share, tile, used, step))
                taken += steps
            ring.finish(taken.get())
        with otherwise():
            self.keep_registers(208)
            for tile, block, _, used in self.work():
                sums = variable(zeros(f32, tiling.rows // 2))
                for step in loop(steps):
                    data = ring.acquire(taken + step)
                    self.multiply(sums, data, step, 0)
                    with when(step > 0):
                        ring.release(taken + step - 1)
                    self.multiply(sums, data, step, tiling.depth // 2)
                warpgroup.wait()
                taken += steps
                ring.release(taken - 1)
                self.finish(warpgroup.held(sums.get()), staging, tile, block, used)

    def keep_registers(self, count: int) -> None:
        if self.threads == 384 and self.tiling.rows > 192:
            warpgroup.keep_registers(count)

    def work(self) -> Iterator[tuple[Value, Value, Index, Value]]:
        """This block's tiles: of slots and of rows, their matrix, and how many slots are used."""
        tiles, blocks = parameter(self.tiles).to(i32), self.product.starts(self.tiling.bands)[-1]
        for item in loop(block_index(), tiles * blocks, parameter(self.blocks).to(i32)):
            tile, block = in_neighbourhoods(item, tiles, blocks, 16)
            matrix, used = self.product.tokens.tile(tile, self.tiling.tokens)
            with when(used > 0):
                yield tile, block, matrix, used

    def weights_at(self, share: Share, row: Index, column: Index) -> Pointer:
        return share.strips.piece(smaller(share.index * self.tiling.rows + row, share.bands * TILE_ROWS - 1), column)

    def prefetch_first_weights(self) -> None:
        rows = self.tiling.rows
        for share in self.product.each_format(block_index(), self.tiling.bands, 0):
            for item in loop(thread_index(), min(_EARLY_BYTES // 128, rows * self.columns // PANEL), self.threads):
                self.weights_at(share, item % rows, item // rows * PANEL).prefetch()

    def pieces(
        self, share: Share, tile: Value, used: Value, step: Value, buffer: Pointer
    ) -> Iterator[tuple[Pointer, Pointer]]:
        """A step is a tile of weights and then one of the input. Rows past the last repeat it."""
        tiling, member = self.tiling, thread_index() - 32 * self.tiling.consumers
        weights, inputs = self.operands(buffer)
        own_row, place, together = member // 8, member % 8 * 8, 4 * tiling.producers
        for panel in range(tiling.depth // PANEL):
            column = step * tiling.depth + panel * PANEL + place
            column = smaller(column, self.columns - 8) if self.columns % tiling.depth else column
            for first in range(0, tiling.rows, together):
                yield weights.at(own_row, place, first, panel), self.weights_at(share, own_row + first, column)
            for first in range(0, tiling.tokens, together):
                if isinstance(self.x, PreparedStages):
                    source = self.x.order.address(self.x.stage(tile, column // PANEL), own_row + first, column % PANEL)
                else:
                    slot = tile * tiling.tokens + smaller(own_row + first, used - 1)
                    source = self.x.address(self.product.tokens.row(slot)) + column
                yield inputs.at(own_row, place, first, panel), source

    def operands(self, buffer: Pointer) -> tuple[Tile, Tile]:
        tiling, start = self.tiling, buffer.cast(self.dtype)
        return Tile(start, tiling.rows), Tile(start + tiling.rows * tiling.depth, tiling.tokens)

    def multiply(self, sums: Variable, data: Pointer, step: Value, first: int) -> None:
        """Starts on half a step, and waits for the half before it. So one's operands load while the other runs."""
        weights, inputs = self.operands(data)
        row, side = (
            (thread_index() // 32 * WAVE_TOKENS + lane_index() % 16) % self.tiling.tokens,
            lane_index() // 16 * 8,
        )
        batch = []
        for depth in range(first, first + self.tiling.depth // 2, 16):
            operand = run(
                target().records["load_matrices"](False),
                inputs.at(row, depth % PANEL + side, 0, depth // PANEL).address,
            )
            if self.columns % self.tiling.depth:  # Columns past the last repeat earlier ones, which must not count.
                operand = select(
                    step * self.tiling.depth + depth + constant([0, 0, 8, 8], i32) < self.columns, operand, 0
                )
            batch.append((operand.view(self.dtype), weights.descriptor(0, depth)))
        sums.set(warpgroup.multiply(sums.get(), batch))
        warpgroup.wait(1)

    def finish(self, sums: Value, staging: Pointer, tile: Value, block: Value, used: Value) -> None:
        """Each wave passes its sums through its own shared memory, a chunk at a time."""
        tiling, matrix, first = self.tiling, target().matrices[self.dtype], wave_index() * WAVE_TOKENS
        own, pitch, slot = staging + first * (tiling.chunk + 4), tiling.chunk + 4, tile * tiling.tokens + first
        (row, column), bands = matrix.c(lane_index(), 0), tiling.chunk // TILE_ROWS

        def read(token: Index, place: Index, lanes: int) -> Value:
            values = (own + token * pitch + place).load(lanes)
            scaled = isinstance(self.x, PreparedStages) and self.x.factors
            return values * pointer(scaled, f32)[slot + token] if scaled else values

        with when(first < used):
            for chunk in loop(tiling.rows // tiling.chunk):
                for number, values in enumerate(sums.split(tiling.chunk // 2)):
                    with when(chunk == number):
                        for place, pair in enumerate(values.split(2)):
                            (own + row * pitch + column + (place % 2 * 8 * pitch + place // 2 * 8)).store(pair)
                wave_barrier()
                for segment, index in self.product.each_segment(block, tiling.bands):
                    band, mine = index * tiling.bands + chunk * bands, smaller(used - first, WAVE_TOKENS)
                    with when(band < segment.bands):
                        Epilogue(segment, self.product.tokens, band, bands, slot, mine, read, 8).run(2, by_wave=True)
                wave_barrier()
