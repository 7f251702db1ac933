"""What every attention schedule is given, and the rules that they share: which keys a query sees, and how much.

The queries of one KV head are *rows*: row r is token r // group, and head r % group of that KV head's group.
Logits are in units of log 2, so that each weight is one `exp2`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from treadle.graph import Cursor, Strided, Term, grain_of
from treadle.lang import (
    Index,
    Pointer,
    Value,
    as_value,
    await_predecessor,
    block_index,
    block_threads,
    boolean,
    clamp,
    constant,
    f16,
    f32,
    i8,
    i32,
    i64,
    join,
    larger,
    loop,
    parameter,
    select,
    smaller,
    tanh,
    target,
    thread_index,
    u8,
    when,
)
from treadle.motifs.attention.softmax import FLOOR, LOG2_E, Partial, Partials, Splits
from treadle.motifs.formats.legacy import Q8_0
from treadle.motifs.rows.publish import report_fault


@dataclass(frozen=True)
class Scene:
    #: q is [B, T, H, D]; k and v are [B, S, H_kv, D], or Q8_0 blocks as uint8; the mask is [B, H, T, S].
    q: Strided
    k: Strided
    v: Strided
    mask: Strided | None
    #: One more logit for each head, which takes weight and has no value.
    sink_logits: Strided | None
    #: Each sequence's number of keys: a tensor [B], or a parameter.
    length: Strided | str
    #: The parameters that hold B, T, S and the window.
    sequences: str
    tokens: str
    capacity: str
    window: str | None
    heads: int
    kv_heads: int
    size: int
    scale: float
    softcap: float | None
    causal: bool
    #: Where results go: the output's sinks, or with split keys, partial results for a merge.
    output: tuple[Term, ...] | Splits
    #: Splits that are one cluster, and merge their results themselves.
    cluster: int = 1

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    def lanes(self, most: int) -> int:
        """The widest piece in which a head can be read and written."""
        return grain_of(self.output if isinstance(self.output, tuple) else (), math.gcd(self.size, most))


@dataclass(frozen=True, eq=False)
class Query:
    """A row past the last repeats it, and is not written."""

    token: Value
    head: Value
    exists: Value
    #: It sees the keys from `low` up to `high`.
    low: Value
    high: Value


class Work:
    """One block's part: a tile of `rows` rows of one KV head, and one split of the keys that they see."""

    def __init__(self, scene: Scene, rows: int, key_step: int, as_hint: bool = False) -> None:
        """With `as_hint`, it may be made before the wait for the previous launch, and serves only to prefetch."""
        self.scene, self.tokens = scene, parameter(scene.tokens).to(i32)
        splits = parameter(scene.output.count).to(i32) if isinstance(scene.output, Splits) else scene.cluster
        tiles, block = (self.tokens * scene.group + rows - 1) // rows, block_index()
        self.split, block = block % splits, block // splits
        if target().is_gpu:  # Blocks start in order, so the tiles with the most keys go first.
            sequences = parameter(scene.sequences).to(i32) * scene.kv_heads
            tile, head = tiles - 1 - block // sequences, block % sequences
        else:
            tile, head = block % tiles, block // tiles
        self.batch, self.kv_head, self.first_row = head // scene.kv_heads, head % scene.kv_heads, tile * rows
        self.length = self._length(as_hint)
        self.low, self.high = as_value(0), self.length
        #: The first of its keys, if its steps start before that.
        self.least: Value | None = None
        first, last = self.query(0), self.query(rows - 1)
        share = ((larger(last.high - first.low, 0) + splits - 1) // splits + key_step - 1) // key_step * key_step
        self.low = first.low + self.split * share
        self.high = smaller(self.low + share, last.high)
        self.steps = (larger(self.high - self.low, 0) + key_step - 1) // key_step
        #: Every row of the tile sees the keys between these.
        self.common = last.low, smaller(first.high, self.high)

    def end_with_a_step(self, key_step: int) -> None:
        """Moves the steps back so that the last ends at the last key. The first may then start before key 0."""
        self.least, self.low = self.low, self.high - self.steps * key_step
        self.common = larger(self.common[0], self.least), self.common[1]

    def _length(self, as_hint: bool) -> Value:
        scene = self.scene
        if isinstance(scene.length, str):
            return parameter(scene.length).to(i32)
        place, capacity = scene.length.address(self.batch), parameter(scene.capacity)
        given = (place.hint() if as_hint else place).load().to(i64)
        if not as_hint:
            report_fault((given < 0) | (given > capacity))
        return clamp(given, 0, capacity).to(i32)

    def query(self, place: Index) -> Query:
        scene, rows = self.scene, self.tokens * self.scene.group
        row = smaller(self.first_row + place, rows - 1)
        position = self.length - self.tokens + row // scene.group
        low = larger(position + 1 - parameter(scene.window).to(i32), 0) if scene.window else as_value(0)
        low = low if self.least is None else larger(low, self.least)
        high = smaller(position + 1, self.high) if scene.causal else self.high
        return Query(
            row // scene.group, self.kv_head * scene.group + row % scene.group, self.first_row + place < rows, low, high
        )

    def q(self, query: Query, column: Index, lanes: int) -> Value:
        return self.scene.q.load(self.batch, query.token, query.head, column, lanes=lanes).to(f32)

    def place(self, key: Index) -> tuple[Value, Value, Value]:
        """A key past the block's last repeats it, so nothing is read from the unused part of a cache."""
        return self.batch, smaller(key, self.high - 1), self.kv_head

    def cached(self, cache: Strided, key: Index, column: Index, lanes: int) -> Value:
        """A piece of a key or a value, as f32."""
        if cache.dtype is not u8:
            return cache.load(*self.place(key), column, lanes=lanes).to(f32)
        block = cache.address(*self.place(key), column // Q8_0.block * Q8_0.size).aligned(min(cache.alignment, 2))
        return (block + 2 + column % Q8_0.block).cast(i8).load(lanes).to(f32) * block.cast(f16).load().to(f32)

    def prefetch(self, key: Index, *caches: Strided) -> None:
        """Keys of one head may be far apart, which the hardware's own prefetchers do not follow."""
        line = 128 if target().is_gpu else 64
        for cache in caches or (self.scene.k, self.scene.v):
            for column in range(0, self.scene.size, line // cache.dtype.size):
                cache.address(self.batch, key, self.kv_head, column).prefetch()

    @property
    def factor(self) -> float:
        """What raw products are multiplied by, before `logits`."""
        return self.scene.scale * (1 / self.scene.softcap if self.scene.softcap else LOG2_E)

    def logits(self, scaled: Value, queries: Sequence[Query], first: Value, offsets: Sequence[int]) -> Value:
        """Applies the softcap and the mask. Lane i is the product of `queries[i]` and key `first + offsets[i]`."""
        scene = self.scene
        logits = tanh(scaled) * (scene.softcap * LOG2_E) if scene.softcap else scaled
        if scene.mask is None:
            return logits
        keys = [clamp(first + offset, 0, self.high - 1) for offset in offsets]
        mask = join(scene.mask.load(self.batch, query.head, query.token, key) for query, key in zip(queries, keys))
        if mask.dtype is boolean:
            return select(mask, logits, -math.inf)
        mask = mask.to(f32)  # The lowest f32 is a common mask, and must stay finite in base 2.
        return select(mask == -math.inf, -math.inf, logits + select(mask < FLOOR / 2, FLOOR / 2, mask) * LOG2_E)

    def bounded(self, logits: Value, queries: Sequence[Query], first: Value, offsets: Sequence[int]) -> Value:
        """Hides the keys that a query does not see."""
        steps = constant(offsets, i32)
        seen = steps < join(query.high - first for query in queries)
        if self.scene.window or self.least is not None:
            seen &= steps >= join(query.low - first for query in queries)
        return select(seen, logits, -math.inf)

    def is_on_an_edge(self, first: Value, keys: int) -> Value:
        return (first < self.common[0]) | (first + keys > self.common[1])

    def merged(
        self, partials: Partials, memory: Pointer, parts: int, rows: int, first: Index, me: Value, threads: int
    ) -> Iterator[tuple[Value, Partial]]:
        """Some threads merge `parts` partial results for each of the rows from `first`, a numbered piece at a time."""
        lanes, across = self.pieces
        for item in loop(me, self.existing(rows, first) * across, threads):
            row, column = item // across, item % across * lanes
            own = [partials.load(memory + (part * rows + row) * partials.pitch, column, lanes) for part in range(parts)]
            yield item, Partial.merged(own)

    @property
    def pieces(self) -> tuple[int, int]:
        """The lanes of a piece of a row, and how many a row has."""
        lanes = self.scene.lanes(target().lanes)
        return lanes, self.scene.size // lanes

    def existing(self, rows: int, first: Index) -> Value:
        return smaller(self.tokens * self.scene.group - self.first_row - first, rows)

    def deliver_pieces(self, pieces: Iterable[tuple[Value, Partial]], first: Index) -> None:
        lanes, across = self.pieces
        for item, partial in pieces:
            self.deliver(self.query(first + item // across), item % across * lanes, partial)

    def deliver_merged(
        self, partials: Partials, memory: Pointer, parts: int, rows: int, first: Index, me: Value, threads: int
    ) -> None:
        self.deliver_pieces(self.merged(partials, memory, parts, rows, first, me, threads), first)

    def deliver(self, query: Query, column: Index, partial: Partial) -> None:
        scene = self.scene
        if scene.sink_logits is not None:
            logit = select(
                (self.split == 0) | (scene.cluster > 1), scene.sink_logits.load(query.head).to(f32) * LOG2_E, -math.inf
            )
            partial = partial.with_logit(logit)
        row = (self.batch.to(i64) * self.tokens + query.token) * scene.heads + query.head
        with when(query.exists):
            if isinstance(scene.output, Splits):
                scene.output.write(row, self.split, column, partial)
            else:
                Cursor(row, column, partial.values.lanes, lambda *_: partial.normalised()).run(scene.output)


def begin(scene: Scene, rows: int, key_step: int, early_keys: int, releases: bool = True) -> Work:
    """Waits for the previous launch. Where that launch may still be running, the first keys are fetched meanwhile."""
    if early_keys and target().has("await_predecessor"):
        guess = Work(scene, rows, key_step, as_hint=True)
        for key in loop(guess.low + thread_index(), smaller(guess.low + early_keys, guess.high), block_threads()):
            guess.prefetch(key)
    await_predecessor(releases)
    return Work(scene, rows, key_step)
