"""Reductions and Softmax. The chosen axes are moved to the end, where they make a row."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph import Tensor, elementwise, product
from treadle.graph.sizes import is_fixed
from treadle.graph.tensor import identity, reduce_rows
from treadle.lang import boolean, f32, f64, i64, larger, log, maximum, minimum, select, sqrt, u64
from treadle.motifs.norm import square
from treadle.motifs.statistics import softmax
from treadle.motifs.windows import size_tensor
from treadle.onnx.call import Call
from treadle.onnx.operators.pointwise import divide
from treadle.onnx.registry import Function, operator
from treadle.onnx.values import axes_of, axis_of


def wide_square(x: Any) -> Any:
    return square(x if x.dtype.is_float else x.to(i64))


def root(total: Any) -> Any:
    """An integer's is rounded down. One of Newton's steps from f32's estimate leaves it right, or one too large."""
    if total.dtype.is_float:
        return sqrt(total)
    estimate = larger(sqrt(total.to(f32)).to(i64), 1)
    close = (estimate + divide(total, estimate)) >> 1
    return select(close * close > total, close - 1, close)


@dataclass(frozen=True)
class Reduction:
    combine: Function = python.add
    start: float = 0
    part: Function = identity
    #: Applied to the total. "mean" divides it by the number of elements.
    finish: Function | str | None = None

    def __call__(
        self, call: Call, x: Tensor, given: np.ndarray | None = None, *, axes: Sequence[int] | None = None,
        keepdims: int = 1, noop_with_empty_axes: int = 0,
    ) -> Tensor:  # fmt: skip
        if x.dtype in (f64, u64) or (self.finish is log and not x.dtype.is_float):
            raise InputError(f"it does not take {x.dtype.numpy}")
        chosen = sorted(axes_of(given, axes, x.ndim)) or ([] if noop_with_empty_axes else list(range(x.ndim)))
        others = [axis for axis in range(x.ndim) if axis not in chosen]
        outer, width = [x.shape[axis] for axis in others], product(x.shape[axis] for axis in chosen)
        rows = x.transpose(*others, *chosen).reshape(*outer, width)
        total = reduce_rows(self.combine, self._start(x), self.part, rows)
        if self.finish == "mean":
            count = int(width) if is_fixed(width) else size_tensor(width, total.dtype)
            total = elementwise(divide, total, count)
        elif callable(self.finish):
            total = elementwise(self.finish, total)
        kept = [1 if axis in chosen else extent for axis, extent in enumerate(x.shape)]
        return total.astype(x.dtype).reshape(kept if keepdims else outer)

    def _start(self, x: Tensor) -> float:
        if x.dtype.is_float or math.isfinite(self.start):
            return self.start
        low, high = (0, 1) if x.dtype is boolean else (np.iinfo(x.dtype.numpy).min, np.iinfo(x.dtype.numpy).max)
        return low if self.start < 0 else high


for _name, _reduction in {
    "Sum": Reduction(),
    "Mean": Reduction(finish="mean"),
    "Max": Reduction(maximum, -math.inf),
    "Min": Reduction(minimum, math.inf),
    "Prod": Reduction(python.mul, 1),
    "SumSquare": Reduction(part=square),
    "L1": Reduction(part=python.abs),
    "L2": Reduction(part=wide_square, finish=root),
    "LogSum": Reduction(finish=log),
}.items():
    operator(f"Reduce{_name}", known=(1,))(_reduction)


@operator("GlobalAveragePool")
def average_pool(call: Call, x: Tensor) -> Tensor:
    return Reduction(finish="mean")(call, x, axes=range(2, x.ndim), noop_with_empty_axes=1)


def softmax_axis(call: Call, axis: int | None, rank: int) -> int:
    return axis_of((-1 if call.node.version >= 13 else 1) if axis is None else axis, rank)


@operator("Softmax", "LogSoftmax")
def softmax_along(call: Call, x: Tensor, *, axis: int | None = None) -> Tensor:
    """Before opset 13, a row is everything from the axis on."""
    axis, logarithm = softmax_axis(call, axis, x.ndim), call.node.is_a("LogSoftmax")
    if call.node.version < 13:
        rows = x.reshape(*x.shape[:axis], product(x.shape[axis:]))
        return softmax(rows, logarithm).astype(x.dtype).reshape(x.shape)
    swap = [x.ndim - 1 if other == axis else axis if other == x.ndim - 1 else other for other in range(x.ndim)]
    return softmax(x.transpose(*swap), logarithm).astype(x.dtype).transpose(*swap)
