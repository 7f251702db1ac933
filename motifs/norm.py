"""RMSNorm."""

from __future__ import annotations

from typing import Any

from treadle.graph import Tensor, elementwise, row_sum
from treadle.lang import DType, motif, rsqrt
from treadle.motifs.checks import float_tensor, number, shaped


def square(x: Any) -> Any:
    return x * x


@motif
def inverse_rms(total: Any, width: int, eps: float) -> Any:
    return rsqrt(total * (1 / width) + eps)


def scale_rows(factor: Any, x: Any, gain: Any = 1) -> Any:
    return x * factor * gain


def normalise(x: Any, gain: Any, eps: float, dtype: DType | None = None) -> Tensor:
    x = float_tensor(x, "x")
    width = int(x.shape[-1])
    gains = [] if gain is None else [shaped(gain, "gain", x.shape)]
    factor = inverse_rms(row_sum(x, of=square), max(width, 1), number(eps, "eps", 0))
    return elementwise(scale_rows, factor, x, *gains, result_type=dtype or x.dtype)
