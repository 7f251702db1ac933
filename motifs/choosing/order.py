"""Floats as integers with the same order, which can be counted by their digits and carry an index."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.lang import Value, f32, i32, i64, motif, select


def _ordinal(x: Value) -> Any:
    bits = (x.to(f32) + 0.0).view(i32)
    return select(x != x, -(2**31), bits ^ (bits >> 31 & 0x7FFFFFFF))


def _ordinal_of_array(x: np.ndarray) -> np.ndarray:
    bits = (x.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
    return np.where(np.isnan(x), -(2**31), np.where(bits < 0, -1 - (bits + 2**31), bits))


#: An i32 that orders as the float does. The two zeros are equal, and a NaN is below everything.
ordinal = motif(_ordinal, _ordinal_of_array)


@motif
def ranked(x: Any, index: Any) -> Any:
    """An i64 that is largest for the largest value, and among equals, for the first."""
    wide = ordinal(x).to(i64) if isinstance(x, Value) else ordinal(x)
    return (wide << 32) + (2**31 - 1 - index)


@motif
def index_in(rank: Any) -> Any:
    return 2**31 - 1 - (rank & 0x7FFFFFFF)
