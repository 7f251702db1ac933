"""The two kinds of motif in a graph: a core owns a loop nest, and a hook runs inside one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle.graph.sizes import Size
from treadle.graph.terms import Cursor, Operand, Term
from treadle.lang import Value

if TYPE_CHECKING:
    from treadle.graph.fusion import Group
    from treadle.graph.lowering import Lowering
    from treadle.graph.nodes import Node


class Operation:
    """Instances are frozen and hashable, and hold only what is fixed when a kernel is traced."""

    #: Input 0 is changed in place.
    writes = False
    #: Leading axes that a row may not span.
    outer_axes = 0

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def row_width(self, node: Node) -> Size | None:
        """The width of the rows that it works in, if that matters to it."""
        return None

    def in_memory(self, place: int) -> bool:
        """Whether an input must be in memory, and so cannot be computed where it is used."""
        return self.writes and place == 0


class Hook(Operation):
    #: The most lanes that it can compute at once.
    grain = 64
    #: It reads its input only at the column that it computes.
    local = True
    #: It reads every input at the cursor, and does nothing else.
    elementwise = False

    def in_rows_of(self, width: Size, node: Node) -> Hook:
        """The hook as it runs in rows of this width."""
        return self

    def input_width(self, place: int, width: Size) -> Size:
        """The width of an input's rows, given that of its own."""
        return width

    def value(self, at: Cursor, *inputs: Any) -> Value:
        """Its result at the cursor. `at[input]` is an input's value there."""
        raise NotImplementedError


class Core(Operation):
    def row_width(self, node: Node) -> Size:
        return node.output.shape[-1]

    def in_memory(self, place: int) -> bool:
        return True

    def sibling_key(self, node: Node) -> Hashable | None:
        """Cores with equal keys share a launch."""
        return None

    def can_finish(self, nodes: Sequence[Node]) -> bool:
        """Whether one epilogue can hold these cores and the hooks that connect them."""
        return all(node.operation.local for node in nodes if isinstance(node.operation, Hook))

    def lower(self, group: Group, plan: Lowering) -> None:
        """Chooses a route for the group, and adds its launches to the plan."""
        raise NotImplementedError


class Slot:
    """Marks where a tensor goes among a motif's arguments."""


@dataclass(frozen=True)
class Map(Hook):
    """An elementwise motif. Arguments that are not tensors are part of the kernel."""

    function: Callable[..., Any]
    #: Each argument as (keyword or None, value or `Slot`, its repr); the repr tells 1 from 1.0, and 0.0 from -0.0.
    arguments: tuple[tuple[str | None, Any, str], ...]
    elementwise = True

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_<>")

    def call(self, values: Sequence[Any]) -> Any:
        remaining = iter(values)
        filled = [(keyword, next(remaining) if value is Slot else value) for keyword, value, _ in self.arguments]
        return self.function(*(v for keyword, v in filled if not keyword), **{k: v for k, v in filled if k})

    def value(self, at: Cursor, *inputs: Term) -> Any:
        return self.call([at[term] for term in inputs])


@dataclass(frozen=True)
class Reduce(Hook):
    """Combines `part` over each row. The core finishes it in a pass of its own, before anything reads it."""

    part: Map
    combine: Callable[[Any, Any], Any]
    identity: float
    #: A quicker way to the same total, given the core's sweep of the row and the inputs' terms.
    shortcut: Callable[..., Value] | None = None

    @property
    def name(self) -> str:
        return f"reduce({self.part.name})"

    def row_width(self, node: Node) -> Size:
        return node.inputs[0].shape[-1]


@dataclass(frozen=True)
class Store(Hook):
    """Writes input 1 over input 0."""

    writes = True

    def value(self, at: Cursor, destination: Operand, source: Term) -> Value:
        destination.store(at, at[source])
        return at[source]
