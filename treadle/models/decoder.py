"""The Llama family of decoders, as plain ops. `treadle.compile` fuses a dense layer into five launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle import ops
from treadle.graph import Tensor, kept
from treadle.models.config import Config
from treadle.models.parameters import Parameters, Part


class Places(NamedTuple):
    """For tokens [B, T]: their positions, their rows in the caches, and each sequence's length with them."""

    positions: Tensor
    rows: Tensor
    lengths: Tensor


class LayerCache(NamedTuple):
    """The keys and values, [rows, H_kv, D] for writing and [B, S, H_kv, D] for reading."""

    key_rows: Tensor
    value_rows: Tensor
    keys: Tensor
    values: Tensor


def decoder(
    config: Config,
    model: Parameters,
    tokens: Tensor,
    places: Places,
    caches: Sequence[LayerCache],
    last_only: bool = False,
) -> Tensor:
    """The hidden state [B, T, hidden] after the last layer; or [B, 1, hidden], of each sequence's last token."""
    x = ops.get_rows(model.token_embd, tokens)
    for layer, cache, window in zip(model.layers, caches, config.windows):
        q = project_and_cache(config, layer, ops.rms_norm(x, layer.attn_norm, config.eps), places, cache)
        if last_only and layer is model.layers[-1]:
            q, x = q[:, -1, None], x[:, -1, None]
        mixed = ops.attention(q, cache.keys, cache.values, causal=True, length=places.lengths, window=window)
        mixed = mixed.reshape(*x.shape[:2], -1)
        x = ops.matmul(mixed, layer.attn_output, layer.attn_output_bias, residual=x)
        x = (mixture if config.experts else feed_forward)(config, layer, x)
    return x


def project_and_cache(config: Config, layer: Part, x: Tensor, places: Places, cache: LayerCache) -> Any:
    """Writes the tokens' keys and values to the cache, and returns their queries."""
    batch, tokens, _ = x.shape
    q, k, v = (
        ops.matmul(x, weight, bias).reshape(batch, tokens, -1, config.head_dim)
        for weight, bias in (
            (layer.attn_q, layer.attn_q_bias),
            (layer.attn_k, layer.attn_k_bias),
            (layer.attn_v, layer.attn_v_bias),
        )
    )
    if config.qk_norm:
        q, k = ops.rms_norm(q, layer.attn_q_norm, config.eps), ops.rms_norm(k, layer.attn_k_norm, config.eps)
    rotation = config.rope_base, config.rope_style, config.rope_dims, config.rope_factors, config.rope_gain
    q, k = ops.rope(q, places.positions, *rotation), ops.rope(k, places.positions, *rotation)
    ops.set_rows(cache.key_rows, k.reshape(batch * tokens, -1, config.head_dim), places.rows)
    ops.set_rows(cache.value_rows, v.reshape(batch * tokens, -1, config.head_dim), places.rows)
    return q


def feed_forward(config: Config, layer: Part, skip: Tensor) -> Any:
    x = ops.rms_norm(skip, layer.ffn_norm, config.eps)
    gate, up = ops.matmul(x, layer.ffn_gate, layer.ffn_gate_bias), ops.matmul(x, layer.ffn_up, layer.ffn_up_bias)
    return ops.matmul(ops.pair("swiglu", gate, up), layer.ffn_down, layer.ffn_down_bias, residual=skip)


def mixture(config: Config, layer: Part, skip: Tensor) -> Any:
    """Each product normalises its own rows, which is cheaper than a launch that does it for both."""
    x = kept(skip).reshape(-1, config.hidden)
    each = x[:, None].broadcast_to((x.shape[0], config.experts_used, config.hidden))
    routed, each = (ops.rms_norm(rows, layer.ffn_norm, config.eps) for rows in (x, each))
    weights, ids = ops.top_k(ops.matmul(routed, layer.ffn_gate_inp), config.experts_used, config.normalize_top_k)
    outputs = ops.matmul_id(
        ops.gated_matmul_id(each, layer.ffn_gate_exps, layer.ffn_up_exps, ids), layer.ffn_down_exps, ids
    )
    chosen = (outputs[:, choice] * weights[:, choice, None] for choice in range(config.experts_used))
    return sum(chosen, skip.reshape(x.shape)).reshape(skip.shape)


def output_logits(config: Config, model: Parameters, x: Tensor) -> Any:
    return ops.matmul(ops.rms_norm(x, model.output_norm, config.eps), model.output or model.token_embd)
