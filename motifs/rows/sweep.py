"""A team of threads working along one row: the loop that reductions and activation quantisers share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.graph import Apply, Cursor, Operand, Reduce, Term, grain_of, walk
from treadle.lang import (
    DType,
    Index,
    Value,
    across_threads,
    as_value,
    constant,
    f32,
    fold,
    i32,
    join,
    loop,
    select,
    smaller,
    target,
    thread_index,
    variable,
    when,
)
from treadle.lang.threads import Combine

#: A GPU thread keeps up to this many of a row's values in registers from one pass to the next.
_HELD = 32


@dataclass
class Run:
    """One thread's neighbouring columns. A piece past the row's end reads the last one, and is marked absent."""

    column: Index
    pieces: list[tuple[Cursor, Value | bool]]

    def gather(self, read: Callable[[Cursor], Value], fill: float = 0.0, dtype: DType = f32) -> Value:
        """The values of the whole run, with `fill` past the row's end."""
        values = [constant([fill] * at.lanes, dtype) for at, _ in self.pieces]
        for place, (at, exists) in enumerate(self.pieces):
            if exists is not False:
                values[place] = select(exists, as_value(read(at)).to(dtype), values[place])
        return join(values)

    def write(self, sinks: Sequence[Term], allowed: Value | bool = True) -> None:
        for at, exists in self.pieces:
            if exists is not False:
                with when(exists & allowed):
                    at.moved(seen=dict(at.seen)).run(sinks)


class Sweep:
    """Each thread of a `team` takes `run` neighbouring columns a round. Every thread of the block must take part.

    The width may be a run-time value. Such a row is read afresh in each pass.
    """

    def __init__(self, start: Cursor, terms: Iterable[Term], width: Any, team: int, run: int) -> None:
        self.start, self.terms, self.width, self.team, self.run = start, list(terms), width, team, run
        self.member: Index = thread_index() % team if team > 1 else 0
        self.lanes = grain_of(self.terms, run if target().is_gpu else min(run, target().lanes))
        self._is_fixed = isinstance(width, int)
        self._holding = target().is_gpu and self._is_fixed and -(-width // (team * run)) * run <= _HELD
        self._held: dict[int, Run] = {}

    def _run(self, first: Index, whole: bool) -> Run:
        column = first + self.member * self.run
        lanes = self.lanes if whole else math.gcd(self.lanes, self.width if self._is_fixed else 1)
        pieces: list[tuple[Cursor, Value | bool]] = []
        for offset in range(0, self.run, lanes):
            place = column + offset
            exists = whole or place < self.width
            clamped = place if exists is True else smaller(as_value(place), self.width - lanes)
            pieces.append((self.start.moved(column=clamped, lanes=lanes), exists))
        return Run(column, pieces)

    def runs(self, padded: int = 0) -> Iterator[Run]:
        """This thread's runs, over the row and on to `padded` columns. The last round may pass even those."""
        stride = self.team * self.run
        whole, holding = self.width // stride, self._holding
        if not holding:
            for first in loop(0, whole * stride, stride):
                yield self._run(first, True)
        if not self._is_fixed:
            with when(whole * stride < self.width):
                yield self._run(whole * stride, False)
            return
        for index in range(0 if holding else whole, -(-max(padded, self.width) // stride)):
            if index not in self._held or not holding:
                self._held[index] = self._run(index * stride, index < whole)
            yield self._held[index]

    def reduce(self, part: Callable[[Cursor], Value], combine: Combine, identity: float, dtype: DType = f32) -> Value:
        partial = variable(constant([identity] * self.run, dtype))
        for run in self.runs():
            partial.set(combine(partial.get(), run.gather(part, identity, dtype)))
        return across_threads(fold(partial.get(), combine), combine, self.team)

    def finish_reductions(self) -> None:
        """Makes a pass for each reduction among the terms, after which cursors know its total."""
        self._hold_operands()
        for term in walk(self.terms):
            if isinstance(term, Apply) and isinstance(hook := term.hook, Reduce):
                if hook.shortcut:
                    total = hook.shortcut(self, *term.inputs)
                else:
                    total = self.reduce(
                        lambda at: hook.part.value(at, *term.inputs), hook.combine, hook.identity, term.dtype
                    )
                self.start.totals[id(term)] = total

    def _hold_operands(self) -> None:
        """Issues every load of a held row at once, so that later passes wait for none."""
        if self._holding:
            for run in self.runs():
                for at in (at for at, exists in run.pieces if exists is not False):
                    at.load_operands(self.terms)


def prefetch_row(terms: Iterable[Term], row: Index, width: Index, team: int) -> None:
    """A team asks the cache for what the terms read along a row, such as a gain that no earlier launch touched."""
    for term in walk(terms):
        if isinstance(term, Operand) and term.columns == ((0, 1),):
            per_line = 128 // term.dtype.size
            for column in loop(
                thread_index() % team * per_line, smaller(as_value(width), 8192).to(i32), team * per_line
            ):
                term.address(row, column).prefetch()


def operands_read(sinks: Iterable[Term]) -> list[Operand]:
    terms = walk(source for sink in sinks for source in sink.inputs[1:])
    return [term for term in terms if isinstance(term, Operand)]


def read_along_rows(sinks: Iterable[Term]) -> list[Operand]:
    return [term for term in operands_read(sinks) if term.columns == ((0, 1),)]
