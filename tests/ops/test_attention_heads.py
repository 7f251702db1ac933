"""Attention with wide heads."""

import numpy as np
import pytest
from oracle import F16, assert_close, attention, normal

from treadle import ops


@pytest.mark.parametrize(("route", "tokens"), [("vector", 1), ("tiled", 5)])
def test_heads_of_256(kind_of_device, route, tokens):
    q = normal(tokens, 2, 256)
    k, v = (normal(19, 1, 256, seed=seed, dtype=np.float16) for seed in (1, 2))
    found = ops.attention(q, k, v, causal=True, device=kind_of_device, route=route)
    assert_close(found, attention(q, k, v, causal=True), F16)
