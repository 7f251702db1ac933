"""GroupQueryAttention: rope, the cache's new rows, and attention. Caches are [B, H_kv, S, D]."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle import ops
from treadle.errors import InputError
from treadle.graph import (
    Extent,
    IndexCheck,
    Tensor,
    apply,
    constant,
    current_graph,
    elementwise,
    full,
    kept,
    most,
    same,
)
from treadle.graph.sizes import quotient, text
from treadle.lang import i64, larger, select
from treadle.motifs.rows import gather, publish
from treadle.motifs.windows import Overlay, counting, pad, places_along, size_tensor
from treadle.onnx.call import Call
from treadle.onnx.network import MICROSOFT, Node
from treadle.onnx.operators.attention import in_heads, joined_masks, out_of_heads, rotated, seen_keys
from treadle.onnx.registry import operator
from treadle.onnx.values import sizes_in


class WrongExample(InputError):
    """A symbol can have only one size. Planning without feeds tries again with that."""

    def __init__(self, message: str, symbol: Extent, size: int) -> None:
        super().__init__(message)
        self.symbol, self.size = text(symbol), size

    @classmethod
    def behind(cls, error: BaseException | None) -> WrongExample | None:
        return error if error is None or isinstance(error, cls) else cls.behind(error.__context__)


def cached_before(last: Any, new: Any) -> Any:
    """A first prompt that is padded on the right has more new rows than its length."""
    return larger(last.to(i64) + 1 - new, 0)


def cache_row(position: Any, first: Any, capacity: Any, beyond: Any, step: Any, new: Any) -> Any:
    """Padding gets -1, and a position outside the cache gets a row that the publish reports."""
    return select(step < new, select(position < capacity, first + position, beyond), -1)


def clamped_row(first: Any, place: Any, step: Any, is_used: Any) -> Any:
    return first + select(is_used, place, 0) * step


@dataclass(frozen=True)
class Span:
    """For each sequence, as [B, 1]: the rows that its cache held before, and how many of the T new ones are real."""

    past: Tensor
    new: Tensor
    tokens: Extent

    @property
    def steps(self) -> Tensor:
        return places_along((self.past.shape[0], self.tokens), 1)

    @property
    def positions(self) -> Tensor:
        return kept(self.past + self.steps)

    def write(self, cache: Tensor, rows: Tensor) -> Tensor:
        """In place. One index names a sequence and a position, so the view steps over the heads between them."""
        (batch, heads, capacity, size), strides = cache.shape, cache.strides
        pitch = 0 if same(batch, 1) else quotient(strides[0], strides[2])
        if pitch is None:
            raise InputError("a shared cache must be a whole array, not a strided view")
        count, firsts = (batch - 1) * pitch + capacity, counting((batch, self.tokens), (pitch, 0))
        limits = size_tensor(capacity), size_tensor(count)
        indices = kept(elementwise(cache_row, self.positions, firsts, *limits, self.steps, self.new))
        view = replace(cache, shape=(count, heads, size), strides=(strides[2], strides[1], strides[3]))
        publish(view, rows.reshape(batch * self.tokens, heads, size), indices.reshape(batch * self.tokens))
        return cache

    def extend(self, cache: Tensor | None, rows: Tensor, capacity: Extent) -> Tensor:
        """A new cache: the past rows, the new ones, and zeros."""
        batch, tokens, heads, size = rows.shape
        shape, past = (batch, heads, capacity), self.past[..., None]
        place, whole = places_along(shape, 2), (*shape, size)
        old = full(whole, 0, rows.dtype)
        if cache is not None:  # Rows past its end are never read, so it may be empty.
            is_old = ((place < past) & (place < size_tensor(cache.shape[2])))[..., None].broadcast_to(whole)
            old = apply(
                Overlay(math.gcd(int(size), 16)), [replace(cache, shape=whole), is_old, old], whole, cache.dtype
            )
        is_new = (place >= past) & (place - past < self.new[..., None] if self.new.ndim else place - past < self.new)
        indices = elementwise(clamped_row, counting(shape, (tokens * heads, 1, 0)), place - past, heads, is_new)
        present: Tensor = select(is_new[..., None], gather(rows.reshape(-1, size), indices), old)
        return present


def _check_cache(cache: Tensor, k: Tensor) -> None:
    batch, _, heads, size = k.shape
    message = f"a cache is {cache}, but it must be [{batch}, {heads}, length, {size}]"
    if cache.ndim != 4 or cache.shape[:2] != (batch, heads):
        raise InputError(message)
    if not cache.shape[3] == size:
        raise WrongExample(message, cache.shape[3], size)


def _check_lengths(node: Node, seqlens_k: Tensor, capacity: Extent) -> None:
    """Layers share their lengths, so only the first pays for the check. An empty sequence has -1."""
    checks = current_graph().checks
    if not any(check.indices.key == seqlens_k.key for check in checks):
        checks.append(IndexCheck(f"{node}: seqlens_k {node.input(5)!r}", seqlens_k, -1, capacity, distinct=False))


@operator(
    "GroupQueryAttention", domain=MICROSOFT, known=(6,), outputs=range(3), absent={12: "k_scale", 13: "v_scale"},
    only={
        "qk_output": (0,), "sliding_window_cache": (0,), "kv_cache_bit_width": (0,), "causal": (0, 1),
        "k_quant_type": ("NONE",), "v_quant_type": ("NONE",),
    },
)  # fmt: skip
def grouped_query_attention(
    call: Call, query: Tensor, key: Any = None, value: Any = None, past_key: Any = None, past_value: Any = None,
    seqlens_k: Any = None, total_length: Any = None, cosines: Any = None, sines: Any = None, position_ids: Any = None,
    bias: Any = None, head_sink: Any = None, k_scale: None = None, v_scale: None = None, q_gain: Any = None,
    k_gain: Any = None, query_seqlens: Any = None, *, num_heads: int, kv_num_heads: int, scale: float = 0.0,
    do_rotary: int = 0, rotary_interleaved: int = 0, local_window_size: int = -1, softcap: float = 0.0,
    smooth_softmax: int = 0, causal: int = 1, qk_norm_epsilon: float = 1e-6, q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    pairs = {"key and value": (key, value), "past_key and past_value": (past_key, past_value)}
    for names, (first, second) in pairs.items():
        if (first is None) != (second is None):
            raise InputError(f"it takes both {names}, or neither")
    if seqlens_k is None or total_length is None or (do_rotary and (cosines is None or sines is None)):
        raise InputError("it needs seqlens_k and total_sequence_length, and with do_rotary, cos_cache and sin_cache")
    if key is None:
        packed = in_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = packed[:, :, :num_heads], packed[:, :, num_heads:-kv_num_heads], packed[:, :, -kv_num_heads:]
    else:
        q, k, v = in_heads(query, num_heads), in_heads(key, kv_num_heads), in_heads(value, kv_num_heads)
    batch, tokens = q.shape[:2]
    if k.shape != v.shape or k.shape[:2] != (batch, tokens) or seqlens_k.size != batch:
        raise InputError(f"query {q}, key {k}, value {v} and seqlens_k {seqlens_k} do not fit together")
    new = size_tensor(tokens) if query_seqlens is None else query_seqlens.reshape(batch, 1)
    span = Span(elementwise(cached_before, seqlens_k.reshape(batch, 1), new), new, tokens)

    if q_gain is not None:
        q = ops.rms_norm(q, q_gain, q_norm_epsilon or qk_norm_epsilon)
    if k_gain is not None:
        k = ops.rms_norm(k, k_gain, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        positions = span.positions if position_ids is None else position_ids
        if query_seqlens is not None:  # Padding may lie past the end of the tables.
            positions = select(span.steps < new, positions, 0)
        q, k = (rotated(each, cosines, sines, positions, rotary_interleaved) for each in (q, k))

    for cache in (past_key, past_value) if past_key is not None else ():
        _check_cache(cache, k)
    (total,), held = sizes_in(total_length), 0 if past_key is None else past_key.shape[2]
    if call.shared_cache and past_key is not None:
        if total > held:
            raise InputError(f"the sequences reach {total} tokens, but the shared cache holds {held}")
        keys, values = span.write(past_key, k), span.write(past_value, v)
    else:
        capacity = total if same(held, 0) else most(total, held)
        keys, values = span.extend(past_key, k, capacity), span.extend(past_value, v, capacity)

    capacity, window = keys.shape[2], local_window_size if local_window_size > 0 else None
    _check_lengths(call.node, seqlens_k, capacity)
    if window and not causal:
        raise InputError("local_window_size needs causal attention")
    mask = None if bias is None else pad(bias[..., :capacity], (*bias.shape[:-1], capacity))
    aligned = query_seqlens is None  # Otherwise the real queries are not the last, which the motif's rules assume.
    if causal and not aligned:
        mask = joined_masks(mask, seen_keys(span.positions, capacity, window and window - 1, 0))
    if head_sink is None and smooth_softmax == 1:
        head_sink = constant(np.zeros(num_heads, np.float32))
    lengths = (span.past + new).reshape(batch) if causal else seqlens_k.reshape(batch) + 1
    mixed = ops.attention(
        q, in_heads(keys, 0), in_heads(values, 0), causal=bool(causal) and aligned, length=lengths,
        window=window if aligned else None, mask=mask, scale=scale or None, softcap=max(softcap, 0), sinks=head_sink,
    )  # fmt: skip
    return out_of_heads(mixed, 3), keys, values
