"""NumPy meanings that the records of several chips share."""

from __future__ import annotations

import numpy as np


def neighbour_products(a: np.ndarray, b: np.ndarray, run: int) -> np.ndarray:
    """The products of `a` and `b`, summed over each `run` of neighbouring lanes."""
    products = a.astype(np.int64) * b
    return products.reshape(*products.shape[:-1], -1, run).sum(-1)


def dot_of_bytes(total: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (total + neighbour_products(a, b, 4)).astype(np.int32)


def look_up_in_sixteens(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Each run of 16 indices, all below 16, reads its own run of the table."""
    return np.take_along_axis(table, np.arange(indices.shape[-1]) // 16 * 16 + indices, -1)


def pick_bytes(low: np.ndarray, high: np.ndarray, places: np.ndarray) -> np.ndarray:
    """A word made of four of the eight bytes of two words."""
    source = np.concatenate([low, high], -1).view(np.uint8)
    return np.ascontiguousarray(np.take_along_axis(source, places.astype(np.intp), -1)).view(np.uint32)


def from_lane(value: np.ndarray, lane: np.ndarray) -> np.ndarray:
    return np.take_along_axis(value, (lane % value.shape[-2]).astype(np.intp), -2)


def from_partner(value: np.ndarray, mask: int) -> np.ndarray:
    return value.take(np.arange(value.shape[-2]) ^ mask, -2)


def exp2_without_subnormals(x: np.ndarray) -> np.ndarray:
    return np.where(x < -126, np.float32(0), np.exp2(x))
