"""Hopper's dense schedule. Operands are small integers, so that every sum is exact in any order."""

from itertools import product

import numpy as np
import pytest
from forcing import forced
from oracle import (
    BYTES,
    F16,
    assert_close,
    bfloat16,
    expert_products,
    normal,
    random_weight,
    rms_norm,
    rope,
    silu,
    wide,
)

import treadle
from treadle import Array, Spec, ops
from treadle.graph import Tensor
from treadle.runtime import open_device
from treadle.runtime.device import trace_schedule
from treadle.targets import find_target


def integers(*shape, seed=0, dtype=np.float16, most=2):
    return np.random.default_rng([seed, *shape]).integers(-most, most + 1, shape).astype(dtype)


def turned(x, wanted=True):
    return x.transpose(*range(x.ndim - 2), -1, -2) if wanted else x


def assert_product(found, a, b):
    """`b` is [..., N, K]."""
    np.testing.assert_array_equal(wide(found), wide((wide(a) @ turned(wide(b))).astype(found.dtype)))


@pytest.mark.parametrize("turns", list(product((False, True), repeat=2)), ids=["rc", "rr", "cc", "cr"])
def test_each_layout_is_read_where_it_lies(sm_90, turns):
    a, b = integers(136, 200), integers(72, 200)
    op = treadle.compile(lambda a, b: ops.matmul(*map(turned, (a, b), turns)))
    with forced("tiled_direct", tile_m=64, tile_n=64, stream_k=False):
        assert_product(op(*map(turned, (a, b), turns), device=sm_90), a, b)


@pytest.mark.parametrize(
    ("sizes", "dtype", "kernel", "traits"),
    [
        ((131, 117, 72), np.float16, "tiled_direct", {"tile_m": 128, "tile_n": 112}),
        ((70, 260, 8), bfloat16, "tiled_direct", {"tile_m": 128, "tile_n": 256}),
        ((9, 37, 328), np.float16, "skinny_direct", {"tile_m": 16, "tile_n": 32, "panels": 2}),
        ((65, 200, 136), np.float16, "tiled_direct", {"tile_n": 48, "residency": 2}),
    ],
)
def test_ragged_sizes(sm_90, sizes, dtype, kernel, traits):
    a, b = (integers(rows, sizes[2], dtype=dtype) for rows in sizes[:2])
    with forced(kernel, **traits):
        assert_product(ops.matmul.fresh()(a, b, device=sm_90), a, b)


@pytest.mark.parametrize(
    ("tokens", "rows", "traits"),
    [
        (137, 72, {"tile_m": 32, "tile_n": 64}),
        (137, 200, {"tile_m": 128, "tile_n": 64}),
        (5, 72, {"tile_m": 64, "tile_n": 64}),
    ],
)
def test_a_short_tile_loads_its_addends_first_and_may_write_over_one(sm_90, tokens, rows, traits):
    a, b, d, bias = integers(tokens, 136), integers(136, rows), integers(tokens, rows, seed=1), integers(rows)
    expected = wide(a) @ wide(b) + d + bias
    op = treadle.compile(lambda a, b, bias, d: ops.matmul(a, turned(b), bias, residual=d, out=d))
    with forced("tiled_direct", **traits):
        op(a, b, bias, d, device=sm_90)
    np.testing.assert_array_equal(d, expected)


def test_a_depth_that_ends_inside_a_piece_of_16_bytes(sm_90):
    a, b = integers(20, 80), integers(24, 80)
    a[:, 75:] = b[:, 75:] = np.nan
    with forced("skinny_direct"):
        found = treadle.compile(lambda a, b: ops.matmul(a[:, :75], b[:, :75]))(a, b, device=sm_90)
    assert_product(found, a[:, :75], b[:, :75])


def test_one_op_serves_any_strides_and_offsets(sm_90):
    """The first plan reads boxes, and its guards must turn away what the copy engine cannot read."""
    memory, b = integers(4096), integers(16, 64)

    @treadle.compile
    def op(memory, b, stride, offset):
        return ops.matmul(Tensor(memory.source, (20, 64), (stride, 1), offset), b, route="skinny")

    def check(stride, offset):
        a = memory[offset + stride * np.arange(20)[:, None] + np.arange(64)]
        assert_product(op(memory, b, stride, offset, device=sm_90), a, b)

    with forced("skinny_direct"):
        for stride, offset in (72, 0), (128, 8), (8, 16):
            check(stride, offset)
    for stride, offset in (-72, 2048), (0, 0), (68, 0), (72, 4):
        check(stride, offset)


def test_a_call_is_repeated_on_arrays_at_other_addresses(sm_90):
    for launches in 1, 4:  # A GPU runs the longer program as a graph.
        op = treadle.compile(lambda xs, b: [ops.matmul(x, b) for x in xs])
        hosts = [[integers(20, 64, seed=10 * turn + i) for i in range(launches + 1)] for turn in range(2)]
        copies = [[Array.of(array, sm_90) for array in arrays] for arrays in hosts]
        with forced("skinny_direct"):
            for turn in 0, 1, 0:
                for found, x in zip(op(copies[turn][1:], copies[turn][0]), hosts[turn][1:], strict=True):
                    assert_product(found.numpy(), x, hosts[turn][0])


@pytest.mark.parametrize(("counts", "splits"), [((3, 3), 1), ((1, 3), 1), ((3, 1), 1), ((2, 2), 3), ((2, 1), 2)])
def test_stacks(sm_90, counts, splits):
    a, b = integers(counts[0], 67, 208), integers(counts[1], 208, 24)
    with forced("tiled_direct", tile_m=64, tile_n=64, stream_k=False):
        assert_product(ops.gemm_batched.fresh()(a, b, splits, device=sm_90), a, turned(b))


def test_a_reversed_stack(sm_90):
    a, b = integers(3, 20, 64), integers(3, 16, 64)

    @treadle.compile
    def op(a, b):
        backwards = Tensor(a.source, a.shape, (-a.strides[0], *a.strides[1:]), 2 * a.strides[0])
        return ops.gemm_batched(backwards, b, transpose_b=True)

    assert not op.plan(a, b, target="sm_90").routes[0].problem.input_copies
    with forced("skinny_dense"):
        assert_product(op(a, b, device=sm_90), a[::-1], b)


@pytest.mark.parametrize("stream_k", [False, True])
def test_segments_with_rope_and_a_gated_pair(sm_90, stream_k):
    x, gain, positions = normal(20, 512), normal(512), np.arange(20)
    weights = [random_weight("f16", rows, 512, seed=i) for i, rows in enumerate((96, 32, 32))]
    caches = np.full((2, 20, 1, 32), np.nan, np.float16)
    with forced("skinny_dense", tile_m=32, tile_n=64, panels=1, stream_k=stream_k):
        found = ops.norm_qkv.fresh()(x, gain, *weights, *caches, positions, positions, device=sm_90)
        gated = ops.norm_gated_matmul.fresh()(x, gain, *weights[1:], device=sm_90)
    q, k, v = (rms_norm(x, gain) @ wide(w).T for w in weights)
    assert_close(found, rope(q.reshape(20, 3, 32), positions), F16)
    assert_close(caches, [rope(k[:, None], positions), v[:, None]], F16)
    assert_close(gated, silu(k) * v, F16)


@pytest.mark.parametrize(("is_packed", "stream_k"), [(True, True), (False, False)])
def test_experts(sm_90, is_packed, stream_k):
    experts, x, ids = integers(4, 24, 520), integers(21, 520), np.random.default_rng(0).choice([0, 0, 0, 3], (21, 2))
    w = treadle.quantize(experts, "f16") if is_packed else experts
    with forced("skinny_dense", tile_m=16, panels=1, stream_k=stream_k):
        found = ops.matmul_id.fresh()(x, w, ids, device=sm_90)
    np.testing.assert_array_equal(found, expert_products(x, experts, ids))


@pytest.mark.parametrize(
    "sizes", [(20, 64, 1104), (70, 130, 584), (64, 256, 512)], ids=["few", "some left", "none left"]
)
def test_stream_k_gives_the_same_bits_whatever_memory_held(sm_90, sizes):
    (m, n, k), device, op = sizes, open_device(sm_90), ops.matmul.fresh()
    a, b, residual = normal(m, k, dtype="e"), normal(n, k, dtype="e"), normal(m, n, dtype="e")
    results = np.full((2, m, n), np.nan, "e")
    with forced("tiled_direct", tile_m=64, tile_n=64, panels=1, stream_k=True):
        for out, poison in zip(results, (0xFF, 0x01)):
            scratch = device.scratch(16 << 20)
            device.write(scratch.address, np.full(scratch.size, poison, np.uint8))
            op(a, b, residual=residual, out=out, device=sm_90)
    assert results[0].tobytes() == results[1].tobytes()
    assert_close(results[0], wide(a) @ wide(b).T + residual, F16)


@pytest.mark.parametrize(
    ("kinds", "traits"),
    [
        (("int8", "int8"), {"tile_n": 48}),
        (("int8", "int8"), {"tile_n": 64, "stream_k": True}),
        (("fp8", "fp8"), {"tile_n": 192, "stream_k": False}),
        (("fp8", "bf8"), {"tile_n": 64, "stream_k": True}),
        (("bf8", "fp8"), {"tile_n": 48}),
        (("bf8", "bf8"), {"tile_n": 48}),
    ],
)
def test_8_bit_instructions(sm_90, kinds, traits):
    k, most = 1040 if traits.get("stream_k") else 272, 100 if "int8" in kinds else 4
    a, b = (integers(rows, k, dtype=BYTES[kind], most=most) for rows, kind in zip((20, 110), kinds))
    scales = [np.exp2(integers(rows, 1, dtype="f")) for rows in (20, 110)]
    codes = [x if x.dtype == np.int8 else x.view(np.uint8) for x in (a, b)]
    with forced("tiled_direct", tile_m=64, **traits):
        found = ops.gemm_scaled.fresh()(*codes, *scales, *kinds, transpose_b=True, device=sm_90)
    assert_product(found, wide(a) * scales[0], wide(b) * scales[1])


def test_8_bit_operands_are_widened_where_no_instruction_serves():
    def is_widened(k, b_type="int8", **options):
        a, b = Spec((4096, k), "i8"), Spec((4096, k), "i8" if b_type == "int8" else "u8")
        plan = ops.gemm_scaled.plan(a, b, b_type=b_type, transpose_b=True, target="sm_90", **options)
        return plan.routes[0].kernels != ("tiled_direct",)

    assert not is_widened(2**17 - 16)
    assert is_widened(2**17) and is_widened(4096, "fp8") and is_widened(4104) and is_widened(4096, precision="exact")


def test_the_largest_integer_sums(sm_90):
    a = np.full((16, 2**17 - 16), -128, np.int8)
    if sm_90.startswith("sim"):
        a = a[:, : 2**13]  # The whole depth takes the simulator seconds.
    with forced("skinny_direct", stream_k=False):
        assert (ops.gemm_scaled.fresh()(a, a, transpose_b=True, device=sm_90) == a.shape[1] << 14).all()


def check_group(device, sizes, turns):
    a, b = ([integers(size[side], size[2], seed=side) for size in sizes] for side in (0, 1))
    op = treadle.compile(lambda a, b: ops.gemm_grouped([*map(turned, a, turns[0])], [*map(turned, b, turns[1])]))
    results = op([*map(turned, a, turns[0])], [turned(w, not turn) for w, turn in zip(b, turns[1])], device=device)
    for found, x, w in zip(results, a, b, strict=True):
        assert_product(found, x, w)


@pytest.mark.parametrize("stream_k", [False, True])
def test_a_group_with_an_empty_member(sm_90, stream_k):
    with forced("tiled_direct", tile_m=64, tile_n=64, panels=1, stream_k=stream_k):
        check_group(sm_90, [(72, 24, 520), (0, 24, 520), (8, 72, 64)], [(False, False, True), (True, True, False)])


@pytest.mark.parametrize(
    ("sizes", "turns"),
    [
        ([(16, 16, 64), (13, 16, 64)], [(True, True), (True, True)]),
        ([(16, 24, 64), (16, 27, 64)], [(False, False), (False, False)]),
    ],
    ids=["a", "b"],
)
def test_a_group_of_which_only_some_columns_are_aligned(sm_90, sizes, turns):
    with forced("combined_skinny_direct", tile_m=16):
        check_group(sm_90, sizes, turns)


def test_like_products_with_unlike_epilogues_fit_shared_memory():
    target, names = find_target("sm_90"), ["relu", "abs", "neg", "sqr", "tanh", "silu"]
    op = treadle.compile(lambda a, b: list(map(ops.unary, names, ops.gemm_grouped(a, b, True))))
    with forced("tiled_direct", tile_m=64, tile_n=48, panels=1, residency=1):
        (schedule,) = op.plan([Spec((64, 64), "f16")] * 6, [Spec((48, 64), "f16")] * 6, target=target).schedules
    assert len(schedule.parts) == 6 and trace_schedule(schedule, target).shared_bytes <= target.shared_bytes
