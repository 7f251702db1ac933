"""Independent products of any sizes, which take one route and share its launches."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from treadle.graph import Extent, Group, Lowering, Node, Tensor, apply, full, most, size_class
from treadle.graph.lowering import Launch
from treadle.lang import f32
from treadle.motifs.formats import DENSE
from treadle.motifs.formats.arrangement import InOrder
from treadle.motifs.matmul.core import Matmul, check_size, route_for
from treadle.motifs.matmul.gpu_dense import DenseTiling
from treadle.motifs.matmul.launches import Launches
from treadle.motifs.matmul.operand_routes import COMBINE, moved
from treadle.motifs.matmul.origins import Origin, is_elementwise
from treadle.motifs.matmul.prepare import Prepare
from treadle.motifs.matmul.problem import MOST_TOKENS, MatmulProblem
from treadle.motifs.matmul.together import launch_together
from treadle.motifs.rows.schedules import RowKernel
from treadle.routing import Route


@dataclass(frozen=True)
class Grouped(Matmul):
    def sibling_key(self, node: Node) -> Hashable:
        return Grouped, self.format, node.inputs[0].dtype

    def can_finish(self, nodes: Sequence[Node]) -> bool:
        return sum(isinstance(node.operation, Matmul) for node in nodes) == 1 and super().can_finish(nodes)

    def tokens(self, x: Tensor) -> int:
        """The route is that of the whole group, so one plan serves any number of rows here."""
        return 1

    def lower(self, group: Group, plan: Lowering) -> None:
        members = [replace(group, finishes=[finish]) for finish in group.finishes]
        cores = [member.cores[0] for member in members]
        problems = [c.operation.problem(m, plan) for c, m in zip(cores, members) if isinstance(c.operation, Grouped)]
        route = route_for(_covering(problems, _largest([core.inputs[0].shape[0] for core in cores])), group)
        plan.routes.append(route)
        if route.kernels[0] == COMBINE and moved(route.problem)[0]:
            # The tiling was chosen for rows, so the pass must turn even those columns that could be copied.
            problems = [replace(p, input_copies=False) if p.origins[0].turned else p for p in problems]

        def launches(route: Route) -> list[Launch]:
            before = len(plan.launches)
            for member, problem in zip(members, problems):
                Launches(member, plan, problem, route).add()
            own, plan.launches[before:] = plan.launches[before:], []
            return own

        apart, tiling = launches(route), route.settings[-1]
        if isinstance(tiling, DenseTiling) and len({launch.schedule for launch in apart if _phase(launch) == 2}) > 1:
            # Each kernel of the launch has signals of its own, and a slot less makes room for them.
            apart = launches(replace(route, settings=(*route.settings[:-1], replace(tiling, slots=tiling.slots - 1))))
        for phase in sorted(set(map(_phase, apart))):
            launch_together(group, plan, [launch for launch in apart if _phase(launch) == phase])


def _phase(launch: Launch) -> int:
    return 0 if isinstance(launch.schedule, RowKernel) else 1 if isinstance(launch.schedule, Prepare) else 2


def _largest(sizes: Sequence[Extent]) -> Extent:
    """Halving keeps the expression shallow."""
    half = len(sizes) // 2
    return most(_largest(sizes[:half]), _largest(sizes[half:])) if half else sizes[0]


def _covering(problems: Sequence[MatmulProblem], rows: Extent) -> MatmulProblem:
    """A batch that is as large and as awkward as any of the problems, so that its route serves them all."""
    columns = max(problem.columns for problem in problems) | any(problem.columns % 8 for problem in problems)
    # With such a count, column-major weights stay so after a pass, as those of any one problem may.
    order = InOrder(-(-max(problem.shapes[0].arrangement.rows for problem in problems) // 8) * 8)
    x, w = (
        Origin(
            max(o.reads for o in own),
            any(o.computed for o in own),
            any(o.turned for o in own),
            all(o.elementwise for o in own),
        )
        for own in zip(*(problem.origins for problem in problems))
    )
    return replace(
        problems[0],
        tokens=len(problems) * size_class(rows, MOST_TOKENS),
        shapes=(replace(problems[0].shapes[0], arrangement=order, columns=columns, matrices=len(problems)),),
        chosen=True,
        even=True,
        input_copies=all(problem.input_copies for problem in problems),
        weights_copy=all(problem.weights_copy for problem in problems),
        origins=(x, w),
    )


def project_each(x: Tensor, weight: Tensor) -> Tensor:
    """x [M, K] times a weight [N, K], in f32, in the same launches as the other products that are made this way."""
    shape = tuple(map(int, weight.shape))
    check_size(x, shape, "b")
    if not all(shape):
        return full((x.shape[0], shape[0]), 0.0, f32)
    return apply(
        Grouped(DENSE[weight.dtype], shape, True, is_elementwise(weight)), [x, weight], (x.shape[0], shape[0]), f32
    )
