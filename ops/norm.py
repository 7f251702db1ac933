"""Normalisation along the last axis. Squares and sums are f32."""

from __future__ import annotations

import operator
from typing import Any

from treadle.graph import Tensor, elementwise
from treadle.lang import f32
from treadle.motifs.checks import float_tensor, shaped
from treadle.motifs.norm import normalise
from treadle.motifs.rows import op


@op
def rms_norm(x: Any, gain: Any = None, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * gain."""
    return normalise(x, gain, eps)


@op
def add_rms_norm(x: Any, skip: Any, gain: Any = None, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """(rms_norm(x + skip), x + skip). The norm sees the sum before it is rounded."""
    x = float_tensor(x, "x")
    total = elementwise(operator.add, x, shaped(skip, "skip", x.shape, exactly=True), result_type=f32)
    return normalise(total, gain, eps, x.dtype), total.astype(x.dtype)
