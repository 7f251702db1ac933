"""Softmax and layer norm, along the last axis. Statistics and results are f32."""

from __future__ import annotations

import math
from typing import Any

from treadle.graph import Tensor, elementwise, row_max, row_sum, size_class
from treadle.graph.sizes import is_fixed
from treadle.lang import exp, f32, log1p, select
from treadle.motifs.checks import float_tensor, number
from treadle.motifs.norm import inverse_rms, square
from treadle.motifs.windows import pad


def fixed_rows(x: Tensor, fill: float) -> Tensor:
    """A reduction's width is part of its kernel. Padding to a power of two lets one serve a class of widths."""
    return x if is_fixed(x.shape[-1]) else pad(x, (*x.shape[:-1], size_class(x.shape[-1], 1 << 40)), fill=fill)


def below_maximum(shifted: Any) -> Any:
    return select(shifted == 0, 0.0, exp(shifted))


def at_maximum(shifted: Any) -> Any:
    return select(shifted == 0, 1.0, 0.0)


def softmax(x: Any, logarithm: bool = False) -> Tensor:
    x = float_tensor(x, "x")
    padded = fixed_rows(x, -math.inf).astype(f32)
    shifted = padded - row_max(padded)
    result: Tensor
    if logarithm:  # The maxima's terms of 1 are summed apart, so that a log-probability near 0 keeps its digits.
        result = shifted - log1p(row_sum(shifted, of=below_maximum) + (row_sum(shifted, of=at_maximum) - 1))
    else:
        result = exp(shifted) / row_sum(exp(shifted))
    return result[..., : x.shape[-1]]


def standardise(x: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / deviation, the mean, and 1 / deviation. The variance is taken after the mean has gone."""
    x = float_tensor(x, "x").astype(f32)
    width = max(int(x.shape[-1]), 1)
    mean = row_sum(x) / width
    factor = elementwise(inverse_rms, row_sum(x - mean, of=square), width, number(eps, "eps", 0))
    return (x - mean) * factor, mean, factor
