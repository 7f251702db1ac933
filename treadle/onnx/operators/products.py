"""MatMul, Gemm and Conv, all through the matmul motif. A constant is packed once; a tensor is read where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph import Extent, Tensor, ceil_div, most, product
from treadle.graph.views import broadcast_shape
from treadle.lang import DType, f32, i32
from treadle.motifs.checks import float_tensor
from treadle.motifs.formats import DENSE, Weight
from treadle.motifs.matmul import project, project_batches
from treadle.motifs.matmul.core import can_choose_among
from treadle.motifs.windows import counting, windows
from treadle.onnx.call import Call
from treadle.onnx.registry import operator
from treadle.onnx.values import FROM_NUMPY, Numbers, Value


class ViewedWeight(Weight):
    """Floats in any order in memory. They are put in order only while they are being packed."""

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(DENSE[FROM_NUMPY[values.dtype]], values.shape)
        self._values = values

    def blocks(self) -> np.ndarray:
        return np.ascontiguousarray(self._values).ravel().view(np.uint8)


def weight_of(call: Call, rows: Value) -> Weight | Tensor:
    """Rows [N, K], or a stack of them, as the matmul motif takes them."""
    if isinstance(rows, np.ndarray) and FROM_NUMPY.get(rows.dtype) in DENSE:
        return call.store.once(lambda: ViewedWeight(rows), "weight", rows, rows.shape)
    return call.tensor(rows)


def _in_batches(x: Tensor, matrices: Weight | Tensor) -> Tensor:
    """x [..., M, K] times matrices [..., N, K], for a stack that is empty, or too long for rows to choose among."""
    x = float_tensor(x, "x")
    matrices = matrices if isinstance(matrices, Weight) else float_tensor(matrices, "the second operand")
    if x.shape[-1] != matrices.shape[-1]:
        raise InputError(f"x has shape {list(x.shape)}, but the second operand's K is {matrices.shape[-1]}")
    return project_batches(x, matrices)


def stacked_product(call: Call, a: Tensor, rows: Value) -> Tensor:
    """a [..., M, K] times rows [..., N, K], in f32. The leading axes broadcast."""
    stack, matrix = rows.shape[:-2], rows.shape[-2:]
    batch = broadcast_shape([a.shape[:-2], stack])
    if all(extent == 1 for extent in stack):
        result = project(a, weight_of(call, rows.reshape(matrix)), name="the second operand, transposed,")
        return result.reshape(*batch, *result.shape[-2:])
    a, b = a.broadcast_to((*batch, *a.shape[-2:])), call.tensor(rows)
    if not can_choose_among(product(stack)):
        return _in_batches(a, b.broadcast_to((*batch, *matrix)))
    steps = [0 if stack[axis] == 1 else product(stack[axis + 1 :]) for axis in range(len(stack))]
    ids = counting((*batch, a.shape[-2]), (*[0] * (len(batch) - len(stack)), *steps, 0), dtype=i32)
    return project(a, b.reshape(product(stack), *matrix), ids, "the second operand, transposed,")


@operator("MatMul", either=(1,))
def matmul(call: Call, a: Tensor, b: Value) -> Tensor:
    return matmul_as(call, a, b, a.dtype)


def matmul_as(call: Call, a: Tensor, b: Value, dtype: DType) -> Tensor:
    if not a.ndim or not b.ndim:
        raise InputError("it cannot take a scalar")
    rows = b[None] if b.ndim == 1 else b.transpose(*range(b.ndim - 2), -1, -2)
    result = stacked_product(call, a[None] if a.ndim == 1 else a, rows).astype(dtype)
    return result[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


@operator("Gemm", either=(1,))
def gemm(
    call: Call, a: Tensor, b: Value, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    if a.ndim < 1 + bool(transA) or b.ndim != 2:
        raise InputError(f"it takes rows and a matrix, not {list(a.shape)} and {list(b.shape)}")
    rows = a.transpose(*range(a.ndim - 2), -1, -2) if transA else a
    result = project(rows, weight_of(call, b if transB else b.transpose()), name="B, as rows,")
    result = result if alpha == 1 else result * alpha
    if c is not None and beta:
        result = result + (c if beta == 1 else c.astype(f32) * beta).broadcast_to(result.shape)
    return result.astype(a.dtype)


def _same_padding(mode: str, extents: Sequence[Extent], reaches: Sequence[int], steps: Sequence[int]) -> list[Any]:
    totals = [
        reach - 1 if step == 1 else most((ceil_div(extent, step) - 1) * step + reach - extent, 0)
        for extent, reach, step in zip(extents, reaches, steps)
    ]
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return small + large if mode == "SAME_UPPER" else large + small


@operator("Conv", either=(1,), only={"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")})
def convolve(
    call: Call, x: Tensor, w: Value, bias: Tensor | None = None, *, auto_pad: str = "NOTSET", dilations: Numbers = None,
    group: int = 1, kernel_shape: Numbers = None, pads: Numbers = None, strides: Numbers = None,
) -> Tensor:  # fmt: skip
    """Each window is a row of the product, which reads it from a view. Each group has its own matrix of a stack."""
    rank, sizes = x.ndim - 2, [int(size) for size in w.shape[2:]]
    steps, dilations, amounts = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if rank < 1 or w.ndim != x.ndim or group < 1 or w.shape[0] % group or x.shape[1] != w.shape[1] * group:
        raise InputError(f"weights {list(w.shape)} in {group} groups do not fit {x}")
    lengths_fit = (len(steps), len(dilations), len(amounts)) == (rank, rank, 2 * rank)
    if not lengths_fit or list(kernel_shape or sizes) != sizes or min(*steps, *dilations) < 1 or min(amounts) < 0:
        raise InputError(f"its strides, dilations, pads or kernel_shape do not fit weights {list(w.shape)}")
    if auto_pad.startswith("SAME"):
        amounts = _same_padding(auto_pad, x.shape[2:], [(n - 1) * gap + 1 for n, gap in zip(sizes, dilations)], steps)
    seen = windows(x, sizes, steps, dilations, list(zip(amounts, amounts[rank:])))
    places, filters, depth = (x.shape[0], *seen.shape[2 : 2 + rank]), int(w.shape[0]), int(product(w.shape[1:]))
    patches = seen.transpose(0, *range(2, 2 + rank), 1, *range(2 + rank, seen.ndim))
    if group == 1:
        result = project(patches.reshape(*places, depth), weight_of(call, w.reshape(filters, depth)))
    else:
        matrices = weight_of(call, w.reshape(group, filters // group, depth))
        if can_choose_among(group):
            ids = counting((*places, group), (*[0] * len(places), 1), dtype=i32)
            result = project(patches.reshape(*places, group, depth), matrices, ids)
        else:
            by_group = patches.reshape(product(places), group, depth).transpose(1, 0, 2)
            result = _in_batches(by_group, matrices).transpose(1, 0, 2)
        result = result.reshape(*places, filters)
    if bias is not None:
        result = result + bias.reshape(filters)
    return result.astype(x.dtype).transpose(0, -1, *range(1, 1 + rank))
