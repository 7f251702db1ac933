"""The softmax of a wave's 16 rows, on scores as the matrix unit lays them out."""

from __future__ import annotations

from treadle.lang import (
    Index,
    Number,
    Pointer,
    Value,
    across_lanes,
    f32,
    fold,
    join,
    lane_index,
    larger,
    smaller,
    target,
    variable,
    when,
    zeros,
)
from treadle.motifs.attention.products import WaveProducts
from treadle.motifs.attention.scene import Work
from treadle.motifs.attention.softmax import OnlineSoftmax, Partials

#: Weights may reach 2^8, which f16 holds well, before the sums are rescaled.
_SLACK = 8


class WaveRows:
    """A lane holds some columns of a few rows, which it shares with `sharing` lanes that are `apart`."""

    def __init__(self, work: Work, products: WaveProducts, first_row: Index, factors: Pointer) -> None:
        self.work, self.keys, matrix = work, products.keys, products.matrix
        self.row, self.column = matrix.c(lane_index(), 0)
        scores, self.sum_places = products.places(products.keys), products.places(products.size)
        self.rows = sorted({row for row, _ in scores})
        self.sharing = products.keys * len(self.rows) // len(scores)
        self.apart = next(lane for lane in range(1, target().wave) if matrix.c(lane, 0)[0] == 0)
        #: For each row, which lanes of the scores are its own; and the keys that they stand for.
        self.picks = [[lane for lane, (row, _) in enumerate(scores) if row == own] for own in self.rows]
        self.offsets = [scores[lane][1] for lane in self.picks[0]]
        self.queries = [work.query(first_row + self.row + row) for row in self.rows]
        self.factors = [factors[self.row + row] * work.factor for row in self.rows]
        self.softmaxes = [OnlineSoftmax() for _ in self.rows]
        self.weights, self.sums = variable(zeros(f32, len(scores))), variable(zeros(f32, len(self.sum_places)))

    def weigh(self, scores: Value, first: Value) -> Value:
        """Makes `weights` of the scores of the keys from `first`. Returns what each row's sums must shrink by."""
        work, scene = self.work, self.work.scene
        places = [([query] * len(self.offsets), first + self.column, self.offsets) for query in self.queries]
        rows, factors = [scores[pick] for pick in self.picks], list[Number](self.factors)
        # Without these, the factor rides in the exponent's multiply-add.
        if scene.mask or scene.softcap or scene.scale <= 0:
            rows, factors = (
                [work.logits(row * f, *place) for row, f, place in zip(rows, factors, places)],
                [1] * len(rows),
            )
        logits = [variable(row) for row in rows]
        with when(work.is_on_an_edge(first, self.keys)):
            for own, place in zip(logits, places):
                own.set(work.bounded(own, *place))
        tops = join(fold(own.get(), larger) * factor for own, factor in zip(logits, factors))
        largest = across_lanes(tops, larger, self.sharing, self.apart)
        shrinks = join(softmax.advance(own, _SLACK) for softmax, own in zip(self.softmaxes, largest))
        by_row = [lane for pick in self.picks for lane in pick]
        weights = join(
            softmax.weights(own, fold, factor) for softmax, own, factor in zip(self.softmaxes, logits, factors)
        )
        self.weights.set(weights[[by_row.index(lane) for lane in range(len(by_row))]])
        return shrinks

    def shrink(self, shrinks: Value) -> None:
        with when(fold(shrinks, smaller) < 1):
            self.sums *= shrinks[[self.rows.index(row) for row, _ in self.sum_places]]

    def store(self, partials: Partials, records: Pointer) -> None:
        record = records + self.row * partials.pitch
        for (row, column), value in zip(self.sum_places, self.sums.get()):
            (record + self.column)[row * partials.pitch + column] = value
        for row, softmax in zip(self.rows, self.softmaxes):
            total = across_lanes(softmax.total.get(), lanes=self.sharing, stride=self.apart)
            with when(lane_index() // self.apart % self.sharing == 0):
                partials.store_state(record + row * partials.pitch, softmax.top.get(), total)
