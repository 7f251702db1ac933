"""The graph that tracing a function of ops records."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from treadle.errors import InputError, TraceError, unknown
from treadle.graph.operations import Operation
from treadle.graph.sizes import Size, Symbols
from treadle.lang import DType, Target

if TYPE_CHECKING:
    from treadle.graph.tensor import Tensor

PRECISIONS = ("default", "exact")

#: The array arguments that are the very same view as an earlier one, by their places; None if others overlap too.
Aliasing = tuple[tuple[int, int], ...] | None


class Resident(ABC):
    """An argument that is not an array, and is prepared once for each device: a weight, for one."""

    @property
    @abstractmethod
    def form(self) -> Hashable:
        """Everything about it that a plan depends on."""

    @abstractmethod
    def stand_in(self) -> Self:
        """Another of the same form, without the data."""


@dataclass(frozen=True)
class Options:
    """The route family that the caller forced, and the precision asked for."""

    route: str | None = None
    precision: str = "default"

    def within(self, route: str | None, precision: str | None) -> Options:
        if precision is not None and precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        return replace(self, route=self.route if route is None else route, precision=precision or self.precision)


@dataclass(eq=False)
class Source:
    """What tensors are views of: an argument, a constant, or a node's dense result."""

    shape: tuple[Size, ...]
    dtype: DType
    node: Node | None = None
    #: The place among the call's arrays; an array that the function closed over; a table that a motif made.
    argument: int | None = None
    captured: Any = None
    constant: np.ndarray | None = None
    aligned: bool = True
    #: It is 0, 1, 2..., and in no memory, so only hooks can read it.
    counts: bool = False
    #: If it holds one value for each row of a reduction, the width of those rows.
    reduced: Size | None = None


@dataclass(eq=False)
class Node:
    operation: Operation
    inputs: tuple[Tensor, ...]
    output: Source
    options: Options
    index: int
    #: Residents and run-time sizes that the operation uses.
    extras: dict[str, Any]
    #: Nodes that must finish first because they write what this one touches, or read what it writes.
    after: list[Node] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class IndexCheck:
    """Indices that are checked before any launch if they are on the host."""

    name: str
    indices: Tensor
    low: int | None
    limit: Size
    distinct: bool


def check_indices(name: str, array: np.ndarray, low: int | None, limit: Size, distinct: bool) -> None:
    # NumPy's calls cost more than Python's own loops over a few numbers.
    indices = array.ravel().tolist() if array.size < 64 or distinct else [int(array.min()), int(array.max())]
    if indices and (max(indices) >= limit or (low is not None and min(indices) < low)):
        worst = max(indices) if max(indices) >= limit else min(indices)
        raise InputError(f"{name} holds {worst}, which is outside 0 to {int(limit) - 1}")
    if distinct and len(set(indices)) < len(indices) and len(set(named := [i for i in indices if i >= 0])) < len(named):
        raise InputError(f"{name} names a row twice, so the result would depend on which write came last")


class Graph:
    def __init__(self, target: Target, aliasing: Aliasing = (), any_order: bool = False) -> None:
        #: Whether the caller's arrays let a new result have its axes in any order in memory.
        self.any_order = any_order
        self.target, self.symbols, self.options = target, Symbols(), Options()
        self.nodes: list[Node] = []
        self.checks: list[IndexCheck] = []
        #: The place of each resident argument's stand-in, and the tensors made for arrays that were closed over.
        self.residents: dict[int, int] = {}
        self.outside: dict[Hashable, Tensor] = {}
        self.alive: list[Resident] = []
        self.known: dict[Hashable, Source] = {}
        self.twins, self._overlap = dict(aliasing or ()), aliasing is None
        self._writer: dict[object, Node] = {}
        self._readers: dict[object, list[Node]] = {}

    def add(self, operation: Operation, inputs: Sequence[Tensor], output: Source, **extras: Any) -> Source:
        node = output.node = Node(operation, tuple(inputs), output, self.options, len(self.nodes), extras)
        memories = [self._memory(tensor.source) for tensor in inputs if tensor.source.node is None]
        node.after += [self._writer[memory] for memory in memories if memory in self._writer]
        if operation.writes:
            destination = inputs[0].source
            if destination.node is not None or destination.constant is not None:
                raise InputError("only an array that is passed in can be changed in place")
            node.after += self._readers.pop(memories[0], [])
            self._writer[memories.pop(0)] = node
        for memory in memories:
            self._readers.setdefault(memory, []).append(node)
        self.nodes.append(node)
        return output

    def last_write(self, tensors: Sequence[Tensor]) -> int:
        """The index of the last node that changed any of the tensors in place, or -1."""
        writers = (self._writer.get(self._memory(tensor.source)) for tensor in tensors if tensor.source.node is None)
        return max((writer.index for writer in writers if writer), default=-1)

    def may_alias(self, a: Tensor, b: Tensor) -> bool:
        return a.source.node is None and b.source.node is None and self._memory(a.source) is self._memory(b.source)

    def _memory(self, source: Source) -> object:
        return self if self._overlap and source.constant is None and not source.counts else source

    @contextmanager
    def recording(self) -> Iterator[Self]:
        outer, _state.graph = active_graph(), self
        try:
            yield self
        finally:
            _state.graph = outer

    @contextmanager
    def using(self, route: str | None, precision: str | None) -> Iterator[None]:
        outer, self.options = self.options, self.options.within(route, precision)
        yield
        self.options = outer


class _State(threading.local):
    graph: Graph | None = None


_state = _State()


def active_graph() -> Graph | None:
    return _state.graph


def current_graph() -> Graph:
    if _state.graph is None:
        raise TraceError("tensors exist only inside a function given to treadle.op or treadle.compile")
    return _state.graph
