"""One row of a tensor, as the body of a kernel sees it. A fault in here is reported at the line of that body."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.graph.terms import Cursor, Term, working_type
from treadle.lang import DType, Index, Number, Value, as_value, block_index, block_threads, loop, thread_index
from treadle.lang.tracing import mistake


class Run(NamedTuple):
    """Neighbouring columns, which are read and written as one vector."""

    column: Value
    lanes: int


@dataclass
class Row:
    """The block's own row. An index is a column, or one of `runs()`."""

    width: int
    dtype: DType
    #: The length of a whole run.
    lanes: int

    def columns(self) -> Iterator[Value]:
        """This thread's share of the columns, as a run-time loop."""
        return loop(thread_index(), self.width, block_threads())

    def runs(self) -> Iterator[Run]:
        """The same in vectors. The loop's body is traced again for the columns left over, with one lane."""
        whole = self.width - self.width % self.lanes
        for start, stop, lanes in ((0, whole, self.lanes), (whole, self.width, 1)):
            for column in loop(start + thread_index() * lanes, stop, block_threads() * lanes) if start < stop else ():
                yield Run(column, lanes)

    def cursor(self, index: Index | Run) -> Cursor:
        if isinstance(index, Run):
            return Cursor(block_index(), *index)
        if isinstance(index, int) and not 0 <= index < self.width:
            raise mistake(f"column {index} is outside 0 to {self.width - 1}")
        if not isinstance(index, int) and (not isinstance(index, Value) or index.dtype.is_float or index.lanes != 1):
            raise mistake("a row's index is one whole number, or one of its runs()")
        return Cursor(block_index(), index, 1)

    def __iter__(self) -> Iterator[Value]:
        raise mistake("loop over a row's columns() or runs(), not over the row")


@dataclass
class InputRow(Row):
    term: Term

    def __getitem__(self, index: Index | Run) -> Value:
        return self.cursor(index)[self.term]

    def __setitem__(self, index: Index | Run, number: Number) -> None:
        raise mistake("an input cannot be written: the result is the kernel's first parameter")


@dataclass
class ResultRow(Row):
    """Writing it runs the epilogue that was fused into the kernel, so the row itself may never reach memory."""

    sinks: tuple[Term, ...]
    is_written: bool = field(default=False, init=False)

    def __getitem__(self, index: Index | Run) -> Value:
        raise mistake("the result cannot be read back: keep what you need in a variable or in shared memory")

    def __setitem__(self, index: Index | Run, number: Number) -> None:
        at, working = self.cursor(index), working_type(self.dtype)
        value = as_value(number, working).to(self.dtype).to(working)
        if value.lanes not in (1, at.lanes):
            raise mistake(f"a vector of {value.lanes} cannot be written to a place for {at.lanes}")
        at.moved(results=lambda *_: value.spread(at.lanes)).run(self.sinks)
        self.is_written = True
