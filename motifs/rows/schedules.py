"""The cores for groups of hooks alone: a map over any shape, and whole rows for those that reduce."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from treadle.graph import Cursor, Dimension, Term, dimension, grain_of
from treadle.lang import (
    Value,
    as_value,
    await_predecessor,
    block_index,
    i64,
    loop,
    parameter,
    smaller,
    target,
    thread_index,
    u32,
    when,
)
from treadle.motifs.rows.sweep import Sweep


@dataclass(frozen=True)
class MapRows:
    """A block takes `height` rows by `chunk` columns, and each team of its threads takes a row at a time."""

    sinks: tuple[Term, ...]
    rows: str
    height: str
    width: Dimension
    chunk: int
    lanes: int
    team: int
    threads: int
    #: Supplies the results of a core whose last step this is.
    results: Callable[[int, Cursor], Value] | None = None
    name, residency = "map", 1

    def body(self) -> None:
        await_predecessor()
        width, height, lanes = dimension(self.width), parameter(self.height), grain_of(self.sinks, self.lanes)
        chunks = as_value((width + self.chunk - 1) // self.chunk).to(u32)
        band, start = (block_index() // chunks).to(i64) * height, (block_index().to(u32) % chunks).to(i64) * self.chunk
        stop, member = smaller(start + self.chunk, width), thread_index() % self.team
        whole = stop - stop % lanes
        for row in loop(
            band + thread_index() // self.team, smaller(band + height, parameter(self.rows)), self.threads // self.team
        ):
            for column in loop(start + member * lanes, whole, self.team * lanes):
                Cursor(row, column, lanes, self.results).run(self.sinks)
            if lanes > 1 and (isinstance(self.width, str) or self.width % lanes):
                for column in loop(whole + member, stop, self.team):
                    Cursor(row, column, 1, self.results).run(self.sinks)


@dataclass(frozen=True)
class ReduceRows:
    """A team of threads holds a row, makes a pass for each reduction, and then one to write."""

    sinks: tuple[Term, ...]
    #: Those that write one value a row.
    row_sinks: tuple[Term, ...]
    rows: str
    height: str
    width: int
    team: int
    threads: int
    name, residency = "reduce", 1

    def body(self) -> None:
        await_predecessor()
        rows, height = parameter(self.rows), parameter(self.height)
        band = block_index().to(i64) * height
        for first in loop(band, smaller(band + height, rows), self.threads // self.team):
            row = first + thread_index() // self.team
            start = Cursor(smaller(row, rows - 1), 0, 1)
            sweep = Sweep(start, self.sinks + self.row_sinks, self.width, self.team, reduction_run())
            sweep.finish_reductions()
            for run in sweep.runs() if self.sinks else ():
                run.write(self.sinks, row < rows)
            with when((row < rows) & (sweep.member == 0)):
                start.run(self.row_sinks)


def reduction_run() -> int:
    """A GPU thread loads 16 bytes of f16. A CPU needs four vectors in flight to hide the latency of an add."""
    return 8 if target().is_gpu else 4 * target().lanes
