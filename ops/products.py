"""Products with a weight. Sums and epilogues are f32, and results take the type of x."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.errors import InputError
from treadle.graph import Tensor, elementwise, kept
from treadle.motifs.activations import PAIR, UNARY, find_function
from treadle.motifs.checks import float_tensor, shaped
from treadle.motifs.matmul import project
from treadle.motifs.rows import gather, op
from treadle.motifs.rows.publish import index_tensor

Activation = str | Callable[..., Any]


def finish(y: Tensor, bias: Any = None, residual: Any = None, activation: Activation | None = None) -> Tensor:
    """The standard epilogue, in this order."""
    if bias is not None:
        y = y + shaped(bias, "bias", y.shape)
    if residual is not None:
        y = y + shaped(residual, "residual", y.shape)
    return y if activation is None else elementwise(find_function(activation, UNARY), y)


def gate_pair(x: Any, gate: Any, up: Any, activation: Activation, ids: Any = None) -> Tensor:
    gates, ups = project(x, gate, ids, "gate"), project(x, up, ids, "up")
    if gates.shape != ups.shape:
        raise InputError(f"gate has {gates.shape[-1]} rows and up has {ups.shape[-1]}; they must match")
    return elementwise(find_function(activation, PAIR), gates, ups)


def _for_each_choice(x: Any, ids: Any) -> Tensor:
    x, ids = float_tensor(x, "x", 2, 3), index_tensor(ids, "ids")
    if ids.ndim != 2 or x.shape[0] != ids.shape[0] or (x.ndim == 3 and x.shape[1] != ids.shape[1] and x.shape[1] != 1):
        raise InputError(f"x is {x} and ids {ids}; they must be [T, K] or [T, U, K], and [T, U]")
    return (kept(x)[:, None] if x.ndim == 2 else x).broadcast_to((*ids.shape, x.shape[-1]))


@op
def matmul(x: Any, w: Any, bias: Any = None, residual: Any = None, activation: Activation | None = None) -> Tensor:
    """activation(x @ w.T + bias + residual), for x [..., K] and w [N, K]."""
    x = float_tensor(x, "x")
    return finish(project(x, w), bias, residual, activation).astype(x.dtype)


@op
def gated_matmul(x: Any, gate: Any, up: Any, activation: Activation = "swiglu") -> Tensor:
    """activation(x @ gate.T, x @ up.T)."""
    x = float_tensor(x, "x")
    return gate_pair(x, gate, up, activation).astype(x.dtype)


@op
def matmul_id(
    x: Any, experts: Any, ids: Any, bias: Any = None, residual: Any = None, activation: Activation | None = None
) -> Tensor:
    """out[t, u] = x[t] @ experts[ids[t, u]].T, for x [T, K] or [T, U, K], with matmul's epilogue."""
    x = _for_each_choice(x, ids)
    return finish(project(x, experts, ids, "experts"), bias, residual, activation).astype(x.dtype)


@op
def gated_matmul_id(x: Any, gate: Any, up: Any, ids: Any, activation: Activation = "swiglu") -> Tensor:
    """`gated_matmul` with the experts that `ids` chooses, as in `matmul_id`."""
    x = _for_each_choice(x, ids)
    return gate_pair(x, gate, up, activation, ids).astype(x.dtype)


@op
def matmul_selected(
    x: Any, w: Any, rows: Any, bias: Any = None, residual: Any = None, activation: Activation | None = None
) -> Tensor:
    """matmul(x, w, ...)[rows], computing only those rows. `residual` has a row for each row of x [M, K]."""
    x = float_tensor(x, "x", 2)
    chosen = project(gather(x, rows, "rows"), w)
    skip = (
        None
        if residual is None
        else gather(shaped(residual, "residual", (x.shape[0], chosen.shape[-1]), exactly=True), rows)
    )
    return finish(chosen, bias, skip, activation).astype(x.dtype)
