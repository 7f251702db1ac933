"""The cores for groups of hooks alone: a map over any shape, and whole rows for those that reduce."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from treadle.graph import Cursor, Dimension, Operand, Term, dimension, walk
from treadle.lang import (
    DType,
    Index,
    Value,
    as_value,
    await_predecessor,
    block_index,
    borrowed_shared,
    i32,
    i64,
    loop,
    otherwise,
    parameter,
    release_successor,
    smaller,
    target,
    thread_index,
    u32,
    when,
)
from treadle.lang.types import UNSIGNED
from treadle.motifs.rows.repeats import laid_out
from treadle.motifs.rows.sweep import Sweep, prefetch_row, read_along_rows

#: The blocks on each multiprocessor that may start while the launch before runs.
_EARLY_BLOCKS = 8
#: The columns that one of a CPU task's streams takes at its turn.
_PIECE = 128


def _is_shared(term: Operand) -> bool:
    """Many rows read the same values, as with a gain."""
    return any(step == 0 for _, step in term.rows)


class RowKernel:
    """Its work is a function of a block's number, so that several can share a launch."""

    residency = 1

    def work(self, block: Value) -> None:
        raise NotImplementedError

    def anticipate(self, block: Value) -> None:
        """Asks the cache for what the block will read."""

    def body(self) -> None:
        if target().has("await_predecessor"):
            release_successor()
            with when(block_index() < _EARLY_BLOCKS * target().processors):
                self.anticipate(block_index())
        await_predecessor()
        self.work(block_index())


@dataclass(frozen=True)
class MapRows(RowKernel):
    """For a CPU. A task takes `height` rows by `chunk` columns."""

    sinks: tuple[Term, ...]
    rows: str
    height: str
    width: Dimension
    chunk: int
    lanes: int
    #: Supplies the results of a core whose last step this is.
    results: Callable[[int, Cursor], Value] | None
    repeating: tuple[Operand, ...] = ()
    #: The parts of a task that it works through together. A core reads memory faster from several places.
    streams: int = 1
    name, threads = "map", 1

    def repeating_in_sinks(self) -> list[Operand]:
        return [term for term in walk(self.sinks) if isinstance(term, Operand) and term in self.repeating]

    def work(self, block: Value) -> None:
        width, height, lanes = dimension(self.width), parameter(self.height), self.lanes
        chunks = as_value((width + self.chunk - 1) // self.chunk).to(u32)
        band, first = (block // chunks).to(i64) * height, (block.to(u32) % chunks).to(i64) * self.chunk
        rows = band, smaller(band + height, parameter(self.rows))
        for row, start, stop in self.pieces(*rows, first, smaller(first + self.chunk, width)):
            whole = stop - stop % lanes
            with borrowed_shared():  # Maps that share a launch share this scratch too.
                laid = {id(t): laid_out(t, row, start, stop, self.chunk, lanes) for t in self.repeating_in_sinks()}
                for column in loop(start, whole, lanes):
                    seen = {key: take() for key, take in laid.items()}
                    Cursor(row, column, lanes, self.results, seen=seen).run(self.sinks)
            if lanes > 1 and (isinstance(self.width, str) or self.width % lanes):
                for column in loop(whole, stop):
                    Cursor(row, column, 1, self.results).run(self.sinks)

    def pieces(self, top: Value, bottom: Value, left: Value, right: Value) -> Iterator[tuple[Value, Value, Value]]:
        """The task's rows, each with a range of columns. With several streams, they take turns at short pieces."""
        if self.streams == 1:
            yield from ((row, left, right) for row in loop(top, bottom))
            return
        across = ((right - left + _PIECE - 1) // _PIECE).to(u32)
        count = (bottom - top).to(u32) * across
        each = (count + self.streams - 1) // self.streams
        for turn in loop(each):
            for piece in loop(turn, count, each):
                start = left + (piece % across).to(i64) * _PIECE
                yield top + (piece // across).to(i64), start, smaller(start + _PIECE, right)


@dataclass(frozen=True)
class Runs:
    """Runs of `lanes` columns, numbered through all the rows: `per_row` in each, from column `first`."""

    lanes: int
    count: str
    #: None if there is only one row.
    per_row: Dimension | None
    first: Dimension


@dataclass(frozen=True)
class MapRuns(RowKernel):
    """For a GPU. Threads take runs in order and pay no heed to where rows end, so no width leaves any idle.

    In the first `deep` blocks a thread loads `depth` runs before it writes any. In the others it takes one.
    """

    sinks: tuple[Term, ...]
    runs: Runs
    #: The single columns at the end of each row, if the width leaves any.
    leftovers: Runs | None
    deep: str
    depth: int
    #: i32 wherever that can count the elements, since its division is several times cheaper.
    index: DType
    threads: int
    results: Callable[[int, Cursor], Value] | None
    name = "map"

    def size(self, size: Dimension) -> Value:
        return as_value(dimension(size)).to(UNSIGNED[self.index.bits])

    def cursor(self, runs: Runs, number: Value) -> Cursor:
        row: Index = 0
        if runs.per_row is not None:
            whole = number // self.size(runs.per_row)
            row, number = whole.to(self.index), number - whole * self.size(runs.per_row)
        return Cursor(row, (number * runs.lanes + self.size(runs.first)).to(self.index), runs.lanes, self.results)

    def take_one(self, runs: Runs, number: Value) -> None:
        with when(number < self.size(runs.count)):
            self.cursor(runs, number).run(self.sinks)

    def place(self, block: Value) -> tuple[Value, Value, Value]:
        """Whether the block is deep, this thread's number in the launch, and its first run."""
        block, deep = block.to(UNSIGNED[self.index.bits]), self.size(self.deep)
        own = block * self.threads + thread_index()
        return block < deep, own, own + smaller(block, deep) * (self.threads * (self.depth - 1))

    def anticipate(self, block: Value) -> None:
        is_deep, _, first = self.place(block)
        for term in read_along_rows(self.sinks):
            # Requests for one line queue up, so only the first block asks for what rows share.
            is_mine = self.runs.per_row is None or not _is_shared(term) or block == 0
            with when((thread_index() % max(128 // (self.runs.lanes * term.dtype.size), 1) == 0) & is_mine):
                for turn in range(self.depth):
                    with when(is_deep if turn else first < self.size(self.runs.count)):
                        at = self.cursor(self.runs, first + turn * self.threads)
                        term.address(at.row, at.column).prefetch()

    def work(self, block: Value) -> None:
        is_deep, own, first = self.place(block)
        if self.depth == 1:
            self.take_one(self.runs, first)
        else:
            with when(is_deep):
                cursors = [self.cursor(self.runs, first + turn * self.threads) for turn in range(self.depth)]
                for at in cursors:
                    at.load_operands(self.sinks)
                for at in cursors:
                    at.run(self.sinks)
            with otherwise():
                self.take_one(self.runs, first)
        if self.leftovers is not None:
            self.take_one(self.leftovers, own)


@dataclass(frozen=True)
class SideBySide(RowKernel):
    """Two kernels that do not depend on each other, as one. The second has the blocks from `boundary` on."""

    first: RowKernel
    second: RowKernel
    boundary: str
    threads: int
    name = "rows"

    def parts(self, block: Value) -> Iterator[tuple[RowKernel, Value]]:
        boundary = parameter(self.boundary).to(i32)
        with when(block < boundary):
            yield self.first, block
        with otherwise():
            yield self.second, block - boundary

    def anticipate(self, block: Value) -> None:
        for part, own in self.parts(block):
            part.anticipate(own)

    def work(self, block: Value) -> None:
        for part, own in self.parts(block):
            part.work(own)


@dataclass(frozen=True)
class ReduceRows(RowKernel):
    """A team of threads holds a row, makes a pass for each reduction, and then one to write."""

    sinks: tuple[Term, ...]
    #: Those that write one value a row.
    row_sinks: tuple[Term, ...]
    rows: str
    height: str
    width: Dimension
    team: int
    threads: int
    name = "reduce"

    def anticipate(self, block: Value) -> None:
        row = block.to(i64) * parameter(self.height) + thread_index() // self.team
        for term in read_along_rows(self.sinks + self.row_sinks):
            with when(row < (1 if _is_shared(term) else parameter(self.rows))):
                prefetch_row([term], row, dimension(self.width), self.team)

    def work(self, block: Value) -> None:
        rows, height = parameter(self.rows), parameter(self.height)
        band = block.to(i64) * height
        for first in loop(band, smaller(band + height, rows), self.threads // self.team):
            row = first + thread_index() // self.team
            start = Cursor(smaller(row, rows - 1), 0, 1)
            sweep = Sweep(start, self.sinks + self.row_sinks, dimension(self.width), self.team, reduction_run())
            sweep.finish_reductions()
            for run in sweep.runs() if self.sinks else ():
                run.write(self.sinks, row < rows)
            with when((row < rows) & (sweep.member == 0)):
                start.run(self.row_sinks)


def reduction_run() -> int:
    """A GPU thread loads 16 bytes of f16. A CPU needs four vectors in flight to hide the latency of an add."""
    return 8 if target().is_gpu else 4 * target().lanes
