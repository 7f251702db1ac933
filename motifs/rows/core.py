"""Planning a group of hooks alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from treadle.graph import (
    Arguments,
    Compiled,
    Cursor,
    Extent,
    Group,
    Lowering,
    Operand,
    Term,
    ceil_div,
    example,
    most,
    product,
    size_class,
    walk,
)
from treadle.graph.views import merged_axes, split_point
from treadle.lang import Target, Value
from treadle.motifs.rows.schedules import MapRows, ReduceRows
from treadle.routing import Edge, Offer, Refusal, RouteTable

#: Elements in a CPU's task, and the threads of a GPU's block.
_TASK, _THREADS = 1 << 14, 256


@dataclass(frozen=True)
class RowsProblem:
    target: Target
    #: The power of two at or above the number of elements.
    elements: int
    reduces: bool

    def __str__(self) -> str:
        return f"of up to {self.elements} elements on {self.target.name}"


def _offer(reduces: bool) -> Callable[[RowsProblem], list[Offer]]:
    def offer(problem: RowsProblem) -> list[Offer]:
        if problem.reduces != reduces:
            raise Refusal("the group has no reduction" if reduces else "a reduction needs whole rows")
        return [Offer(problem.target.launch_seconds + 8 * problem.elements / problem.target.bandwidth)]

    return offer


ROWS = RouteTable(
    "rows",
    "rows",
    "published",
    [Edge(name, "rows", "published", _offer(name == "reduce"), name) for name in ("map", "reduce")],
)


def team_for(target: Target, width: int, run: int, most_threads: int = _THREADS) -> int:
    """The power of two of threads that covers a row in one round, if a block has that many."""
    return min(1 << (-(-width // run) - 1).bit_length(), most_threads) if target.is_gpu else 1


def _choose_width(group: Group) -> Extent:
    """The widest rows along which every operand has one stride, so that the inner loop divides nothing."""
    inside, widths = set(group.nodes), sorted(group.widths.values(), key=example)
    tensors = [tensor for node in group.nodes for tensor in node.inputs if tensor.source.node not in inside]

    def is_plain(width: Extent) -> bool:
        splits = ((tensor, split_point(tensor.shape, width)) for tensor in tensors)
        return all(len(merged_axes(t.shape[split:], t.strides[split:])) <= 1 for t, split in splits)

    ordered = sorted(widths, key=lambda width: (example(width), len(getattr(width, "atoms", ()))))
    return next((width for width in reversed(ordered) if is_plain(width)), ordered[0])


def launch_map(
    arguments: Arguments,
    sinks: tuple[Term, ...],
    rows: Extent,
    width: Extent,
    results: Callable[[int, Cursor], Value] | None = None,
    core: str = "",
) -> None:
    target = arguments.plan.target
    if target.is_gpu:
        moving = (term for term in walk(sinks) if isinstance(term, Operand) and term.step != 0)
        narrowest = min((term.dtype.size for term in moving), default=4)
        lanes, threads = min(16 // narrowest, 8), _THREADS
        team = team_for(target, size_class(width, lanes * threads), lanes)
        chunk, height = team * lanes * (1 + (team == threads)), threads // team
    else:
        lanes, threads, team, chunk = target.lanes, 1, 1, _TASK
        height = ceil_div(_TASK, most(width, 1))
    sizes = arguments.variable(rows), arguments.variable(height), arguments.size(width)
    schedule = MapRows(sinks, *sizes, chunk, lanes, team, threads, results)
    arguments.launch(schedule, ceil_div(rows, height) * ceil_div(width, chunk), core)


def lower_rows(group: Group, plan: Lowering) -> None:
    target, root = plan.target, group.nodes[-1]
    reduces = any(node.output.reduced is not None for node in group.nodes)
    width, arguments = _choose_width(group), plan.arguments(group)
    per_row = [node for node in group.nodes if node.output.reduced is not None]
    elements = product(root.output.shape) * (width if root in per_row else 1)
    problem = RowsProblem(target, 1 << max(example(elements) - 1, 0).bit_length(), reduces)
    plan.routes.append(ROWS.route(problem, root.options.route if len(plan.groups) == 1 else None))
    sinks = arguments.sinks([node for node in group.nodes if node not in per_row], width)
    rows = product(root.output.shape[: -1 if root in per_row else split_point(root.output.shape, width)])
    if not reduces:
        return launch_map(arguments, sinks, rows, width)
    width = int(width)
    team = team_for(target, width, 16 if width > 1024 else 8, 512)
    threads = max(team, 128) if target.is_gpu else 1
    height = threads // team if target.is_gpu else ceil_div(_TASK, width)
    sizes = arguments.variable(rows), arguments.variable(height)
    arguments.launch(
        ReduceRows(sinks, arguments.sinks(per_row, 1), *sizes, width, team, threads), ceil_div(rows, height)
    )


def op(function: Callable[..., object]) -> Compiled:
    """Makes a function of motifs and other ops callable on arrays. It is fused into one plan, on first use."""
    return Compiled(function.function if isinstance(function, Compiled) else function, lower_rows)
