"""Routing for a mixture of experts: each row's k largest logits, and their softmax weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import InputError
from treadle.graph import Core, Cursor, Group, Lowering, Node, Size, Tensor, Term, apply, product
from treadle.lang import (
    Pointer,
    across_threads,
    await_predecessor,
    barrier,
    block_index,
    exp,
    f32,
    fold,
    i32,
    i64,
    larger,
    loop,
    pointer,
    shared,
    thread_index,
    variable,
    when,
    zeros,
)
from treadle.motifs.checks import count, flag, float_tensor
from treadle.motifs.choosing.order import index_in, ranked
from treadle.motifs.rows.core import team_for

MOST_COLUMNS = 4096


@dataclass(frozen=True)
class Rank:
    """A block takes a row."""

    logits: Term
    output: str
    columns: int
    k: int
    normalise: bool
    threads: int
    name, residency = "top_k", 1

    def body(self) -> None:
        await_predecessor()
        me, padded, top = thread_index(), -(-self.columns // 8) * 8, variable(-math.inf)
        ranks, logits, chosen = shared(i64, padded), shared(f32, self.columns), shared(i32, self.k)
        for column in loop(me, padded, self.threads):
            ranks[column] = -(2**63)
            with when(column < self.columns):
                logits[column] = logit = Cursor(block_index(), column, 1)[self.logits]
                ranks[column] = ranked(logit, column)
                top.set(larger(top, logit))
        barrier()
        largest, total = across_threads(top.get(), larger), variable(0.0)
        (self.by_passes if self.threads == 1 else self.by_counting)(ranks, padded, chosen)
        barrier()
        for place in loop(me, self.k if self.normalise else self.columns, self.threads):
            total += exp(logits[chosen[place] if self.normalise else place] - largest)
        whole, row = across_threads(total.get()), pointer(self.output, f32) + block_index().to(i64) * (2 * self.k)
        for place in loop(me, self.k, self.threads):
            row[place] = exp(logits[chosen[place]] - largest) / whole
            row.cast(i32)[self.k + place] = chosen[place]

    def by_counting(self, ranks: Pointer, padded: int, chosen: Pointer) -> None:
        """Each column counts those that beat it, which is its place in the result."""
        for column in loop(thread_index(), self.columns, self.threads):
            ahead = variable(zeros(i32, 8))
            for first in loop(0, padded, 8):
                ahead += ((ranks + first).load(8) > ranks[column]).to(i32)
            with when((place := fold(ahead.get())) < self.k):
                chosen[place] = column

    def by_passes(self, ranks: Pointer, padded: int, chosen: Pointer) -> None:
        """One thread does less work by finding the best that is left, k times."""
        for place in loop(self.k):
            best = variable(ranks.load(8))
            for first in loop(8, padded, 8):
                best.set(larger(best, (ranks + first).load(8)))
            chosen[place] = column = index_in(fold(best.get(), larger))
            ranks[column] = -(2**63)


@dataclass(frozen=True)
class TopK(Core):
    """Its result is [..., 2, k]: the weights, and then the bits of the indices."""

    k: int
    normalise: bool

    def row_width(self, node: Node) -> Size:
        return -1  # No hook can finish it.

    def lower(self, group: Group, plan: Lowering) -> None:
        (node,), arguments, target = group.cores, plan.arguments(group), plan.target
        logits, columns = node.inputs[0], int(node.inputs[0].shape[-1])
        threads = max(team_for(target, columns, 1), target.wave)
        output = arguments.address(Tensor.of(node.output))
        schedule = Rank(arguments.term(logits, columns), output, columns, self.k, self.normalise, threads)
        arguments.launch(schedule, product(logits.shape[:-1]), "top_k")


def choose_top(logits: Any, k: int, normalise: bool) -> tuple[Tensor, Tensor]:
    logits, k = float_tensor(logits, "logits"), int(count(k, "k"))
    if not k <= int(logits.shape[-1]) <= MOST_COLUMNS:
        raise InputError(f"logits is {logits}; its last axis must be from k={k} to {MOST_COLUMNS}")
    both = apply(TopK(k, flag(normalise, "normalise")), [logits], (*logits.shape[:-1], 2, k), f32)
    return both[..., 0, :], replace(both[..., 1, :], read_as=i32)
