"""Hopper's attention for long prompts. Producer waves copy keys and values, and the others never wait for each other.

Warpgroups then drift apart, so that one's softmax runs beside another's products, and they share every copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from treadle.lang import (
    Pointer,
    ProducedRing,
    Tile,
    Value,
    f32,
    lane_index,
    larger,
    loop,
    otherwise,
    select,
    shared,
    smaller,
    thread_index,
    warpgroup,
    wave_barrier,
    wave_index,
    when,
)
from treadle.lang.tiles import PANEL
from treadle.motifs.attention.gpu_matrix import WAVE_ROWS, MatrixAttention
from treadle.motifs.attention.products import WarpgroupProducts
from treadle.motifs.attention.scene import Work, begin
from treadle.motifs.attention.softmax import Partials
from treadle.motifs.attention.wave_rows import WaveRows


@dataclass(frozen=True)
class PipelinedAttention(MatrixAttention):
    def body(self) -> None:
        tiling, partials = self.tiling, Partials(self.columns)
        ring = ProducedRing(2 * tiling.keys * self.columns * self.dtype.size, tiling.slots, tiling.producers)
        # A wave's own memory holds its queries, and later its results.
        private = WAVE_ROWS * partials.pitch
        memory, factors = shared(f32, tiling.waves_m * private), shared(f32, tiling.waves_m * WAVE_ROWS)
        work = begin(self.scene, tiling.waves_m * WAVE_ROWS, tiling.keys, 0)
        with when(wave_index() >= tiling.waves_m):
            warpgroup.keep_registers(56)
            steps = select(work.steps > 0, work.steps + 1, 0)
            for step in loop(steps):
                ring.produce(step, lambda buffer: self.pieces(work, step, buffer))
            ring.finish(steps)
        with otherwise():
            warpgroup.keep_registers(224)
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

    def pieces(self, work: Work, step: Value, buffer: Pointer) -> Iterator[tuple[Pointer, Pointer]]:
        """A step's keys, and the values of the step before it."""
        keys, size, member = self.tiling.keys, self.scene.size, thread_index() - 32 * self.tiling.waves_m
        row, place = member // 8, member % 8 * 8
        for half, cache in enumerate((self.scene.k, self.scene.v)):
            tile, first = (
                Tile(buffer.cast(self.dtype) + half * keys * self.columns, keys),
                work.low + larger(step - half, 0) * keys,
            )
            for below in range(0, keys, 4 * self.tiling.producers):
                source = cache.address(*work.place(first + row + below))
                for panel, start in enumerate(range(0, self.columns, PANEL)):
                    column = place + start if start + PANEL <= size else smaller(place + start, size - 8)
                    yield tile.at(row, place, below, panel), source + column
