"""Functions of ops as plans."""

import numpy as np
import pytest
from oracle import COARSE, assert_close, normal, rms_norm, wide

import treadle
from treadle import InputError, ops
from treadle.lang import tanh

W = treadle.quantize(normal(40, 256), "q4_0")


@treadle.motif
def softcap(x, cap):
    return cap * tanh(x / cap)


@treadle.op
def capped_logits(x, gain, weight):
    return softcap(ops.matmul(ops.rms_norm(x, gain), weight), 30.0)


def test_a_users_motif_runs_inside_one_kernel(kind_of_device):
    x, gain = normal(1, 256), 1 + normal(256) / 8
    assert len(capped_logits.plan(x, gain, W, target="sm_90").launches) == 1
    assert len(capped_logits.plan(x, gain, W).launches) == 1
    expected = 30 * np.tanh(rms_norm(x, gain) @ wide(W).T / 30)
    assert_close(capped_logits(x, gain, W, device=kind_of_device), expected, COARSE)


def test_new_token_counts_and_cache_lengths_compile_nothing(kind_of_device, loaded):
    def call(tokens, capacity):
        cache = normal(capacity, 1, 32, dtype=np.float16)
        ops.matmul(normal(tokens, 256), W, device=kind_of_device)
        ops.rms_norm(normal(tokens, 256), device=kind_of_device)
        ops.attention(normal(tokens, 2, 32), cache, cache, True, capacity - 3, device=kind_of_device)

    call(17, 70)
    loaded.clear()
    call(24, 99)
    call(31, 128)
    assert not loaded


def test_work_in_place_happens_once_on_a_first_call(kind_of_device):
    counts = np.zeros(5, np.float32)
    treadle.compile(lambda x: ops.pair("add", x, [1.0], out=x))(counts, device=kind_of_device)
    assert (counts == 1).all()


def test_arrays_that_are_closed_over_are_read_and_written_afresh(kind_of_device):
    total, step = np.zeros(4, np.float32), np.ones(4, np.float32)
    advance = treadle.compile(lambda x: ops.pair("add", total, x * step, out=total))
    advance(np.ones(4, np.float32), device=kind_of_device)
    step[:] = 10
    advance(total, device=kind_of_device)
    assert (total == 11).all()


def test_two_views_that_are_closed_over_may_overlap(kind_of_device):
    memory = np.arange(100, dtype=np.float32)
    head, tail = memory[:-1], memory[1:]
    treadle.compile(lambda: ops.unary("neg", head, out=tail))(device=kind_of_device)
    np.testing.assert_array_equal(tail, -np.arange(99))


def test_results_never_share_memory_with_each_other():
    first, second = treadle.compile(lambda x: (x + 1, x + 1))(np.zeros(3, np.float32))
    assert first.tolist() == second.tolist() == [1, 1, 1] and not np.shares_memory(first, second)


def test_a_plan_is_not_used_for_shapes_that_it_does_not_fit():
    add = treadle.compile(lambda a, b: a + b)
    for shapes in ([(3, 4), (3, 4)], [(3, 4), (1, 4)], [(1, 1), (1, 1)], [(2, 1), (2, 5)], [(0, 4), (1, 4)]):
        a, b = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes))
        np.testing.assert_array_equal(add(a, b), a + b)
    with pytest.raises(InputError, match="broadcast"):
        add(normal(3, 4), normal(5, 4))


def test_a_bound_call_sees_what_its_arrays_hold_now():
    x = normal(2, 256)
    bound = ops.rms_norm.bind(x)
    x += 3
    ops.matmul(normal(70, 256), W)
    assert_close(bound(), rms_norm(x))


def test_a_call_whose_arrays_lay_apart_notices_when_they_come_to_overlap():
    memory, negate = np.arange(200, dtype=np.float32), treadle.compile(ops.unary)
    for _ in range(2):
        negate("neg", memory[:96], out=memory[100:196])
    negate("neg", memory[:96], out=memory[4:100])
    np.testing.assert_array_equal(memory[4:100], -np.arange(96))
