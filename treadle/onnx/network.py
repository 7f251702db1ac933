"""A model's graph as plain records, which are cheap to rewrite and to walk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MICROSOFT, RYZEN_AI = "com.microsoft", "com.ryzenai"


@dataclass(frozen=True, eq=False)
class Node:
    """An input or output that is left out has the name ""."""

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    domain: str = ""
    #: The model's opset for the domain.
    version: int = 1
    #: The file's name for the node, and its operator there. Rewriting keeps both, for messages.
    name: str = ""
    origin: str = ""

    def is_a(self, *operators: str, domain: str = "") -> bool:
        return self.operator in operators and self.domain == domain

    def input(self, slot: int) -> str:
        return self.inputs[slot] if slot < len(self.inputs) else ""

    def __str__(self) -> str:
        return f"{self.origin} node {self.name!r}"


@dataclass(frozen=True)
class Port:
    """An input or output of the model. A dimension is a number or the name of a symbol; None is an unknown rank."""

    name: str
    dtype: np.dtype | None
    shape: list[int | str] | None
    #: As onnxruntime spells it, such as "tensor(float)".
    type: str


def named_dimensions(port: str, extents: Iterable[Any]) -> list[int | str]:
    """An unnamed dimension is a symbol of its own."""
    return [f"{port}_d{axis}" if extent in (None, "", -1) else extent for axis, extent in enumerate(extents)]


class Constants:
    """A stored tensor is read when it is first needed, so one that no node uses is never touched."""

    def __init__(self, readers: dict[str, Callable[[], np.ndarray]]) -> None:
        self._readers, self._values = readers, dict[str, np.ndarray]()

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._readers

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._values:
            self._values[name] = self._readers.pop(name)()
        return self._values[name]

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self._values[name] = values


@dataclass(eq=False)
class Network:
    inputs: list[Port]
    outputs: list[Port]
    #: Each comes after those that make its inputs.
    nodes: list[Node]
    constants: Constants
    #: The file's inputs that have an initializer. They are among the constants, and not among `inputs`.
    initialised: Collection[str] = ()

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def private_producers(self, readers: int = 1) -> dict[str, Node]:
        """The nodes that make the values that are read just so many times."""
        uses = Counter([*(name for node in self.nodes for name in node.inputs), *(port.name for port in self.outputs)])
        return {name: node for name, node in self.producers().items() if uses[name] == readers}

    def needed_for(self, names: Iterable[str], given: Collection[str] = ()) -> list[Node]:
        """The nodes that compute these values from the given ones, in order."""
        wanted, needed = set(names), []
        for node in reversed(self.nodes):
            if any(name and name in wanted and name not in given for name in node.outputs):
                needed.append(node)
                wanted.update(node.inputs)
        return needed[::-1]
