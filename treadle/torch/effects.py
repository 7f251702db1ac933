"""What a call returns and what it changes, found by tracing it. PyTorch's symbolic sizes stay symbolic."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from treadle.errors import InputError
from treadle.graph import Compiled, Resident, Spec, Tensor
from treadle.graph.sizes import evaluator, guard_test, text
from treadle.motifs.rows import op
from treadle.targets import find_target
from treadle.torch.forms import element_type, unflatten


@dataclass(frozen=True)
class Effects:
    """It serves every call whose sizes satisfy the guards that tracing met."""

    #: The op's result, with each tensor as its place among the call's tensors followed by the new ones.
    returns: Any
    written: list[int]
    closed_over: list[torch.Tensor]
    dtypes: list[torch.dtype]
    #: The new tensors' shapes as an expression, and that and the guards as functions of the sizes.
    expression: str
    shapes: Any
    serves: Any

    def new_tensors(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> list[torch.Tensor]:
        shapes = self.shapes(*_sizes(tensors, numbers))
        return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, self.dtypes)]


def _sizes(tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    return [*(extent for tensor in tensors for extent in tensor.shape), *numbers]


def _example(size: Any) -> int:
    """`int` would fix a symbolic size for the whole compiled graph."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return int(size if hint is None else hint)


def map_leaves(change: Any, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map_leaves(change, item) for item in value)
    return None if value is None else change(value)


class FlatOp:
    """One form of call to an op. `run` takes its tensors, numbers and things in a row, and returns the new tensors."""

    def __init__(self, original: Compiled, form: str, tensors: int, numbers: int) -> None:
        self._original, self._form, self._ends = original, form, (tensors, tensors + numbers)
        self._effects: dict[Hashable, list[Effects]] = {}
        self.run = self._named(op(lambda *flat: self._trace(flat)[1]))

    def _named(self, flat: Compiled) -> Compiled:
        flat.__name__ = self._original.__name__
        return flat

    def _trace(self, flat: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        tensors, new = flat[: self._ends[0]], list[Tensor]()

        def place(result: Any) -> int:
            if not isinstance(result, Tensor):
                raise InputError(f"it returns a {type(result).__name__}; a result is a tensor, a tuple of them or None")
            for index, tensor in enumerate(tensors):
                if result is tensor:
                    return index
            new.append(result if result.source.node else result.copy())  # A custom op may return no view.
            return len(tensors) + len(new) - 1

        arguments, options = unflatten(
            self._form, tensors=tensors, numbers=flat[slice(*self._ends)], things=flat[self._ends[1] :]
        )
        return map_leaves(place, self._original(*arguments, **options)), new

    def effects(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], things: Sequence[Any]) -> Effects:
        key = (
            *((tensor.dtype, tensor.ndim) for tensor in tensors),
            *(thing.form if isinstance(thing, Resident) else thing for thing in things),
        )
        sizes, known = _sizes(tensors, numbers), self._effects.setdefault(key, [])
        examples = list(map(_example, sizes))
        if (found := next((each for each in known if each.serves(*examples)), None)) is None:
            known.append(found := self._find_effects(tensors, numbers, things))
        bool(found.serves(*sizes))  # On symbolic sizes, this makes our guards PyTorch's too.
        return found

    def _find_effects(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], things: Sequence[Any]) -> Effects:
        symbols: list[str] = []

        def traced(*flat: Any) -> Any:
            symbols.extend(map(text, _sizes(flat[: self._ends[0]], flat[slice(*self._ends)])))
            return self._trace(flat)

        specs = [Spec(tuple(map(_example, tensor.shape)), element_type(tensor.dtype)) for tensor in tensors]
        graph, (returns, new) = self._named(op(traced)).graph(
            *specs, *map(_example, numbers), *things, target=find_target("portable")
        )
        written = {node.inputs[0].source.argument for node in graph.nodes if node.operation.writes}
        if None in written:
            raise InputError(f"{self.run.__name__} changes an array that it closes over. Pass that as an argument.")
        expression = "[" + ", ".join(f"[{', '.join(map(text, tensor.shape))}]" for tensor in new) + "]"
        return Effects(
            returns,
            [place for place in range(len(tensors)) if place in written],
            [each.source.captured for each in graph.outside.values() if torch.is_tensor(each.source.captured)],
            [getattr(torch, tensor.dtype.numpy_name) for tensor in new],
            expression,
            evaluator(symbols, expression),
            guard_test(symbols, graph.symbols.guards),
        )
