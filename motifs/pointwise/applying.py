"""Applying a mode to tensors: its checks, and the types that it works in."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import InputError, unknown
from treadle.graph import Tensor, as_tensor, constant, elementwise, example, positions_along
from treadle.graph.sizes import Symbolic
from treadle.graph.tensor import python_scalar
from treadle.graph.terms import working_type
from treadle.lang import DType, boolean, f32, f64, i32, i64, u8, u64
from treadle.lang.types import promote
from treadle.motifs.checks import count, number
from treadle.motifs.pointwise.modes import MODES, Mode, binary_select
from treadle.runtime.arrays import dtype_of

Operand = Tensor | bool | int | float

_NO_CLIP = {"relu_lower_clip": -math.inf, "relu_upper_clip": math.inf}


def apply_mode(name: str, inputs: Sequence[Any], parameters: Mapping[str, Any], dtype: DType | None = None) -> Tensor:
    """Inputs are arrays or Python numbers. A parameter of None is not set, and `dtype` converts the result."""
    if name not in MODES:
        raise unknown("mode", name, sorted(MODES))
    mode = MODES[name]
    if len(inputs) != mode.inputs:
        raise InputError(f"{name} takes {mode.inputs} input{'s' * (mode.inputs > 1)}, not {len(inputs)}")
    given = {key: value for key, value in parameters.items() if value is not None}
    if strays := sorted(given.keys() - mode.parameters.keys()):
        raise InputError(f"{name} has no parameter {strays[0]}; it takes {', '.join(mode.parameters) or 'none'}")
    operands = [as_operand(value, f"input {place} of {name}") for place, value in enumerate(inputs)]
    if mode.kind == "place":
        result = _indices(as_tensor(inputs[0], "the input of gen_index"), list(given.values()), dtype)
    else:
        result = _compute(name, mode, operands, _settings(mode, given), dtype)
    check_count([example(extent) for extent in result.shape], f"the result of {name}")
    return result


def check_count(extents: Sequence[int], what: str) -> None:
    """Offsets are signed 64-bit counts of bytes, and an element has up to 8. An empty array has strides too."""
    if math.prod(filter(None, extents)) >= 2**60:
        raise InputError(f"{what} has shape {list(extents)}, whose element count overflows: it must be below 2^60")


def as_operand(value: Any, name: str) -> Operand:
    value = int(value) if isinstance(value, Symbolic) else python_scalar(value)
    return value if isinstance(value, int | float) else as_tensor(value, name)


def _settings(mode: Mode, given: Mapping[str, Any]) -> dict[str, float]:
    """hipDNN's parameters are f32. Only a clip may be infinite, and then it clips nothing."""
    settings = {}
    for key, value in given.items():
        if not (isinstance(value, float) and value == _NO_CLIP.get(key)):
            value = number(rounded(number(value, key), f32).item(), f"{key}, as a float32,")
        settings[mode.parameters[key]] = value
    if "softplus_beta" in given and settings["beta"] <= 0:
        raise InputError(f"softplus_beta must be above 0, not {given['softplus_beta']}")
    if settings.get("low", 0.0) > settings.get("high", math.inf):
        raise InputError(f"relu_lower_clip {settings.get('low', 0.0)} is above relu_upper_clip {settings['high']}")
    return settings


def _indices(x: Tensor, axes: list[Any], dtype: DType | None) -> Tensor:
    if len(axes) != 1:
        raise InputError("gen_index needs one axis, given as axis_tensor_uid or as axis")
    if (axis := int(count(axes[0], "the axis of gen_index", -x.ndim))) >= x.ndim:
        raise InputError(f"gen_index has axis {axis}, but its input {x} has {x.ndim} axes")
    return positions_along(x.shape, axis % x.ndim, dtype or (i32 if x.shape[axis] <= 2**31 else i64))


def _common_type(operands: Sequence[Operand]) -> DType:
    """Any float wins over the integers. A Python number gives way to an array of its own kind or a higher one."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Tensor)]
    numbers = {type(operand) for operand in operands}
    if floats := sorted({dtype for dtype in dtypes if dtype.is_float}, key=lambda dtype: dtype.bits):
        return promote(floats[-1], floats[max(len(floats) - 2, 0)])
    if float in numbers:
        return f32
    dtype = dtype_of(np.result_type(bool, *(dtype.numpy for dtype in dtypes)))
    return i64 if dtype is boolean and int in numbers else dtype


@np.errstate(over="ignore")
def rounded(value: Any, dtype: DType) -> np.ndarray:
    if dtype.is_integer and isinstance(value, float) and not value.is_integer():
        raise InputError(f"{value} is not a whole number, so it does not fit {dtype.numpy}")
    try:
        return np.array(value if dtype.is_integer else float(value), dtype.numpy)
    except (OverflowError, ValueError):
        raise InputError(f"{value} does not fit {dtype.numpy}; pass it as an array of a wider type") from None


def computed_as(operand: Operand, dtype: DType) -> Tensor:
    """A number is data, so another value compiles nothing. Booleans are computed on as bytes."""
    dtype = u8 if dtype is boolean else dtype
    if not isinstance(operand, Tensor):
        return constant(rounded(operand, dtype))
    return operand if working_type(operand.dtype) is working_type(dtype) else operand.astype(working_type(dtype))


def _truth(operand: Operand) -> Tensor:
    return operand.astype(boolean) if isinstance(operand, Tensor) else constant(np.array(bool(operand)))


def _comparable(x: Operand, y: Operand) -> tuple[list[Operand], DType]:
    """Operands that are in the same order as these two, and the type in which NumPy's answer is found."""
    pair, common = [x, y], _common_type([x, y])
    whole = [each for each in pair if isinstance(each, Tensor) and not each.dtype.is_float]
    if len(whole) == 2 and common is f64:
        # No integer type holds a u64 and a negative number, which compare as 1 and 0.
        negative = apply_mode("cmp_lt", [next(each for each in whole if each.dtype is not u64), 0], {})
        stand_ins = [(computed_as(int(each.dtype is u64), u64), each.astype(u64)) for each in whole]
        return [elementwise(binary_select, *choices, negative, result_type=u64) for choices in stand_ins], u64
    if whole and common.is_float:
        return pair, f64 if whole[0].dtype.bits > 16 or float in map(type, pair) else common
    if whole and common.is_integer:  # A number beyond the array's type is as far from every element as an infinity.
        limits = np.iinfo(common.numpy)
        for place, each in enumerate(pair):
            if not isinstance(each, Tensor) and not limits.min <= each <= limits.max:
                pair[place], common = math.inf if each > 0 else -math.inf, f32
    return pair, common


def _compute(
    name: str, mode: Mode, operands: list[Operand], settings: Mapping[str, Any], dtype: DType | None
) -> Tensor:
    if mode.kind == "logic":
        return elementwise(mode.function, *map(_truth, operands), result_type=dtype or boolean)
    values, masks = operands[:2], [_truth(operand) for operand in operands[2:]]
    compares = mode.kind == "comparison"
    values, common = _comparable(*values) if compares else (values, _common_type(values))
    if mode.kind in ("float", "f32") and not common.is_float and (mode.whole is None or settings):
        needs_every_bit = dtype is not None and (dtype.is_integer or dtype is f64)
        common = f64 if mode.kind == "float" and needs_every_bit else f32
    if mode.kind == "f32" and common is f64:
        raise InputError(f"{name} is computed in float32 and has no float64 form; convert its input")
    if common is boolean and not mode.takes_booleans:
        raise InputError(f"{name} does not apply to booleans; use logical_not or cmp_neq")
    function = mode.function if common.is_float else mode.whole or mode.function
    # A number is compared as the array's own type would hold it, but takes part in arithmetic as an f32.
    tensors = [computed_as(value, common if compares else working_type(common)) for value in values]
    if common is boolean:
        return elementwise(function, *tensors, *masks, result_type=boolean).astype(dtype or boolean)
    return elementwise(function, *tensors, *masks, result_type=dtype or (boolean if compares else common), **settings)
