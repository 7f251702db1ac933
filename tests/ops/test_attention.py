"""Attention, on every route."""

import numpy as np
import oracle
import pytest
from oracle import COARSE, F16, F32, assert_close, bfloat16, from_q8_rows, normal, q8_rows

from treadle import ops
from treadle.motifs.attention import routes
from treadle.motifs.attention.gpu_pipelined import PipelinedAttention

D = 32
each_route = pytest.mark.parametrize("route", ["vector", "tiled"])


def values(*numbers):
    """[S, H_kv, D], from a number for each key, or a list with one for each head."""
    return np.repeat(np.float16(numbers).reshape(len(numbers), -1, 1), D, axis=2)


def uniform_attention(v, tokens=1, heads=1, **options):
    found = ops.attention(np.zeros((tokens, heads, D), np.float32), np.ones_like(v), v, **options)
    assert (found == found[..., :1]).all()
    return found[..., 0]


@each_route
def test_sums_are_f32(device, route):
    np.testing.assert_allclose(uniform_attention(values(*[100] * 4096), device=device, route=route), 100, rtol=1e-6)


@each_route
def test_empty_splits_and_masked_rows(device, route):
    for keep, expected in ((True, 2), (False, 0)):
        assert uniform_attention(values(1, 3), splits=8, mask=np.full(2, keep), device=device, route=route) == expected


@each_route
@pytest.mark.parametrize("splits", [1, 2, 3, 8])
def test_idle_splits_overwrite_an_output_of_nan_twice(kind_of_device, route, splits):
    out = np.full((1, 1, D), np.nan, np.float32)
    for keys in (320, 320, 64):
        found = uniform_attention(values(*[keys] * keys), splits=splits, out=out, device=kind_of_device, route=route)
        np.testing.assert_allclose(found, keys, rtol=1e-6)


@each_route
def test_the_lowest_finite_mask_is_still_only_added(kind_of_device, route):
    mask = np.float32([[1, 1], [1, 0]]) * np.finfo(np.float32).min
    found = uniform_attention(values(1, 3), tokens=2, mask=mask, device=kind_of_device, route=route)
    assert found.tolist() == [[2], [3]]


@each_route
@pytest.mark.parametrize(("keys", "splits"), [(1, None), (3000, 3)])
def test_padding_rows_leave_the_next_head_alone(kind_of_device, route, keys, splits):
    found = uniform_attention(values(*[[1, 2]] * keys), heads=14, splits=splits, device=kind_of_device, route=route)
    np.testing.assert_allclose(found, [[1] * 7 + [2] * 7], rtol=1e-6)


@each_route
def test_a_window_counts_the_querys_own_key(device, route):
    found = uniform_attention(values(1, 2, 3, 4), tokens=4, causal=True, window=2, device=device, route=route)
    np.testing.assert_allclose(found.ravel(), [1, 1.5, 2.5, 3.5], rtol=1e-6)


@each_route
@pytest.mark.parametrize("splits", [1, 3])
def test_every_option_at_once_with_nan_past_the_length(kind_of_device, route, splits):
    q, (k, v) = normal(19, 6, D), normal(2, 150, 2, D, dtype=np.float16)
    k[131:] = v[131:] = np.nan
    mask = np.where(normal(6, 19, 150) > 1, -np.inf, normal(6, 19, 150, seed=1))
    options = {"causal": True, "length": 131, "window": 70, "mask": mask, "scale": 0.3, "softcap": 2.0}
    found = ops.attention(q, k, v, **options, sinks=normal(6), splits=splits, device=kind_of_device, route=route)
    assert_close(found, oracle.attention(q, k, v, **options, sinks=normal(6)), F16)


@each_route
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, F32), (bfloat16, COARSE), ("q8_0", F16)])
def test_cache_formats(kind_of_device, route, dtype, tolerance):
    q, floats = normal(5, 4, 64), normal(2, 70, 2, 64)
    stored = q8_rows(floats) if dtype == "q8_0" else floats.astype(dtype)
    expected = oracle.attention(q, *(from_q8_rows(stored) if dtype == "q8_0" else stored), causal=True)
    assert_close(ops.attention(q, *stored, causal=True, device=kind_of_device, route=route), expected, tolerance)


@each_route
def test_a_batch_of_different_lengths(device, route):
    q, (k, v), lengths = normal(4, 3, 4, D), normal(2, 4, 90, 2, D, dtype=np.float16), [90, 0, 2, 33]
    for sequence, length in enumerate(lengths):
        k[sequence, length:] = v[sequence, length:] = np.nan
    expected = [oracle.attention(*parts, causal=True, length=n) for *parts, n in zip(q, k, v, lengths)]
    assert_close(ops.attention(q, k, v, causal=True, length=lengths, device=device, route=route), expected, F16)


@each_route
def test_queries_past_f16s_range_and_a_nan(kind_of_device, route):
    q, k, v = normal(3, 4, D) * 1e6, (normal(90, 2, D) / 1e3).astype(np.float16), normal(90, 2, D, dtype=np.float16)
    q[1, 2, 5] = np.nan
    found = ops.attention(q, k, v, scale=2e-4, device=kind_of_device, route=route)
    expected = oracle.attention(q, k, v, scale=2e-4)
    assert (np.isnan(found) == np.isnan(expected)).all()
    assert_close(np.nan_to_num(found), np.nan_to_num(expected), F16)
    assert ops.attention(q, k, v, scale=2e-4, device=kind_of_device, route=route).tobytes() == found.tobytes()


@each_route
def test_exact_precision_and_an_odd_head_size(kind_of_device, route):
    q, (k, v) = normal(9, 3, 42), normal(2, 20, 1, 42, dtype=np.float16)
    found = ops.attention(q, k, v, precision="exact", device=kind_of_device, route=route)
    assert_close(found, oracle.attention(q, k, v))


def test_no_keys_give_zeros(kind_of_device):
    assert (uniform_attention(np.empty((0, 1, D), np.float16), device=kind_of_device) == 0).all()


@pytest.mark.parametrize(
    ("dtype", "size", "window", "tolerance"), [(np.float16, 128, None, F16), (bfloat16, 40, 150, COARSE)]
)
def test_the_pipelined_schedule(kind_of_device, monkeypatch, dtype, size, window, tolerance):
    monkeypatch.setattr(routes, "PIPELINED_ROWS", 0)
    q, (k, v) = normal(50, 3, size), normal(2, 1100, 1, size).astype(dtype)
    k[1030:] = v[1030:] = np.nan
    options = {"causal": True, "length": 1030, "window": window, "softcap": 9.0, "sinks": normal(3)}
    found = ops.attention(q, k, v, **options, splits=1, device=kind_of_device, route="tiled")
    assert_close(found, oracle.attention(q, k, v, **options), tolerance)
    plan = ops.attention.plan(q, k, v, **options, splits=1, target="sm_90", route="tiled")
    assert [type(schedule) for schedule in plan.schedules] == [PipelinedAttention]


def test_pipelined_splits_of_a_batch_whose_first_steps_start_before_key_0(sm_90, monkeypatch):
    monkeypatch.setattr(routes, "PIPELINED_ROWS", 0)
    q, (k, v), lengths = normal(3, 20, 2, 24), normal(2, 3, 1030, 1, 24, dtype=np.float16), np.array([131, 0, 7])
    for sequence, length in enumerate(lengths):
        k[sequence, length:] = v[sequence, length:] = np.nan
    options = {"causal": True, "window": 100, "mask": normal(20, 1030) > -0.5}
    expected = [oracle.attention(*parts, length=n, **options) for *parts, n in zip(q, k, v, lengths)]
    options |= {"length": lengths, "splits": 2, "route": "tiled"}
    assert_close(ops.attention(q, k, v, **options, device=sm_90), expected, F16)
    assert type(ops.attention.plan(q, k, v, **options, target="sm_90").schedules[0]) is PipelinedAttention


@pytest.mark.parametrize(("route", "tokens"), [("vector", 1), ("tiled", 5)])
def test_heads_of_256(kind_of_device, route, tokens):
    q = normal(tokens, 2, 256)
    k, v = (normal(19, 1, 256, seed=seed, dtype=np.float16) for seed in (1, 2))
    found = ops.attention(q, k, v, causal=True, device=kind_of_device, route=route)
    assert_close(found, oracle.attention(q, k, v, causal=True), F16)
