"""Where a product's operand comes from: how many tensors it is made of, and which way they lie in memory."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.graph import Arguments, Core, Group, Map, Node, Tensor, Term, product, same
from treadle.graph.terms import inputs_first
from treadle.motifs.scaled import BYTE_TYPES


@dataclass(frozen=True)
class Origin:
    #: The bytes that are read for each element. It is 0 unless the operand is computed or turned.
    reads: int = 0
    computed: bool = False
    #: It is column-major: its neighbours in memory are in the next row.
    turned: bool = False
    #: It needs no whole rows, so a pass may visit its elements in any order.
    elementwise: bool = True
    #: If it is only 8-bit codes in memory, widened: their type.
    codes: str = ""

    def __str__(self) -> str:
        return " ".join(["column-major"] * self.turned + [self.codes or f"made of {self.reads} bytes"] * self.computed)


def _made_from(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.source.node.inputs if tensor.source.node else ()


def is_elementwise(tensor: Tensor) -> bool:
    """Whether nothing but maps could be fused into the reading of it."""

    def fusing(step: Tensor) -> tuple[Tensor, ...]:
        return _made_from(step) if step.source.node and isinstance(step.source.node.operation, Map) else ()

    nodes = [step.source.node for step in inputs_first([tensor], fusing) if step.source.node]
    return all(node.output.reduced is None and isinstance(node.operation, Map | Core) for node in nodes)


def _is_turned(tensor: Tensor) -> bool:
    """Comparing a stride with 1 also makes it a constant of the plan, if it is 1."""
    return tensor.ndim > 1 and not same(tensor.strides[-1], 0) and tensor.strides[-1] != 1 and tensor.strides[-2] == 1


def _codes(tensor: Tensor, inside: set[Node]) -> str:
    node = tensor.source.node
    if node not in inside or not isinstance(node.operation, Map) or tensor.key != Tensor.of(node.output).key:
        return ""
    is_stored = node.inputs[0].source.node not in inside
    return next((kind for kind, widen in BYTE_TYPES.items() if is_stored and widen is node.operation.function), "")


def stored(tensor: Tensor, origin: Origin) -> Tensor:
    """The operand itself, or its codes."""
    return _made_from(tensor)[0] if origin.codes else tensor


def origin_of(tensor: Tensor, group: Group) -> Origin:
    inside = set(group.inlined)
    steps = list(inputs_first([tensor], lambda step: _made_from(step) if step.source.node in inside else ()))
    if len(steps) > 1 and not is_elementwise(tensor):
        return Origin(elementwise=False)
    leaves = [step for step in steps if step.source.node not in inside]
    whole = [step for step in leaves if not any(same(stride, 0) for stride in step.strides[-2:])]
    alike = all(step.ndim == tensor.ndim and all(map(same, step.shape, tensor.shape)) for step in steps)
    turned, computed = alike and 2 * sum(map(_is_turned, whole)) > len(whole), tensor.source.node in inside
    reads = sum(step.dtype.size for step in whole) * (turned or computed)
    return Origin(reads, computed, turned, codes=_codes(tensor, inside))


def turned_term(arguments: Arguments, tensor: Tensor) -> Term:
    """The operand's transpose: a cursor's row is one of its columns, and the lanes run down that column."""
    order = [tensor.ndim - 1, *range(tensor.ndim - 1)]
    return arguments.reordered(order).term(tensor, product(tensor.shape[:-1]))
