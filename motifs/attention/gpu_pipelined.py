"""Hopper's attention for long prompts. The copy engine fetches keys and values, and waves never wait for each other.

Warpgroups then drift apart, so that one's softmax runs beside another's products, and they share every copy.
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle.lang import (
    FilledRing,
    Index,
    Tile,
    Value,
    as_value,
    clamp,
    f32,
    lane_index,
    loop,
    otherwise,
    select,
    shared,
    thread_index,
    warpgroup,
    wave_barrier,
    wave_index,
    when,
)
from treadle.lang.boxes import Boxes
from treadle.lang.rings import Ring
from treadle.lang.tiles import PANEL
from treadle.motifs.attention.gpu_matrix import WAVE_ROWS, MatrixAttention
from treadle.motifs.attention.products import WarpgroupProducts
from treadle.motifs.attention.scene import Work, begin
from treadle.motifs.attention.softmax import Partials
from treadle.motifs.attention.wave_rows import WaveRows


@dataclass(frozen=True)
class PipelinedAttention(MatrixAttention):
    #: The maps of the keys and of the values.
    maps: tuple[str, ...]

    def body(self) -> None:
        tiling, partials, size = self.tiling, Partials(self.columns), self.tiling.keys * self.columns * self.dtype.size
        ring = FilledRing(2 * size, tiling.slots, 2, tiling.waves_m)
        # A wave's own memory holds its queries, and later its results.
        private = WAVE_ROWS * partials.pitch
        memory, factors = shared(f32, tiling.waves_m * private), shared(f32, tiling.waves_m * WAVE_ROWS)
        work = begin(self.scene, tiling.waves_m * WAVE_ROWS, tiling.keys, 0)
        work.end_with_a_step(tiling.keys)  # A box has no way to leave out the unused part of a cache.
        with when(wave_index() >= tiling.waves_m):
            warpgroup.keep_registers(24)
            with when(thread_index() == 32 * tiling.waves_m):
                for step in loop(select(work.steps > 0, work.steps + 1, 0)):
                    for half, name in enumerate(self.maps):  # A step's keys, and the values of the step before it.
                        ring.fill(
                            step, name, self.boxes(work, clamp(step - half, 0, work.steps - 1), half * size), size
                        )
        with otherwise():
            warpgroup.keep_registers(240)
            first_row, own_memory = wave_index() * WAVE_ROWS, memory + wave_index() * private
            queries, products = (
                Tile(own_memory.cast(self.dtype), WAVE_ROWS),
                WarpgroupProducts(self.dtype, self.scene.size, tiling.keys),
            )
            self.stage_queries(
                self.load_queries(work, WAVE_ROWS, first_row, lane_index(), 32), queries, factors + first_row
            )
            wave_barrier()
            own = WaveRows(work, products, first_row, factors + first_row)
            self.sweep_keys(ring, own, products, queries, 0)
            wave_barrier()
            own.store(partials, own_memory)
            wave_barrier()
            work.deliver_merged(partials, own_memory, 1, WAVE_ROWS, first_row, lane_index(), 32)

    def after_softmax(self, ring: Ring, step: Index, own: WaveRows) -> None:
        """The assembler moves the wait for the values above the softmax, unless a loop such as this wait parts them."""
        own.weights.set(warpgroup.held(own.weights))
        ring.acquire(as_value(step) + 1)

    def boxes(self, work: Work, step: Value, start: int) -> Boxes:
        keys = self.tiling.keys
        for column in range(0, self.columns, PANEL):
            yield [column, work.low + step * keys, work.kv_head, work.batch], start + column * keys * self.dtype.size
