"""Attention for many rows on a CPU: lanes run across rows, so the softmax never crosses lanes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from treadle.lang import (
    Index,
    Pointer,
    Value,
    constant,
    f32,
    fma,
    i32,
    join,
    larger,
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

    def body(self) -> None:
        scene, width, size = self.scene, self.width, self.scene.size
        work, lanes = Work(scene, width * self.panels, _KEYS), math.gcd(size, target().lanes)
        padded = -(-size // _TOGETHER) * _TOGETHER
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
        for place in loop(0, panels * padded * width, width):
            (sums + place).store(zeros(f32, width))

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
                    softmax, largest = OnlineSoftmax(width), variable(constant([FLOOR] * width, f32))
                    softmax.top.set((tops + rows).load(width))
                    softmax.total.set((totals + rows).load(width))
                    own = [work.query(rows + row) for row in range(width)] if scene.mask else []
                    for key in loop(0, count, _TOGETHER):
                        products = self.outer(
                            queries + columns, size, lambda i, column: keys[(key + i) * padded + column]
                        )
                        for i, product in enumerate(products):
                            logits = work.logits(product * work.factor, own, first + key + i, [0] * len(own))
                            seen = ((lows + rows).load(width) <= first + key + i) & (
                                (highs + rows).load(width) > first + key + i
                            )
                            logits = select(seen, logits, -math.inf)
                            largest.set(larger(largest, logits))
                            (weights + (key + i) * width).store(logits)
                    shrink = softmax.advance(largest.get())
                    for key in loop(count):
                        (weights + key * width).store(softmax.weights((weights + key * width).load(width)))
                    (tops + rows).store(softmax.top)
                    (totals + rows).store(softmax.total)
                    for column in loop(0, size, _TOGETHER):
                        for i, added in enumerate(
                            self.outer(weights, count, lambda i, key: values[key * padded + column + i])
                        ):
                            cell = sums + columns + (column + i) * width
                            cell.store(fma(cell.load(width), shrink, added))

        lanes = scene.lanes(target().lanes)
        for row in loop(panels * width):
            query, own_sums = work.query(row), sums + row // width * padded * width + row % width
            for column in loop(0, size, lanes):
                gathered = join(own_sums[(column + offset) * width] for offset in range(lanes))
                work.deliver(query, column, Partial(gathered, tops[row], totals[row]))

    def outer(self, vectors: Pointer, depth: Index, scalar: Callable[[int, Value], Value]) -> list[Value]:
        """For each i of a register tile, the sum over d of vectors[d] * scalar(i, d)."""
        totals = [variable(zeros(f32, self.width)) for _ in range(_TOGETHER)]
        for d in loop(depth):
            vector = (vectors + d * self.width).load(self.width)
            for i, total in enumerate(totals):
                total.set(fma(vector, scalar(i, d), total))
        return [total.get() for total in totals]
