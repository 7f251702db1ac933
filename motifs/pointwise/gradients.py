"""The activations' gradients. Each takes the gradient of the result, and then the activation's own input."""

from __future__ import annotations

import math
from typing import Any

from treadle.lang import clamp, exp, fma, motif, normal_below, normal_density, select
from treadle.motifs.activations import GELU_CUBIC, GELU_RATE, gelu_logit, sigmoid


def _sigmoid_slope(x: Any) -> Any:
    """s (1 - s), without the subtraction that loses the upper tail."""
    small = exp(-abs(x))
    return small / fma(small, small + 2, 1.0)


@motif
def relu_gradient(dy: Any, x: Any, low: float = 0.0, high: float = math.inf, slope: float = 0.0) -> Any:
    """Each corner has the slope of the piece below it."""
    return dy * select(x > high, 0.0, select(x > low, 1.0, slope))


@motif
def sigmoid_gradient(dy: Any, x: Any) -> Any:
    return dy * _sigmoid_slope(x)


@motif
def tanh_gradient(dy: Any, x: Any) -> Any:
    return dy * (4 * _sigmoid_slope(2 * x))


@motif
def elu_gradient(dy: Any, x: Any, alpha: float = 1.0) -> Any:
    return dy * select(x > 0, 1.0, alpha * exp(x))


@motif
def softplus_gradient(dy: Any, x: Any, beta: float = 1.0) -> Any:
    return dy * sigmoid(x * beta)


@motif
def silu_gradient(dy: Any, x: Any, beta: float = 1.0) -> Any:
    return dy * fma(x, _sigmoid_slope(x * beta) * beta, sigmoid(x * beta))


@motif
def gelu_gradient(dy: Any, x: Any) -> Any:
    near = clamp(x, -16.0, 16.0)  # The sigmoid is flat beyond, and the square would overflow.
    growth = fma(near * near, 3 * GELU_RATE * GELU_CUBIC, GELU_RATE)
    return dy * fma(x, _sigmoid_slope(gelu_logit(x)) * growth, sigmoid(gelu_logit(x)))


@motif
def gelu_erf_gradient(dy: Any, x: Any) -> Any:
    return dy * fma(x, normal_density(x), normal_below(x))
