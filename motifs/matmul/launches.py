"""From a matmul group and its route to launches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from treadle.graph import (
    Apply,
    Arguments,
    Extent,
    Finish,
    Group,
    Lowering,
    Store,
    Tensor,
    Term,
    ceil_div,
    least,
    product,
)
from treadle.graph.terms import Scalar
from treadle.lang import f16, f32, i32, u8
from treadle.motifs.formats.packing import Packed
from treadle.motifs.formats.weight import Packing
from treadle.motifs.matmul import gpu_tilings
from treadle.motifs.matmul.boxed import Boxed, box_array, box_packed, box_stages, box_strips
from treadle.motifs.matmul.combine import combine
from treadle.motifs.matmul.cpu import CpuMatmul, CpuTiling
from treadle.motifs.matmul.dense_tilings import steps_of
from treadle.motifs.matmul.forms import FloatRows
from treadle.motifs.matmul.gpu_dense import WAVE_TOKENS, DenseMatmul, DenseTiling
from treadle.motifs.matmul.gpu_matrix import MatrixMatmul, MatrixTiling
from treadle.motifs.matmul.gpu_vector import VectorMatmul, VectorTiling
from treadle.motifs.matmul.multipliers import MULTIPLIERS, PARTS, StageOrder
from treadle.motifs.matmul.operand_routes import COMBINE, after_combining, moved
from treadle.motifs.matmul.origins import Origin, stored, turned_term
from treadle.motifs.matmul.prepare import Destination, Input, Prepare, PreparedRows
from treadle.motifs.matmul.problem import MatmulProblem
from treadle.motifs.matmul.product import Product, Segment
from treadle.motifs.matmul.stages import BoxedStages, PreparedStages
from treadle.motifs.matmul.tokens import BatchedTokens, ChosenTokens, Sort, SortedTokens, Tokens
from treadle.motifs.rows.core import launch_map, team_for
from treadle.routing import Route


class Launches:
    def __init__(self, group: Group, plan: Lowering, problem: MatmulProblem, route: Route) -> None:
        self.group, self.plan, self.problem, self.route = group, plan, problem, route
        self.tiling, first = route.settings[-1], group.cores[0]
        self.x, self.ids = first.inputs[0], first.inputs[-1] if problem.chosen and not problem.even else None
        self.weight = first.inputs[1] if problem.plain else None
        self.rows = product(self.x.shape[:-1])
        self.slots = self.tiling.slots if isinstance(self.tiling, CpuTiling) else getattr(self.tiling, "tokens", 1)
        self.tiles = ceil_div(self.rows, self.slots)
        if problem.even:
            self.tiles = problem.matrices * ceil_div(self.x.shape[-2], self.slots)
        self.sorted: tuple[Tensor, Tensor] | None = None

    def add(self) -> None:
        if self.route.kernels[0] == COMBINE:
            self.combine()
        if self.ids is not None and self.slots > 1:
            self.sort(self.ids)
        if isinstance(self.tiling, MatrixTiling):
            return self.matrix(self.tiling)
        if isinstance(self.tiling, DenseTiling):
            return self.dense(self.tiling)
        problem, tiling = self.problem, self.tiling
        on_gpu = isinstance(tiling, VectorTiling)
        form = problem.row_form(gpu_tilings.vector_columns(problem, tiling) if on_gpu else problem.steps * problem.span)
        activations, arguments = self.prepared_rows(form), self.plan.arguments(self.group)
        work = self.product(arguments)
        if on_gpu:
            threads = tiling.waves_n * tiling.waves_k * problem.target.wave
            schedule, each = (
                VectorMatmul(work, tiling, form, activations(arguments), threads),
                tiling.waves_n * tiling.bands,
            )
            arguments.launch(schedule, self.tiles * work.starts(each)[-1], "matmul")
        else:
            blocks = self.tiles * work.starts(tiling.streams * tiling.bands)[-1]
            arguments.launch(CpuMatmul(self.route.family, work, tiling, form, activations(arguments)), blocks, "matmul")

    def combine(self) -> None:
        """From here on, the operands are the pass's copies, and the route is what follows it."""
        moves, after = moved(self.problem), after_combining(self.problem)
        operands = zip((self.x, self.weight), self.problem.origins, after.origins, moves)
        made = combine(
            self.group, self.plan, [(x, old, new) for x, old, new, move in operands if move and x is not None]
        )
        self.x, self.weight = made[0] if moves[0] else self.x, made[-1] if moves[1] else self.weight
        self.problem, self.route = after, replace(self.route, kernels=self.route.kernels[1:])

    def sort(self, ids: Tensor) -> None:
        """Each matrix that is used leaves at most one tile partly filled."""
        experts, target, arguments = self.problem.matrices, self.problem.target, self.plan.arguments(self.group)
        self.tiles = self.rows // self.slots + least(self.rows, experts)
        self.sorted = self.plan.scratch(i32, self.tiles * self.slots), self.plan.scratch(i32, self.tiles, 2)
        tokens, chosen = self.tokens(arguments), arguments.operand(ids, 1)
        assert isinstance(tokens, SortedTokens)
        threads = 512 if target.is_gpu else 1
        arguments.launch(
            Sort(tokens, chosen, experts, self.slots, arguments.variable(self.tiles), threads),
            least(self.rows, 1),
            "sort",
        )

    def tokens(self, arguments: Arguments) -> Tokens:
        count = arguments.variable(self.rows)
        if self.problem.even:
            sizes = self.x.shape[-2], ceil_div(self.x.shape[-2], self.slots)
            return BatchedTokens(count, arguments.variable(sizes[0]), arguments.variable(sizes[1]), self.slots)
        if self.sorted:
            return SortedTokens(count, *map(arguments.address, self.sorted))
        return (
            Tokens(count)
            if self.ids is None
            else ChosenTokens(count, arguments.operand(self.ids, 1), self.problem.matrices)
        )

    def input(self, arguments: Arguments) -> Input:
        return Input(arguments.term(self.x, self.problem.columns), self.problem.columns)

    def product(self, arguments: Arguments) -> Product:
        segments = (self.segment(arguments, *pair) for pair in zip(self.group.finishes, self.problem.shapes))
        return Product(tuple(segments), self.tokens(arguments))

    def segment(self, arguments: Arguments, finish: Finish, shape: Packed) -> Segment:
        cores, turned = finish.cores, self.problem.origins[1].turned and not self.problem.target.is_gpu
        memory: str | Term
        if self.weight is None:
            memory = arguments.prepared(Packing(shape), [core.extras["weight"] for core in cores])
        else:
            memory = turned_term(arguments, self.weight) if turned else arguments.term(self.weight, shape.columns)
        results = tuple(map(self.group.cores.index, cores))
        return Segment(shape, memory, results, arguments.sinks(finish.nodes, finish.width), turned)

    def prepare(self, destination: Callable[[Arguments], Destination], slots: Extent) -> None:
        target, columns, arguments = self.problem.target, self.problem.columns, self.plan.arguments(self.group)
        height = (
            1
            if target.is_gpu or self.ids is not None
            else max(1, min(8192 // columns, self.problem.tokens // (2 * target.processors)))
        )
        threads = max(team_for(target, columns, 8 if self.problem.tokens <= 64 else 16, 512), target.wave)
        schedule = Prepare(
            self.input(arguments),
            self.tokens(arguments),
            destination(arguments),
            self.slots,
            arguments.variable(height),
            threads,
        )
        arguments.launch(schedule, ceil_div(slots, height))

    def prepared_rows(self, form: FloatRows) -> Callable[[Arguments], PreparedRows | Input]:
        if len(self.route.kernels) == 1:
            return self.input
        # A register tile may read past the last slot.
        slots = self.tiles * self.slots if self.sorted or self.problem.even else self.rows
        memory = self.plan.scratch(u8, slots + getattr(self.tiling, "tokens", 0), form.row_bytes)

        def rows(arguments: Arguments) -> PreparedRows:
            return PreparedRows(form, arguments.address(memory))

        self.prepare(rows, slots)
        return rows

    def prepared_stages(
        self, multiplier: str, columns: int, counters: int = 0, swizzled: bool = True
    ) -> Callable[[Arguments], PreparedStages]:
        problem, dtype, slots = self.problem, self.problem.operand_type, self.tiles * self.slots
        memory, factors = self.plan.scratch(dtype, slots, columns), self.plan.scratch(f32, slots)
        arrivals = self.plan.scratch(i32, self.tiles, counters)

        def stages(arguments: Arguments) -> PreparedStages:
            return PreparedStages(
                StageOrder(dtype, *MULTIPLIERS[multiplier][1:], swizzled),
                self.slots,
                problem.layouts[0].strip,
                columns,
                arguments.address(memory),
                arguments.address(factors) if dtype is f16 and problem.input_type is not f16 else None,
                (arguments.address(arrivals), counters) if counters else None,
            )

        self.prepare(stages, slots)
        return stages

    def dense(self, tiling: DenseTiling) -> None:
        problem, plan, is_direct = self.problem, self.plan, len(self.route.kernels) == 1
        stages = None if is_direct else self.prepared_stages("wave", problem.steps * problem.span, swizzled=False)
        most, items = problem.target.processors * tiling.residency, self.tiles * problem.blocks(tiling.bands)
        blocks = least(items * most if tiling.stream_k else items, most)
        workspace = self.stream_workspace(tiling, most) if tiling.stream_k else ()
        arguments = plan.arguments(self.group)
        work, factors = self.product(arguments), None

        def boxed(tensor: Tensor, origin: Origin, stacked: bool, rows: int) -> Boxed:
            kind = origin.codes or tensor.dtype.name
            return box_array(arguments, stored(tensor, origin), kind, stacked, origin.turned, rows)

        if stages:
            prepared, shape = stages(arguments), (self.slots, problem.steps, self.tiles)
            x = box_stages(arguments, prepared.memory, problem.operand_type.name, shape)
            factors = prepared.factors
        else:
            x = boxed(self.x, problem.origins[0], problem.even, tiling.tokens)
        weights = tuple(
            box_packed(arguments, str(segment.memory), segment.shape, tiling.rows)
            if self.weight is None
            else boxed(self.weight, problem.origins[1], True, tiling.rows)
            for segment in work.segments
        )
        counts = steps_of(problem, tiling), arguments.variable(self.tiles), arguments.variable(blocks)
        memory = tuple(map(arguments.address, workspace))
        schedule = DenseMatmul(self.route.family, work, tiling, x, weights, *counts, factors, memory)
        arguments.launch(schedule, blocks, "matmul")

    def stream_workspace(self, tiling: DenseTiling, blocks: int) -> tuple[Tensor, Tensor]:
        """Room for stream-K's sums, and its counters, which a launch of their own clears."""
        waves, arguments = blocks * tiling.consumers, self.plan.arguments(self.group)
        counters = self.plan.scratch(i32, waves)
        clear = Apply(Store(), (arguments.operand(counters, waves), Scalar(arguments.variable(0))), i32)
        launch_map(arguments, (clear,), 1, waves, core="clear")
        return self.plan.scratch(f32, 2 * waves, WAVE_TOKENS, tiling.rows), counters

    def matrix(self, tiling: MatrixTiling) -> None:
        problem, plan = self.problem, self.plan
        columns = gpu_tilings.matrix_turns(problem, tiling) * tiling.waves_k * tiling.splits * problem.span
        slots, blocks = self.tiles * tiling.tokens, problem.blocks(tiling.waves_n * tiling.bands)
        meets = tiling.splits > 1 and not tiling.clustered
        is_direct = len(self.route.kernels) == 1
        stages = None if is_direct else self.prepared_stages(tiling.multiplier, columns, blocks * meets)
        arguments = plan.arguments(self.group)
        x = stages(arguments) if stages else BoxedStages(box_strips(arguments, self.x, PARTS, tiling.tokens), columns)
        partials = arguments.address(plan.scratch(f32, slots, blocks * tiling.splits * tiling.rows)) if meets else None
        threads, tiles = tiling.waves_n * tiling.waves_k * problem.target.wave, arguments.variable(self.tiles)
        schedule = MatrixMatmul(self.route.family, self.product(arguments), tiling, x, tiles, partials, threads)
        arguments.launch(schedule, self.tiles * (blocks * tiling.splits), "matmul")
