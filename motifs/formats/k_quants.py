"""ggml's K-quants: blocks of 256, whose groups have small integer scales in units of an f16."""

from __future__ import annotations

import numpy as np

from treadle.motifs.formats.description import Field, Quantised, bits, half
from treadle.motifs.formats.fitting import scaled_spanning, scaled_symmetric


def _two_bits(start: int, i: int) -> list[int]:
    return bits(start + i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2)


def _four_bits(start: int, i: int) -> list[int]:
    return bits(start + i // 64 * 32 + i % 32, i // 32 % 2 * 4, 4)


def _six_bit_field(which: int) -> Field:
    """Twelve bytes hold eight scales (0) and eight minima (1); the last four of each are split in two."""
    start = 4 + 4 * which
    return Field(
        32, lambda g: bits(start + g, 0, 6) if g < 4 else bits(8 + g, 4 * which, 4) + bits(start + g - 4, 6, 2)
    )


def _fit_signed(blocks: np.ndarray, lowest: int, scale_bits: int, bias: int = 0) -> dict[str, np.ndarray]:
    d, scales = scaled_symmetric(blocks, 16, lowest, scale_bits)
    return {"d": d, "scales": scales + bias}


Q2_K = Quantised(
    "q2_k", 256, 84,
    codes=Field(1, lambda i: _two_bits(16, i)),
    fields={
        "d": half(80, 256), "dmin": half(82, 256),
        "scales": Field(16, lambda g: bits(g, 0, 4)), "mins": Field(16, lambda g: bits(g, 4, 4)),
    },
    scale=lambda f: f.d * f.scales, offset=lambda f: -f.dmin * f.mins,
    fit=lambda blocks: scaled_spanning(blocks, 16, 3, 4),
)  # fmt: skip

Q3_K = Quantised(
    "q3_k", 256, 110,
    codes=Field(1, lambda i: _two_bits(32, i) + bits(i % 32, i // 32, 1)),
    fields={
        "d": half(108, 256),
        "scales": Field(16, lambda g: bits(96 + g % 8, g // 8 * 4, 4) + bits(104 + g % 4, g // 4 * 2, 2)),
    },
    scale=lambda f: f.d * (f.scales - 32), zero=4,
    fit=lambda blocks: _fit_signed(blocks, -4, 6, 32),
)  # fmt: skip

_SCALES_AND_MINS = {"d": half(0, 256), "dmin": half(2, 256), "scales": _six_bit_field(0), "mins": _six_bit_field(1)}

Q4_K = Quantised(
    "q4_k", 256, 144,
    codes=Field(1, lambda i: _four_bits(16, i)),
    fields=_SCALES_AND_MINS,
    scale=lambda f: f.d * f.scales, offset=lambda f: -f.dmin * f.mins,
    fit=lambda blocks: scaled_spanning(blocks, 32, 15, 6),
)  # fmt: skip

Q5_K = Quantised(
    "q5_k", 256, 176,
    codes=Field(1, lambda i: _four_bits(48, i) + bits(16 + i % 32, i // 32, 1)),
    fields=_SCALES_AND_MINS,
    scale=lambda f: f.d * f.scales, offset=lambda f: -f.dmin * f.mins,
    fit=lambda blocks: scaled_spanning(blocks, 32, 31, 6),
)  # fmt: skip

Q6_K = Quantised(
    "q6_k", 256, 210,
    codes=Field(1, lambda i: bits(i // 128 * 64 + i % 64, i // 64 % 2 * 4, 4) + _two_bits(128, i)),
    fields={"d": half(208, 256), "scales": Field(16, lambda g: bits(192 + g), "signed")},
    scale=lambda f: f.d * f.scales, zero=32,
    fit=lambda blocks: _fit_signed(blocks, -32, 8),
)  # fmt: skip
