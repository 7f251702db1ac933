"""Runs of bytes that many threads gather from and scatter to."""

from __future__ import annotations

import numpy as np

#: The bytes that a kernel may touch: the first, and how many.
Region = tuple[int, int]

_WIDEST = 16
_UNITS = {size: np.dtype(f"V{size}" if size > 8 else f"u{size}") for size in (1, 2, 4, 8, _WIDEST)}


def pieces(offsets: np.ndarray, size: int, unit: int) -> np.ndarray:
    """[threads, pieces]: the numbers of the `unit`-byte pieces that hold `size` bytes at each offset."""
    first = (offsets >> unit.bit_length() - 1)[:, None]
    return first if size <= unit else first + np.arange(size // unit)


class Bytes:
    """An access moves pieces as wide as its alignment, so that NumPy handles few indices."""

    def __init__(self, size: int, fill: int) -> None:
        self.array = np.full(size + -size % _WIDEST, fill, np.uint8)
        self._views = {unit: self.array.view(dtype) for unit, dtype in _UNITS.items()}

    def gather(self, offsets: np.ndarray, size: int, alignment: int) -> np.ndarray:
        unit = min(alignment, _WIDEST)
        return self._views[unit].take(pieces(offsets, size, unit)).view(np.uint8)

    def scatter(self, offsets: np.ndarray, rows: np.ndarray, alignment: int) -> None:
        unit = min(alignment, _WIDEST)
        self._views[unit][pieces(offsets, rows.shape[1], unit)] = rows.view(_UNITS[unit])


def first_outside(offsets: np.ndarray, size: int, region: Region) -> int | None:
    """The first of the offsets whose `size` bytes are not all in the region."""
    start, length = region
    within = (offsets - start if start else offsets).view(np.uint64)  # One before the start becomes huge.
    if size <= length and within[within.argmax()] <= length - size:
        return None
    return int(np.argmax(within > length - size))
