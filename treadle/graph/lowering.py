"""From groups to launches: what a core's `lower` builds its kernels' arguments with."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from treadle.graph.fusion import Group, is_per_row
from treadle.graph.nodes import Graph, Node, Resident, Source
from treadle.graph.operations import Core, Hook, Map, Reduce, Store
from treadle.graph.sizes import Extent, Size, power_dividing, product, same, simplify
from treadle.graph.tensor import Tensor
from treadle.graph.terms import (
    Apply,
    Axes,
    Counting,
    Dimension,
    Operand,
    Result,
    Scalar,
    Spread,
    Strided,
    Term,
    inputs_first,
)
from treadle.graph.views import Shape, merged_axes, split_point
from treadle.lang import DType, Target
from treadle.runtime import Buffer, Device, Schedule


class Preparation(Protocol):
    @property
    def schedules(self) -> list[Schedule]:
        """The kernels that it runs."""

    def __call__(self, device: Device, *residents: Any) -> Buffer:
        """The residents' form on the device. It is made once, and lives as long as they do."""


@dataclass(frozen=True)
class Prepared:
    #: The residents nearly always tell two apart, and are far quicker to hash.
    preparation: Preparation = field(hash=False)
    residents: tuple[Resident, ...]


class Fault:
    """Stands for the device's word that reports a bad index."""


#: An address is a thing in memory and an offset in bytes.
Argument = Size | tuple[Source | Prepared | type[Fault], Size]


@dataclass(frozen=True, eq=False)
class Launch:
    schedule: Schedule
    blocks: Size
    arguments: dict[str, Argument]
    #: The motifs that it computes, for people to read.
    label: str
    groups: tuple[Group, ...]

    @property
    def things(self) -> list[Any]:
        """What its addresses point to."""
        return [value[0] for value in self.arguments.values() if isinstance(value, tuple)]


class Lowering:
    """A plan in the making."""

    def __init__(self, graph: Graph, groups: list[Group], lower_rows: RowLowering, free: Iterable[Source]) -> None:
        self.graph, self.groups, self._lower_rows = graph, groups, lower_rows
        #: New results whose axes may lie in any order, and the strides of those that are not in the usual one.
        self.free, self.strides = set(free), dict[Source, Shape]()
        self.target: Target = graph.target
        self.launches: list[Launch] = []
        #: What each group's route table decided.
        self.routes: list[Any] = []

    def add(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if not all(same(product(node.output.shape), 0) for node in group.leaves_memory(group.nodes)):
                core = group.cores[0].operation if group.cores else None
                (core.lower if isinstance(core, Core) else self._lower_rows)(group, self)

    def scratch(self, dtype: DType, *shape: Size) -> Tensor:
        return Tensor.of(Source(shape, dtype))

    def result(self, source: Source) -> Tensor:
        """Where a node's result is written."""
        return Tensor(source, source.shape, self.strides[source]) if source in self.strides else Tensor.of(source)

    def arguments(self, group: Group) -> Arguments:
        return Arguments(self, group)


class Arguments:
    """Names one launch's run-time values, in order of first use, and builds the terms that read them."""

    def __init__(self, plan: Lowering, group: Group) -> None:
        self.plan, self.group = plan, group
        self.values: dict[str, Argument] = {"fault": (Fault, 0)}
        #: The order in which the kernel takes every operand's axes, if that is not their own.
        self.order: Sequence[int] = ()
        self._inside = set(group.nodes)
        self._terms: dict[Hashable, Term] = {}
        self._used: dict[Node, None] = {}

    def launch(self, schedule: Schedule, blocks: Size, core: str = "") -> None:
        names = [node.operation.name for node in sorted(self._used, key=lambda node: node.index)]
        label = " + ".join(dict.fromkeys([*filter(None, [core]), *names]))
        self.plan.launches.append(Launch(schedule, blocks, self.values, label, (self.group,)))

    def named(self, value: Argument) -> str:
        name = f"p{len(self.values)}"
        self.values[name] = value
        return name

    def size(self, size: Size) -> Dimension:
        """A fixed size is built into the kernel."""
        size = simplify(size)
        return size if isinstance(size, int) else self.named(size)

    def variable(self, size: Size) -> str:
        """A size that is a parameter even if it is fixed, so that more launches share the kernel."""
        return self.named(size)

    def address(self, tensor: Tensor) -> str:
        return self.named((tensor.source, tensor.offset * tensor.dtype.size))

    def prepared(self, preparation: Preparation, residents: Sequence[Resident]) -> str:
        return self.named((Prepared(preparation, tuple(residents)), 0))

    def operand(self, tensor: Tensor, width: Size) -> Operand:
        """A tensor in memory, as rows of `width`."""
        tensor = self.in_order(tensor)
        rows, columns = _rows_and_columns(tensor, width)
        name, alignment = self.address(tensor), self._alignment(tensor, [stride for _, stride in rows + columns[:-1]])
        return Operand(self._axes(rows), self._axes(columns), _grain(columns), name, tensor.dtype, alignment)

    def reordered(self, order: Sequence[int]) -> Arguments:
        """The same launch's arguments, for terms that take their operands' axes in another order."""
        other = copy.copy(self)
        other.order, other._terms = order, {}
        return other

    def in_order(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(*self.order) if self.order else tensor

    def _counting(self, tensor: Tensor, width: Size) -> Counting:
        rows, columns = _rows_and_columns(self.in_order(tensor), width)
        return Counting(self._axes(rows), self._axes(columns), _grain(columns), self.size(tensor.offset))

    def strided(self, tensor: Tensor) -> Strided:
        strides = [0 if same(extent, 1) else stride for extent, stride in zip(tensor.shape, tensor.strides)]
        return Strided(
            self.address(tensor), tensor.dtype, tuple(map(self.size, strides)), self._alignment(tensor, strides[:-1])
        )

    def _alignment(self, tensor: Tensor, strides: list[Size]) -> int:
        """A CPU loads from any address. A GPU's wide loads need the start of every run to be aligned."""
        if not self.plan.target.is_gpu:
            return 1
        elements = min(power_dividing(step, 16 // tensor.dtype.size) for step in (tensor.offset, *strides))
        return tensor.dtype.size * (elements if tensor.source.aligned else 1)

    def _axes(self, axes: list[tuple[Extent, Extent]]) -> Axes:
        return tuple(
            (self.size(extent) if depth else 0, self.size(stride)) for depth, (extent, stride) in enumerate(axes)
        )

    def term(self, tensor: Tensor, width: Size) -> Term:
        """The tensor as rows of `width`, computed in place if it belongs to this group."""
        key, node = (tensor.key, tensor.source.node in self._inside or repr(width)), tensor.source.node
        if key not in self._terms:
            if node is None or node not in self._inside:
                self._terms[key] = (self._counting if tensor.source.counts else self.operand)(tensor, width)
            elif tensor.covers():
                self._terms[key] = self.node_term(node, width)
            else:
                self._terms[key] = Spread((self.node_term(node, 1),))
        return self._terms[key]

    def node_term(self, node: Node, width: Size) -> Term:
        return [self._build(step, width) for step in inputs_first([node], self._unbuilt_inputs)][-1]

    def _unbuilt_inputs(self, node: Node) -> list[Node]:
        """Those that have its own width."""
        if node in self._terms or not isinstance(node.operation, Map) or is_per_row(node):
            return []
        return [t.source.node for t in node.inputs if t.source.node in self._inside and t.source.node and t.covers()]

    def _build(self, node: Node, width: Size) -> Term:
        if node not in self._terms:
            operation = node.operation
            if isinstance(operation, Core):
                self._terms[node] = Result(self.group.cores.index(node))
            else:
                assert isinstance(operation, Hook)
                width = operation.row_width(node) if isinstance(operation, Reduce) else 1 if is_per_row(node) else width
                inputs = [self.term(tensor, operation.input_width(i, width)) for i, tensor in enumerate(node.inputs)]
                inputs += [Scalar(self.variable(size)) for name, size in node.extras.items() if name != "kept"]
                self._terms[node] = Apply(operation.in_rows_of(width, node), tuple(inputs), node.output.dtype)
                self._used[node] = None
        return self._terms[node]

    def sinks(self, nodes: Sequence[Node], width: Size) -> tuple[Term, ...]:
        """Terms that write whichever of these nodes' results leave the group."""
        sinks = []
        for node in self.group.leaves_memory(nodes):
            term = self.node_term(node, width)
            if not node.operation.writes:
                term = Apply(Store(), (self.operand(self.plan.result(node.output), width), term), node.output.dtype)
            sinks.append(term)
        return tuple(sinks)


def _rows_and_columns(tensor: Tensor, width: Size) -> list[list[tuple[Extent, Extent]]]:
    split = split_point(tensor.shape, width)
    assert split is not None, (tensor, width)
    return [merged_axes(tensor.shape[part], tensor.strides[part]) for part in (slice(split), slice(split, None))]


def _grain(columns: list[tuple[Extent, Extent]]) -> int:
    return 64 if len(columns) < 2 else power_dividing(columns[-1][0], 16)


#: Lowers a group that has no core.
RowLowering = Callable[[Group, Lowering], None]
