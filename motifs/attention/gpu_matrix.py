"""Attention on a GPU's matrix units. Each wave has 16 rows; with few rows, waves divide the keys as well."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.graph import Strided
from treadle.lang import (
    DType,
    Index,
    Pointer,
    Value,
    across_lanes,
    as_value,
    await_predecessor,
    barrier,
    borrowed_shared,
    choose_pointer,
    clamp,
    exponent_of,
    f16,
    f32,
    fold,
    gathering_ring,
    join,
    lane_index,
    larger,
    loop,
    power_of_two,
    select,
    shared,
    smaller,
    target,
    thread_index,
    variable,
    wave_index,
    when,
    zeros,
)
from treadle.motifs.attention.products import PANEL, Tile, WarpgroupProducts, WaveProducts
from treadle.motifs.attention.scene import Scene, Work
from treadle.motifs.attention.softmax import OnlineSoftmax, Partials
from treadle.motifs.attention.vector import deliver_merged

WAVE_ROWS = 16


@dataclass(frozen=True)
class AttentionTiling:
    #: A block's waves: across its rows, and along the keys. Each takes `keys` keys a step.
    waves_m: int
    waves_k: int
    keys: int
    slots: int
    warpgroups: bool = False
    residency: int = 1
    #: Queries stay in registers. Otherwise each step reads them from shared memory.
    holds_queries: bool = True

    def __str__(self) -> str:
        how = "warpgroups" if self.warpgroups else "waves"
        return f"{self.waves_m * WAVE_ROWS} rows by {self.waves_k}x{self.keys} keys, on {how}, {self.slots} slots"


@dataclass(frozen=True)
class MatrixAttention:
    scene: Scene
    tiling: AttentionTiling
    dtype: DType
    threads: int
    name = "attend_matrix"

    @property
    def residency(self) -> int:
        return self.tiling.residency

    @property
    def columns(self) -> int:
        return -(-self.scene.size // PANEL) * PANEL

    def body(self) -> None:
        await_predecessor()
        scene, tiling = self.scene, self.tiling
        rows, step_keys = tiling.waves_m * WAVE_ROWS, tiling.waves_k * tiling.keys
        wave_k, first_row = wave_index() // tiling.waves_m, wave_index() % tiling.waves_m * WAVE_ROWS
        work = Work(scene, rows, step_keys)
        with borrowed_shared():
            products = (WarpgroupProducts if tiling.warpgroups else WaveProducts)(self.dtype, scene.size, tiling.keys)
            converts = not all(map(self.is_ready, (scene.k, scene.v)))
            size = 2 * step_keys * self.columns * self.dtype.size
            ring = gathering_ring(
                lambda step, offset: self.piece(work, step, offset, converts), work.steps, size, tiling.slots, converts
            )
            ring.start()
            staged, factors = self.stage_queries(work, rows)
            if tiling.holds_queries:
                products.load_queries(staged.from_row(first_row))

            # A lane holds some columns of a few rows; the lanes that share those rows are `apart`.
            row_0, column_0 = products.matrix.c(lane_index(), 0)
            score_places, sum_places = products.places(tiling.keys), products.places(products.size)
            own_rows = sorted({row for row, _ in score_places})
            sharing = tiling.keys * len(own_rows) // len(score_places)
            apart = next(lane for lane in range(1, target().wave) if products.matrix.c(lane, 0)[0] == 0)
            queries = [work.query(first_row + row_0 + row) for row in own_rows]
            row_factors = [factors[first_row + row_0 + row] * work.factor for row in own_rows]
            softmaxes, sums = [OnlineSoftmax() for _ in own_rows], variable(zeros(f32, len(sum_places)))
            lanes_of = [[lane for lane, (row, _) in enumerate(score_places) if row == own] for own in own_rows]
            in_order = sorted(range(len(score_places)), key=[lane for lanes in lanes_of for lane in lanes].__getitem__)

            for step in loop(work.steps):
                with ring.take(step) as data:
                    if not tiling.holds_queries:
                        products.load_queries(staged.from_row(first_row))
                    keys, values = (
                        Tile(data.cast(self.dtype) + half * step_keys * self.columns, step_keys) for half in (0, 1)
                    )
                    first = work.low + step * step_keys + wave_k * tiling.keys
                    scores, offsets = (
                        products.scores(keys.from_row(wave_k * tiling.keys)),
                        [score_places[lane][1] for lane in lanes_of[0]],
                    )
                    wheres = [([query] * len(offsets), first + column_0, offsets) for query in queries]
                    logits = [
                        variable(work.logits(scores[lanes] * f, *where))
                        for lanes, f, where in zip(lanes_of, row_factors, wheres)
                    ]
                    with when(work.is_on_an_edge(first, tiling.keys)):
                        for own, where in zip(logits, wheres):
                            own.set(work.bounded(own, *where))
                    largest = across_lanes(join(fold(own.get(), larger) for own in logits), larger, sharing, apart)
                    shrinks = join(softmax.advance(own) for softmax, own in zip(softmaxes, largest))
                    weights = join(softmax.weights(own, fold) for softmax, own in zip(softmaxes, logits))[in_order]
                    shrunk = sums * shrinks[[own_rows.index(row) for row, _ in sum_places]]
                    sums.set(products.add_values(shrunk, weights, values.from_row(wave_k * tiling.keys)))

        barrier()
        partials = Partials(products.size)
        memory = shared(f32, tiling.waves_k * rows * partials.pitch)
        record = memory + (wave_k * rows + first_row + row_0) * partials.pitch
        for (row, column), value in zip(sum_places, sums.get()):
            (record + column_0)[row * partials.pitch + column] = value
        for row, softmax in zip(own_rows, softmaxes):
            total = across_lanes(softmax.total.get(), lanes=sharing, stride=apart)
            with when(lane_index() // apart % sharing == 0):
                partials.store_state(record + row * partials.pitch, softmax.top.get(), total)
        deliver_merged(work, partials, memory, tiling.waves_k, rows)

    def is_ready(self, cache: Strided) -> bool:
        """Whether a cache can be copied as it is."""
        return cache.dtype is self.dtype and cache.strides[-1] == 1 and cache.alignment == 16

    def piece(self, work: Work, step: Value, offset: Index, converts: bool) -> Pointer | Value:
        """A step is a tile of keys and then one of values. Columns past the head repeat its last, and meet zeros."""
        scene, keys = self.scene, self.tiling.waves_k * self.tiling.keys
        element = offset // self.dtype.size
        row, column = Tile.place_of(element % (keys * self.columns), keys)
        key, is_key = work.low + step * keys + row, element < keys * self.columns
        column = column if scene.size == self.columns else smaller(column, scene.size - 8)
        if converts:
            return select(is_key, *(work.cached(cache, key, column, 8) for cache in (scene.k, scene.v))).to(self.dtype)
        return choose_pointer(is_key, *(cache.address(*work.place(key), column) for cache in (scene.k, scene.v)))  # type: ignore[arg-type]

    def stage_queries(self, work: Work, rows: int) -> tuple[Tile, Pointer]:
        """Narrows the queries into shared memory. For f16, each row is first divided by a power of two, its factor."""
        tile, factors = Tile(shared(self.dtype, rows * self.columns, 1024), rows), shared(f32, rows)
        team, size = 1 << (self.columns // 8 - 1).bit_length(), self.scene.size
        assert team <= target().wave
        for first in range(0, rows * team, self.threads):
            row, column = (thread_index() + first) // team, thread_index() % team * 8
            values = select(column < size, work.q(work.query(row), smaller(column, size - 8), 8), 0.0)
            exponent: Index = 0
            if self.dtype is f16 and self.scene.q.dtype is not f16:
                exponent = clamp(exponent_of(across_lanes(fold(abs(values), larger), larger, team)) - 14, -126, 126)
            with when((row < rows) & (column < self.columns)):
                tile.at(row, column).store(values * power_of_two(as_value(-exponent)))
                with when(column == 0):
                    factors[row] = power_of_two(as_value(exponent))
        barrier()
        return tile, factors
