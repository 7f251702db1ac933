"""The online softmax, and the merging of results over different keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from treadle.graph import Cursor
from treadle.lang import (
    Index,
    Number,
    Pointer,
    Value,
    constant,
    f32,
    fma,
    join,
    larger,
    loop,
    parameter,
    pointer,
    select,
    smaller,
    softmax_exp2,
    variable,
    when,
    zeros,
)

LOG2_E = math.log2(math.e)
#: Below every logit that is not masked, yet finite, so that a masked logit minus it is not NaN.
FLOOR = -3.4028234e38


class OnlineSoftmax:
    """For some rows: the largest logit so far, and the sum of the weights relative to it."""

    def __init__(self, rows: int = 1, lanes: int | None = None) -> None:
        self.top, self.total = variable(constant([FLOOR] * rows, f32)), variable(zeros(f32, lanes or rows))

    def advance(self, largest: Value, slack: float = 0) -> Value:
        """Takes in the largest of some new logits. Returns what everything summed so far must be multiplied by.

        With `slack`, the top moves only when it is passed by that much, so the result is mostly exactly 1.
        """
        top = select(largest > self.top + slack, largest, self.top)
        shrink = softmax_exp2(self.top - top)
        self.top.set(top)
        self.total *= shrink
        return shrink

    def weights(
        self, logits: Value, summed: Callable[[Value], Value] = lambda weights: weights, factor: Number = 1
    ) -> Value:
        weights = softmax_exp2(fma(logits, factor, -self.top))
        self.total += summed(weights)
        return weights


@dataclass(frozen=True, eq=False)
class Partial:
    """One row's weighted sum of some of the values, in a few columns, with its softmax's state."""

    values: Value
    top: Value
    total: Value

    @staticmethod
    def merged(parts: Sequence[Partial]) -> Partial:
        if len(parts) == 1:
            return parts[0]
        top = reduce(larger, (part.top for part in parts))
        values, total = zeros(f32, parts[0].values.lanes), zeros(f32)
        for part, weight in zip(parts, softmax_exp2(join(part.top for part in parts) - top)):
            values, total = fma(part.values, weight, values), fma(part.total, weight, total)
        return Partial(values, top, total)

    def with_logit(self, logit: Value) -> Partial:
        return Partial.merged([self, Partial(zeros(f32, self.values.lanes), logit, constant(1, f32))])

    def normalised(self) -> Value:
        """A row that sees no key is zero."""
        return select(self.total == 0, 0.0, self.values * (1 / self.total))


@dataclass(frozen=True)
class Partials:
    """Partial results in memory. Each is `size` values, and then its top and total."""

    size: int

    @property
    def pitch(self) -> int:
        return -(-self.size // 4) * 4 + 4

    def store_state(self, record: Pointer, top: Value, total: Value) -> None:
        (record + self.pitch - 4).store(join([top, total]))

    def load(self, record: Pointer, column: Index, lanes: int) -> Partial:
        return Partial((record + column).load(lanes), *(record + self.pitch - 4).load(2))


@dataclass(frozen=True)
class Splits(Partials):
    """The partial results of each split of the keys. Calling it at a cursor merges them, in a fixed order."""

    memory: str
    count: str
    #: How many are loaded at once.
    together: int = 8

    def record(self, row: Index, split: Index) -> Pointer:
        return pointer(self.memory, f32) + (row * parameter(self.count) + split) * self.pitch

    def write(self, row: Index, split: Index, column: Index, partial: Partial) -> None:
        (self.record(row, split) + column).store(partial.values)
        with when(column == 0):
            self.store_state(self.record(row, split), partial.top, partial.total)

    def __call__(self, number: int, at: Cursor) -> Value:
        count, together = parameter(self.count), self.together
        state = [variable(zeros(f32, at.lanes)), variable(FLOOR), variable(0.0)]
        for first in loop(0, count, together):
            parts = [Partial(*(cell.get() for cell in state))]
            for split in (first + offset for offset in range(together)):
                part = self.load(self.record(at.row, smaller(split, count - 1)), at.column, at.lanes)
                parts.append(Partial(part.values, select(split < count, part.top, -math.inf), part.total))
            merged = Partial.merged(parts)
            for cell, value in zip(state, (merged.values, merged.top, merged.total)):
                cell.set(value)
        return Partial(*(cell.get() for cell in state)).normalised()
