"""The fused steps of a transformer layer. A function of the plain ops fuses to the same kernels."""

from __future__ import annotations

from typing import Any

from treadle.errors import InputError
from treadle.graph import Tensor
from treadle.lang import f32
from treadle.motifs.checks import float_tensor
from treadle.motifs.matmul import project
from treadle.motifs.norm import normalise
from treadle.motifs.rows import op
from treadle.ops.products import Activation, gate_pair, matmul
from treadle.ops.rows import rope, set_rows


@op
def norm_qkv(
    x: Any, gain: Any, wq: Any, wk: Any, wv: Any, k_cache: Any, v_cache: Any, positions: Any, indices: Any,
    eps: float = 1e-6, **rotation: Any,
) -> Tensor:  # fmt: skip
    """Norm, the three projections, rope, and the cache writes. Caches are [S, H_kv, D]; returns q [T, H, D]."""
    x, head = float_tensor(x, "x", 2), int(float_tensor(k_cache, "k_cache", 3).shape[-1])
    normal = normalise(x, gain, eps, f32)
    q, k, v = (project(normal, w, name=name) for name, w in (("wq", wq), ("wk", wk), ("wv", wv)))
    if not head or any(y.shape[-1] % head for y in (q, k, v)):
        raise InputError(f"wq, wk and wv need whole heads of {head} rows, not {[y.shape[-1] for y in (q, k, v)]}")
    q, k, v = (y.reshape(x.shape[0], y.shape[-1] // head, head) for y in (q, k, v))
    set_rows(k_cache, rope(k, positions, **rotation), indices)
    set_rows(v_cache, v, indices)
    return rope(q, positions, **rotation).astype(x.dtype)


@op
def norm_gated_matmul(
    x: Any, gain: Any, gate: Any, up: Any, activation: Activation = "swiglu", eps: float = 1e-6
) -> Tensor:
    """gated_matmul(rms_norm(x, gain), gate, up)."""
    x = float_tensor(x, "x")
    return gate_pair(normalise(x, gain, eps, f32), gate, up, activation).astype(x.dtype)


@op
def matmul_residual(x: Any, w: Any, residual: Any) -> Tensor:
    """x @ w.T + residual."""
    return matmul(x, w, residual=residual)
