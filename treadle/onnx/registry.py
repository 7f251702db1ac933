"""The table of operators. A function's parameters are the operator's inputs, and its keywords the attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from treadle.onnx.network import Node

Function = Callable[..., Any]


@dataclass(frozen=True)
class Operator:
    """Its function takes a `Call` and then tensors, except as these fields say."""

    function: Function
    #: It takes known arrays as they are, and makes no tensor if all its inputs are constants.
    folds: bool = False
    #: Slots that it takes as they are, whether known or not.
    either: Collection[int] = ()
    #: Slots whose values decide a shape, and so must be known while tracing.
    known: Collection[int] = ()
    #: Slots that must be constants of the model, since they are packed once.
    weights: Collection[int] = ()
    #: Slots that must be left out, by their names.
    absent: Mapping[int, str] = field(default_factory=dict)
    #: The values that it can honour, for attributes that have others.
    only: Mapping[str, Collection[Any]] = field(default_factory=dict)
    #: The outputs that it can give.
    outputs: Collection[int] = (0,)

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    def faults(self, node: Node) -> Iterator[str]:
        """What the node asks for that the operator lacks."""
        inputs = [each for each in self._parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        keywords = {each.name: each for each in self._parameters if each.kind is each.KEYWORD_ONLY}
        any_number = any(each.kind is each.VAR_POSITIONAL for each in self._parameters)
        for slot, name in enumerate(node.inputs):
            if name and (slot in self.absent or (slot >= len(inputs) and not any_number)):
                yield f"input {self.absent.get(slot, slot)} is not supported"
        for slot, each in enumerate(inputs):
            if each.default is each.empty and not node.input(slot):
                yield f"input {slot} ({each.name}) is missing"
        for name, value in node.attributes.items():
            if name in self.only and value not in self.only[name]:
                yield f"{name}={value!r} is not supported"
            elif name not in keywords and name not in self.only:
                yield f"attribute {name} is not supported"
        for name, each in keywords.items():
            if each.default is each.empty and name not in node.attributes:
                yield f"attribute {name} is missing"
        for slot, name in enumerate(node.outputs):
            if name and slot not in self.outputs:
                yield f"output {slot} is not supported"

    def settings(self, node: Node) -> dict[str, Any]:
        """An attribute that is in `only` and is no keyword has no effect at the values that are allowed."""
        keywords = {each.name for each in self._parameters if each.kind is each.KEYWORD_ONLY}
        return {name: value for name, value in node.attributes.items() if name in keywords}


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(*names: str, domain: str = "", **traits: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys([(domain, name) for name in names], Operator(function, **traits)))
        return function

    return register


def operator_for(node: Node) -> Operator:
    return OPERATORS[node.domain, node.operator]
