"""How a CPU divides a map into tasks, and how those meet memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from treadle.graph import (
    Apply,
    Arguments,
    Cursor,
    Extent,
    Group,
    Operand,
    Store,
    Term,
    ceil_div,
    most,
    product,
    same,
    walk,
)
from treadle.lang import Target, Value
from treadle.motifs.rows.repeats import is_repeating
from treadle.motifs.rows.schedules import MapRows
from treadle.motifs.rows.sweep import operands_read

#: The elements in a task.
TASK = 1 << 14
#: The bytes of an output, and the elements of a map, that are too many for a CPU's caches.
_PAST_CACHES, _FROM_MEMORY = 16 << 20, 4 << 20


def _repeating(arguments: Arguments, terms: list[Term], lanes: int) -> tuple[Operand, ...]:
    """No more than a few, since each takes some scratch."""

    def axes(term: Operand) -> list[tuple[Extent, ...]]:
        return [tuple(arguments.values.get(str(size), size) for size in axis) for axis in term.columns]

    narrow = (term for term in terms if isinstance(term, Operand) and term.grain < lanes)
    return tuple(term for term in narrow if is_repeating(axes(term)))[:8]


def cpu_map(
    arguments: Arguments, sinks: tuple[Term, ...], rows: Extent, width: Extent,
    results: Callable[[int, Cursor], Value] | None, grain: int, is_plain: bool,
) -> tuple[MapRows, Extent]:  # fmt: skip
    """The schedule and its blocks. A plain map reads every operand only at the place that it writes."""
    target, terms = arguments.plan.target, list(walk(sinks))
    repeating = _repeating(arguments, terms, target.lanes) if is_plain else ()
    reads_much = any(all(step != 0 for _, step in (*term.rows, *term.columns)) for term in operands_read(sinks))
    # An odd number, since streams a power of two apart compete for the same sets of the cache.
    streams = 3 if is_plain and reads_much and not repeating and rows * width >= _FROM_MEMORY else 1
    chunk = TASK // 2 if repeating else TASK * (8 if streams > 1 else 1)
    height = ceil_div(chunk, most(width, 1))
    sizes = arguments.variable(rows), arguments.variable(height), arguments.size(width)
    narrow = all(term.dtype.bits <= 16 for term in terms if isinstance(term, Operand))
    lanes = min(target.lanes * (2 if is_plain and (narrow or same(rows, 1)) else 1), grain)
    schedule = MapRows(sinks, *sizes, chunk, lanes, results, repeating, streams)
    return schedule, ceil_div(rows, height) * ceil_div(width, chunk)


def streaming(sinks: tuple[Term, ...], group: Group, target: Target, width: Extent) -> tuple[Term, ...]:
    """A CPU writes a caller's large array past its caches. A new one has just been zeroed there."""
    node, sink = group.nodes[-1], sinks[-1]
    if target.is_gpu or len(sinks) > 1 or not isinstance(node.operation, Store) or not isinstance(sink, Apply):
        return sinks
    (destination, value), array = sink.inputs, node.inputs[0]
    is_read = any(tensor.source is array.source for other in group.nodes[:-1] for tensor in other.inputs)
    if is_read or not isinstance(destination, Operand) or product(array.shape) * array.dtype.size < _PAST_CACHES:
        return sinks
    if width < 1024 and width % 16:  # Most of its lines would be written in parts.
        return sinks
    return (replace(sink, inputs=(replace(destination, streams=True), value)),)
