"""MatMulNBits, GatherBlockQuantized and DequantizeLinear."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from treadle.errors import InputError
from treadle.graph import Tensor, current_graph, elementwise
from treadle.lang import f32, i64
from treadle.motifs.formats import DENSE, Weight
from treadle.motifs.formats.nbits import Blocks, NBitsWeight, pack_bits, unpack_bits
from treadle.motifs.matmul import project
from treadle.motifs.rows import gather
from treadle.onnx.call import Call
from treadle.onnx.network import MICROSOFT
from treadle.onnx.operators.casts import float_type
from treadle.onnx.operators.indexing import along, rows_named, take
from treadle.onnx.operators.products import ViewedWeight
from treadle.onnx.operators.shapes import broadcast
from treadle.onnx.registry import operator
from treadle.onnx.values import FROM_NUMPY, Value, axis_of, carried, is_known

_SETTINGS = {"bits": (2, 4, 8), "block_size": {1 << power for power in range(4, 31)}}


def _matrix(values: np.ndarray, name: str, rows: int, columns: int) -> np.ndarray:
    if values.size != rows * columns:
        raise InputError(f"{name} has shape {list(values.shape)}, but needs {rows} x {columns} elements")
    return np.ascontiguousarray(values).reshape(rows, columns)


def _blocks(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, shape: tuple[int, int], bits: int, block: int
) -> Blocks:
    rows, count = shape[0], -(-shape[1] // block)
    if codes.dtype != np.uint8 or FROM_NUMPY.get(scales.dtype) not in DENSE:
        raise InputError(f"it needs uint8 codes and 16- or 32-bit float scales, not {codes.dtype} and {scales.dtype}")
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = unpack_bits(_matrix(zeros, "zero_points", rows, -(-count * bits // 8)), bits)[:, :count]
    elif zeros is not None:
        if FROM_NUMPY.get(zeros.dtype) not in DENSE:
            raise InputError(f"zero points must be uint8 or floats, not {zeros.dtype}")
        zeros = _matrix(zeros, "zero_points", rows, count)
    return Blocks(bits, block, shape[1], codes, _matrix(scales, "scales", rows, count), zeros)


def _regrouped(parts: Blocks, groups: np.ndarray) -> tuple[Weight, np.ndarray | None]:
    """The weight whose column k has the scale of block `groups[k]`, and the order in which it takes its input."""
    count, in_order = parts.scales.shape[1], np.arange(parts.columns) // parts.block
    groups = groups.ravel()[: parts.columns]
    if len(groups) < parts.columns or groups.dtype.kind != "i" or groups.min() < 0 or groups.max() >= count:
        raise InputError(f"g_idx needs a block from 0 to {count - 1} for each of {parts.columns} columns")
    if np.array_equal(groups, in_order):
        return NBitsWeight(parts), None
    codes, order = unpack_bits(parts.codes, parts.width)[:, : parts.columns], np.argsort(groups, kind="stable")
    if np.array_equal(groups[order], in_order):
        return NBitsWeight(replace(parts, codes=pack_bits(codes[:, order], parts.width))), order
    # Groups of unequal sizes make no blocks.
    zeros = 1 << parts.width - 1 if parts.zeros is None else parts.zeros[:, groups].astype(np.float32)
    return ViewedWeight((codes.astype(np.float32) - zeros) * parts.scales[:, groups].astype(np.float32)), None


@operator(
    "MatMulNBits", domain=MICROSOFT, weights=range(1, 5),
    only=_SETTINGS | {"weight_prepacked": (0,), "accuracy_level": range(5)},
)  # fmt: skip
def matmul_nbits(
    call: Call, a: Tensor, b: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None = None,
    g_idx: np.ndarray | None = None, bias: Tensor | None = None, *, K: int, N: int, block_size: int, bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:  # fmt: skip
    """Only accuracy level 4 lets the activations be rounded to bytes."""
    if K < 1 or N < 1 or not a.ndim or a.shape[-1] != K:
        raise InputError(f"its input is {a}, but K is {K} and N is {N}")
    codes = _matrix(b, "B", N, -(-K // block_size) * block_size * bits // 8)
    key, order = (b, scales, zero_points, N, K, bits, block_size), None

    def parts() -> Blocks:
        return _blocks(codes, scales, zero_points, (N, K), bits, block_size)

    weight: Weight
    if g_idx is None:
        weight = call.store.once(lambda: NBitsWeight(parts()), *key)
    else:
        weight, order = call.store.once(lambda: _regrouped(parts(), g_idx), *key, g_idx)
    x = a if order is None else take(a, call.tensor(order), a.ndim - 1)
    with current_graph().using(None, None if accuracy_level == 4 else "exact"):
        result = project(x, weight)
    return (result if bias is None else result + bias.reshape(N)).astype(a.dtype)


@operator("GatherBlockQuantized", domain=MICROSOFT, weights=(0, 2, 3), only=_SETTINGS)
def gather_quantised(
    call: Call, data: np.ndarray, indices: Tensor, scales: np.ndarray, zero_points: np.ndarray | None = None, *,
    bits: int = 4, block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Tensor:  # fmt: skip
    if data.ndim != 2 or (axis_of(gather_axis, 2), axis_of(quantize_axis, 2)) != (0, 1):
        raise InputError("it takes only a matrix that is gathered by rows and quantised along them")
    is_packed = data.dtype == np.uint8
    if not is_packed and (data.dtype not in (ml_dtypes.int4, ml_dtypes.uint4) or bits != 4):
        raise InputError(f"it does not take {bits}-bit data of {data.dtype}")
    shape = len(data), data.shape[1] * (8 // bits if is_packed else 1)

    def table() -> Weight:
        codes, zeros = np.ascontiguousarray(data), zero_points
        if not is_packed:  # Signed numbers are raised by 8, and their default zero point is 0.
            zeros = np.zeros(scales.shape, data.dtype) if zeros is None else zeros
            raised = 8 * (data.dtype == ml_dtypes.int4)
            codes, zeros = (pack_bits(carried(each).reshape(len(data), -1) + raised, 4) for each in (data, zeros))
        return NBitsWeight(_blocks(codes, scales, zeros, shape, bits, block_size))

    weight = call.store.once(table, data, scales, zero_points, *shape, bits, block_size)
    return gather(weight, rows_named(indices, len(data))).astype(scales.dtype)


def _spread(values: Value, x: Value, axis: int, block: int) -> Value:
    """Scales or zero points, for the whole tensor, for an axis or for blocks along it, shaped to broadcast over x."""
    if not block and values.ndim <= 1 and values.size == 1:
        return values.reshape(())
    axis = axis_of(axis, x.ndim)
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count = -(-extent // block) if block else extent
    if values.shape != ((*before, count, *after) if block else (count,)):
        raise InputError(f"scales or zero points of shape {list(values.shape)} do not fit {list(x.shape)}")
    if not block:
        return values.reshape(count, *[1] * len(after))
    repeated = broadcast(values.reshape(*before, count, 1, *after), (*before, count, block, *after))
    return along(repeated.reshape(*before, count * block, *after), axis, slice(extent))


def dequantise(x: Any, scale: Any, zero: Any = None) -> Any:
    if zero is not None:
        x = x - zero if x.dtype.is_float else x.to(i64) - zero
    return x.to(f32) * scale


@operator("DequantizeLinear", folds=True)
def dequantize_linear(
    call: Call, x: Any, scale: Any, zero_point: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    call.held_type = None
    dtype = float_type(output_dtype) if output_dtype else getattr(scale.dtype, "numpy", scale.dtype)
    factors: list[Any] = [_spread(each, x, axis, block_size) for each in (scale, zero_point) if each is not None]
    if not is_known(x, *factors):
        return elementwise(dequantise, *map(call.tensor, [x, *factors]), result_type=f32).astype(dtype)
    values, scales, *zeros = (each.astype(np.float32) for each in (x, *factors))
    return np.asarray((values - sum(zeros)) * scales).astype(dtype)
