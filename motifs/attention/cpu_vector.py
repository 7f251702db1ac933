"""Attention for a few rows on a CPU: lanes run along the head, and each key is read once for all the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.lang import (
    Pointer,
    Value,
    f32,
    fma,
    fold,
    i32,
    in_order,
    join,
    larger,
    loop,
    otherwise,
    shared,
    smaller,
    target,
    variable,
    waiting_turn,
    when,
    zeros,
)
from treadle.motifs.attention.scene import Scene, Work
from treadle.motifs.attention.softmax import OnlineSoftmax, Partial

#: The keys of a step, and those that a waiting worker prefetches in a turn.
_KEYS, _EARLY_KEYS = 64, 4


@dataclass(frozen=True)
class CpuVectorAttention:
    scene: Scene
    rows: int
    name, threads, residency = "attend_vector", 1, 1

    @property
    def lanes(self) -> int:
        return math.gcd(self.scene.size, target().lanes)

    @property
    def together(self) -> int:
        """Keys, or pieces of a value, in a register tile with all the rows."""
        return min(1 << (target().registers * 3 // 4 // self.rows).bit_length() - 1, target().lanes)

    def body(self) -> None:
        with when(waiting_turn() < 0):
            self.work()
        with otherwise():
            work = Work(self.scene, self.rows, _KEYS, as_hint=True)
            for key in range(_EARLY_KEYS):
                work.prefetch(smaller(work.low + waiting_turn().to(i32) * _EARLY_KEYS + key, work.high - 1))

    def work(self) -> None:
        size, vector, work = self.scene.size, target().lanes, Work(self.scene, self.rows, _KEYS)
        queries, softmaxes = (
            [work.query(row) for row in range(self.rows)],
            [OnlineSoftmax(1, vector) for _ in range(self.rows)],
        )
        q, sums, weights = (shared(f32, self.rows * width) for width in (size, size, _KEYS))
        for column in loop(0, size, self.lanes):
            for row, query in enumerate(queries):
                (q + row * size + column).store(work.q(query, column, self.lanes))
                (sums + row * size + column).store(zeros(f32, self.lanes))
        for step in loop(work.steps):
            first = work.low + step * _KEYS
            count, largest = smaller(work.high - first, _KEYS), [variable(s.top.spread(vector)) for s in softmaxes]
            for key in loop(0, count, vector):
                for row, products in enumerate(self.products(work, q, first + key)):
                    place = [queries[row]] * vector, first + key, range(vector)
                    logits = work.bounded(work.logits(products * work.factor, *place), *place)
                    (weights + row * _KEYS + key).store(logits)
                    largest[row].set(larger(largest[row], logits))
            shrinks = [softmax.advance(fold(own.get(), larger)) for softmax, own in zip(softmaxes, largest)]
            for key in loop(0, count, vector):
                for row, softmax in enumerate(softmaxes):
                    (weights + row * _KEYS + key).store(softmax.weights((weights + row * _KEYS + key).load(vector)))
            self.add_values(work, sums, shrinks, weights, first, count)
        lanes = self.scene.lanes(vector)
        for row, (query, softmax) in enumerate(zip(queries, softmaxes)):
            top, total = softmax.top.get(), fold(softmax.total.get())
            for column in loop(0, size, lanes):
                work.deliver(query, column, Partial((sums + row * size + column).load(lanes), top, total))

    def products(self, work: Work, q: Pointer, first: Value) -> list[Value]:
        """For each row, its products with a vector's worth of keys."""
        size, lanes, count = self.scene.size, self.lanes, target().lanes
        found: list[list[Value]] = [[] for _ in range(self.rows)]
        for start in range(0, count, self.together):
            keys = [first + start + key for key in range(self.together)]
            totals = [[variable(zeros(f32, lanes)) for _ in keys] for _ in found]
            for key in keys:  # Each half of the work fetches what the other will need.
                work.prefetch(key, self.scene.v)
            for column in loop(0, size, lanes):
                own = [(q + row * size + column).load(lanes) for row in range(self.rows)]
                for place, key in enumerate(keys):
                    piece = work.cached(self.scene.k, key, column, lanes)
                    for query, row in zip(own, totals):
                        row[place].set(in_order(fma(query, piece, row[place])))
            for vectors, row in zip(found, totals):
                vectors += [total.get() for total in row]
        return [sum_each(vectors) for vectors in found]

    def add_values(
        self, work: Work, sums: Pointer, shrinks: Sequence[Value], weights: Pointer, first: Value, count: Value
    ) -> None:
        size, lanes = self.scene.size, self.lanes
        pieces = math.gcd(size // lanes, self.together)
        for start in loop(0, size, pieces * lanes):
            columns = [start + piece * lanes for piece in range(pieces)]
            cells = [[sums + row * size + column for column in columns] for row in range(self.rows)]
            totals = [[variable(cell.load(lanes) * shrink) for cell in row] for row, shrink in zip(cells, shrinks)]
            for key in loop(count):
                for line in range(0, pieces * lanes, 64 // self.scene.k.dtype.size):
                    self.scene.k.address(work.batch, first + key + _KEYS, work.kv_head, start + line).prefetch()
                own = [weights[row * _KEYS + key] for row in range(self.rows)]
                for place, column in enumerate(columns):
                    piece = work.cached(self.scene.v, first + key, column, lanes)
                    for weight, row in zip(own, totals):
                        row[place].set(in_order(fma(piece, weight, row[place])))
            for row, own_cells in zip(totals, cells):
                for total, cell in zip(row, own_cells):
                    cell.store(total)


def sum_each(vectors: Sequence[Value]) -> Value:
    """Lane i is the sum of the lanes of vector i. Pairs of vectors fold together, so no add is wasted."""
    lanes, level = vectors[0].lanes, list(vectors)
    if len(level) != lanes:
        return join(map(fold, level))
    for block in (1 << bit for bit in range(lanes.bit_length() - 1)):
        own = [lane + lanes * bool(lane & block) for lane in range(lanes)]
        pairs = [join(pair) for pair in zip(level[::2], level[1::2])]
        level = [pair[own] + pair[[lane ^ block for lane in own]] for pair in pairs]
    return level[0]
