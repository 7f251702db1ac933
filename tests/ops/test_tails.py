"""The parts of a product that only some numbers of tokens, or some weights, reach."""

import numpy as np
import pytest
from forcing import forced
from oracle import COARSE, F16, assert_close, normal, wide

import treadle
from treadle import ops


@pytest.mark.parametrize("route", ["skinny", "tiled"])
def test_every_tail_of_a_cpus_register_tile(route):
    w = normal(21, 37)
    for tokens in range(17, 33):
        x = normal(tokens, 37)
        assert_close(ops.matmul(x, w, route=route), wide(x) @ wide(w).T)


@pytest.mark.parametrize("route", ["vector", "tiled"])
def test_the_largest_codes_meet_the_largest_activations(route):
    random, blocks = np.random.default_rng(0), np.empty((17, 2, 34), np.uint8)
    codes, x = random.choice(np.int8([-128, 127, -1]), (17, 64)), random.choice(np.float32([-127, 127]), (5, 64))
    codes[0], codes[1], x[0], x[1] = -128, 127, 127, -127
    blocks[..., :2], blocks[..., 2:] = np.float16([1]).view(np.uint8), codes.view(np.uint8).reshape(17, 2, 32)
    found = ops.matmul(x, treadle.Weight.from_blocks(blocks, "q8_0", shape=(17, 64)), route=route)
    np.testing.assert_allclose(found, wide(x) @ wide(codes).T, rtol=1e-6)


def test_several_streams_of_weights_with_a_short_last_one():
    x, w = normal(1, 2048), treadle.quantize(normal(133, 2048), "q8_0")
    assert ops.matmul.plan(x, w, route="vector").routes[0].settings[-1].streams > 1
    assert_close(ops.matmul(x, w, route="vector"), wide(x) @ wide(w).T, COARSE)


def test_both_sides_of_a_narrowed_tile(sm_90):
    w, op = treadle.quantize(normal(24, 128), "q4_0"), ops.matmul.fresh()
    with forced("tiled_matrix", narrows=True):
        for x in normal(48, 128), normal(49, 128):
            assert_close(op(x, w, device=sm_90), wide(x) @ wide(w).T, F16)
