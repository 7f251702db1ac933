"""Ops on whole rows: norms, rope, and moving them."""

import math

import numpy as np
import oracle
import pytest
from oracle import assert_close, from_q8_rows, normal, q8_rows, wide

from treadle import InputError, ops


@pytest.mark.parametrize(("value", "eps"), [(300, 1e-6), (1e-4, 1e-12)])
def test_a_norm_of_f16_works_in_f32(device, value, eps):
    assert (ops.rms_norm(np.full((2, 64), value, np.float16), eps=eps, device=device) == 1).all()


def test_a_norm_scales_down_before_it_applies_the_gain(kind_of_device):
    x, gain = normal(2, 37) * 1e17, normal(37) * 1e25
    assert_close(ops.rms_norm(x, gain, device=kind_of_device), oracle.rms_norm(x, gain))


@pytest.mark.parametrize("shape", [(65536, 1, 32), (1, 65536, 32)])
def test_more_rows_than_a_grid_axis_holds(kind_of_device, shape):
    if kind_of_device.startswith("sim"):
        pytest.skip("the simulator has no grid limit")
    assert (ops.rms_norm(np.ones(shape, np.float32), eps=0.0, device=kind_of_device) == 1).all()


def test_no_wave_width_is_assumed(device):
    x = np.float32(np.arange(64) == 40) * 8
    np.testing.assert_array_equal(ops.rms_norm(x, eps=0.0, device=device), x)


@pytest.mark.parametrize("width", [1, 37, 5000])
def test_add_rms_norm_in_place(kind_of_device, width):
    (x, skip), gain = normal(2, 3, width), normal(width)
    total = wide(x) + skip
    ops.add_rms_norm(x, skip, gain, out=(x, skip), device=kind_of_device)
    assert_close(x, oracle.rms_norm(total, gain))
    assert_close(skip, total)


ROPES = {
    "adjacent": ([1, 2, 3, 4, 5, 6], 1, {"style": "adjacent"}, [-1.142640, 1.922076, 2.959851, 4.029800, 5, 6]),
    "neox": ([1, 2, 3, 4, 5, 6], 1, {}, [-1.984111, 1.959901, 2.462378, 4.019800, 5, 6]),
    "factors": ([1, 0, 1, 0], 800, {"style": "adjacent", "factors": [1, 8]}, [-0.448128, 0.893970, 0.540302, 0.841471]),
    "yarn": ([1, 2, 3, 4], 0, {"gain": 1 + 0.1 * math.log(4)}, np.arange(1, 5) * 1.138629),
}


@pytest.mark.parametrize("case", ROPES)
def test_rope_by_hand(kind_of_device, case):
    x, position, options, expected = ROPES[case]
    found = ops.rope(np.float32([[x]]), [position], dims=4, **options, device=kind_of_device)
    np.testing.assert_allclose(found.ravel(), expected, atol=3e-6)


@pytest.mark.parametrize("style", ["neox", "adjacent"])
@pytest.mark.parametrize("tokens", [2, 20])
def test_rope_in_place_at_far_positions(kind_of_device, style, tokens):
    x, positions = normal(tokens, 3, 64), np.linspace(0, 2**31 - 1, tokens).astype(np.int32)
    expected = oracle.rope(x, positions, 5e5, style, 48)
    assert_close(ops.rope(x, positions, 5e5, style, 48, out=x, device=kind_of_device), expected)


def test_a_negative_index_is_padding_and_one_too_large_changes_nothing(device):
    cache, rows = np.zeros((4, 8), np.float16), np.ones((2, 8), np.float32)
    assert ops.set_rows(cache, rows, [1, -1], device=device) is cache
    with pytest.raises(InputError, match="indices holds 4"):
        ops.set_rows(cache, rows, [2, 4], device=device)
    assert cache.sum(1).tolist() == [0, 8, 0, 0]


def test_rows_may_move_within_their_own_cache(kind_of_device):
    cache = normal(64, 8)
    expected = cache[::-1].copy()
    np.testing.assert_array_equal(ops.set_rows(cache, cache, np.arange(64)[::-1], device=kind_of_device), expected)


def test_a_q8_cache_holds_ggmls_blocks(device):
    x, cache = normal(3, 2, 64), np.zeros((5, 2, 68), np.uint8)
    ops.rope_set_rows(cache, x, [5, 6, 7], [4, -1, 0], device=device)
    expected = oracle.rope(x, [5, 6, 7])[[0, 2]]
    ours, theirs = (from_q8_rows(blocks) - expected for blocks in (cache[[4, 0]], q8_rows(np.float32(expected))))
    assert np.linalg.norm(ours) <= 1.01 * np.linalg.norm(theirs)
    assert not cache[1:4].any()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint64])
def test_get_rows_takes_any_integers(kind_of_device, dtype):
    table, indices = normal(200, 2, 5), np.array([[199, 0], [3, 199]], dtype)
    np.testing.assert_array_equal(ops.get_rows(table, indices, device=kind_of_device), table[indices])
