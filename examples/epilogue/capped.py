"""A new epilogue and an op that uses it. `manifest.toml` gives the op its cases, benchmarks and tuning."""

import treadle
from treadle.lang import tanh
from treadle.ops import matmul


@treadle.motif
def softcap(x, cap):
    return cap * tanh(x / cap)


@treadle.op
def capped_matmul(x, weight, cap=2.0):
    return softcap(matmul(x, weight), cap)
