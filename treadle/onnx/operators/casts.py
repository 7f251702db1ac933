"""Cast, and rounding to the 8-bit floats."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from treadle.errors import InputError
from treadle.graph import Tensor, elementwise
from treadle.lang import copysign, exponent_of, f32, larger, power_of_two, round_even, select, smaller
from treadle.onnx.call import Call
from treadle.onnx.registry import operator
from treadle.onnx.values import FP8, FROM_NUMPY, Value

_TARGETS = {int(ir.DataType.from_numpy(dtype)): dtype for dtype in (*FROM_NUMPY, *FP8)}


def round_to_fp8(x: Any, digits: int, least_exponent: int, largest: float, beyond: float, signed_zero: bool) -> Any:
    """The nearest number with so many binary digits after the point. A magnitude past `largest` becomes `beyond`."""
    exponent = smaller(larger(exponent_of(abs(x)), least_exponent), 64) - digits
    size = round_even(abs(x) * power_of_two(-exponent)) * power_of_two(exponent)
    rounded = copysign(select(size > largest, beyond, size), x)
    return rounded if signed_zero else select(size == 0, 0.0, rounded)


def rounded_to(x: Tensor, dtype: np.dtype, saturate: bool) -> Tensor:
    """The values that an fp8 type holds, as f32."""
    limits, overflow = ml_dtypes.finfo(dtype), math.inf if dtype == ml_dtypes.float8_e5m2 else math.nan
    largest, signed_zero = float(limits.max), not dtype.name.endswith("uz")
    settings = int(limits.nmant), int(limits.minexp), largest, largest if saturate else overflow, signed_zero
    return elementwise(round_to_fp8, x.astype(f32), *settings)


def converted(call: Call, x: Value, dtype: np.dtype, saturate: bool = True) -> Value:
    if isinstance(x, np.ndarray) and x.dtype == object:
        if dtype in (np.int32, np.int64):
            call.held_type = dtype
            return x
        x = call.tensor(x)
    call.held_type = dtype if dtype in FP8 else None
    if isinstance(x, Tensor):
        return rounded_to(x, dtype, saturate) if dtype in FP8 else x.astype(dtype)
    if dtype in FP8 and saturate:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x.astype(np.float32), -largest, largest)
    with np.errstate(over="ignore", invalid="ignore"):
        return x.astype(dtype, copy=False)


@operator("Cast", folds=True, only={"to": _TARGETS, "round_mode": ("up",)})
def cast(call: Call, x: Value, *, to: int, saturate: int = 1) -> Value:
    return converted(call, x, _TARGETS[to], bool(saturate))


def float_type(code: int) -> np.dtype:
    if code not in _TARGETS or _TARGETS[code] not in FROM_NUMPY or not FROM_NUMPY[_TARGETS[code]].is_float:
        raise InputError(f"a result of ONNX type {code} is not supported")
    return _TARGETS[code]
