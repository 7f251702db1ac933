"""Taking parts of a tensor: slices, which are views, and gathers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph import Extent, Tensor, ceil_div, elementwise, product
from treadle.lang import i64, larger, select, smaller
from treadle.motifs.rows import gather
from treadle.motifs.rows.publish import index_tensor
from treadle.motifs.windows import counting, pad, places_along, size_tensor
from treadle.onnx.call import Call
from treadle.onnx.operators.shapes import able_to_take, extents_of
from treadle.onnx.registry import operator
from treadle.onnx.values import Numbers, Value, axes_of, axis_of, sizes_array, sizes_in


def along(x: Value, axis: int, index: Any) -> Value:
    return x[(*[slice(None)] * axis, index, ...)]


def _reversed(x: Value, axis: int) -> Value:
    if isinstance(x, np.ndarray):
        return np.flip(x, axis)
    strides = tuple(-stride if other == axis else stride for other, stride in enumerate(x.strides))
    return replace(x, strides=strides, offset=x.offset + (x.shape[axis] - 1) * x.strides[axis])


@operator("Slice", folds=True, known=(1, 2, 3, 4))
def sliced(
    call: Call, x: Value, firsts: Any = None, lasts: Any = None, chosen: Any = None, strides: Any = None, *,
    starts: Numbers = None, ends: Numbers = None, axes: Numbers = None,
) -> Value:  # fmt: skip
    firsts, lasts = (
        sizes_in((starts or ()) if firsts is None else firsts),
        sizes_in((ends or ()) if lasts is None else lasts),
    )
    steps = [1] * len(firsts) if strides is None else list(map(int, sizes_in(strides)))
    x = able_to_take(call, x, firsts + lasts)
    for axis, start, stop, step in zip(
        axes_of(chosen, axes or range(len(firsts)), x.ndim), firsts, lasts, steps, strict=True
    ):
        if step < 0:  # In the reversed axis, index i is -1 - i. A start before the first element means the first.
            start = -1 if start < -x.shape[axis] else -1 - start
            x, stop, step = _reversed(x, axis), -1 - stop, -step
        x = along(x, axis, slice(start, stop, step))
    return x


@operator("Split", folds=True, known=(1,), outputs=range(1 << 16))
def split_up(
    call: Call, x: Value, given: Any = None, *, axis: int = 0, split: Numbers = None, num_outputs: int = 0
) -> list[Value]:
    axis, count = axis_of(axis, x.ndim), len(call.node.outputs)
    extent, sizes = x.shape[axis], sizes_in((split or ()) if given is None else given)
    if not sizes:
        sizes = [each := ceil_div(extent, count)] * (count - 1) + [extent - each * (count - 1)]
    if len(sizes) != count or num_outputs not in (0, count) or sum(sizes) != extent or any(size < 0 for size in sizes):
        raise InputError(f"an axis of {extent} cannot be split into {count} parts of {sizes}")
    x = able_to_take(call, x, sizes)
    return [along(x, axis, slice(sum(sizes[:part]), sum(sizes[: part + 1]))) for part in range(count)]


def row_of(index: Any, extent: Any, first: Any = 0, step: Any = 1) -> Any:
    """A negative index counts from the end. One that is out of range gives -1, which the gather reports."""
    index = index.to(i64)
    index = select(index < 0, index + extent, index)
    return select((index >= 0) & (index < extent), first + index * step, -1)


def rows_named(indices: Tensor, extent: Extent, *placing: Tensor) -> Tensor:
    return elementwise(row_of, index_tensor(indices, "indices"), size_tensor(extent), *placing)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    outer, extent, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not axis:
        return gather(x, rows_named(indices, extent))
    firsts = counting((product(outer), *indices.shape), (extent, *[0] * indices.ndim))
    rows = gather(x.reshape(product(outer) * extent, *inner), rows_named(indices, extent, firsts))
    return rows.reshape(*outer, *indices.shape, *inner)


@operator("Gather", folds=True)
def gathered(call: Call, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, x.ndim)
    if isinstance(indices, np.ndarray):
        if isinstance(x, np.ndarray) and (x.dtype == object or indices.dtype != object):
            return np.take(x[None], indices.astype(np.int64), axis + 1)[0, ...]
        if not indices.ndim:
            return along(call.tensor(x), axis, sizes_in(indices)[0])
    return take(call.tensor(x), call.tensor(indices), axis)


@operator("GatherElements")
def gathered_elements(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if indices.ndim != x.ndim or any(indices.shape[a] > x.shape[a] for a in range(x.ndim) if a != axis):
        raise InputError(f"indices {indices} do not fit {x}")
    steps = [product(x.shape[other + 1 :]) for other in range(x.ndim)]
    firsts = counting(indices.shape, (*steps[:axis], 0, *steps[axis + 1 :]))
    return gather(x.reshape(x.size), rows_named(indices, x.shape[axis], firsts, size_tensor(steps[axis])))


def source_of(place: Any, extent: Any, mode: str) -> Any:
    """The index that a place outside an axis takes its value from."""
    if mode == "edge":
        return smaller(larger(place, 0), extent - 1)
    if mode == "wrap":
        return place % extent
    return extent - 1 - abs(place % larger(2 * extent - 2, 1) - (extent - 1))


@operator("Pad", known=(1, 2, 3), only={"mode": ("constant", "edge", "reflect", "wrap")})
def padded(
    call: Call, x: Any, given: np.ndarray | None = None, fill: np.ndarray | None = None,
    axes: np.ndarray | None = None, *, mode: str = "constant", pads: Numbers = None, value: float = 0,
) -> Any:  # fmt: skip
    """A negative amount crops, before anything is added."""
    amounts, chosen = sizes_in((pads or ()) if given is None else given), axes_of(axes, range(x.ndim), x.ndim)
    if len(amounts) != 2 * len(chosen):
        raise InputError(f"it needs {2 * len(chosen)} amounts, not {len(amounts)}")
    starts, shape = [0] * x.ndim, list(x.shape)
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :]):
        starts[axis], shape[axis] = 0 if before < 0 else before, x.shape[axis] + before + after
        x = along(x, axis, slice(-before if before < 0 else None, after if after < 0 else None))
    larger_shape = extents_of(sizes_array(shape))
    if mode == "constant":
        value = value if fill is None or not fill.size else int(fill.item()) if fill.dtype == object else fill.item()
        return pad(x, larger_shape, starts, value)
    for axis in (axis for axis in chosen if shape[axis] != x.shape[axis]):
        if x.shape[axis] == 0:
            raise InputError(f"axis {axis} is empty, so it has no values to pad with")
        places = places_along((shape[axis],), 0, -starts[axis])
        x = take(x, elementwise(source_of, places, size_tensor(x.shape[axis]), mode), axis)
    return x


def in_triangle(x: Any, column: Any, row: Any, diagonal: Any, upper: bool) -> Any:
    return select(column - row >= diagonal if upper else column - row <= diagonal, x, 0)


@operator("Trilu")
def triangle(call: Call, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.ndim < 2:
        raise InputError(f"{x} is not a matrix")
    places = places_along(x.shape, -1), places_along(x.shape, -2)
    return elementwise(in_triangle, x, *places, 0 if k is None else k.reshape(()), bool(upper), result_type=x.dtype)
