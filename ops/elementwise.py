"""hipDNN's pointwise modes, and ggml's unary and pair ops, by name. Operands broadcast."""

from __future__ import annotations

from typing import Any

from treadle.graph import Tensor, elementwise
from treadle.motifs.activations import PAIR, UNARY, find_function
from treadle.motifs.checks import float_tensor
from treadle.motifs.pointwise import apply_mode
from treadle.motifs.rows import op
from treadle.runtime.arrays import dtype_of


@op
def pointwise(
    mode: str, x: Any = None, y: Any = None, z: Any = None, *more: Any, dtype: Any = None, **parameters: Any
) -> Tensor:
    """A mode on up to three arrays or Python numbers. `dtype` converts the result. See docs/pointwise.md."""
    inputs = [x, y, z, *more]
    while inputs and inputs[-1] is None:
        inputs.pop()
    return apply_mode(mode, inputs, parameters, None if dtype is None else dtype_of(dtype))


@op
def unary(name: str, x: Any) -> Tensor:
    return elementwise(find_function(name, UNARY, "unary op"), float_tensor(x, "x"))


@op
def pair(name: str, a: Any, b: Any) -> Tensor:
    """For the gated ones, such as "swiglu", `a` is the gate."""
    return elementwise(find_function(name, PAIR, "pair op"), float_tensor(a, "a"), float_tensor(b, "b"))
