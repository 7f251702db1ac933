"""The GPU's matmul for one token, which is bound by memory.

Each wave streams its own tiles and multiplies them lane by lane, so the loop has no block-wide barrier.
The first tiles are asked for before the wait for the previous launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.graph import Cursor, Term
from treadle.lang import (
    Index,
    Pointer,
    Value,
    across_lanes,
    await_predecessor,
    barrier,
    block_index,
    borrowed_shared,
    clamp,
    f32,
    fold,
    join,
    lane_index,
    loop,
    shared,
    smaller,
    target,
    thread_index,
    u8,
    variable,
    wave_index,
    when,
)
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.matmul.forms import FloatRows
from treadle.motifs.matmul.prepare import Input, PreparedRows
from treadle.motifs.matmul.product import Epilogue, Product, Share
from treadle.motifs.matmul.streams import stream
from treadle.motifs.rows.sweep import prefetch_row


@dataclass(frozen=True)
class VectorTiling:
    #: A block's waves: across its bands, and along the columns.
    waves_n: int
    waves_k: int
    #: Bands for each wave, and the depth of its ring.
    bands: int
    slots: int
    #: It takes over half of shared memory, or else a multiprocessor that is free early would get several blocks.
    alone: bool = False

    def __str__(self) -> str:
        rows = self.waves_n * self.bands * TILE_ROWS
        return f"{rows} rows a block, {self.waves_n}x{self.waves_k} waves, {self.slots} slots"


@dataclass(frozen=True)
class VectorMatmul:
    product: Product
    tiling: VectorTiling
    form: FloatRows
    #: Rows that an earlier launch prepared, or the input itself, which each block then prepares for itself.
    activations: PreparedRows | Input
    threads: int
    name, residency = "vector", 2

    def body(self) -> None:
        product, tiling = self.product, self.tiling
        each = tiling.waves_n * tiling.bands
        slot, block = block_index() // product.starts(each)[-1], block_index() % product.starts(each)[-1]
        if not product.is_early:
            await_predecessor()
        matrix, used = product.tokens.tile(slot, 1)
        partials = shared(f32, tiling.waves_k * each * TILE_ROWS)

        with borrowed_shared():
            shared(u8, target().shared_bytes // 2 * tiling.alone)

        def read(_: Index, row: Index, lanes: int) -> Value:
            return fold(join(partials[row + wave * each * TILE_ROWS] for wave in range(tiling.waves_k)))

        for segment, index in product.each_segment(block, each):
            with borrowed_shared():
                epilogue = Epilogue(segment, product.tokens, index * each, each, slot, used, read, 1)
                places = [epilogue.place(thread_index() + first) for first in range(0, epilogue.across, self.threads)]
                self.multiply(
                    product.share(segment, index, matrix), slot, partials, [at for at, _ in places], segment.sinks
                )
                barrier()
                epilogue.write(places)

    def multiply(
        self, share: Share, slot: Value, partials: Pointer, places: list[Cursor], sinks: Sequence[Term]
    ) -> None:
        tiling, source, layout = self.tiling, share.strips, share.strips.layout
        wave_n, wave_k = wave_index() // tiling.waves_k, wave_index() % tiling.waves_k
        turns, first = -(-source.steps // tiling.waves_k), (share.index * tiling.waves_n + wave_n) * tiling.bands
        bands = clamp(share.bands - first, 0, tiling.bands)
        indices = [lane_index() + start for start in range(0, TILE_ROWS * layout.parts, target().wave)]

        def path(step: Value) -> tuple[Index, Index]:
            # A wave whose turn is past the last tile reads that tile again, against activations of zero.
            band = smaller(first + step // turns, share.bands - 1)
            return band, smaller(step % turns * tiling.waves_k + wave_k, source.steps - 1)

        weights = stream(source, path, bands * turns, indices, tiling.slots)
        weights.start(0, max(tiling.slots, 2))
        row = self.prepared_row(slot) + self.form.offset(
            wave_k * layout.span + lane_index() % layout.parts * layout.strip
        )
        for at in places:  # The epilogue's operands arrive while the loop runs.
            at.load_operands(sinks)
        for band in loop(bands):
            sums = [variable(0.0) for _ in indices]
            for turn in loop(turns):
                with weights.take(band * turns + turn) as strips:
                    at = row + turn * self.form.offset(tiling.waves_k * layout.span)
                    for total, (updated,) in zip(
                        sums, self.form.multiply([[s.get()] for s in sums], strips, [at], layout.strip)
                    ):
                        total.set(updated)
            for index, folded in zip(indices, across_lanes(join(sums), lanes=layout.parts)):
                with when(index % layout.parts == 0):
                    partials[
                        ((wave_k * tiling.waves_n + wave_n) * tiling.bands + band) * TILE_ROWS + index // layout.parts
                    ] = folded

    def prepared_row(self, slot: Value) -> Pointer:
        if isinstance(self.activations, Input):
            prefetch_row([self.activations.x], slot, self.activations.width, self.threads)
        if self.product.is_early:
            await_predecessor()
        if isinstance(self.activations, PreparedRows):
            return self.activations.row(slot)
        row = shared(u8, self.form.row_bytes)
        self.activations.write(self.form, slot, row, self.threads)
        barrier()
        return row
