"""Attention on a GPU's matrix units. Each wave has 16 rows; with few rows, waves divide the keys as well."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from treadle.lang import (
    DType,
    Index,
    Pointer,
    Value,
    across_lanes,
    as_value,
    barrier,
    borrowed_shared,
    choose_pointer,
    clamp,
    exponent_of,
    f16,
    f32,
    fold,
    gathering_ring,
    larger,
    loop,
    power_of_two,
    release_successor,
    select,
    shared,
    smaller,
    target,
    thread_index,
    wave_index,
    when,
)
from treadle.lang.rings import Ring
from treadle.lang.tiles import PANEL, Tile
from treadle.motifs.attention.clustered import ClusterMerge
from treadle.motifs.attention.products import WarpgroupProducts, WaveProducts
from treadle.motifs.attention.scene import Scene, Work, begin
from treadle.motifs.attention.softmax import Partials
from treadle.motifs.attention.wave_rows import WaveRows

WAVE_ROWS = 16
#: Eight values of a query, with their row and column.
Piece = tuple[Value, Value, Value]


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
    #: Keys that are prefetched while the previous launch runs.
    early_keys: int = 0
    #: Further waves, of which one thread asks for copies.
    producers: int = 0
    #: The next launch starts only near the last keys, since what it prefetched would not last through them all.
    lingers: bool = False

    def __str__(self) -> str:
        how = ("warpgroups" if self.warpgroups else "waves") + " with producers" * bool(self.producers)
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
        scene, tiling = self.scene, self.tiling
        rows, step_keys = tiling.waves_m * WAVE_ROWS, tiling.waves_k * tiling.keys
        wave_k, first_row = wave_index() // tiling.waves_m, wave_index() % tiling.waves_m * WAVE_ROWS
        merge = ClusterMerge(scene, rows) if scene.cluster > 1 else None
        work = begin(scene, rows, step_keys, tiling.early_keys, not tiling.lingers)
        with borrowed_shared():
            products = (WarpgroupProducts if tiling.warpgroups else WaveProducts)(self.dtype, scene.size, tiling.keys)
            lag, converts = (
                int(products.asynchronous),
                not (scene.k.copies_as(self.dtype) and scene.v.copies_as(self.dtype)),
            )
            steps, size = select(work.steps > 0, work.steps + lag, 0), 2 * step_keys * self.columns * self.dtype.size
            ring = gathering_ring(
                lambda step, at: self.piece(work, step, at, lag, converts),
                steps,
                size,
                tiling.slots,
                converts,
                tiling.warpgroups,
            )
            staged, factors = Tile(shared(self.dtype, rows * self.columns, 1024), rows), shared(f32, rows)
            # Queries that were asked for after the keys would arrive after them all.
            pieces = self.load_queries(work, rows, 0, thread_index(), self.threads)
            queries = list(pieces) if tiling.waves_m == 1 else pieces
            ring.start()
            self.stage_queries(queries, staged, factors)
            barrier()
            own = WaveRows(work, products, first_row, factors + first_row)

            self.sweep_keys(ring, own, products, staged.from_row(first_row), wave_k)

        barrier()
        partials = Partials(products.size)
        memory = shared(f32, tiling.waves_k * rows * partials.pitch)
        own.store(partials, memory + (wave_k * rows + first_row) * partials.pitch)
        barrier()
        merged = work.merged(partials, memory, tiling.waves_k, rows, 0, thread_index(), self.threads)
        work.deliver_pieces(merge(work, merged) if merge else merged, 0)

    def sweep_keys(self, ring: Ring, own: WaveRows, products: WaveProducts, queries: Tile, wave_k: Index) -> None:
        """Asynchronous products add one step's values while the softmax works on the next step's scores."""
        tiling, work, lag = self.tiling, own.work, int(products.asynchronous)
        step_keys = tiling.waves_k * tiling.keys
        products.load_queries(queries)

        def take(step: Index, scoring: bool = True, adding: bool = True) -> None:
            with ring.take(step) as data:
                if tiling.lingers:
                    with when(step + 2 >= work.steps):
                        release_successor()
                if not tiling.holds_queries:
                    products.load_queries(queries)
                keys = Tile(data.cast(self.dtype), step_keys).from_row(wave_k * tiling.keys)
                values = Tile(keys.memory + step_keys * self.columns, step_keys)
                first = work.low + step * step_keys + wave_k * tiling.keys
                scores = products.scores(keys) if scoring else None
                sums = products.add_values(own.sums.get(), own.weights.get(), values) if lag and adding else None
                shrinks = None if scores is None else own.weigh(products.finished(scores, int(sums is not None)), first)
                if sums is not None and shrinks is not None:
                    self.after_softmax(ring, step, own)
                if sums is not None:
                    own.sums.set(products.finished(sums))
                if shrinks is not None:
                    own.shrink(shrinks)
                if not lag:
                    own.sums.set(products.add_values(own.sums.get(), own.weights.get(), values))

        with when(not lag or work.steps > 0):
            if lag:
                take(0, adding=False)
            for step in loop(lag, work.steps):
                take(step)
            if lag:
                take(work.steps, scoring=False)

    def after_softmax(self, ring: Ring, step: Index, own: WaveRows) -> None:
        """Comes before the wait for the values that are being added."""

    def piece(self, work: Work, step: Value, offset: Index, lag: int, converts: bool) -> Pointer | Value:
        """A step is a tile of keys and then one of values. Columns past the head repeat its last, and meet zeros."""
        scene, keys = self.scene, self.tiling.waves_k * self.tiling.keys
        element = offset // self.dtype.size
        row, column = Tile.place_of(element % (keys * self.columns), keys)
        is_key = element < keys * self.columns
        key = work.low + select(is_key, step, larger(step - lag, 0)) * keys + row
        column = column if scene.size == self.columns else smaller(column, scene.size - 8)
        if converts:
            return select(is_key, *(work.cached(cache, key, column, 8) for cache in (scene.k, scene.v))).to(self.dtype)
        return choose_pointer(is_key, *(cache.address(*work.place(key), column) for cache in (scene.k, scene.v)))  # type: ignore[arg-type]

    @property
    def query_team(self) -> int:
        return 1 << (self.columns // 8 - 1).bit_length()

    def load_queries(self, work: Work, rows: int, first_row: Index, me: Value, threads: int) -> Iterator[Piece]:
        team, size = self.query_team, self.scene.size
        assert team <= target().wave
        for first in range(0, rows * team, threads):
            row, column = (me + first) // team, me % team * 8
            query = work.query(first_row + row)
            yield (
                row,
                column,
                self.scene.q.load(work.batch, query.token, query.head, smaller(column, size - 8), lanes=8),
            )

    def stage_queries(self, pieces: Iterable[Piece], tile: Tile, factors: Pointer) -> None:
        """Narrows the queries into shared memory. For f16, each row is first divided by a power of two, its factor."""
        rows, team = tile.rows, self.query_team
        for row, column, loaded in pieces:
            values = select(column < self.scene.size, loaded.to(f32), 0.0)
            exponent: Index = 0
            if self.dtype is f16 and self.scene.q.dtype is not f16:
                exponent = clamp(exponent_of(across_lanes(fold(abs(values), larger), larger, team)) - 14, -126, 126)
            with when((row < rows) & (column < self.columns)):
                tile.at(row, column).store(values * power_of_two(as_value(-exponent)))
                with when(column == 0):
                    factors[row] = power_of_two(as_value(exponent))
