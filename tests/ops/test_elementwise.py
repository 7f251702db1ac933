"""`unary` and `pair`."""

import math

import numpy as np
import oracle
import pytest
from oracle import F16, assert_close, normal, wide

from treadle import ops


def test_gelus_tails(device):
    found = ops.unary("gelu", np.float32([-100, -14, 11, 40]), device=device)
    np.testing.assert_allclose(found, [0, 0, 11, 40], atol=1e-30, rtol=0)


def test_either_operand_broadcasts(device):
    found = ops.pair("sub", np.float32([[10], [20]]), np.float32([1, 2, 3]), device=device)
    assert found.tolist() == [[9, 8, 7], [19, 18, 17]]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


UNARY = {
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "trunc", "tanh", "exp", "expm1", "sqrt", "log")},
    "neg": np.negative,
    "sgn": np.sign,
    "sqr": np.square,
    "identity": np.positive,
    "sigmoid": sigmoid,
    "silu": oracle.silu,
    "relu": lambda x: np.maximum(x, 0),
    "step": lambda x: x > 0,
    "round": lambda x: np.sign(x) * np.floor(np.abs(x) + 0.5),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_quick": lambda x: x * sigmoid(1.702 * x),
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}
GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "geglu_erf": "gelu_erf", "geglu_quick": "gelu_quick"}
PAIR = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide} | {
    name: lambda a, b, gate=gate: UNARY[gate](a) * b for name, gate in GATES.items()
}
POINTS = np.float32([*np.arange(-12, 12.25, 0.25), 0.49999997, 1e-20, -1e-20, 88, -88, 1e15, -1e15, 3e38, np.nan])


@pytest.mark.parametrize("name", UNARY)
def test_unary(kind_of_device, name):
    with np.errstate(all="ignore"):
        expected = UNARY[name](wide(POINTS)).astype(np.float32)
    np.testing.assert_allclose(ops.unary(name, POINTS, device=kind_of_device), expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("name", PAIR)
def test_pair(kind_of_device, name):
    a, b = normal(2, 3, 50, dtype=np.float16)
    found = ops.pair(name, a, b, device=kind_of_device)
    assert found.dtype == np.float16
    assert_close(found, PAIR[name](wide(a), wide(b)), F16)
