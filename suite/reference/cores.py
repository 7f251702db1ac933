"""The meaning of each core, with the rounding of operands that the promises allow."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import gguf
import numpy as np

from treadle.errors import InputError
from treadle.graph import Node, example
from treadle.lang import bf16, f16, f32, u8
from treadle.motifs.attention.core import Attention
from treadle.motifs.formats import Dense, Weight
from treadle.motifs.matmul.core import Matmul
from treadle.motifs.matmul.grouped import Grouped
from treadle.motifs.rows.gather import GetRows
from treadle.suite.reference.estimate import F32_ROUNDING, Estimate, gather_q8, widened

#: A variance that is measured by this many trials is below half the true one about once in a hundred.
_TRIALS, _TRIAL_MARGIN = 32, 2


@lru_cache(maxsize=4)
def decoded(weight: Weight) -> np.ndarray:
    """gguf decodes the formats that it knows. Any other has only its own description to go by."""
    kind = gguf.GGMLQuantizationType.__members__.get(weight.format.name.upper())
    if kind is None or not weight.nbytes:
        return weight.dequantize().astype(float)
    return gguf.dequantize(weight.blocks().reshape(*weight.shape[:-1], -1), kind).astype(float)


def _product(x: Estimate, weight: np.ndarray, weight_noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each of K additions rounds a partial sum that is about as large as the whole."""
    value, adding = x.value @ weight.T, weight.shape[-1] * F32_ROUNDING**2
    variance = (x.noise**2 + adding * x.value**2) @ (weight**2).T + adding * value**2 / 3
    if weight_noise is not None and weight_noise.any():
        variance += x.value**2 @ (weight_noise**2).T
    return value, np.sqrt(variance)


def _matmul(operation: Matmul, node: Node, x: Estimate, *rest: Estimate, weight: Weight | None = None) -> Estimate:
    format, exact = operation.format, node.options.precision == "exact"
    if not isinstance(format, Dense):
        x = x if exact else x.as_bytes(max(32, format.block))
    elif format.dtype is not f32 and (not exact or node.inputs[0].dtype is format.dtype):
        x = x.rounded(format.dtype)
    matrices, noises = (rest[0].value, rest[0].noise) if weight is None else (decoded(weight), None)
    if matrices.ndim == 2:
        return Estimate(*_product(x, matrices, noises), x.promise)
    matrices, noises = matrices.reshape(operation.shape), None if noises is None else noises.reshape(operation.shape)
    shape = (*x.value.shape[:-1], operation.shape[1])
    own = np.arange(operation.shape[0]).repeat(shape[-2]).reshape(shape[:-1]) if operation.batched else None
    ids = rest[-1].value[..., 0] if own is None else own
    result = Estimate(np.zeros(shape), np.zeros(shape), x.promise)
    for index in np.unique(ids):
        rows = x.moved(lambda values: values[ids == index])
        own_noise = None if noises is None else noises[index]
        result.value[ids == index], result.noise[ids == index] = _product(rows, matrices[index], own_noise)
    return result


def _get_rows(operation: GetRows, node: Node, indices: Estimate, table: Weight) -> Estimate:
    """A fused multiply-add rounds once where gguf rounds twice, at the size of the group's offset."""
    rows = decoded(table)[indices.value[..., 0]]
    return Estimate(rows, np.zeros(rows.shape) + F32_ROUNDING * abs(rows).max(-1, keepdims=True, initial=0))


def _attention(operation: Attention, node: Node, *inputs: Estimate, **sizes: int) -> Estimate:
    (q, k, v), optional = inputs[:3], {name: given.value for name, given in zip(operation.optional, inputs[3:])}
    types = [tensor.dtype for tensor in node.inputs[1:3]]
    k, v = (cache.moved(gather_q8) if dtype is u8 else cache for cache, dtype in zip((k, v), types))
    narrow = f32 if node.options.precision == "exact" or f32 in types else bf16 if bf16 in types else f16
    q = q.rounded(narrow)
    k, v = (cache.rounded(narrow) if dtype is u8 else cache for cache, dtype in zip((k, v), types))
    sequences, tokens, heads, size = q.value.shape
    value, noise = np.zeros(q.value.shape), np.zeros(q.value.shape)
    for sequence, head in np.ndindex(sequences, heads):
        length = optional["length"][sequence] if "length" in optional else example(sizes["length"])
        cached = sequence, slice(length), head // (heads // k.value.shape[2])
        query, keys, values = q.value[sequence, :, head], k.value[cached], v.value[cached]
        logits = operation.scale * query @ keys.T
        variance = (q.noise[sequence, :, head] ** 2 + size * (F32_ROUNDING * query) ** 2) @ (keys**2).T
        variance = operation.scale**2 * (variance + query**2 @ (k.noise[cached] ** 2).T)
        if operation.softcap:
            logits = operation.softcap * np.tanh(logits / operation.softcap)
        age = (length - tokens + np.arange(tokens))[:, None] - np.arange(length)
        seen = (age >= (0 if operation.causal else -math.inf)) & (age < example(sizes.get("window", 1 << 40)))
        if "mask" in optional:
            mask = optional["mask"][sequence, head, :, :length]
            logits, seen = (logits, seen & mask) if mask.dtype == bool else (logits + mask, seen)
        sink = optional["sinks"][head] if "sinks" in optional else -math.inf
        weights = _softmax(np.where(seen, logits, -math.inf), sink)
        shares = Estimate(weights, weights * np.sqrt(variance + (length + 16) * F32_ROUNDING**2)).rounded(narrow)
        mean = value[sequence, :, head] = weights @ values
        spread = (shares.noise * (weights > 0)) ** 2
        variance = spread @ values**2 + spread.sum(-1, keepdims=True) * mean**2 + weights**2 @ v.noise[cached] ** 2
        noise[sequence, :, head] = np.sqrt(variance)
    result = Estimate(value, noise, max(q.promise, k.promise, v.promise))
    return result if len(node.output.shape) == 4 else result.moved(lambda values: values[0])


def _softmax(logits: np.ndarray, sink: float) -> np.ndarray:
    """A row that sees nothing has no weight anywhere."""
    top = logits.max(-1, keepdims=True, initial=max(sink, -1e300))
    weights = np.exp(logits - top)
    return weights / np.maximum(weights.sum(-1, keepdims=True) + np.exp(sink - top), 1)


def by_trials(function: Callable[[list[np.ndarray]], Any], node: Node, inputs: list[Estimate]) -> Estimate:
    """For a core that is known only by its reference. Errors get random signs, since equal ones cancel in a softmax.

    Its own arithmetic may be a sum in order over the row, whose terms are as large as the row's results.
    """
    value = widened(np.asarray(function([estimate.value for estimate in inputs])))
    if value.shape != (shape := tuple(map(example, node.output.shape))):
        raise InputError(f"the reference of {node.operation.name} gives shape {list(value.shape)}, not {list(shape)}")
    promise, random = max(estimate.promise for estimate in inputs), np.random.default_rng(0)
    if value.dtype != float or not value.size:
        return Estimate(value, np.zeros(shape), promise)

    def shaken(estimate: Estimate) -> np.ndarray:
        if estimate.value.dtype != float:
            return estimate.value
        error = np.nan_to_num(np.hypot(estimate.noise, 2 * F32_ROUNDING * estimate.value), posinf=0)
        return estimate.value + error * random.choice([-1, 1], error.shape)

    spread = sum(np.nan_to_num(function(list(map(shaken, inputs))) - value) ** 2 for _ in range(_TRIALS)) / _TRIALS
    squares = np.nan_to_num(value, posinf=0, neginf=0) ** 2
    adding = (inputs[0].value.shape[-1] / 9 + 4) * F32_ROUNDING**2 * (squares + squares.mean(-1, keepdims=True))
    return Estimate(value, np.sqrt(_TRIAL_MARGIN * spread + adding), promise)


CORES: dict[type, Callable[..., Estimate]] = {
    Matmul: _matmul,
    Grouped: _matmul,
    GetRows: _get_rows,
    Attention: _attention,
}
