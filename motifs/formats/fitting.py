"""Ways to choose a format's scales and offsets for blocks of floats, shaped [blocks, block]."""

from __future__ import annotations

import numpy as np


def groups_of(blocks: np.ndarray, size: int) -> np.ndarray:
    return blocks.reshape(len(blocks), -1, size)


def inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(np.float32(1), values, out=np.zeros_like(values), where=abs(values) > 1e-38)


def extreme(values: np.ndarray) -> np.ndarray:
    """The value of the largest size along the last axis, with its sign."""
    low, high = values.min(-1, keepdims=True), values.max(-1, keepdims=True)
    return np.where(high > -low, high, low)


def symmetric(blocks: np.ndarray, lowest: int) -> np.ndarray:
    """One scale a block, which gives the extreme weight the code `lowest`."""
    return extreme(blocks) / np.float32(lowest)


def spanning(blocks: np.ndarray, top: int) -> dict[str, np.ndarray]:
    low = blocks.min(-1, keepdims=True)
    return {"d": (blocks.max(-1, keepdims=True) - low) / np.float32(top), "m": low}


def _relative(scales: np.ndarray, unit: np.ndarray, low: int, high: int) -> np.ndarray:
    return np.clip(np.rint(scales * inverse(unit.astype(np.float16).astype(np.float32))), low, high)


def scaled_symmetric(blocks: np.ndarray, group: int, lowest: int, scale_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """A scale for each group, as a block's f16 unit and signed multiples of it."""
    scales, limit = symmetric(groups_of(blocks, group), lowest)[..., 0], 1 << scale_bits - 1
    unit = symmetric(scales, -limit)
    return unit, _relative(scales, unit, -limit, limit - 1)


def scaled_spanning(blocks: np.ndarray, group: int, top: int, scale_bits: int) -> dict[str, np.ndarray]:
    """A scale and a depth below zero for each group, as unsigned multiples of two f16 units."""
    groups, limit = groups_of(blocks, group), (1 << scale_bits) - 1
    depths = -np.minimum(groups.min(-1), 0)
    scales = (groups.max(-1) + depths) / np.float32(top)
    d, dmin = (values.max(-1, keepdims=True) / np.float32(limit) for values in (scales, depths))
    return {"d": d, "dmin": dmin, "scales": _relative(scales, d, 0, limit), "mins": _relative(depths, dmin, 0, limit)}
