"""Splits that are the blocks of a cluster, and skinny products that read their input where it lies."""

import numpy as np
import oracle
import pytest
from forcing import forced
from oracle import COARSE, F16, assert_close, bfloat16, expert_products, normal, random_weight, silu, wide

import treadle
from treadle import ops
from treadle.motifs.attention.routes import ATTENTION
from treadle.runtime import open_device


@pytest.mark.parametrize(("kernel", "tokens", "tile_m", "splits"), [
    ("skinny_matrix", 21, 8, 2), ("skinny_matrix", 9, 8, 6), ("tiled_matrix", 70, 64, 2), ("direct_matrix", 19, 8, 3)
])  # fmt: skip
def test_split_k_with_several_tiles_of_tokens(sm_90, kernel, tokens, tile_m, splits):
    x, w, residual = (
        normal(tokens, 256 * splits, dtype="e"),
        random_weight("q4_0", 70, 256 * splits),
        normal(tokens, 70),
    )
    with forced(kernel, tile_m=tile_m, splits=splits, clustered=True):
        found = ops.matmul.fresh()(x, w, residual=residual, device=sm_90)
    assert_close(found, wide(x) @ wide(w).T + residual, F16)


def test_split_k_keeps_each_rows_range_and_each_experts_rows(sm_90):
    x, experts = (
        normal(12, 512) * np.float32(1e4) ** np.arange(-6, 6, dtype="f")[:, None],
        random_weight("q8_0", 4, 24, 512),
    )
    ids = np.random.default_rng(0).choice([1, 1, 1, 3], (12, 2))
    with forced("skinny_matrix", tile_m=8, splits=2, clustered=True):
        found = ops.matmul_id.fresh()(x, experts, ids, device=sm_90)
    for row, expected in zip(found, expert_products(x, experts, ids)):
        assert_close(row, expected, F16)


@pytest.mark.parametrize(("format", "k", "waves_k"), [("q4_0", 832, 2), ("q8_0", 64, 1), ("mxfp4", 320, 1)])
def test_an_f16_input_is_read_where_it_lies(sm_90, format, k, waves_k):
    x, gate, up = normal(13, k + 16, dtype="e"), random_weight(format, 24, k), random_weight(format, 24, k, seed=2)
    x[:, :8] = x[:, -8:] = np.nan
    with forced("direct_matrix", waves_k=waves_k, splits=1):
        found = treadle.compile(lambda x: ops.gated_matmul(x[:, 8:-8], gate, up))(x, device=sm_90)
    gates, ups = (wide(x[:, 8:-8]) @ wide(w).T for w in (gate, up))
    assert_close(found, silu(gates) * ups, F16)


def in_cluster(device, monkeypatch, *arrays, **options):
    problem = ops.attention.plan(*arrays, **options, target=open_device(device).target).routes[0].problem
    (choice,) = (choice for choice in ATTENTION.choices(problem) if choice.edge == "cluster_skinny")
    monkeypatch.setitem(ATTENTION.measured, problem, (choice.edge, choice.setting))
    op, out = ops.attention.fresh(), np.full_like(arrays[0], np.nan)
    assert op.plan(*arrays, **options, target=open_device(device).target).routes[0].kernels == (choice.edge,)
    return op(*arrays, **options, out=out, device=device)


@pytest.mark.parametrize(
    ("splits", "tokens", "size", "window", "dtype"),
    [
        (2, 1, 128, None, "e"),
        (3, 7, 40, 100, "e"),
        (5, 2, 8, None, bfloat16),
        (8, 1, 72, 9, "e"),
        (16, 1, 64, None, "e"),
    ],
)
def test_attention_merges_its_splits(sm_90, monkeypatch, splits, tokens, size, window, dtype):
    q, (k, v) = normal(tokens, 3, size), normal(2, 400, 1, size, dtype=dtype)
    k[333:] = v[333:] = np.nan
    options = {"causal": True, "length": 333, "window": window, "sinks": normal(3)}
    found = in_cluster(sm_90, monkeypatch, q, k, v, splits=splits, **options)
    assert_close(found, oracle.attention(q, k, v, **options), F16 if dtype == "e" else COARSE)


def test_attention_with_empty_splits_and_an_empty_sequence(sm_90, monkeypatch):
    q, (k, v), lengths = normal(3, 1, 4, 32), normal(2, 3, 90, 2, 32, dtype="e"), np.array([90, 0, 1])
    expected = [oracle.attention(*parts, length=n) for *parts, n in zip(q, k, v, lengths)]
    assert_close(in_cluster(sm_90, monkeypatch, q, k, v, length=lengths, splits=4), expected, F16)
