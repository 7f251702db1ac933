"""Shapes, constants and views. A view launches nothing, and on known arrays these all fold away."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph import Extent, Tensor, full, most, product
from treadle.graph.views import broadcast_shape
from treadle.motifs.windows import concatenate, counting
from treadle.onnx.call import Call
from treadle.onnx.registry import operator
from treadle.onnx.values import Numbers, Value, are_fixed, axes_of, axis_of, is_known, sizes_array, sizes_in
from treadle.runtime.arrays import dtype_of


@operator("Constant", folds=True)
def constant(
    call: Call, *, value: Any = None, value_int: Any = None, value_ints: Any = None, value_float: Any = None,
    value_floats: Any = None,
) -> np.ndarray:  # fmt: skip
    forms = [(value, None), (value_int, "i8"), (value_ints, "i8"), (value_float, "f4"), (value_floats, "f4")]
    if len(given := [np.asarray(numbers, dtype) for numbers, dtype in forms if numbers is not None]) != 1:
        raise InputError("it needs exactly one value")
    return given[0]


operator("Identity", folds=True)(lambda call, x: x)


@operator("Shape", folds=True)
def shape_of(call: Call, x: Value, *, start: int = 0, end: int | None = None) -> np.ndarray:
    call.held_type = None
    return sizes_array(x.shape[start:end])


@operator("Size", folds=True)
def size_of(call: Call, x: Value) -> np.ndarray:
    call.held_type = None
    return sizes_array([x.size]).reshape(())


def able_to_take(call: Call, x: Value, sizes: Sequence[Extent]) -> Any:
    """NumPy would fix a symbolic size, so a known array that meets one becomes a tensor."""
    return x if are_fixed(sizes) or x.dtype == object else call.tensor(x)


def extents_of(shape: np.ndarray) -> tuple[Extent, ...]:
    if any(extent < 0 for extent in sizes_in(shape)):
        raise InputError(f"the shape {sizes_in(shape)} has a negative extent")
    return tuple(sizes_in(shape))


@operator("Reshape", folds=True, known=(1,))
def reshape(call: Call, x: Value, shape: np.ndarray, *, allowzero: int = 0) -> Any:
    extents = [
        -1 if size == -1 else x.shape[axis] if not allowzero and size == 0 else size
        for axis, size in enumerate(sizes_in(shape))
    ]
    if any(size < -1 for size in extents) or sum(size < 0 for size in extents) > 1:
        raise InputError(f"{extents} is not a shape")
    return able_to_take(call, x, extents).reshape(extents)


@operator("Flatten", folds=True)
def flatten(call: Call, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@operator("Transpose", folds=True)
def transpose(call: Call, x: Value, *, perm: Numbers = None) -> Value:
    return x.transpose(*perm or ())


@operator("Squeeze", folds=True, known=(1,))
def squeeze(call: Call, x: Value, given: np.ndarray | None = None, *, axes: Numbers = None) -> Value:
    chosen = axes_of(given, axes, x.ndim) or [axis for axis, extent in enumerate(x.shape) if extent == 1]
    if not all(x.shape[axis] == 1 for axis in chosen):
        raise InputError(f"axes {chosen} of {list(x.shape)} are not all 1")
    return x[(*(0 if axis in chosen else slice(None) for axis in range(x.ndim)), ...)]


@operator("Unsqueeze", folds=True, known=(1,))
def unsqueeze(call: Call, x: Value, given: np.ndarray | None = None, *, axes: Numbers = None) -> Value:
    rank = x.ndim + (len(axes or ()) if given is None else given.size)
    chosen = axes_of(given, axes, rank)
    return x[(*(None if axis in chosen else slice(None) for axis in range(rank)), ...)]


def broadcast(x: Value, shape: tuple[Extent, ...]) -> Value:
    return x.broadcast_to(shape) if isinstance(x, Tensor) else np.broadcast_to(x, shape)


@operator("Expand", folds=True, known=(1,))
def expand(call: Call, x: Value, shape: np.ndarray) -> Value:
    extents = broadcast_shape([x.shape, extents_of(shape)])
    return broadcast(able_to_take(call, x, extents), extents)


@operator("Tile", folds=True, known=(1,))
def tile(call: Call, x: Value, repeats: np.ndarray) -> Value:
    if repeats.shape != (x.ndim,):
        raise InputError(f"it needs a count for each axis of {list(x.shape)}")
    pairs = list(zip(extents_of(repeats), x.shape))
    spaced = able_to_take(call, x, sizes_in(repeats))[(*(None, slice(None)) * x.ndim, ...)]
    return broadcast(spaced, sum(pairs, ())).reshape([count * extent for count, extent in pairs])


@operator("ConstantOfShape", folds=True, known=(0,))
def filled(call: Call, shape: np.ndarray, *, value: np.ndarray | None = None) -> Value:
    call.held_type, extents = None, extents_of(shape)
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return np.broadcast_to(fill, extents) if are_fixed(extents) else full(extents, fill.item(), dtype_of(fill.dtype))


@operator("Range", folds=True, known=(0, 1, 2), only={"stash_type": (1,)})
def steps(call: Call, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> Value:
    first, last, step = (sizes_in(each)[0] for each in (start, limit, delta))
    if step == 0:
        raise InputError("its step is 0")
    if isinstance(step, float) or are_fixed([first, last, step]):
        count = max(math.ceil((last - first) / step), 0)
        return (first + np.arange(count) * step).astype(np.int64 if start.dtype == object else start.dtype)
    step, dtype = int(step), dtype_of(np.int64 if call.held_type is None else call.held_type)
    count = last - first if step == 1 and last >= first else most(-((first - last) // step), 0)
    return counting((count,), (step,), first, dtype)


@operator("Concat", folds=True)
def concat(call: Call, first: Value, *rest: Value, axis: int) -> Value:
    parts, axis = [first, *rest], axis_of(axis, first.ndim)
    return np.concatenate(parts, axis) if is_known(*parts) else concatenate(list(map(call.tensor, parts)), axis)  # type: ignore[arg-type]
