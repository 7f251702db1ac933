"""Elementary functions, written once for every target.

Each also takes NumPy arrays and then defers to NumPy, which is how a motif yields its own float64 reference,
and takes tensors, where it becomes a step of the graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np

from treadle.lang.control import when
from treadle.lang.threads import fold
from treadle.lang.tracing import target
from treadle.lang.types import f32, f64, i32, u32
from treadle.lang.value import Number, Value, agree, as_value, binary, choose, emit, join, run, unary, variable

Function = Callable[..., Any]


def motif(function: Function, on_arrays: Function | None = None) -> Function:
    """Makes an elementwise function of values usable on tensors too, where it fuses into its neighbours."""

    @wraps(function)
    def dispatch(*arguments: Any, **options: Any) -> Any:
        every = (*arguments, *options.values())
        for argument in every:
            if hasattr(argument, "apply_motif"):
                return argument.apply_motif(dispatch, arguments, options)
        if on_arrays is None or any(isinstance(argument, Value) for argument in every):
            return function(*arguments, **options)
        return on_arrays(*arguments, **options)

    return dispatch


def _elementary(on_arrays: Function) -> Callable[[Function], Function]:
    return lambda function: motif(function, on_arrays)


def _primitive(op: str, on_arrays: Function) -> Function:
    def function(x: Value) -> Value:
        return unary(op, x.as_float())

    function.__name__ = op
    return motif(function, on_arrays)


sqrt, floor, ceil = _primitive("sqrt", np.sqrt), _primitive("floor", np.floor), _primitive("ceil", np.ceil)
round_even, trunc = _primitive("round", np.rint), _primitive("trunc", np.trunc)


@_elementary(np.where)
def select(condition: Value, if_true: Number, if_false: Number) -> Value:
    return choose(condition, if_true, if_false)


@_elementary(np.fmax)
def larger(a: Number, b: Number) -> Value:
    """The larger; a NaN loses to a number. It is one instruction on a GPU."""
    return binary("max", a, b)


@_elementary(np.fmin)
def smaller(a: Number, b: Number) -> Value:
    return binary("min", a, b)


@_elementary(np.maximum)
def maximum(a: Number, b: Number) -> Value:
    """The larger; a NaN wins, as in NumPy."""
    a, b = agree(a, b)
    return choose((a > b) | (a != a), a, b)


@_elementary(np.minimum)
def minimum(a: Number, b: Number) -> Value:
    a, b = agree(a, b)
    return choose((a < b) | (a != a), a, b)


@_elementary(np.clip)
def clamp(x: Value, low: Number, high: Number) -> Value:
    """Keeps a NaN."""
    x = choose(x < low, low, x)
    return choose(x > high, high, x)


@_elementary(lambda a, b, c: a * b + c)
def fma(a: Number, b: Number, c: Number) -> Value:
    values = agree(a, b, c)
    return emit("fma", (values[0].dtype, values[0].lanes), *values)


@_elementary(np.copysign)
def copysign(size: Number, sign: Value) -> Value:
    return (abs(as_value(size, f32)).view(u32) | sign.view(u32) & 0x80000000).view(f32)


@_elementary(lambda x: 1 / np.sqrt(x))
def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def power_of_two(exponent: Value) -> Value:
    """2 ** exponent, for an integer from -126 to 127."""
    return (exponent + 127 << 23).view(f32)


def exponent_of(x: Value) -> Value:
    """floor(log2(|x|)); -127 for zero and subnormals, 128 for infinities and NaN."""
    return (x.view(i32) >> 23 & 255) - 127


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Coefficients run from the constant term up."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


_LN2_HIGH = round(math.log(2) * 4096) / 4096  # Few bits, so that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """n and f, with exp(x) = 2 ** n * (1 + f)."""
    shifted = fma(x, 1 / math.log(2), 1.5 * 2**23)  # The sum's low bits hold the nearest integer.
    n = shifted - 1.5 * 2**23
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = polynomial(rest, [1 / math.factorial(power) for power in range(2, 8)])
    return shifted.view(i32) - 0x4B400000, fma(rest * rest, series, rest)


@_elementary(np.exp)
def exp(x: Value) -> Value:
    n, fraction = _reduced_exp(clamp(x.to(f32), -104.0, 89.0))
    return (1 + fraction) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))


@_elementary(np.expm1)
def expm1(x: Value) -> Value:
    n, fraction = _reduced_exp(clamp(x.to(f32), -20.0, 89.0))
    half = power_of_two(n - 1)
    return choose(abs(x) < 2.0**-25, x, choose(n > 100, (1 + fraction) * half, fma(fraction, half, half - 0.5)) * 2)


@_elementary(np.exp2)
def softmax_exp2(x: Value) -> Value:
    """2 ** x for x <= 0, within 3e-7 relative, and 0 below the normal range. Several times cheaper than `exp`."""
    if target().has("exp2"):
        return join(run("exp2", lane) for lane in x)
    x = choose(x < -127.0, -127.0, x)
    shifted = x + 1.5 * 2**23
    series = polynomial(
        x - (shifted - 1.5 * 2**23), [math.log(2) ** power / math.factorial(power) for power in range(7)]
    )
    return series * power_of_two(shifted.view(i32))


@_elementary(np.log)
def log(x: Value) -> Value:
    x = x.to(f32)
    tiny = x < 2.0**-126
    bits = choose(tiny, x * 2.0**24, x).view(i32)
    n = bits - 0x3F3504F3 >> 23  # Leaves a mantissa between sqrt(1/2) and sqrt(2).
    excess = (bits - (n << 23)).view(f32) - 1
    ratio = excess / (2 + excess)
    series = ratio * ratio * polynomial(ratio * ratio, [2 / power for power in range(3, 12, 2)])
    scale = (n - choose(tiny, 24, 0)).to(f32)
    result = fma(scale, _LN2_HIGH, fma(scale, _LN2_LOW, fma(ratio, series - excess, excess)))
    return choose(x > 0, choose(x == math.inf, x, result), choose(x == 0, -math.inf, math.nan))


@_elementary(np.log1p)
def log1p(x: Value) -> Value:
    total = 1 + x
    return choose((total == 1) | (x == math.inf), x, log(total) * (x / (total - 1)))


@_elementary(np.tanh)
def tanh(x: Value) -> Value:
    grown = expm1(2 * minimum(abs(x.to(f32)), 10.0))
    return copysign(grown / (grown + 2), x.to(f32))


@cache
def _erfc_series() -> list[float]:
    """erfc(x) exp(x^2) / t, as a polynomial in 2t - 1 for t = 2 / (2 + x), fitted for x from 0 to 10."""

    def scaled(u: np.ndarray) -> np.ndarray:
        return np.array([math.erfc(x) * math.exp(x * x) * (2 + x) / 2 for x in 4 / (u + 1) - 2])

    fit = np.polynomial.Chebyshev.interpolate(scaled, 11, domain=[-2 / 3, 1])
    return [float(np.float32(c)) for c in fit.convert(kind=np.polynomial.Polynomial).coef]


def _gaussian(x: Value, rate: float) -> Value:
    """exp(-rate x^2), for a rate that is a power of two. The square's rounding error would cost x^2 ulps."""
    size = minimum(abs(x), 16.0)
    square = size * size
    rough = exp(square * -rate)
    return fma(rough, fma(size, size, -square) * -rate, rough)


def _erfc_of(x: Value, gaussian: Value) -> Value:
    t = 2 / (2 + minimum(abs(x), 10.5))
    tail = gaussian * (t * polynomial(fma(t, 2, -1), _erfc_series()))
    return choose(x < 0, 2 - tail, tail)


@_elementary(np.vectorize(math.erfc, otypes=[float]))
def erfc(x: Value) -> Value:
    return _erfc_of(x.to(f32), _gaussian(x.to(f32), 1.0))


@_elementary(lambda x: np.exp(-0.5 * x * x) / math.sqrt(math.tau))
def normal_density(x: Value) -> Value:
    return _gaussian(x.to(f32), 0.5) * math.tau**-0.5


@_elementary(lambda x: 0.5 * erfc(x * -math.sqrt(0.5)))
def normal_below(x: Value) -> Value:
    """The chance that a standard normal number is below x."""
    return 0.5 * _erfc_of(x.to(f32) * -math.sqrt(0.5), _gaussian(x.to(f32), 0.5))


def _erfc_exponent() -> list[float]:
    """log2(erfc(x)), as a polynomial in x - 1, fitted for x from 1 to 4. From there on erf rounds to 1."""
    fit = np.polynomial.Chebyshev.interpolate(lambda u: np.log2([math.erfc(1 + each) for each in u]), 9, domain=[0, 3])
    return [float(np.float32(c)) for c in fit.convert(kind=np.polynomial.Polynomial).coef]


@_elementary(np.vectorize(math.erf, otypes=[float]))
def erf(x: Value) -> Value:
    x = x.to(f32)
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(11)]
    tail = softmax_exp2(polynomial(smaller(abs(x), 4.0) - 1, _erfc_exponent()))
    return choose(abs(x) >= 1, copysign(1 - tail, x), x * polynomial(x * x, terms))


def _quadrant_of_turns(turns: Value) -> tuple[Value, Value]:
    """The f32 angle from the nearest quarter turn, and that quarter's number."""
    quarters = (turns - round_even(turns)) * 4
    nearest = round_even(quarters)
    return ((quarters - nearest) * (math.pi / 2)).to(f32), nearest.to(i32)


#: The first 196 bits of 2 / pi, which are enough to reduce the largest f32.
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041F
#: Up to here, pi / 2 as three f32s reduces an angle to within an ulp.
_NEAR = 2.0**15


def _quadrant(x: Value) -> tuple[Value, Value]:
    """As `_quadrant_of_turns`, for radians. Only a large angle pays for f64, which most GPUs run slowly."""
    if x.dtype is f64:
        return _quadrant_of_turns(x * (1 / math.tau))
    x = x.to(f32)
    shifted = fma(x, 2 / math.pi, 1.5 * 2**23)
    near, rest = x, math.pi / 2
    for beyond_f64 in (0.0, math.cos(math.pi / 2), 0.0):
        piece = float(np.float32(rest))
        near, rest = fma(shifted - 1.5 * 2**23, -piece, near), rest - piece + beyond_f64
    angle, quadrant = variable(near), variable(shifted.view(i32))
    with when(fold(abs(x), larger) > _NEAR):
        turns: Any = 0.0
        for bits in range(28, 197, 28):  # An f32 times 28 bits is exact in f64, so its whole turns drop out exactly.
            turns = fma(x.to(f64), (_TWO_OVER_PI >> 196 - bits) % 2**28 * 2.0**-bits / 4, turns)
            turns -= round_even(turns)
        for held, far in zip((angle, quadrant), _quadrant_of_turns(turns)):
            held.set(choose(abs(x) > _NEAR, far, held))
    return angle.get(), quadrant.get()


def _sin_cos(angle: Value, quadrant: Value) -> tuple[Value, Value]:
    square = angle * angle
    sine = fma(angle * square, polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 5)]), angle)
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    sine, cosine = choose(quadrant & 1, cosine, sine), choose(quadrant & 1, -sine, cosine)
    return choose(quadrant & 2, -sine, sine), choose(quadrant & 2, -cosine, cosine)


def sin_cos_of_turns(turns: Value) -> tuple[Value, Value]:
    """The f32 sine and cosine of an angle in whole turns. An f64 angle is reduced exactly, however large."""
    return _sin_cos(*_quadrant_of_turns(turns))


@_elementary(lambda turns: np.sin(turns % 1 * math.tau))
def sin_of_turns(turns: Value) -> Value:
    return sin_cos_of_turns(turns)[0]


@_elementary(np.sin)
def sin(x: Value) -> Value:
    return choose(x == 0, x.to(f32), _sin_cos(*_quadrant(x))[0])


@_elementary(np.cos)
def cos(x: Value) -> Value:
    return _sin_cos(*_quadrant(x))[1]


@_elementary(np.tan)
def tan(x: Value) -> Value:
    sine, cosine = _sin_cos(*_quadrant(x))
    return choose(x == 0, x.to(f32), sine / cosine)
