"""ggml's unary and pair ops, by name. Operands broadcast."""

from __future__ import annotations

from typing import Any

from treadle.graph import Tensor, elementwise
from treadle.motifs.activations import PAIR, UNARY, find_function
from treadle.motifs.checks import float_tensor
from treadle.motifs.rows import op


@op
def unary(name: str, x: Any) -> Tensor:
    return elementwise(find_function(name, UNARY, "unary op"), float_tensor(x, "x"))


@op
def pair(name: str, a: Any, b: Any) -> Tensor:
    """For the gated ones, such as "swiglu", `a` is the gate."""
    return elementwise(find_function(name, PAIR, "pair op"), float_tensor(a, "a"), float_tensor(b, "b"))
