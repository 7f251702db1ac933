"""Rotary position embedding by given cosines and sines, as model files that store their own tables need."""

from __future__ import annotations

import operator

import numpy as np

from treadle.errors import InputError
from treadle.graph import Tensor, apply, constant, elementwise, kept
from treadle.lang import f32
from treadle.motifs.checks import float_tensor
from treadle.motifs.rope import Partner, rotate
from treadle.motifs.windows import pad


def rotate_by(x: Tensor, cosine: Tensor, sine: Tensor, adjacent: bool) -> Tensor:
    """Turns the first pairs of each head of x [..., H, D], by cosines and sines [..., pairs]."""
    x, cosine, sine = float_tensor(x, "x"), float_tensor(cosine, "the cosines"), float_tensor(sine, "the sines")
    head, dims = int(x.shape[-1]), 2 * int(cosine.shape[-1])
    if not 0 < dims <= head or cosine.shape != sine.shape:
        raise InputError(f"cosines {cosine} and sines {sine} must match, with 1 to {head // 2} for each head of {x}")

    def columns(pairs: Tensor, signs: list[float], rest: float) -> Tensor:
        """One number for each column of a head. It is computed once, for every head and layer."""
        sides = constant(np.array(signs, np.float32))
        factors = (pairs[..., None], sides) if adjacent else (pairs[..., None, :], sides[:, None])
        turning = kept(elementwise(operator.mul, *factors, result_type=f32)).reshape(*pairs.shape[:-1], 1, dims)
        return pad(turning, (*turning.shape[:-1], head), fill=rest)

    partner = apply(Partner(head, dims, adjacent), [x], x.shape, x.dtype)
    return elementwise(rotate, x, partner, columns(cosine, [1, 1], 1), columns(sine, [-1, 1], 0), result_type=x.dtype)
