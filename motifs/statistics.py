"""Softmax and layer norm, along the last axis. Statistics and results are f32."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

from treadle.graph import Tensor, elementwise, row_sum
from treadle.graph.tensor import identity, reduce_rows
from treadle.lang import exp, f32, larger, log1p, select
from treadle.motifs.checks import float_tensor, number
from treadle.motifs.norm import inverse_rms, square


def below_maximum(shifted: Any) -> Any:
    return select(shifted == 0, 0.0, exp(shifted))


def at_maximum(shifted: Any) -> Any:
    return select(shifted == 0, 1.0, 0.0)


def softmax(x: Any, logarithm: bool = False) -> Tensor:
    """The width may be a run-time size."""
    x, total = float_tensor(x, "x").astype(f32), partial(reduce_rows, operator.add, 0.0)
    shifted = x - reduce_rows(larger, -math.inf, identity, x)
    result: Tensor
    if logarithm:  # The maxima's terms of 1 are summed apart, so that a log-probability near 0 keeps its digits.
        result = shifted - log1p(total(below_maximum, shifted) + (total(at_maximum, shifted) - 1))
    else:
        result = exp(shifted) / total(identity, exp(shifted))
    return result


def standardise(x: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / deviation, the mean, and 1 / deviation. The variance is taken after the mean has gone."""
    x = float_tensor(x, "x").astype(f32)
    width = max(int(x.shape[-1]), 1)
    mean = row_sum(x) / width
    factor = elementwise(inverse_rms, row_sum(x - mean, of=square), width, number(eps, "eps", 0))
    return (x - mean) * factor, mean, factor
