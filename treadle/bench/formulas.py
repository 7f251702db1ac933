"""Each op as a user of NumPy, PyTorch or ONNX would write it.

A formula takes the library, then the op's arguments. A call with any other argument has no such peer.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_MODES = {"add": "add", "sub": "subtract", "mul": "multiply", "max_op": "maximum"}
#: The size of an intermediate depends on the data, so PyTorch cannot capture these in a graph.
WAITS_FOR_DEVICE = ("matmul_id", "gated_matmul_id")


def has_formula(op: str, keywords: Mapping[str, Any]) -> bool:
    """Whether the formulas cover the settings that choose what the op computes."""
    name = {"unary": "silu", "pair": "swiglu"}.get(op)
    return keywords.get("mode", "add") in _MODES and keywords.get("name") == name and not keywords.get("temperature")


def _linear(library: Any, x: Any, w: Any, bias: Any = None) -> Any:
    if library is not np:
        return library.nn.functional.linear(x, w, bias)
    return x @ w.T if bias is None else x @ w.T + bias


def _silu(library: Any, x: Any) -> Any:
    return x / (1 + np.exp(-x)) if library is np else library.nn.functional.silu(x)


def _gated(library: Any, x: Any, gate: Any, up: Any) -> Any:
    return _silu(library, _linear(library, x, gate)) * _linear(library, x, up)


def _norm(library: Any, x: Any, gain: Any = None, eps: float = 1e-6) -> Any:
    if library is not np:
        return library.nn.functional.rms_norm(x, x.shape[-1:], gain, eps)
    normal = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    return normal if gain is None else normal * gain


def _rope(library: Any, x: Any, positions: Any) -> Any:
    half = x.shape[-1] // 2
    pairs = library.arange(half, dtype=library.float32, device=x.device)
    angles = library.asarray(positions, dtype=library.float32)[:, None, None] * library.exp(
        pairs * (-math.log(10000) / half)
    )
    cosine, sine = (library.asarray(wave(angles), dtype=x.dtype) for wave in (library.cos, library.sin))
    first, second = x[..., :half], x[..., half:]
    return library.concatenate([first * cosine - second * sine, second * cosine + first * sine], -1)


def _set_rows(_: Any, cache: Any, rows: Any, indices: Any) -> Any:
    """Padding lands on the last row, which is the same work."""
    cache[indices] = rows
    return cache


def _norm_qkv(
    library: Any, x: Any, gain: Any, wq: Any, wk: Any, wv: Any, k_cache: Any, v_cache: Any, positions: Any, indices: Any
) -> Any:
    normal = _norm(library, x, gain)
    q, k, v = (_linear(library, normal, w).reshape(len(x), -1, k_cache.shape[-1]) for w in (wq, wk, wv))
    k_cache[indices], v_cache[indices] = _rope(library, k, positions), v
    return _rope(library, q, positions)


def _by_expert(library: Any, layer: Any, x: Any, ids: Any, *stacks: Any) -> Any:
    result = library.empty((*ids.shape, stacks[0].shape[1]), dtype=x.dtype, device=x.device)
    for expert in library.unique(ids).tolist():
        tokens, choices = library.where(ids == expert)
        result[tokens, choices] = layer(library, x[tokens], *(stack[expert] for stack in stacks))
    return result


def _numpy_attention(_: Any, q: Any, k: Any, v: Any, causal: bool = False) -> Any:
    (tokens, heads, size), (keys, kv_heads, _) = q.shape, k.shape
    scores = q.reshape(tokens, kv_heads, -1, size).transpose(1, 2, 0, 3) @ k.transpose(1, 2, 0)[:, None] / size**0.5
    if causal:
        scores += np.triu(np.full((tokens, keys), -np.inf, np.float32), keys - tokens + 1)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = shares @ v.transpose(1, 0, 2)[:, None] / shares.sum(-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, heads, size)


def _numpy_top_k(_: Any, logits: Any, k: int) -> Any:
    indices = np.argsort(-logits, -1)[:, :k]
    shares = np.exp(np.take_along_axis(logits, indices, -1))
    return shares / shares.sum(-1, keepdims=True), indices


def _torch_scaled(torch: Any, a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
    has_integer_kernel = len(a) > 16 and not any(extent % 8 for extent in b.shape)
    return (torch._int_mm(a, b) if has_integer_kernel else a.float() @ b.float()) * a_scale * b_scale


_IN_BOTH: dict[str, Any] = {
    "matmul": _linear,
    "matmul_selected": lambda library, x, w, rows: _linear(library, x[rows], w),
    "gated_matmul": _gated,
    "norm_gated_matmul": lambda library, x, gain, gate, up: _gated(library, _norm(library, x, gain), gate, up),
    "norm_qkv": _norm_qkv,
    "matmul_id": lambda library, x, experts, ids: _by_expert(library, _linear, x, ids, experts),
    "gated_matmul_id": lambda library, x, gate, up, ids: _by_expert(library, _gated, x, ids, gate, up),
    "gemm_multi_abd": lambda _, a, b, d, transpose_b: sum(d, sum(a[1:], a[0]) @ sum(b[1:], b[0]).T),
    "gemm_batched": lambda _, a, b, transpose_b: a @ b.mT,
    "gemm_contraction": lambda _, a, b: a @ b.mT,
    "gemm_grouped": lambda _, a, b, transpose_b: [x @ w.T for x, w in zip(a, b)],
    "rms_norm": _norm,
    "add_rms_norm": lambda library, x, skip, gain=None, eps=1e-6: (_norm(library, total := x + skip, gain, eps), total),
    "rope": _rope,
    "get_rows": lambda _, table, indices: table[indices],
    "set_rows": _set_rows,
    "rope_set_rows": lambda library, cache, x, positions, indices: _set_rows(
        library, cache, _rope(library, x, positions), indices
    ),
    "unary": lambda library, name, x: _silu(library, x),
    "pair": lambda library, name, a, b: _silu(library, a) * b,
    "pointwise": lambda library, mode, x, y: getattr(library, _MODES[mode])(x, y),
    "argmax": lambda _, logits: logits.argmax(-1),
    "sample": lambda _, logits, seed, temperature: logits.argmax(-1),
}
IN_NUMPY: dict[str, Any] = {
    **_IN_BOTH,
    "matmul_residual": lambda _, x, w, residual: x @ w.T + residual,
    "gemm_scaled": lambda _, a, b, a_scale, b_scale: a.astype(np.float32) @ b.astype(np.float32) * a_scale * b_scale,
    "attention": _numpy_attention,
    "top_k": _numpy_top_k,
}
IN_TORCH: dict[str, Any] = {
    **_IN_BOTH,
    "matmul_residual": lambda torch, x, w, residual: torch.addmm(residual, x, w.T),
    "gemm_scaled": _torch_scaled,
    "attention": lambda torch, q, k, v, causal=False: torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal and q.shape[2] > 1, enable_gqa=True
    ),
    "top_k": lambda _, logits, k: ((top := logits.topk(k)).values.softmax(-1), top.indices),
}

_SWIGLU = "s = Sigmoid({0}) t = Mul({0}, s) result = Mul(t, {1})"
_GATED = "g = Gemm<transB=1>({0}, gate) u = Gemm<transB=1>({0}, up) " + _SWIGLU.format("g", "u")
_NORM = "RMSNormalization<epsilon=0.000001>({}, gain)"
_BATCHED = "t = Transpose<perm=[0, 2, 1]>(b) result = MatMul(a, t)"
#: Nodes in ONNX's text form, which read the arguments by name and make `result`.
IN_ONNX: dict[str, Any] = {
    "matmul": lambda _, x, w: "result = Gemm<transB=1>(x, w)",
    "matmul_residual": lambda _, x, w, residual: "result = Gemm<transB=1>(x, w, residual)",
    "matmul_selected": lambda _, x, w, rows: "t = Gather(x, rows) result = Gemm<transB=1>(t, w)",
    "gated_matmul": lambda _, x, gate, up: _GATED.format("x"),
    "norm_gated_matmul": lambda _, x, gain, gate, up: f"n = {_NORM.format('x')} {_GATED.format('n')}",
    "gemm_batched": lambda _, a, b, transpose_b: _BATCHED,
    "gemm_contraction": lambda _, a, b: _BATCHED,
    "rms_norm": lambda _, x, gain: f"result = {_NORM.format('x')}",
    "get_rows": lambda _, table, indices: "result = Gather(table, indices)",
    "unary": lambda _, name, x: "s = Sigmoid(x) result = Mul(x, s)",
    "pair": lambda _, name, a, b: _SWIGLU.format("a", "b"),
    "pointwise": lambda _, mode, x, y: f"result = {mode.removesuffix('_op').title()}(x, y)",
    "argmax": lambda _, logits: "result = ArgMax<axis=-1, keepdims=0>(logits)",
}
