"""Products, on every route."""

import numpy as np
import pytest
from oracle import (
    COARSE,
    F16,
    F32,
    MATMUL_ROUTES,
    assert_close,
    expert_products,
    normal,
    random_weight,
    rms_norm,
    rope,
    silu,
    wide,
)

import treadle
from treadle import ops

N, K = 40, 256
each_route = pytest.mark.parametrize("route", MATMUL_ROUTES)


@each_route
def test_f32_activations_past_f16s_range_meet_f16_weights(device, route):
    w = treadle.quantize(np.full((8, 32), 2.0**-10, np.float32), "f16")
    for m in (1, 8, 9, 63, 64, 65):
        found = ops.matmul(np.full((m, 32), 1e5, np.float32), w, device=device, route=route)
        assert_close(found, np.full((m, 8), 3125), F16)


@each_route
def test_tile_tails(device, route):
    blocks = np.empty((17, 5, 34), np.uint8)
    blocks[..., :2], blocks[..., 2:] = np.float16([1]).view(np.uint8), np.arange(1, 6)[:, None]
    w = treadle.Weight.from_blocks(blocks, "q8_0", shape=(17, 160))
    found = ops.matmul(np.ones((3, 160), np.float32), w, device=device, route=route)
    np.testing.assert_allclose(found, np.full((3, 17), 480), rtol=1e-3)


@each_route
@pytest.mark.parametrize("k", [64, 128, 192, 256, 320])
def test_short_pipelines_overwrite_an_output_of_nan_twice(kind_of_device, route, k):
    w, out = treadle.quantize(np.ones((16, k), np.float32), "f16"), np.full((3, 16), np.nan, np.float32)
    for _ in range(2):
        assert ops.matmul(np.ones((3, k), np.float32), w, out=out, device=kind_of_device, route=route) is out
        assert (out == k).all()


@each_route
def test_a_forced_route_serves_both_sides_of_each_boundary(kind_of_device, route):
    w = random_weight("q4_0", N, K)
    for m in (1, 2, 8, 9, 64, 65):
        x = normal(m, K)
        assert_close(ops.matmul(x, w, device=kind_of_device, route=route), wide(x) @ wide(w).T, COARSE)


@each_route
def test_exact_precision_keeps_activations_in_f32(kind_of_device, route):
    x, w = normal(3, K), random_weight("q4_0", N, K)
    assert_close(ops.matmul(x, w, device=kind_of_device, route=route, precision="exact"), wide(x) @ wide(w).T)


@each_route
@pytest.mark.parametrize(("format", "tolerance"), [("q4_0", COARSE), ("f16", F16), ("f32", F32)])
def test_each_row_keeps_its_own_range_and_its_own_nan(kind_of_device, route, format, tolerance):
    x, w = normal(8, K) * np.float32([1e30, 1e-30, 1e6, 1e-6, 0, 1, 1, 1])[:, None], random_weight(format, N, K)
    x[5, 77], x[6, 200] = np.nan, np.inf
    found = ops.matmul(x, w, device=kind_of_device, route=route)
    for row in (0, 1, 2, 3, 4, 7):
        assert_close(found[row], wide(x[row]) @ wide(w).T, tolerance)
    assert np.isnan(found[5]).all() and not np.isfinite(found[6]).any()
    assert ops.matmul(x, w, device=kind_of_device, route=route).tobytes() == found.tobytes()


@each_route
def test_a_plain_weight_is_read_afresh_whatever_its_strides(kind_of_device, route):
    x, w = normal(3, 37), normal(37, 21).T
    for _ in range(2):
        assert_close(ops.matmul(x, w, device=kind_of_device, route=route), wide(x) @ wide(w).T)
        w[::2] *= -3


@each_route
def test_the_epilogue_is_bias_residual_activation_and_may_write_over_the_residual(kind_of_device, route):
    x, w, bias, residual = normal(2, 2, K), random_weight("f32", N, K), normal(N), normal(2, 2, N)
    expected = silu(wide(x) @ wide(w).T + bias + residual)
    ops.matmul(x, w, bias, residual, "silu", out=residual, device=kind_of_device, route=route)
    assert_close(residual, expected)


def test_the_output_may_be_the_input(kind_of_device):
    x, w = normal(1, K), random_weight("f32", K, K)
    expected = wide(x) @ wide(w).T
    assert_close(ops.matmul(x, w, out=x, device=kind_of_device), expected)


@each_route
def test_a_gated_pair_after_a_norm(kind_of_device, route):
    x, gain, gate, up = normal(3, K) * 50, normal(K), random_weight("f16", N, K), random_weight("f16", N, K, seed=2)
    found = ops.norm_gated_matmul(x, gain, gate, up, device=kind_of_device, route=route)
    assert_close(found, silu(rms_norm(x, gain) @ wide(gate).T) * (rms_norm(x, gain) @ wide(up).T), F16)


def test_gate_and_up_may_differ_in_format_or_be_one_weight(kind_of_device):
    x, gate = normal(1, K), random_weight("f32", N, K)
    for up in (random_weight("f16", N, K, seed=2), gate, random_weight("f32", N, K, seed=3)):
        found = ops.gated_matmul(x, gate, up, device=kind_of_device)
        assert_close(found, silu(wide(x) @ wide(gate).T) * (wide(x) @ wide(up).T), F16)


@each_route
def test_experts_take_any_ids(device, route):
    experts, x = random_weight("q8_0", 5, N, K), normal(20, 3, K)
    for ids in (np.random.default_rng(0).integers(5, size=(20, 3)), np.full((20, 3), 4)):
        found = ops.matmul_id(x, experts, ids, device=device, route=route)
        assert_close(found, np.einsum("tuk,tunk->tun", wide(x), wide(experts)[ids]), COARSE)


@each_route
def test_experts_add_a_residual(kind_of_device, route):
    experts, x, residual = random_weight("f32", 3, N, 64), normal(5, 64), normal(5, 2, N)
    ids = np.random.default_rng(2).integers(3, size=(5, 2))
    found = ops.matmul_id(x, experts, ids, residual=residual, device=kind_of_device, route=route)
    assert_close(found, expert_products(x, experts, ids) + residual, F16)


@pytest.mark.parametrize("tokens", [1, 12])
def test_gated_experts_share_a_tokens_row(kind_of_device, tokens):
    gate, up, x = random_weight("f32", 5, N, K), random_weight("f32", 5, N, K, seed=2), normal(tokens, K)
    ids = np.random.default_rng(1).integers(5, size=(tokens, 2), dtype=np.int32)
    gates, ups = (expert_products(x, w, ids) for w in (gate, up))
    assert_close(ops.gated_matmul_id(x, gate, up, ids, device=kind_of_device), silu(gates) * ups)


def test_selected_rows(kind_of_device):
    x, w, residual, rows = normal(9, K), random_weight("f32", N, K), normal(9, N), [8, 0, 8]
    found = ops.matmul_selected(x, w, rows, residual=residual, device=kind_of_device)
    assert_close(found, (wide(x) @ wide(w).T + residual)[rows])


@pytest.mark.parametrize(("tokens", "style"), [(1, "neox"), (3, "adjacent"), (20, "neox")])
def test_norm_qkv_with_mixed_formats(kind_of_device, tokens, style):
    x, gain, positions = normal(tokens, K), normal(K), np.arange(tokens) + 1000
    weights = random_weight("q4_0", 64, K), random_weight("q4_0", 32, K), random_weight("q8_0", 32, K)
    caches, rows = np.full((2, 32, 1, 32), np.nan, np.float16), np.arange(tokens)[::-1].copy()
    found = ops.norm_qkv(x, gain, *weights, *caches, positions, rows, style=style, device=kind_of_device)
    q, k, v = ((rms_norm(x, gain) @ wide(w).T).reshape(tokens, -1, 32) for w in weights)
    assert_close(found, rope(q, positions, style=style), COARSE)
    assert_close(caches[:, rows], np.stack([rope(k, positions, style=style), v]), COARSE)
    assert np.isnan(caches[:, tokens:]).all()
