"""Sets of a block's threads. They travel as the bits of an int, and become arrays only where NumPy needs them."""

from __future__ import annotations

from functools import lru_cache

import numpy as np


def bits_of(chosen: np.ndarray) -> int:
    return int.from_bytes(np.packbits(chosen, bitorder="little").tobytes(), "little")


class Mask:
    """The threads that run a statement, out of `size`, which is a whole number of waves."""

    def __init__(self, bits: int, size: int, wave: int) -> None:
        self.bits, self.size = bits, size
        packed = np.frombuffer(bits.to_bytes(size // 8, "little"), np.uint8)
        self.chosen = np.unpackbits(packed, bitorder="little").view(np.bool_)
        self.threads = np.flatnonzero(self.chosen)
        self.full = len(self.threads) == size
        present = self.chosen.reshape(-1, wave).any(1)
        self.waves = np.flatnonzero(present)
        #: Every lane of the waves that have a thread here.
        self.wave_bits = bits_of(present.repeat(wave))
        self.whole_waves = self.wave_bits == bits

    def take(self, value: np.ndarray) -> np.ndarray:
        """One row for each of these threads."""
        if len(value) == 1:
            return value.repeat(len(self.threads), 0)
        return value if self.full else value.take(self.threads, 0)

    def spread(self, rows: np.ndarray) -> np.ndarray:
        """The reverse of `take`."""
        if self.full or len(rows) == 1:
            return rows
        value = np.zeros((self.size, rows.shape[1]), rows.dtype)
        value[self.threads] = rows
        return value

    def merge(self, new: np.ndarray, old: np.ndarray) -> np.ndarray:
        return np.where(self.chosen[:, None], new, old)


mask_of = lru_cache(4096)(Mask)
