"""Attention on a GPU, without matrix units: threads run along the head, and each key is read once for all rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from treadle.lang import (
    Value,
    across_lanes,
    barrier,
    f32,
    fma,
    fold,
    join,
    larger,
    loop,
    select,
    shared,
    smaller,
    target,
    thread_index,
    variable,
    when,
    zeros,
)
from treadle.motifs.attention.scene import Scene, begin
from treadle.motifs.attention.softmax import OnlineSoftmax, Partials


@dataclass(frozen=True)
class VectorAttention:
    """A *team* of threads covers a head, and takes `keys` keys a step. Teams merge at the end."""

    scene: Scene
    rows: int
    keys: int
    threads: int
    name, residency = "attend_vector", 1

    def body(self) -> None:
        scene, keys = self.scene, self.keys
        lanes = math.gcd(scene.size, 8)
        team = min(1 << (scene.size // lanes - 1).bit_length(), target().wave)
        teams, my_team = self.threads // team, thread_index() // team
        starts = [
            thread_index() % team * lanes + first if team > 1 else first for first in range(0, scene.size, team * lanes)
        ]
        whole = scene.size % (team * lanes) == 0
        columns = starts if whole else [smaller(start, scene.size - lanes) for start in starts]

        work = begin(scene, self.rows, teams * keys, 256)
        queries = [work.query(row) for row in range(self.rows)]
        q = [
            [
                select(whole or start < scene.size, work.q(query, column, lanes), 0.0)
                for start, column in zip(starts, columns)
            ]
            for query in queries
        ]
        softmaxes = [OnlineSoftmax(1, keys) for _ in queries]
        sums = [[variable(zeros(f32, lanes)) for _ in columns] for _ in queries]
        for step in loop(work.steps):
            first = work.low + (step * teams + my_team) * keys
            products: list[list[Value]] = [[] for _ in queries]
            for key in range(keys):
                totals = [zeros(f32, lanes) for _ in queries]
                for piece, column in enumerate(columns):
                    k = work.cached(scene.k, first + key, column, lanes)
                    totals = [fma(own[piece], k, total) for own, total in zip(q, totals)]
                for row, total in zip(products, totals):
                    row.append(total)
            weights, shrinks = [], []
            for query, softmax, row in zip(queries, softmaxes, products):
                where = [query] * keys, first, range(keys)
                logits = work.bounded(
                    work.logits(across_lanes(join(map(fold, row)), lanes=team) * work.factor, *where), *where
                )
                shrinks.append(softmax.advance(fold(logits, larger)))
                weights.append(list(softmax.weights(logits)))
            for piece, column in enumerate(columns):
                totals = [own[piece] * shrink for own, shrink in zip(sums, shrinks)]
                for key in range(keys):
                    v = work.cached(scene.v, first + key, column, lanes)
                    totals = [fma(v, own[key], total) for own, total in zip(weights, totals)]
                for own, total in zip(sums, totals):
                    own[piece].set(total)

        partials = Partials(scene.size)
        memory = shared(f32, teams * self.rows * partials.pitch)
        for place, softmax in enumerate(softmaxes):
            record = memory + (my_team * self.rows + place) * partials.pitch
            for start, total in zip(starts, sums[place]):
                with when(whole or start < scene.size):
                    (record + start).store(total)
            with when(thread_index() % team == 0):
                partials.store_state(record, softmax.top.get(), fold(softmax.total.get()))
        barrier()
        work.deliver_merged(partials, memory, teams, self.rows, 0, thread_index(), self.threads)
