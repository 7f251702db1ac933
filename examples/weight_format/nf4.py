"""A new weight format: 64 four-bit codes whose levels are quantiles of a normal distribution, and an f16 scale.

The levels are NormalFloat's, rounded to signed bytes, so that products can use a chip's byte instructions.
"""

from statistics import NormalDist

import numpy as np

from treadle.motifs.formats import Field, Quantised, bits, half

# Seven levels below zero and eight above, evenly spaced in probability.
_TAIL = (1 / 30 + 1 / 32) / 2
_QUANTILES = [NormalDist().inv_cdf(p) for p in (*np.linspace(_TAIL, 0.5, 8), *np.linspace(0.5, 1 - _TAIL, 9)[1:])]
LEVELS = tuple(round(127 * quantile / _QUANTILES[-1]) for quantile in _QUANTILES)

NF4 = Quantised(
    "nf4", 64, 34,                                  # 64 weights in 34 bytes
    codes=Field(1, lambda i: bits(2, 4 * i, 4)),    # four bits each, from byte 2
    fields={"d": half(0, 64)},                      # an f16 for every 64, at byte 0
    scale=lambda f: f.d, codebook=LEVELS,
    fit=lambda blocks: {"d": abs(blocks).max(-1, keepdims=True) / 127},
)  # fmt: skip
