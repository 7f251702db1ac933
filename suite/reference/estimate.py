"""Exact values, with the noise that permitted rounding adds to each."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import gguf
import ml_dtypes
import numpy as np

from treadle.lang import DType, bf16, f16

#: An element may be off by this many standard deviations, which chance exceeds once in 10^10.
SPREAD = 6.5
#: The promised relative L2 errors.
F32_PROMISE, COARSE_PROMISE = 1e-5, 1e-2
PROMISES = {f16: 2e-3, bf16: COARSE_PROMISE}
#: Half a unit in the last place of an f32, as a share of the value.
F32_ROUNDING = 2.0**-24


@dataclass(frozen=True)
class Estimate:
    value: np.ndarray
    #: The standard deviation of each element's error.
    noise: np.ndarray
    #: The loosest promise among the operands that it came from.
    promise: float = F32_PROMISE

    @classmethod
    def exact(cls, value: np.ndarray) -> Estimate:
        return cls(value, np.zeros(value.shape))

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        return Estimate(move(self.value), move(self.noise), self.promise)

    def with_noise(self, noise: np.ndarray, promise: float = F32_PROMISE) -> Estimate:
        return Estimate(self.value, np.hypot(self.noise, noise), max(self.promise, promise))

    def rounded(self, dtype: DType) -> Estimate:
        """An error that is uniform within half a unit has 1 / sqrt(3) of that as its deviation."""
        if not dtype.is_float:
            return self
        kind = ml_dtypes.finfo(dtype.numpy)
        size = np.maximum(np.nan_to_num(abs(self.value), posinf=0), float(kind.tiny) * (1 if dtype is f16 else 2**24))
        half_unit = np.ldexp(float(kind.eps) / 4, np.frexp(size + self.noise)[1])
        return self.with_noise(half_unit / math.sqrt(3), PROMISES.get(dtype, F32_PROMISE))

    def as_bytes(self, group: int) -> Estimate:
        """Rounded to int8, with one scale for each `group` columns."""
        width = self.value.shape[-1]
        largest = np.maximum.reduceat(abs(self.value), range(0, width, group), -1).repeat(group, -1)[..., :width]
        return self.with_noise(largest / 127 / math.sqrt(12), COARSE_PROMISE)


def widened(values: np.ndarray) -> np.ndarray:
    return values.astype(bool if values.dtype == bool else np.int64 if values.dtype.kind in "iu" else np.float64)


def q8_as_floats(blocks: np.ndarray) -> np.ndarray:
    """Each value stands in the place of its code and 0 in the scale's, so views of the bytes serve for the values."""
    if not blocks.size:
        return np.zeros(blocks.shape)
    return spread_q8(gguf.dequantize(np.ascontiguousarray(blocks), gguf.GGMLQuantizationType.Q8_0).astype(float))


def spread_q8(values: np.ndarray) -> np.ndarray:
    return np.insert(values, np.arange(0, values.shape[-1], 32).repeat(2), 0, -1)


def gather_q8(spread: np.ndarray) -> np.ndarray:
    return spread[..., np.arange(spread.shape[-1]) % 34 >= 2]
