"""Checks of arguments that several motifs make."""

from __future__ import annotations

import math
import sys
from numbers import Real
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph import Tensor, as_tensor
from treadle.graph.sizes import Symbolic
from treadle.lang import bf16, f16, f32


def float_tensor(value: Any, name: str, *ranks: int) -> Tensor:
    """An f32, f16 or bf16 tensor with one of the given numbers of axes, or with at least one."""
    tensor = as_tensor(value, name)
    if tensor.dtype not in (f32, f16, bf16):
        raise InputError(f"{name} has dtype {tensor.dtype.numpy}; it must be float32, float16 or bfloat16")
    if tensor.ndim not in (ranks or range(1, 65)):
        raise InputError(
            f"{name} has shape {list(tensor.shape)}; it needs {' or '.join(map(str, ranks)) or 'some'} axes"
        )
    return tensor


def shaped(value: Any, name: str, shape: tuple[Any, ...], exactly: bool = False) -> Tensor:
    """A float tensor that has the shape, or unless `exactly`, that broadcasts to it along leading axes."""
    tensor = float_tensor(value, name)
    pairs = list(zip(tensor.shape[::-1], shape[::-1]))
    fits = tensor.ndim <= len(shape) and pairs[0][0] == pairs[0][1] and all(a == b or a == 1 for a, b in pairs)
    if not (tensor.shape == shape if exactly else fits):
        raise InputError(f"{name} has shape {list(tensor.shape)}, and must match {list(shape)}")
    return tensor


def number(value: Any, name: str, low: float = -math.inf) -> float:
    """A finite number that is at least `low`."""
    # NumPy would round the bound to a narrow float's own type, in which it is infinite.
    given: Any = float(value) if isinstance(value, np.floating) else value
    given = int(given) if isinstance(given, Symbolic) else given
    is_real = isinstance(given, Real)
    if not (is_real and abs(given) <= sys.float_info.max and given >= low):
        raise InputError(f"{name} must be a finite number{f' of at least {low}' * (low > -math.inf)}, not {value!r}")
    return float(given)


def count(value: Any, name: str, low: int = 1) -> Any:
    """A whole number that is at least `low`. It stays a run-time size if it is one."""
    value = int(value) if isinstance(value, np.integer) else value
    if not isinstance(value, int | Symbolic) or isinstance(value, bool) or value < low:
        raise InputError(f"{name} must be a whole number of at least {low}, not {value!r}")
    return value


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | Symbolic):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)
