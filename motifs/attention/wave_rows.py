"""The softmax of a wave's 16 rows, on scores as the matrix unit lays them out."""

from __future__ import annotations

from treadle.lang import (
    Index,
    Pointer,
    Value,
    across_lanes,
    f32,
    fold,
    join,
    lane_index,
    larger,
    target,
    variable,
    when,
    zeros,
)
from treadle.motifs.attention.products import WaveProducts
from treadle.motifs.attention.scene import Work
from treadle.motifs.attention.softmax import OnlineSoftmax, Partials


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
        self.factors = [factors[first_row + self.row + row] * work.factor for row in self.rows]
        self.softmaxes = [OnlineSoftmax() for _ in self.rows]
        self.weights, self.sums = variable(zeros(f32, len(scores))), variable(zeros(f32, len(self.sum_places)))

    def weigh(self, scores: Value, first: Value) -> Value:
        """Makes `weights` of the scores of the keys from `first`. Returns what the sums must be multiplied by."""
        work, places = (
            self.work,
            [([query] * len(self.offsets), first + self.column, self.offsets) for query in self.queries],
        )
        logits = [
            variable(work.logits(scores[pick] * factor, *place))
            for pick, factor, place in zip(self.picks, self.factors, places)
        ]
        with when(work.is_on_an_edge(first, self.keys)):
            for own, place in zip(logits, places):
                own.set(work.bounded(own, *place))
        largest = across_lanes(join(fold(own.get(), larger) for own in logits), larger, self.sharing, self.apart)
        shrinks = join(softmax.advance(own) for softmax, own in zip(self.softmaxes, largest))
        by_row = [lane for pick in self.picks for lane in pick]
        weights = join(softmax.weights(own, fold) for softmax, own in zip(self.softmaxes, logits))
        self.weights.set(weights[[by_row.index(lane) for lane in range(len(by_row))]])
        return shrinks[[self.rows.index(row) for row, _ in self.sum_places]]

    def store(self, partials: Partials, records: Pointer) -> None:
        record = records + self.row * partials.pitch
        for (row, column), value in zip(self.sum_places, self.sums.get()):
            (record + self.column)[row * partials.pitch + column] = value
        for row, softmax in zip(self.rows, self.softmaxes):
            total = across_lanes(softmax.total.get(), lanes=self.sharing, stride=self.apart)
            with when(lane_index() // self.apart % self.sharing == 0):
                partials.store_state(record + row * partials.pitch, softmax.top.get(), total)
