"""Planning a group of hooks alone."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

from treadle.graph import (
    Apply,
    Arguments,
    Compiled,
    Cursor,
    Extent,
    Group,
    Laid,
    Lowering,
    Map,
    Node,
    Operand,
    Store,
    Term,
    ceil_div,
    example,
    most,
    product,
    same,
    walk,
)
from treadle.graph.lowering import Launch
from treadle.graph.views import split_point
from treadle.lang import Target, Value, i32, i64
from treadle.motifs.rows.axes import choose_width, follow_memory
from treadle.motifs.rows.cpu_maps import TASK, cpu_map, streaming
from treadle.motifs.rows.schedules import MapRuns, ReduceRows, RowKernel, Runs, SideBySide
from treadle.routing import Edge, Offer, Refusal, RouteTable

#: The threads of a GPU's block.
_THREADS = 256
#: The bytes of each operand that a GPU's thread asks for before it waits.
_IN_FLIGHT = 32
#: A launch with more arguments takes on no more work: CUDA passes at most 512.
_SHARED_ARGUMENTS = 128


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


def launch_map(
    arguments: Arguments,
    sinks: tuple[Term, ...],
    rows: Extent,
    width: Extent,
    results: Callable[[int, Cursor], Value] | None = None,
    core: str = "",
    lanes: int = 8,
) -> None:
    """`lanes` is the most that a GPU's thread takes at once."""
    target, terms = arguments.plan.target, list(walk(sinks))
    grain = min(term.grain for term in terms if not isinstance(term, Laid))
    is_plain = results is None and all(isinstance(term.hook, Map | Store) for term in terms if isinstance(term, Apply))
    if not target.is_gpu:
        return arguments.launch(*cpu_map(arguments, sinks, rows, width, results, grain, is_plain), core)

    def runs(lanes: int, per_row: Extent, first: Extent) -> Runs:
        count = arguments.variable(rows * per_row)
        return Runs(lanes, count, None if same(rows, 1) else arguments.size(per_row), arguments.size(first))

    widest = max((term.dtype.size for term in terms if isinstance(term, Operand) and term.step != 0), default=4)
    lanes = min(max(16 // widest, 4), lanes, grain)
    per_row, left = width // lanes, width % lanes
    left = 0 if not same(rows, 1) and left == 0 else left
    depth = max(_IN_FLIGHT // (lanes * widest), 2) if is_plain else 1
    # A block for each processor is left shallow, so that a small map still spreads over the whole chip.
    deep = most(rows * per_row - target.processors * _THREADS, 0) // (depth * _THREADS)
    blocks = most(ceil_div(rows * per_row, _THREADS) - deep * (depth - 1), ceil_div(rows * left, _THREADS))
    work = runs(lanes, per_row, 0), None if same(left, 0) else runs(1, left, width - left)
    index = i32 if rows * width < 2**31 else i64
    arguments.launch(MapRuns(sinks, *work, arguments.variable(deep), depth, index, _THREADS, results), blocks, core)


def _launch_reduce(
    arguments: Arguments, sinks: tuple[Term, ...], per_row: list[Node], rows: Extent, width: Extent
) -> None:
    target, columns = arguments.plan.target, arguments.size(width)
    usual = columns
    if isinstance(usual, str):  # Three sizes of team serve every run-time width.
        usual = next((limit for limit in (64, 512) if not target.is_gpu or width <= limit), 4096)
    team = team_for(target, usual, 16 if usual > 1024 else 8, 512)
    threads = max(team, 128) if target.is_gpu else 1
    height = threads // team if target.is_gpu else ceil_div(TASK, most(width, 1))
    sizes = arguments.variable(rows), arguments.variable(height), columns
    arguments.launch(ReduceRows(sinks, arguments.sinks(per_row, 1), *sizes, team, threads), ceil_div(rows, height))


def _neighbour(group: Group, plan: Lowering) -> Launch | None:
    """The launch before this group's, if the two could run at once."""
    last = plan.launches[-1] if plan.launches else None
    if last is None or not isinstance(last.schedule, RowKernel) or len(last.arguments) > _SHARED_ARGUMENTS:
        return None
    return None if any(other.cores or other in group.follows for other in last.groups) else last


def share_launch(arguments: Arguments) -> None:
    first, second = arguments.plan.launches[-2:]
    assert isinstance(first.schedule, RowKernel) and isinstance(second.schedule, RowKernel)
    if first.schedule.threads == second.schedule.threads:
        both = SideBySide(first.schedule, second.schedule, arguments.variable(first.blocks), first.schedule.threads)
        blocks, label = operator.add(first.blocks, second.blocks), f"{first.label}; {second.label}"
        arguments.plan.launches[-2:] = [Launch(both, blocks, arguments.values, label, first.groups + second.groups)]


def lower_rows(group: Group, plan: Lowering) -> None:
    root, arguments = group.nodes[-1], plan.arguments(group)
    if (neighbour := _neighbour(group, plan)) is not None:
        arguments.values.update(neighbour.arguments)  # New names then differ from the neighbour's.
    per_row = [node for node in group.nodes if node.output.reduced is not None]
    shape = follow_memory(arguments)
    width = choose_width(arguments, shape)
    elements = product(shape) * (width if root in per_row else 1)
    problem = RowsProblem(plan.target, 1 << max(example(elements) - 1, 0).bit_length(), bool(per_row))
    plan.routes.append(ROWS.route(problem, root.options.route if len(plan.groups) == 1 else None))
    sinks = arguments.sinks([node for node in group.nodes if node not in per_row], width)
    rows = product(shape[: -1 if root in per_row else split_point(shape, width)])
    if per_row:
        _launch_reduce(arguments, sinks, per_row, rows, width)
    else:
        launch_map(arguments, streaming(sinks, group, plan.target, width), rows, width)
    if neighbour is not None:
        share_launch(arguments)


def op(function: Callable[..., object]) -> Compiled:
    """Makes a function of motifs and other ops callable on arrays. It is fused into one plan, on first use."""
    return Compiled(function.function if isinstance(function, Compiled) else function, lower_rows)
