"""Inputs, float64 references in plain NumPy, and the comparison with them."""

import math

import gguf
import ml_dtypes
import numpy as np

import treadle

bfloat16 = ml_dtypes.bfloat16
F32, F16, COARSE = 1e-5, 2e-3, 1e-2
MATMUL_ROUTES = ["vector", "skinny", "tiled"]
BYTES = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2}


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def random_weight(format, *shape, seed=1):
    return treadle.quantize(normal(*shape, seed=seed) / 16, format)


def wide(array):
    if isinstance(array, treadle.Weight):
        kind = gguf.GGMLQuantizationType[str(array.format).upper()]
        array = gguf.dequantize(array.blocks().reshape(math.prod(array.shape[:-1]), -1), kind).reshape(array.shape)
    return np.asarray(array).astype(np.float64)


def assert_close(found, expected, tolerance=F32):
    """The relative L2 error is within the tolerance, and no one element is far outside it."""
    found, expected = wide(found), wide(expected)
    assert found.shape == expected.shape
    error, typical = np.abs(found - expected), np.sqrt(np.mean(expected**2))
    assert np.sqrt(np.mean(error**2)) <= tolerance * typical
    assert (error <= 5 * tolerance * (typical + np.abs(expected))).all()


def q8_rows(values):
    return gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)


def from_q8_rows(blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)


def expert_products(x, experts, ids):
    """Each token's row times each of its experts."""
    return np.einsum("tk,tunk->tun", wide(x), wide(experts)[ids])


def silu(x):
    return x / (1 + np.exp(-x))


def softmax(x):
    shares = np.exp(wide(x) - wide(x).max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def rms_norm(x, gain=1.0, eps=1e-6):
    return wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + eps) * wide(gain)


def rope(x, positions, base=10000.0, style="neox", dims=None, factors=1.0):
    x, half = wide(x), (dims or x.shape[-1]) // 2
    pairs = np.arange(half)
    first, second = (pairs, pairs + half) if style == "neox" else (2 * pairs, 2 * pairs + 1)
    angles = wide(positions)[:, None, None] * base ** (-pairs / half) / wide(factors)
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def attention(q, k, v, causal=False, length=None, window=None, mask=None, scale=None, softcap=None, sinks=None):
    group = q.shape[1] // k.shape[1]
    k, v = (np.repeat(wide(cache[:length]), group, axis=1) for cache in (k, v))
    scores = np.einsum("thd,shd->hts", wide(q), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if mask is not None:
        scores += (np.where(mask, 0, -np.inf) if mask.dtype == bool else wide(mask))[..., : len(k)]
    behind = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    scores[:, (behind < 0) & causal | (behind >= (window or np.inf))] = -np.inf
    shares = np.exp(scores)
    totals = shares.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(wide(sinks))[:, None, None])
    return np.einsum("hts,shd->thd", shares / np.where(totals, totals, 1), v)
