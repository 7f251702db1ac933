"""Elementwise functions by name. Each is one motif, whether it runs alone or in a matmul's epilogue."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from treadle.errors import unknown
from treadle.lang import (
    ceil,
    clamp,
    copysign,
    exp,
    expm1,
    floor,
    fma,
    log,
    log1p,
    maximum,
    motif,
    normal_below,
    select,
    sqrt,
    tanh,
    trunc,
)

Function = Callable[..., Any]

#: The tanh approximation of GELU is x * sigmoid(GELU_RATE * (x + GELU_CUBIC * x^3)).
GELU_RATE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@motif
def identity(x: Any) -> Any:
    return x


@motif
def relu(x: Any, low: float = 0.0, high: float = math.inf, slope: float = 0.0) -> Any:
    """Follows `slope` up to `low`, and is flat from `high` on."""
    capped = x if high == math.inf else select(x >= high, high, x)
    return select(x <= low, fma(x - low, slope, low), capped) if slope else maximum(capped, low)


@motif
def sigmoid(x: Any) -> Any:
    small = exp(-abs(x))
    return select(x < 0, small, 1.0) / (1 + small)


@motif
def silu(x: Any, beta: float = 1.0) -> Any:
    return x * sigmoid(x * beta)


@motif
def softplus(x: Any, beta: float = 1.0) -> Any:
    return relu(x) + log1p(exp(abs(x) * -beta)) / beta


def gelu_logit(x: Any) -> Any:
    return x * fma(x * x, GELU_RATE * GELU_CUBIC, GELU_RATE)


@motif
def gelu(x: Any) -> Any:
    """The tanh approximation, written with the sigmoid so that its tail keeps its precision."""
    return x * sigmoid(gelu_logit(x))


@motif
def gelu_erf(x: Any) -> Any:
    return x * normal_below(x)


@motif
def gelu_quick(x: Any) -> Any:
    return x * sigmoid(1.702 * x)


@motif
def elu(x: Any, alpha: float = 1.0) -> Any:
    return select(x > 0, x, alpha * expm1(x))


@motif
def hardsigmoid(x: Any) -> Any:
    return clamp((x + 3) / 6, 0.0, 1.0)


@motif
def hardswish(x: Any) -> Any:
    return x * hardsigmoid(x)


@motif
def step(x: Any) -> Any:
    return select(x > 0, 1.0, 0.0)


@motif
def sgn(x: Any) -> Any:
    return select(x > 0, 1.0, select(x < 0, -1.0, x))


@motif
def sqr(x: Any) -> Any:
    return x * x


@motif
def round_away(x: Any) -> Any:
    """A half goes away from zero, as in ggml."""
    return copysign(trunc(abs(x)) + select(abs(x) - trunc(abs(x)) >= 0.5, 1.0, 0.0), x)


def gated(activation: Function, name: str) -> Function:
    def pair(gate: Any, up: Any) -> Any:
        return activation(gate) * up

    pair.__name__ = name
    return motif(pair)


UNARY: dict[str, Function] = {
    "neg": operator.neg,
    "abs": operator.abs,
    "round": round_away,
    **{f.__name__: f for f in (relu, step, sqr, sgn, floor, ceil, trunc, tanh, elu, sigmoid, gelu, gelu_quick)},
    **{f.__name__: f for f in (gelu_erf, silu, softplus, hardswish, hardsigmoid, exp, expm1, sqrt, log, identity)},
}

_GATES = {"swiglu": silu, "geglu": gelu, "reglu": relu, "geglu_erf": gelu_erf, "geglu_quick": gelu_quick}
PAIR: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    **{name: gated(activation, name) for name, activation in _GATES.items()},
}


def find_function(given: str | Function, table: Mapping[str, Function], kind: str = "activation") -> Function:
    """A function by its name, or the caller's own motif."""
    if callable(given):
        return given
    if given not in table:
        raise unknown(kind, given, table)
    return table[given]
