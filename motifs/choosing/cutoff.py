"""The smallest logit that top-k and top-p keep, found digit by digit without sorting.

Counts and probabilities are summed as integers, so the order in which threads arrive changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from treadle.graph import Core, Cursor, Group, Lowering, Term, product
from treadle.lang import (
    Pointer,
    Value,
    across_threads,
    await_predecessor,
    barrier,
    block_index,
    exp,
    f32,
    f64,
    i32,
    i64,
    larger,
    loop,
    select,
    shared,
    thread_index,
    u32,
    variable,
    when,
    zeros,
)
from treadle.motifs.choosing.order import ordinal
from treadle.motifs.rows.sweep import Sweep

_DIGITS = (11, 11, 10)
_BINS = 1 << max(_DIGITS)
#: The probability of the likeliest column, as an integer.
_ONE = 2.0**38


def _key(logit: Value) -> Value:
    return (ordinal(logit) ^ -(2**31)).view(u32)


@dataclass(frozen=True)
class FindCutoff:
    logits: Term
    #: For each row; a k of 0 and a p of 1 keep everything.
    temperature: Term
    top_k: Term
    top_p: Term
    sinks: tuple[Term, ...]
    columns: int
    threads: int
    name, residency = "cutoff", 1

    def body(self) -> None:
        await_predecessor()
        row, bins, found = Cursor(block_index(), 0, 1), shared(i64, _BINS + self.threads), shared(i64, 2)
        k, p, cutoff = row[self.top_k].to(i64), row[self.top_p], variable(zeros(u32))
        with when((k > 0) & (k < self.columns)):
            sweep = self.sweep()
            cutoff.set(
                self.search(sweep, bins, found, zeros(u32), lambda logits: zeros(i64, logits.lanes) + 1, lambda _: k)
            )
        with when(p < 1):
            sweep = self.sweep()
            top, coldness = (
                sweep.reduce(lambda at: at[self.logits], larger, -math.inf),
                1 / larger(row[self.temperature], 1e-30),
            )

            def mass(logits: Value) -> Value:
                return select(logits == top, _ONE, larger(exp((logits - top) * coldness) * _ONE, 0.0)).to(i64)

            cutoff.set(
                self.search(
                    sweep, bins, found, cutoff.get(), mass, lambda whole: larger((whole.to(f64) * p).to(i64), 1)
                )
            )
        bits = cutoff.view(i32) ^ -(2**31)
        with when(thread_index() == 0):
            value = select(cutoff == 0, -math.inf, (bits ^ (bits >> 31 & 0x7FFFFFFF)).view(f32))
            Cursor(block_index(), 0, 1, lambda *_: value).run(self.sinks)

    def sweep(self) -> Sweep:
        """Each branch needs its own, because a sweep keeps the values that it has loaded."""
        return Sweep(Cursor(block_index(), 0, 1), [self.logits], self.columns, self.threads, 8)

    def search(
        self,
        sweep: Sweep,
        bins: Pointer,
        found: Pointer,
        floor: Value,
        weigh: Callable[[Value], Value],
        goal: Callable[[Value], Value],
    ) -> Value:
        """The largest key at and above which the columns weigh `goal(the weight of all from floor up)`."""
        me, each, prefix, left, wanted = thread_index(), _BINS // self.threads, zeros(u32), 32, zeros(i64)
        totals = bins + _BINS
        for digits in _DIGITS:
            for place in loop(me, _BINS, self.threads):
                bins[place] = 0
            barrier()
            for run in sweep.runs():
                logits = run.gather(lambda at: at[self.logits], math.nan)
                for key, logit in zip(_key(logits), logits):
                    with when((key >= larger(floor, 1)) & (left == 32 or key >> left == prefix)):
                        (bins + (key >> left - digits & (1 << digits) - 1)).atomic_add(weigh(logit))
            barrier()
            own = variable(zeros(i64))
            for place in loop(me * each, (me + 1) * each):
                own += bins[place]
            totals[me] = own
            wanted = goal(across_threads(own.get())) if left == 32 else wanted
            with when(me == 0):
                found.store(zeros(i64, 2))
            barrier()
            above = variable(zeros(i64))
            for other in loop(me + 1, self.threads):
                above += totals[other]
            for step in loop(each):
                place = (me + 1) * each - 1 - step
                with when((above < wanted) & (above + bins[place] >= wanted)):
                    found[0], found[1] = place, wanted - above
                above += bins[place]
            barrier()
            prefix, wanted, left = prefix << digits | found[0].to(u32), found[1], left - digits
            barrier()
        return prefix


@dataclass(frozen=True)
class Cutoff(Core):
    """Its inputs are logits [..., V], and the temperature, k and p of each row, [..., 1]."""

    def lower(self, group: Group, plan: Lowering) -> None:
        (node,), (finish,), arguments = group.cores, group.finishes, plan.arguments(group)
        logits, *settings = node.inputs
        columns, threads = int(logits.shape[-1]), 256 if plan.target.is_gpu else 1
        temperature, top_k, top_p = (arguments.term(setting, 1) for setting in settings)
        sinks = arguments.sinks(finish.nodes, 1)
        schedule = FindCutoff(arguments.term(logits, columns), temperature, top_k, top_p, sinks, columns, threads)
        arguments.launch(schedule, product(logits.shape[:-1]), "cutoff")
