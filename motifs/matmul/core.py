"""Matmul as a motif of the graph: what it accepts, and what may fuse with it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import InputError
from treadle.graph import (
    Arguments,
    Core,
    Extent,
    Group,
    Hook,
    IndexCheck,
    Lowering,
    Node,
    Tensor,
    apply,
    current_graph,
    full,
    product,
    size_class,
)
from treadle.lang import f32
from treadle.motifs.checks import float_tensor
from treadle.motifs.formats import DENSE, Dense, Format, Weight
from treadle.motifs.formats.arrangement import Halves, InOrder, Paired
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.formats.packing import Packed
from treadle.motifs.matmul.boxed import can_box
from treadle.motifs.matmul.launches import Launches
from treadle.motifs.matmul.operand_routes import GEMM
from treadle.motifs.matmul.origins import Origin, is_elementwise, origin_of, stored
from treadle.motifs.matmul.problem import MOST_TOKENS, MatmulProblem
from treadle.motifs.matmul.routes import MATMUL
from treadle.motifs.rope import Partner
from treadle.motifs.rows.publish import index_tensor
from treadle.routing import Route

MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Matmul(Core):
    """Its inputs are x, then the weight if that is a plain array, then the ids if each row chooses its matrix."""

    format: Format
    shape: tuple[int, ...]
    plain: bool
    #: The weight may be computed by maps where it is read.
    computed: bool = False
    #: x is [..., M, K], with M rows for each matrix of the stack.
    batched: bool = False

    def in_memory(self, place: int) -> bool:
        return place > self.computed

    def sibling_key(self, node: Node) -> Hashable | None:
        """Packed weights that want the same form of the same input."""
        kind = self.format if isinstance(self.format, Dense) else "quantised"
        return None if self.plain else (kind, self.shape[:-2], self.batched, *(tensor.key for tensor in node.inputs))

    def can_finish(self, nodes: Sequence[Node]) -> bool:
        return arrangement_for(nodes) is not None

    def lower(self, group: Group, plan: Lowering) -> None:
        problem = self.problem(group, plan)
        plan.routes.append(route_for(problem, group))
        Launches(group, plan, problem, plan.routes[-1]).add()

    def problem(self, group: Group, plan: Lowering) -> MatmulProblem:
        first, shapes = group.cores[0], []
        for finish in group.finishes:
            own, arrangement = finish.cores[0].operation, arrangement_for(finish.nodes)
            assert isinstance(own, Matmul) and arrangement is not None
            shapes.append(Packed(own.format, arrangement, self.shape[-1], plan.target.is_gpu, product(self.shape[:-2])))
        x, exact = first.inputs[0], first.options.precision == "exact"
        tokens = self.tokens(x)
        chosen, probe = len(self.shape) == 3, plan.arguments(group)
        origins = origin_of(x, group), origin_of(first.inputs[1], group) if self.plain else Origin()
        origins = origins if origins[0].turned or origins[1] != Origin() else (Origin(), Origin())
        x_copies = (self.batched or not chosen) and _copies(probe, x, origins[0], self.batched)
        weights_copy = not self.plain or _copies(probe, first.inputs[1], origins[1], True)
        return MatmulProblem(
            plan.target, tokens, tuple(shapes), x.dtype, exact, self.plain, chosen, x_copies, weights_copy, origins,
            self.batched,
        )  # fmt: skip

    def tokens(self, x: Tensor) -> int:
        rows, shares = (x.shape[-2], self.shape[0]) if self.batched else (product(x.shape[:-1]), 1)
        return shares * size_class(rows, MOST_TOKENS)


def _copies(probe: Arguments, operand: Tensor, origin: Origin, stacked: bool) -> bool:
    tensor = stored(operand, origin)
    is_stored = tensor.source.node not in probe.group.nodes and not tensor.source.counts
    is_narrow = probe.plan.target.has("copy_box") and tensor.dtype.bits <= 16
    return is_narrow and is_stored and can_box(probe, tensor, stacked, origin.turned)


def route_for(problem: MatmulProblem, group: Group) -> Route:
    table = MATMUL if problem.origins == (Origin(), Origin()) else GEMM
    return table.route(problem, group.cores[0].options.route)


def arrangement_for(nodes: Sequence[Node]) -> InOrder | None:
    """The order of rows under which one tile holds all that an epilogue combines, if there is one."""
    cores = [node.operation for node in nodes if isinstance(node.operation, Matmul)]
    reaching = {node.operation for node in nodes if isinstance(node.operation, Hook) and not node.operation.local}
    rows = cores[0].shape[-2]
    if not reaching:
        return InOrder(rows) if len(cores) == 1 else Paired(rows) if len(cores) == 2 and cores[0] == cores[1] else None
    if len(cores) > 1 or len(reaching) > 1 or not isinstance(partner := reaching.pop(), Partner):
        return None
    if partner.adjacent:
        return InOrder(rows) if partner.head % 2 == 0 else None
    fits = not cores[0].plain and partner.head % TILE_ROWS == 0 and partner.dims % TILE_ROWS == 0
    return Halves(rows, partner.head, partner.dims // 2) if fits else None


def check_size(x: Tensor, shape: tuple[int, ...], name: str) -> None:
    if product(x.shape[:-1]) >= 1 << 30 or max(shape) >= 1 << 30:
        raise InputError(f"x {x} by {name} {list(shape)} is too large: rows, N and K must each be below 2^30")


def can_choose_among(matrices: Extent) -> bool:
    """Whether `project` takes a stack of so many. `project_batches` takes any number, since it sorts no rows."""
    return 0 < int(matrices) <= MOST_EXPERTS


def project(x: Any, weight: Any, ids: Any = None, name: str = "w") -> Tensor:
    """x [..., K] times a weight [N, K], in f32. With ids, each row takes its own matrix of a stack [E, N, K]."""
    x, rank = float_tensor(x, "x"), 2 if ids is None else 3
    plain = not isinstance(weight, Weight)
    weight = float_tensor(weight, name, rank) if plain else weight
    shape = tuple(map(int, weight.shape))
    if len(shape) != rank or x.shape[-1] != shape[-1]:
        wanted = "[E, N, K]" if rank == 3 else "[N, K]"
        raise InputError(f"x has shape {list(x.shape)} and {name} {list(shape)}; they must be [..., K] and {wanted}")
    check_size(x, shape, name)
    inputs = [x, weight] if plain else [x]
    if ids is not None:
        ids = index_tensor(ids, "ids")
        if not can_choose_among(shape[0]):
            raise InputError(f"{name} holds {shape[0]} matrices; it needs 1 to {MOST_EXPERTS}")
        current_graph().checks.append(IndexCheck("ids", ids, 0, shape[0], distinct=False))
        inputs.append(ids[..., None])
    result = (*x.shape[:-1], shape[-2])
    if not all(shape):
        return full(result, 0.0, f32)
    if plain:
        return apply(Matmul(DENSE[weight.dtype], shape, True, is_elementwise(weight)), inputs, result, f32)
    return apply(Matmul(weight.format, shape, False), inputs, result, f32, weight=weight)


def project_batches(x: Tensor, weights: Tensor | Weight) -> Tensor:
    """x [..., M, K] times weights [..., N, K] with the same leading axes, in f32."""
    shape = (int(product(weights.shape[:-2])), int(weights.shape[-2]), int(weights.shape[-1]))
    result = (*x.shape[:-1], shape[1])
    check_size(x, (shape[0] * shape[1], shape[2]), "b")
    if not all(shape):
        return full(result, 0.0, f32)
    if isinstance(weights, Weight):
        return apply(Matmul(weights.format, shape, False, batched=True), [x], result, f32, weight=weights)
    return apply(Matmul(DENSE[weights.dtype], shape, True, is_elementwise(weights), True), [x, weights], result, f32)
