"""Four-bit formats whose codes index a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.lang import Value, f32, i32, select
from treadle.motifs.formats.description import Field, Quantised, bits, half
from treadle.motifs.formats.fitting import extreme, scaled_symmetric, symmetric
from treadle.motifs.formats.legacy import nibble

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _fit_iq4_xs(blocks: np.ndarray) -> dict[str, np.ndarray]:
    d, scales = scaled_symmetric(blocks, 32, -127, 6)
    return {"d": d, "scales": scales + 32}


def _halved_e8m0(exponent: Any) -> Any:
    """2 ** (exponent - 128), whose two smallest values are subnormal."""
    if not isinstance(exponent, Value):
        return np.ldexp(np.float32(1), exponent.astype(np.int32) - 128)
    whole = exponent.to(i32)
    return select(whole < 2, whole + 1 << 21, whole - 1 << 23).view(f32)


IQ4_NL = Quantised(
    "iq4_nl", 32, 18,
    codes=Field(1, lambda i: nibble(2, i)),
    fields={"d": half(0, 32)},
    scale=lambda f: f.d, codebook=_NON_LINEAR,
    fit=lambda blocks: {"d": symmetric(blocks, -127)},
)  # fmt: skip

IQ4_XS = Quantised(
    "iq4_xs", 256, 136,
    codes=Field(1, lambda i: nibble(8 + i // 32 * 16, i % 32)),
    fields={"d": half(0, 256), "scales": Field(32, lambda g: bits(4, 4 * g, 4) + bits(2, 2 * g, 2))},
    scale=lambda f: f.d * (f.scales - 32), codebook=_NON_LINEAR,
    fit=_fit_iq4_xs,
)  # fmt: skip

MXFP4 = Quantised(
    "mxfp4", 32, 17,
    codes=Field(1, lambda i: nibble(1, i)),
    fields={"exponent": Field(32, lambda g: bits(0))},
    scale=lambda f: _halved_e8m0(f.exponent), codebook=_DOUBLED_E2M1,
    fit=lambda blocks: {"exponent": np.clip(np.frexp(extreme(blocks))[1] + 124, 0, 254)},
)  # fmt: skip
