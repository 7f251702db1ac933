"""The normalisations. Sums and statistics are f32, whatever the type of the input."""

from __future__ import annotations

from typing import Any

from treadle.errors import InputError
from treadle.graph import Tensor, product, row_sum
from treadle.lang import f32, rsqrt
from treadle.motifs.checks import float_tensor
from treadle.motifs.norm import inverse_rms, normalise, square
from treadle.motifs.statistics import standardise
from treadle.onnx.call import Call
from treadle.onnx.network import MICROSOFT
from treadle.onnx.registry import operator
from treadle.onnx.values import axis_of

_IN_F32 = {"stash_type": (1,)}


def _rows(x: Tensor, axis: int) -> tuple[Tensor, tuple[Any, ...]]:
    """Everything from the axis on as one row, and the shape of the statistics."""
    axis = axis_of(axis, x.ndim)
    return x.reshape(*x.shape[:axis], product(x.shape[axis:])), (*x.shape[:axis], *[1] * (x.ndim - axis))


def _affine(normal: Tensor, like: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
    scaled: Tensor = normal.reshape(like.shape) * gain.broadcast_to(like.shape)
    return (scaled if bias is None else scaled + bias.broadcast_to(like.shape)).astype(like.dtype)


@operator("LayerNormalization", only=_IN_F32, outputs=range(3))
def layer_norm(
    call: Call, x: Tensor, gain: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Tensor, ...]:
    rows, shape = _rows(x, axis)
    normal, mean, factor = standardise(rows, epsilon)
    return _affine(normal, x, gain, bias), mean.reshape(shape), factor.reshape(shape)


@operator("RMSNormalization", only=_IN_F32)
@operator("SimplifiedLayerNormalization", only=_IN_F32, outputs=range(2))
@operator("SimplifiedLayerNormalization", domain=MICROSOFT, only=_IN_F32, outputs=range(2))
def rms_norm(call: Call, x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> tuple[Tensor, Tensor]:
    rows, shape = _rows(x, axis)
    normal = normalise(rows, None, epsilon, f32).reshape(x.shape) * gain.broadcast_to(x.shape)
    factor = inverse_rms(row_sum(rows, of=square), max(int(rows.shape[-1]), 1), epsilon)
    return normal.astype(gain.dtype), factor.reshape(shape)


def _total(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    total: Tensor = float_tensor(x, "its input").astype(f32) + skip.broadcast_to(x.shape)
    return total if bias is None else total + bias.broadcast_to(x.shape)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT, outputs=(0, 3))
def skip_rms_norm(
    call: Call, x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = _total(x, skip, bias)
    return normalise(total, gain, epsilon, x.dtype), None, None, total.astype(x.dtype)


@operator("SkipLayerNormalization", domain=MICROSOFT, outputs=(0, 3))
def skip_layer_norm(
    call: Call, x: Tensor, skip: Tensor, gain: Tensor, shift: Tensor | None = None, bias: Tensor | None = None, *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    total = _total(x, skip, bias)
    return _affine(standardise(total, epsilon)[0], x, gain, shift), None, None, total.astype(x.dtype)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Values [C], shaped to broadcast over x [N, C, ...]."""
    if x.ndim < 2 or values.shape != x.shape[1:2]:
        raise InputError(f"{values} does not hold one value for each channel of {x}")
    return values.reshape(x.shape[1], *[1] * (x.ndim - 2))


@operator("GroupNormalization", only=_IN_F32)
def group_norm(call: Call, x: Tensor, gain: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    """Before opset 21, the gain and the bias hold one value for each group."""
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise InputError(f"the channels of {x} do not make {num_groups} groups")
    rows = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups * product(x.shape[2:]))
    like = rows if call.node.version < 21 and gain.shape == (num_groups,) else x
    gain, bias = per_channel(gain, like), per_channel(bias, like)
    return _affine(standardise(rows, epsilon)[0], like, gain, bias).reshape(x.shape)


@operator("InstanceNormalization")
def instance_norm(call: Call, x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    gain, bias = per_channel(gain, x), per_channel(bias, x)
    return _affine(standardise(x.reshape(*x.shape[:2], product(x.shape[2:])), epsilon)[0], x, gain, bias)


@operator("BatchNormalization", only={"training_mode": (0,), "spatial": (1,)})
def batch_norm(
    call: Call, x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:  # fmt: skip
    """Momentum matters only in training."""
    gain, bias, mean, variance = (per_channel(each, x).astype(f32) for each in (gain, bias, mean, variance))
    return _affine((float_tensor(x, "its input") - mean) * rsqrt(variance + epsilon), x, gain, bias)
