"""Elementwise operators. Each is a motif, so it fuses into its neighbours; those on shapes fold away."""

from __future__ import annotations

import math
import operator as python
from functools import reduce
from typing import Any

import numpy as np

from treadle import lang
from treadle.errors import InputError
from treadle.graph import Tensor, elementwise
from treadle.graph.tensor import divide_integers, remainder
from treadle.lang import boolean, f64, select
from treadle.motifs import activations
from treadle.motifs.checks import float_tensor
from treadle.motifs.pointwise import modes
from treadle.onnx.call import Call
from treadle.onnx.network import MICROSOFT
from treadle.onnx.registry import Function, operator
from treadle.onnx.values import Value, is_known


def divide(a: Any, b: Any) -> Any:
    """Integers round toward zero."""
    a, b = lang.value.agree(a, b)
    return a / b if a.dtype.is_float else divide_integers(a, b, toward_zero=True)


def _toward_zero(top: Any, bottom: Any) -> Any:
    """An integer over 0 gives 0, as it does in a kernel."""
    if bottom == 0:
        return 0
    return top // bottom if (top < 0) == (bottom < 0) else -(-top // bottom)


def _divide_known(a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind not in "iuO":
        return a / b
    return np.frompyfunc(_toward_zero, 2, 1)(a, b)


def sign(x: Any) -> Any:
    return select(x > 0, 1, select(x < 0, -1, x)) if x.dtype.kind != "uint" else select(x > 0, 1, x)


def power(x: Any, y: Any) -> Any:
    x, y = (lang.as_value(each).to(lang.f32) for each in (x, y))
    size, is_whole = lang.exp(y * lang.log(abs(x))), lang.floor(y) == y
    signed = select(is_whole & (lang.floor(y / 2) * 2 != y), lang.copysign(size, x), size)
    is_real = is_whole | (x >= 0) | (x == -math.inf)
    return select((y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf)), 1.0, select(is_real, signed, math.nan))


def whole_power(x: Any, y: Any) -> Any:
    """By repeated squaring. A fractional or negative exponent goes through floats, and is truncated."""
    whole, result, square = y.to(lang.i64), lang.constant(1, lang.i64), x.to(lang.i64)
    for bit in range(6):  # Past 63, any base but 0, 1 and -1 overflows.
        result, square = select(whole >> bit & 1 != 0, result * square, result), square * square
    return select((whole == y) & (whole >= 0) & (whole < 64), result, power(x, y).to(lang.i64))


def parametric_relu(x: Any, slope: Any) -> Any:
    return select(x < 0, x * slope, x)


def hard_sigmoid(x: Any, alpha: float, beta: float) -> Any:
    return lang.minimum(lang.maximum(x * alpha + beta, 0.0), 1.0)


def is_nan(x: Any) -> Any:
    return x != x


def _operands(call: Call, values: tuple[Value, ...]) -> list[Any]:
    """A constant scalar beside a tensor becomes part of the kernel, so that it needs no load."""
    rank = max((value.ndim for value in values if isinstance(value, Tensor) and value.dtype is not boolean), default=-1)

    def is_scalar(value: Value) -> bool:
        return isinstance(value, np.ndarray) and value.size == 1 and value.ndim <= rank and value.dtype.kind == "f"

    return [
        value.item() if isinstance(value, np.ndarray) and is_scalar(value) else call.tensor(value) for value in values
    ]


def mapped(call: Call, function: Function, *values: Value, same_from: int = 0) -> Tensor:
    """Operands from `same_from` on must have one type."""
    operands = _operands(call, values)
    if len(types := {each.dtype for each in operands[same_from:] if isinstance(each, Tensor)}) > 1:
        raise InputError(f"its inputs must have one type, not {' and '.join(sorted(map(str, types)))}")
    return elementwise(function, *operands)


def _folding(name: str, function: Function, on_arrays: Function, inputs: int) -> None:
    def step(call: Call, *values: Value) -> Any:
        if not is_known(*values):
            return mapped(call, function, *values)
        with np.errstate(all="ignore"):
            result = np.asarray(on_arrays(*values))
        keeps_type = result.dtype != bool and all(value.dtype != object for value in values)
        return result.astype(values[0].dtype, copy=False) if keeps_type else result  # type: ignore[arg-type]

    forms: dict[int, Function] = {
        0: lambda call, first, *rest: reduce(lambda a, b: step(call, a, b), rest, first),
        1: lambda call, x: step(call, x),
        2: lambda call, a, b: step(call, a, b),
    }
    operator(name, folds=True)(forms[inputs])


#: By the number of inputs, with 0 for any: each operator's motif, and NumPy's function for it.
_FOLDING: dict[int, dict[str, tuple[Function, Function]]] = {
    0: {"Sum": (python.add, np.add), "Max": (lang.maximum, np.maximum), "Min": (lang.minimum, np.minimum)},
    1: {
        "Abs": (python.abs, np.abs),
        "Neg": (python.neg, np.negative),
        "Not": (modes.logical_not, np.logical_not),
        "Sqrt": (lang.sqrt, np.sqrt),
        "Floor": (lang.floor, np.floor),
        "Ceil": (lang.ceil, np.ceil),
        "Round": (lang.round_even, np.rint),
        "Reciprocal": (modes.reciprocal, np.reciprocal),
        "Sign": (sign, np.sign),
        "IsNaN": (is_nan, np.isnan),
    },
    2: {
        "Add": (python.add, np.add),
        "Sub": (python.sub, np.subtract),
        "Mul": (python.mul, np.multiply),
        "Div": (divide, _divide_known),
        "Equal": (python.eq, np.equal),
        "Less": (python.lt, np.less),
        "LessOrEqual": (python.le, np.less_equal),
        "Greater": (python.gt, np.greater),
        "GreaterOrEqual": (python.ge, np.greater_equal),
        "And": (modes.logical_and, np.logical_and),
        "Or": (modes.logical_or, np.logical_or),
        "Xor": (python.xor, np.logical_xor),
    },
}
for _inputs, _table in _FOLDING.items():
    for _name, _functions in _table.items():
        _folding(_name, *_functions, _inputs)


def in_f32(function: Function, x: Tensor, *arguments: Any, **settings: Any) -> Tensor:
    """These functions are computed in f32, so f64 is refused."""
    float_tensor(x[None], "its input")
    return elementwise(function, x, *arguments, **settings)


def _elementary(name: str, function: Function) -> None:
    operator(name)(lambda call, x: in_f32(function, x))


for _name in ("Exp", "Log", "Tanh", "Erf", "Sin", "Cos", "Tan"):
    _elementary(_name, getattr(lang, _name.lower()))
for _name in ("Sigmoid", "Softplus", "HardSwish"):
    _elementary(_name, getattr(activations, _name.lower()))

operator("Relu")(lambda call, x: elementwise(activations.relu if x.dtype.is_float else modes.whole_relu, x))
operator("LeakyRelu")(lambda call, x, *, alpha=0.01: in_f32(parametric_relu, x, alpha))
operator("Elu")(lambda call, x, *, alpha=1.0: in_f32(activations.elu, x, alpha))
operator("Swish")(lambda call, x, *, alpha=1.0: in_f32(activations.silu, x, alpha))
operator("HardSigmoid")(lambda call, x, *, alpha=0.2, beta=0.5: in_f32(hard_sigmoid, x, alpha, beta))
operator("PRelu")(lambda call, x, slope: mapped(call, parametric_relu, x, slope.broadcast_to(x.shape)))
operator("Gelu", domain=MICROSOFT)(lambda call, x: in_f32(activations.gelu_erf, x))
operator("BiasGelu", domain=MICROSOFT)(lambda call, x, bias: in_f32(activations.gelu_erf, x + bias))
operator("QuickGelu", domain=MICROSOFT)(lambda call, x, *, alpha=1.702: in_f32(activations.silu, x, alpha))


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(call: Call, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return in_f32(activations.gelu, x if bias is None else x + bias)


@operator("Gelu", only={"approximate": ("none", "tanh")})
def gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Tensor:
    return in_f32(activations.gelu if approximate == "tanh" else activations.gelu_erf, x)


@operator("Pow", either=(1,))
def raise_to(call: Call, x: Tensor, y: Value) -> Tensor:
    if isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim and y.dtype != object and y.item() in range(1, 9):
        return elementwise(python.pow, x, int(y.item()))
    if x.dtype is f64:
        raise InputError("a base of float64 needs a constant exponent from 1 to 8")
    return elementwise(power if x.dtype.is_float else whole_power, x, call.tensor(y), result_type=x.dtype)


@operator("Mod", folds=True, only={"fmod": (0,)})
def modulo(call: Call, a: Value, b: Value) -> Any:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a % b
    if not call.tensor(a).dtype.is_integer:
        raise InputError("it takes only integers")
    return mapped(call, remainder, a, b)


@operator("Where", folds=True)
def where(call: Call, condition: Any, x: Any, y: Any) -> Any:
    return (
        np.where(condition, x, y) if is_known(condition, x, y) else mapped(call, select, condition, x, y, same_from=1)
    )


@operator("Clip", either=(1, 2))
def clip(call: Call, x: Tensor, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    for function, given, attribute in ((lang.maximum, low, min), (lang.minimum, high, max)):
        if given is not None or attribute is not None:
            x = mapped(call, function, x, np.array(attribute, x.dtype.numpy) if given is None else given)
    return x
