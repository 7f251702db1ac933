"""The op to ship. Only `treadle build` reads this file."""

import treadle
from treadle.ops import matmul, rms_norm


@treadle.op
def project(x, gain, weight):
    return matmul(rms_norm(x, gain), weight, activation="relu")
