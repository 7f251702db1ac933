"""A call as the dispatcher carries it: tensors, whole numbers, handles, and text that says where each belongs."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from treadle.errors import InputError
from treadle.graph.tensor import python_scalar
from treadle.lang import DType
from treadle.runtime.arrays import dtype_of


class FlatCall:
    def __init__(self, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self.handles: list[str] = []
        named = {name: self._marked(value) for name, value in options.items()}
        self.form = json.dumps([[self._marked(value) for value in arguments], named])

    def _marked(self, value: Any, listed: bool = False) -> Any:
        """Whole numbers stay run-time values, except in a list, which is a table that the plan holds."""
        value = python_scalar(value)
        if value is None or isinstance(value, str | bool | float):
            return value
        if isinstance(value, torch.Tensor):
            return _mark("tensors", self.tensors, value)
        if isinstance(value, int | torch.SymInt):
            return int(value) if listed else _mark("numbers", self.numbers, value)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return float(value) if isinstance(value, torch.SymFloat) else bool(value)
        if isinstance(value, list | tuple):
            items = [self._marked(item, True) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict) and list(value) == ["handle"]:
            return _mark("things", self.handles, value["handle"])
        if isinstance(value, torch.dtype | np.dtype | DType | type):
            return (element_type(value) if isinstance(value, torch.dtype) else dtype_of(value)).name
        raise InputError(f"a custom op takes tensors, weights, numbers and strings, not this {type(value).__name__}")


def _mark(kind: str, collected: list[Any], value: Any) -> dict[str, int]:
    collected.append(value)
    return {kind: len(collected) - 1}


def element_type(dtype: torch.dtype) -> DType:
    return dtype_of(str(dtype).removeprefix("torch."))


def unflatten(form: str, **collected: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments and options again, from the `tensors`, `numbers` and `things` given."""

    def filled(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(filled, value)) if isinstance(value, list) else value
        ((kind, content),) = value.items()
        return tuple(filled(content)) if kind == "tuple" else collected[kind][content]

    arguments, options = json.loads(form)
    return filled(arguments), {name: filled(value) for name, value in options.items()}
