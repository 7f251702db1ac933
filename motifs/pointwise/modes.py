"""The table of modes: the motif behind each of hipDNN's names, and what it takes."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.lang import ceil, erf, exp, floor, fma, log, maximum, minimum, motif, rsqrt, select, sin, sqrt, tan, tanh
from treadle.motifs.activations import Function, elu, gelu, gelu_erf, identity, relu, sigmoid, silu, softplus
from treadle.motifs.pointwise import gradients


@dataclass(frozen=True)
class Mode:
    function: Function
    inputs: int
    #: "number" keeps its operands' type. "float" makes integers f32, and "f32" also has no f64 form.
    #: "comparison" and "logic" give booleans, and "place" ignores its operand's values.
    kind: Literal["number", "float", "f32", "comparison", "logic", "place"]
    #: hipDNN's name for each parameter, and the function's.
    parameters: Mapping[str, str] = field(default_factory=dict)
    #: What it is on integers and booleans, if that is another motif. It takes no parameters.
    whole: Function | None = None
    takes_booleans: bool = True


@motif
def reciprocal(x: Any) -> Any:
    return 1 / x


@motif
def add_square(x: Any, y: Any) -> Any:
    return fma(y, y, x)


@motif
def add_whole_square(x: Any, y: Any) -> Any:
    return x + y * y


@motif
def whole_relu(x: Any) -> Any:
    return maximum(x, 0)


@motif
def logical_not(x: Any) -> Any:
    return x == 0


@motif
def logical_and(x: Any, y: Any) -> Any:
    return (x != 0) & (y != 0)


@motif
def logical_or(x: Any, y: Any) -> Any:
    return (x != 0) | (y != 0)


@motif
def binary_select(if_true: Any, if_false: Any, mask: Any) -> Any:
    return select(mask, if_true, if_false)


_CLIPS = {"relu_lower_clip": "low", "relu_upper_clip": "high", "relu_lower_clip_slope": "slope"}
_ACTIVATIONS: dict[str, tuple[Function, Function, dict[str, str]]] = {
    "relu": (relu, gradients.relu_gradient, _CLIPS),
    "sigmoid": (sigmoid, gradients.sigmoid_gradient, {}),
    "tanh": (tanh, gradients.tanh_gradient, {}),
    "elu": (elu, gradients.elu_gradient, {"elu_alpha": "alpha"}),
    "gelu": (gelu_erf, gradients.gelu_erf_gradient, {}),
    "gelu_approx_tanh": (gelu, gradients.gelu_gradient, {}),
    "softplus": (softplus, gradients.softplus_gradient, {"softplus_beta": "beta"}),
    "swish": (silu, gradients.silu_gradient, {"swish_beta": "beta"}),
}

MODES: dict[str, Mode] = {
    "identity": Mode(identity, 1, "number"),
    "abs": Mode(operator.abs, 1, "number"),
    "neg": Mode(operator.neg, 1, "number", takes_booleans=False),
    "ceil": Mode(ceil, 1, "number", whole=identity),
    "floor": Mode(floor, 1, "number", whole=identity),
    "add": Mode(operator.add, 2, "number"),
    "sub": Mode(operator.sub, 2, "number", takes_booleans=False),
    "mul": Mode(operator.mul, 2, "number"),
    "add_square": Mode(add_square, 2, "number", whole=add_whole_square),
    "max_op": Mode(maximum, 2, "number"),
    "min_op": Mode(minimum, 2, "number"),
    "binary_select": Mode(binary_select, 3, "number"),
    "div": Mode(operator.truediv, 2, "float"),
    **{function.__name__: Mode(function, 1, "float") for function in (reciprocal, sqrt, rsqrt)},
    **{function.__name__: Mode(function, 1, "f32") for function in (erf, exp, log, sin, tan)},
    **{f"{name}_fwd": Mode(forward, 1, "f32", names) for name, (forward, _, names) in _ACTIVATIONS.items()},
    "relu_fwd": Mode(relu, 1, "float", _CLIPS, whole=whole_relu),
    **{f"{name}_bwd": Mode(backward, 2, "f32", names) for name, (_, backward, names) in _ACTIVATIONS.items()},
    **{f"cmp_{name}": Mode(getattr(operator, name), 2, "comparison") for name in ("eq", "gt", "ge", "lt", "le")},
    "cmp_neq": Mode(operator.ne, 2, "comparison"),
    "logical_not": Mode(logical_not, 1, "logic"),
    "logical_and": Mode(logical_and, 2, "logic"),
    "logical_or": Mode(logical_or, 2, "logic"),
    "gen_index": Mode(identity, 1, "place", {"axis_tensor_uid": "axis", "axis": "axis"}),
}
