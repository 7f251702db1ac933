"""Random arguments for a call: normal activations, and zero-mean weights that keep results near 1."""

import math
from functools import lru_cache
from typing import Any

import gguf
import numpy as np

from treadle.errors import InputError
from treadle.manifest import Call
from treadle.manifest.schema import Argument
from treadle.motifs.formats import Format, Weight, quantize
from treadle.runtime.arrays import dtype_of
from treadle.suite.guarded import POISON

#: A larger weight draws its blocks from this many values, since quantising takes longer than any kernel.
_POOL = 1 << 18


def random_inputs(call: Call, seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    inputs: dict[str, Any] = {}
    for place, (name, argument) in enumerate(call.arguments.items()):
        if argument.kind == "weight" and (format := call.format_of(argument)):
            inputs[name] = _weight(format, call.shape(argument), seed, place)
        else:
            inputs[name] = _array(call, argument, random)
    for name, argument in call.arguments.items():
        used = inputs.get(argument.used) if isinstance(argument.used, str) else argument.used
        if used is not None:
            inputs[name][np.max(used) :].view(np.uint8)[...] = POISON
    return inputs


def _array(call: Call, argument: Argument, random: np.random.Generator) -> np.ndarray:
    shape, dtype = call.shape(argument), dtype_of(call.spec(argument).dtype)
    if argument.below is not None:
        return _indices(argument.kind, shape, call.extent(argument.below), random).astype(dtype.numpy)
    if argument.kind == "cache" and not dtype.is_float:
        return gguf.quantize(random.standard_normal(shape, np.float32), gguf.GGMLQuantizationType.Q8_0)
    if not dtype.is_float:
        return random.integers(0, 4 if dtype.kind == "bool" else 100, shape).astype(dtype.numpy)
    if argument.kind == "gain":
        return random.uniform(0.75, 1.25, shape).astype(dtype.numpy)
    scale = max(shape[-1], 1) ** -0.5 if argument.kind == "weight" else 1
    return np.asarray(random.standard_normal(shape, np.float32) * scale).astype(dtype.numpy)


def _indices(kind: str, shape: tuple[int, ...], limit: int, random: np.random.Generator) -> np.ndarray:
    """A lone index is in the upper half, so that as a length it leaves something to do."""
    count = math.prod(shape)
    if kind == "indices":
        if count and not limit:
            raise InputError("indices need a limit above 0")
        return random.integers(limit // 2 if count == 1 else 0, max(limit, 1), shape)
    rows = random.permutation(max(limit, count))[:count]
    rows[(rows >= limit) | (np.arange(count) % 7 == 3)] = -1
    return rows.reshape(shape)


@lru_cache(maxsize=4)
def _weight(format: Format, shape: tuple[int, ...], seed: int, place: int) -> Weight:
    random, count = np.random.default_rng([seed, place]), math.prod(shape) // format.block
    if getattr(format, "fit", True) is None:
        pool = _plausible_blocks(format, random)
    else:
        floats = random.standard_normal((min(count, _POOL // format.block), format.block), np.float32)
        pool = quantize(floats * max(shape[-1], 1) ** -0.5, format).blocks().reshape(-1, format.size)
    blocks = pool if len(pool) == count else pool.take(random.integers(0, len(pool), count), 0)
    return Weight(format, shape, blocks.ravel())


def _plausible_blocks(format: Format, random: np.random.Generator) -> np.ndarray:
    """For a format that can be read but not made: random bytes that decode to moderate values."""
    blocks = random.integers(0, 256, (1 << 14, format.size), np.uint8)
    largest = abs(Weight(format, (len(blocks), format.block), blocks.ravel()).dequantize()).max(1)
    if not (plausible := (largest > 0.01) & (largest < 0.5)).any():
        raise InputError(f"random bytes make no moderate {format} weights: give its description a `fit`")
    return blocks[plausible]
