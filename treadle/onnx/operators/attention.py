"""ONNX's own Attention and RotaryEmbedding, and attention that a model spells out as MatMul and Softmax."""

from __future__ import annotations

import math
from functools import reduce
from operator import and_
from typing import Any

from treadle import ops
from treadle.errors import InputError
from treadle.graph import Extent, Tensor, elementwise, kept, row_max
from treadle.graph.views import broadcast_shape
from treadle.lang import boolean, f32, select, tanh
from treadle.motifs.attention.core import MOST_SIZE
from treadle.motifs.rope_tables import rotate_by
from treadle.motifs.rows import gather
from treadle.motifs.statistics import softmax
from treadle.motifs.windows import concatenate, pad, places_along, size_tensor
from treadle.onnx.call import Call
from treadle.onnx.network import MICROSOFT
from treadle.onnx.operators.products import matmul, matmul_as, stacked_product
from treadle.onnx.operators.reductions import softmax_along, softmax_axis
from treadle.onnx.patterns import OWN
from treadle.onnx.registry import operator
from treadle.onnx.values import Value
from treadle.runtime.arrays import dtype_of


def in_heads(x: Tensor, heads: Extent) -> Tensor:
    """[B, T, H, D], from [B, H, T, D] or from [B, T, H * D]."""
    if x.ndim == 4:
        return x.transpose(0, 2, 1, 3)
    if x.ndim != 3 or heads < 1 or int(x.shape[2]) % heads:
        raise InputError(f"{x} cannot be divided into {heads} heads")
    return x.reshape(*x.shape[:2], heads, int(x.shape[2]) // heads)


def out_of_heads(x: Tensor, rank: int) -> Tensor:
    return x.transpose(0, 2, 1, 3) if rank == 4 else x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


@operator("SoftmaxProduct", domain=OWN, either=(1, 2))
def softmax_product(
    call: Call, q: Tensor, keys: Value, v: Value, mask: Tensor | None = None, *, scale: float, zero_nans: bool,
    axis: int | None = None,
) -> Tensor:  # fmt: skip
    """softmax(scale * q @ keys + mask) @ v. Shapes that the attention motif does not take go step by step."""
    rank, size, dtype = q.ndim, q.shape[-1:], dtype_of(v.dtype)
    fits = rank in (3, 4) and q.shape[:-2] == keys.shape[:-2] == v.shape[:-2] and keys.shape[-2:] == v.shape[:-3:-1]
    if fits and size == v.shape[-1:] and size[0] <= MOST_SIZE and softmax_axis(call, axis, rank) == rank - 1:
        scores = (*q.shape[:-1], keys.shape[-1])
        if mask is None or broadcast_shape([scores, mask.shape]) == scores:
            operands = [q, call.tensor(keys).transpose(*range(rank - 2), -1, -2), call.tensor(v)]
            if mask is not None:
                operands.append(kept(mask).broadcast_to(scores))
            q, k, v, *masks = (each if rank == 4 else each[:, None] for each in operands)
            mixed: Tensor = ops.attention(
                *(in_heads(each, 0) for each in (q, k, v)), mask=next(iter(masks), None), scale=scale
            )
            return out_of_heads(mixed.astype(dtype), rank)
    logits = matmul_as(call, q, keys, f32) * scale  # Before the scale, they may overflow f16.
    weights = softmax_along(call, logits if mask is None else logits + mask, axis=axis)
    return matmul(call, (select(weights != weights, 0.0, weights) if zero_nans else weights).astype(dtype), v)


def hide(bias: Any, seen: Any) -> Any:
    return select(seen, bias, -math.inf)


def seen_keys(positions: Tensor, keys: Extent, left: int | None, right: int | None) -> list[Tensor]:
    """Masks [..., 1, T, S] that let queries at `positions` [..., T] see so many keys before and after their own."""
    ahead = places_along((keys,), 0) - positions[..., None, :, None]
    return [sign * ahead <= reach for sign, reach in ((-1, left), (1, right)) if reach is not None]


def joined_masks(mask: Tensor | None, conditions: list[Tensor]) -> Tensor | None:
    """One mask, which is computed once however many heads share it."""
    if conditions:
        seen = reduce(and_, conditions)
        mask = seen if mask is None else mask & seen if mask.dtype is boolean else elementwise(hide, mask, seen)
    return None if mask is None else kept(mask)


def _scores(call: Call, q: Tensor, k: Tensor, mask: Tensor | None, scale: float, softcap: float, mode: int) -> Tensor:
    """[B, H, T, S], as they stand after the product, the softcap, the mask or the softmax."""
    (batch, tokens, heads, size), (keys, kv_heads) = q.shape, k.shape[1:3]
    grouped = q.transpose(0, 2, 1, 3).reshape(batch, kv_heads, heads // kv_heads * tokens, size)
    scores = stacked_product(call, grouped, k.transpose(0, 2, 1, 3)).reshape(batch, heads, tokens, keys) * scale
    if mode >= 1 and softcap:
        scores = tanh(scores / softcap) * softcap
    if mode >= 2 and mask is not None:
        scores = elementwise(hide, scores, mask) if mask.dtype is boolean else scores + mask
    if mode == 3:
        scores = select(row_max(scores) == -math.inf, 0.0, softmax(scores))
    return scores.astype(q.dtype)


@operator("Attention", outputs=range(4), only={"qk_matmul_output_mode": range(4), "softmax_precision": (1, 10, 16)})
def attention(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, past_key: Tensor | None = None,
    past_value: Tensor | None = None, lengths: Tensor | None = None, *, is_causal: int = 0, q_num_heads: int = 0,
    kv_num_heads: int = 0, scale: float | None = None, softcap: float = 0.0, qk_matmul_output_mode: int = 0,
    left_window_size: int = -1, right_window_size: int = -1,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    q, k, v = in_heads(query, q_num_heads), in_heads(key, kv_num_heads), in_heads(value, kv_num_heads)
    if (past_key is None) != (past_value is None) or (past_key is not None and lengths is not None):
        raise InputError("it takes both past_key and past_value, or nonpad_kv_seqlen, or none of them")
    tokens, new_keys, past = q.shape[1], k.shape[1], 0 if past_key is None else past_key.shape[2]
    if past_key is not None and past_value is not None:
        pairs = (past_key, k), (past_value, v)
        k, v = (in_heads(concatenate([old, out_of_heads(new, 4)], 2), 0) for old, new in pairs)
    keys, size, value_size = k.shape[1], int(q.shape[3]), int(v.shape[3])
    if mask is not None and mask.ndim and mask.shape[-1] < keys:
        mask = pad(mask, (*mask.shape[:-1], keys), fill=0 if mask.dtype is boolean else -math.inf)
    # The motif aligns causal queries to the last key, and ONNX to the first new one.
    causal = bool(is_causal) and not call.wants(3) and (lengths is not None or new_keys == tokens)
    right = 0 if is_causal and not causal else None if right_window_size < 0 else right_window_size
    first = size_tensor(past) if lengths is None else lengths[:, None] - size_tensor(tokens)
    conditions = seen_keys(
        first + places_along((tokens,), 0), keys, None if left_window_size < 0 else left_window_size, right
    )
    if lengths is not None and call.wants(3):
        conditions.append(places_along((keys,), 0) < lengths[:, None, None, None])
    mask, scale, softcap = joined_masks(mask, conditions), size**-0.5 if scale is None else scale, max(softcap, 0)
    widened = [pad(each, (*each.shape[:3], max(size, value_size))) for each in (q, k, v)]
    mixed = ops.attention(*widened, causal=causal, length=lengths, mask=mask, scale=scale, softcap=softcap)
    scores = _scores(call, q, k, mask, scale, softcap, qk_matmul_output_mode) if call.wants(3) else None
    return out_of_heads(mixed[..., :value_size], query.ndim), out_of_heads(k, 4), out_of_heads(v, 4), scores


def rotated(
    x: Tensor, cosines: Tensor, sines: Tensor, positions: Tensor | None, adjacent: int, dims: int = 0
) -> Tensor:
    """x is [B, T, H, D]. With positions [B, T] the tables have a row for each position, and else for each token."""
    if positions is not None:
        cosines, sines = (gather(table, positions, "positions") for table in (cosines, sines))
    pairs = dims // 2 or cosines.shape[-1]
    if cosines.ndim != 3 or cosines.shape[-1] < pairs or dims % 2:
        raise InputError(f"cosines of shape {list(cosines.shape)} cannot turn {dims or 'the'} columns of {x}")
    return rotate_by(x, cosines[..., :pairs], sines[..., :pairs], bool(adjacent))


@operator("RotaryEmbedding")
def rotary(
    call: Call, x: Tensor, cosines: Tensor, sines: Tensor, positions: Tensor | None = None, *, interleaved: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> Tensor:  # fmt: skip
    heads = in_heads(x, num_heads)
    turned = rotated(heads, cosines, sines, positions, interleaved, rotary_embedding_dim or int(heads.shape[3]))
    return out_of_heads(turned, x.ndim)


@operator("RotaryEmbedding", domain=MICROSOFT, only={"is_packed_batching": (0,), "scale": (1.0,)})
def microsoft_rotary(
    call: Call, x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, *, interleaved: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> Tensor:  # fmt: skip
    """A single position is that of the first token."""
    heads = in_heads(x, num_heads or int(x.shape[-1]) // max(2 * int(cosines.shape[-1]), 1))
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + places_along((1, heads.shape[1]), 1)
    return out_of_heads(rotated(heads, cosines, sines, positions, interleaved, rotary_embedding_dim), x.ndim)
