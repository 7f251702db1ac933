"""ggml's formats with one f16 scale for each block of 32."""

from __future__ import annotations

from treadle.motifs.formats.description import Field, Quantised, bits, half
from treadle.motifs.formats.fitting import spanning, symmetric


def nibble(start: int, index: int) -> list[int]:
    """Sixteen bytes hold the first sixteen codes in their low halves, and the rest in their high halves."""
    return bits(start + index % 16, index // 16 * 4, 4)


Q4_0 = Quantised(
    "q4_0", 32, 18,
    codes=Field(1, lambda i: nibble(2, i)),
    fields={"d": half(0, 32)},
    scale=lambda f: f.d, zero=8,
    fit=lambda blocks: {"d": symmetric(blocks, -8)},
)  # fmt: skip

Q4_1 = Quantised(
    "q4_1", 32, 20,
    codes=Field(1, lambda i: nibble(4, i)),
    fields={"d": half(0, 32), "m": half(2, 32)},
    scale=lambda f: f.d, offset=lambda f: f.m,
    fit=lambda blocks: spanning(blocks, 15),
)  # fmt: skip

Q5_0 = Quantised(
    "q5_0", 32, 22,
    codes=Field(1, lambda i: nibble(6, i) + bits(2, i, 1)),
    fields={"d": half(0, 32)},
    scale=lambda f: f.d, zero=16,
    fit=lambda blocks: {"d": symmetric(blocks, -16)},
)  # fmt: skip

Q5_1 = Quantised(
    "q5_1", 32, 24,
    codes=Field(1, lambda i: nibble(8, i) + bits(4, i, 1)),
    fields={"d": half(0, 32), "m": half(2, 32)},
    scale=lambda f: f.d, offset=lambda f: f.m,
    fit=lambda blocks: spanning(blocks, 31),
)  # fmt: skip

Q8_0 = Quantised(
    "q8_0", 32, 34,
    codes=Field(1, lambda i: bits(2 + i), "signed"),
    fields={"d": half(0, 32)},
    scale=lambda f: f.d,
    fit=lambda blocks: {"d": abs(symmetric(blocks, 127))},
)  # fmt: skip
