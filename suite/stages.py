"""A traced function as the things that its author wrote: calls of ops, and the motifs between them."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from treadle.graph import Compiled, Node, Tensor, apply, as_tensor, example
from treadle.graph.copies import map_arrays
from treadle.graph.nodes import Graph, Options, active_graph
from treadle.graph.signature import Signature
from treadle.lang.tracing import describe
from treadle.suite.reference import flatten
from treadle.targets import find_target

_PACKAGE = os.path.join(Path(__file__).parents[1], "")


@dataclass(frozen=True)
class Stage:
    name: str
    #: The line of the caller's own code that it comes from.
    line: str
    function: Callable[..., Any]
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    options: Options
    results: Sequence[Tensor]

    @classmethod
    def of_node(cls, node: Node, within: str = "") -> Stage:
        shape, name = tuple(map(example, node.output.shape)), node.operation.name

        def function(*inputs: Tensor, **extras: Any) -> Tensor | None:
            [int(extent) for tensor in inputs for extent in tensor.shape]  # The result's extents are fixed too.
            result = apply(node.operation, inputs, shape, node.output.dtype, **extras)
            return None if node.operation.writes else result

        name += f" in {within}" * (within not in ("", name))
        results = [] if node.operation.writes else [Tensor.of(node.output)]
        return cls(name, _callers_line(), function, node.inputs, node.extras, node.options, results)


def _callers_line() -> str:
    for frame, number in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return describe((frame.f_code.co_filename, number))
    return ""


class Stages(Graph):
    """A shipped op is one stage, as is each op in `whole`. Any other is taken apart."""

    def __init__(
        self, op: Compiled, arguments: Sequence[Any], options: Mapping[str, Any], whole: Collection[Compiled]
    ) -> None:
        # Tracing for a GPU takes closed-over arrays as dense.
        super().__init__(find_target("sm_80"))
        self.stages: list[Stage] = []
        self._whole, self._calls = whole, list[Compiled]()
        inline = Compiled._inline

        def watched(called: Compiled, /, *given: Any, **keywords: Any) -> Any:
            call = partial(inline, called)
            return self._watch(called, call, given, keywords) if active_graph() is self else call(*given, **keywords)

        # A graph holds motifs, and no trace of which op added them.
        with patch.object(Compiled, "_inline", watched), self.recording():
            Signature.of_specs(arguments, options).call(op._inline, self)

    def _is_whole(self, op: Compiled) -> bool:
        return op in self._whole or op.function.__module__.startswith("treadle.ops.")

    def _watch(self, op: Compiled, call: Callable[..., Any], given: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        is_stage = self._is_whole(op) and not any(map(self._is_whole, self._calls))
        self._calls.append(op)
        result = call(*given, **keywords)
        self._calls.pop()
        if is_stage:
            given = [_traced(value) for value in given]
            keywords = {name: _traced(value) for name, value in keywords.items()}
            results = [tensor for tensor in flatten(result) if tensor is not None]
            self.stages.append(Stage(op.__name__, _callers_line(), op, given, keywords, self.options, results))
        return result

    def add(self, *arguments: Any, **extras: Any) -> Any:
        source = super().add(*arguments, **extras)
        if not any(map(self._is_whole, self._calls)):
            within = self._calls[-1].__name__ if len(self._calls) > 1 else ""
            self.stages.append(Stage.of_node(self.nodes[-1], within))
        return source


def _traced(value: Any) -> Any:
    """With each array that the function closed over as its tensor."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_traced, value))
    return map_arrays(as_tensor, value)
