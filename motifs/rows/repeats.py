"""Operands that repeat within short runs. A CPU task lays each out in its scratch, and then loads whole vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from treadle.graph import Cursor, Operand, dimension, same
from treadle.graph.terms import working_type
from treadle.lang import Value, as_value, i64, larger, loop, select, shared, smaller, u32, variable

#: The most elements in a run that is repeated.
LONGEST = 256


def is_repeating(axes: Sequence[tuple[Any, Any]]) -> bool:
    """Whether axes of (extent, stride) repeat each element, or else one short run."""
    if len(axes) < 2:
        return False
    return same(axes[-1][1], 0) or (len(axes) == 2 and same(axes[0][1], 0) and bool(axes[1][0] <= LONGEST))


def laid_out(term: Operand, row: Value, start: Value, stop: Value, most: int, lanes: int) -> Callable[[], Value]:
    """Gives the next vector each time, from column `start`. There are at most `most` columns before `stop`."""
    run, place = as_value(dimension(term.columns[-1][0])).to(i64), variable(start * 0)
    memory = shared(term.dtype, (most if term.step == 0 else LONGEST) + lanes).aligned(1)
    if term.step == 0:
        once, period = replace(term, columns=term.columns[:-1]), as_value(most, i64)
        for index in loop(start // run, (stop + run - 1) // run):
            values = once.stored(Cursor(row, index, 1)).spread(lanes)
            for column in loop(larger(index * run, start), smaller((index + 1) * run, stop), lanes):
                (memory + (column - start)).store(values)  # The next run overwrites what passes the end of this one.
    else:
        period = run
        for column in loop(run + lanes):
            memory[column] = term.stored(Cursor(row, column.to(u32) % run.to(u32), 1))
        place.set(start % run)
    step = as_value(lanes, i64) % period

    def take() -> Value:
        values = (memory + place).load(lanes).to(working_type(term.dtype))
        moved = place + step
        place.set(moved if term.step == 0 else select(moved < period, moved, moved - period))
        return values

    return take
