"""Attention for many rows on a CPU: lanes run across rows, so the softmax never crosses lanes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from treadle.lang import (
    Index,
    Pointer,
    Value,
    Variable,
    f32,
    fma,
    i32,
    in_order,
    join,
    loop,
    select,
    shared,
    smaller,
    target,
    variable,
    when,
    zeros,
)
from treadle.motifs.attention.scene import Scene, Work
from treadle.motifs.attention.softmax import FLOOR, OnlineSoftmax, Partial

#: Keys in a step, and keys or columns in a register tile.
_KEYS, _TOGETHER = 64, 4


@dataclass(frozen=True)
class CpuTiledAttention:
    """A task has `panels` panels of `width` rows. Each step's keys and values are widened once for all of them."""

    scene: Scene
    width: int
    panels: int
    name, threads, residency = "attend_tiled", 1, 1

    @property
    def padded(self) -> int:
        return -(-self.scene.size // _TOGETHER) * _TOGETHER

    def body(self) -> None:
        scene, width, size = self.scene, self.width, self.scene.size
        work, lanes = Work(scene, width * self.panels, _KEYS), math.gcd(size, target().lanes)
        padded, shrinks = self.padded, shared(f32, width)
        panels = smaller(self.panels, (work.tokens * scene.group - work.first_row + width - 1) // width)
        # A panel's queries and sums are stored column by column, and then its rows' state.
        queries, sums = (shared(f32, self.panels * padded * width) for _ in range(2))
        tops, totals, lows, highs = (shared(dtype, self.panels * width) for dtype in (f32, f32, i32, i32))
        keys, values, weights = shared(f32, _KEYS * padded), shared(f32, _KEYS * padded), shared(f32, _KEYS * width)

        for row in loop(panels * width):
            query, first = work.query(row), row // width * padded * width + row % width
            tops[row], totals[row], lows[row], highs[row] = FLOOR, 0.0, query.low, query.high
            for column in loop(0, size, lanes):
                for offset, element in enumerate(work.q(query, column, lanes)):
                    queries[first + (column + offset) * width] = element
        for place in loop(0, panels * padded * width, target().lanes):
            (sums + place).store(zeros(f32, target().lanes))

        for step in loop(work.steps):
            first = work.low + step * _KEYS
            for key in loop(_KEYS):
                work.prefetch(first + key + 16)
                for cache, stage in ((scene.k, keys), (scene.v, values)):
                    for column in loop(0, size, lanes):
                        (stage + key * padded + column).store(work.cached(cache, first + key, column, lanes))
            for panel in loop(panels):
                rows, columns = panel * width, panel * padded * width
                count = smaller(highs[rows + width - 1] - first, _KEYS)
                with when(count > 0):
                    self.score(work, queries + columns, keys, rows, first, count, weights)
                    for part in loop(0, width, target().lanes):
                        state = (memory + rows + part for memory in (lows, highs, tops, totals))
                        (shrinks + part).store(self.weigh(weights + part, first, count, *state))
                    for column in loop(0, size, _TOGETHER):
                        added = self.outer(weights, count, lambda i, key: values[key * padded + column + i])
                        for (i, lane), total in added.items():
                            cell = sums + columns + (column + i) * width + lane
                            cell.store(fma(cell.load(total.lanes), (shrinks + lane).load(total.lanes), total))

        lanes = scene.lanes(target().lanes)
        for row in loop(panels * width):
            query, own_sums = work.query(row), sums + row // width * padded * width + row % width
            for column in loop(0, size, lanes):
                gathered = join(own_sums[(column + offset) * width] for offset in range(lanes))
                work.deliver(query, column, Partial(gathered, tops[row], totals[row]))

    def score(
        self, work: Work, queries: Pointer, keys: Pointer, row: Value, first: Value, count: Value, logits: Pointer
    ) -> None:
        """Fills `logits` with a vector of the panel's rows for each key."""
        size, lanes = self.scene.size, target().lanes
        own = [work.query(row + offset) for offset in range(self.width)] if self.scene.mask else []
        for key in loop(0, count, _TOGETHER):
            products = self.outer(queries, size, lambda i, column: keys[(key + i) * self.padded + column])
            for (i, part), product in products.items():
                place = own[part : part + lanes], first + key + i, [0] * lanes
                (logits + (key + i) * self.width + part).store(work.logits(product * work.factor, *place))

    def weigh(self, logits: Pointer, first: Value, count: Value, *state: Pointer) -> Value:
        """Turns one vector of rows' logits into weights, in place. Returns what their sums must shrink by."""
        lanes = target().lanes
        low, high, top, total = (memory.load(lanes) for memory in state)
        softmax, largest = OnlineSoftmax(lanes), variable(top)
        softmax.top.set(top)
        softmax.total.set(total)
        for key in loop(count):
            cell = logits + key * self.width
            cell.store(seen := select((low - first <= key) & (high - first > key), cell.load(lanes), -math.inf))
            largest.set(select(seen > largest, seen, largest))
        shrink = softmax.advance(largest.get())
        for key in loop(count):
            (logits + key * self.width).store(softmax.weights((logits + key * self.width).load(lanes)))
        state[2].store(softmax.top)
        state[3].store(softmax.total)
        return shrink

    def outer(
        self, vectors: Pointer, depth: Index, scalar: Callable[[int, Value], Value]
    ) -> dict[tuple[int, int], Variable]:
        """For each i of a register tile and each vector of the panel, the sum over d of vectors[d] * scalar(i, d)."""
        lanes = target().lanes
        parts = range(0, self.width, lanes)
        totals = {(i, part): variable(zeros(f32, lanes)) for i in range(_TOGETHER) for part in parts}
        for d in loop(depth):
            loaded = {part: (vectors + d * self.width + part).load(lanes) for part in parts}
            for i in range(_TOGETHER):
                factor = scalar(i, d)
                for part in parts:
                    totals[i, part].set(in_order(fma(loaded[part], factor, totals[i, part])))
        return totals
