"""Groups of hooks that share a kernel, and those that must not."""

import numpy as np
import pytest
from oracle import assert_close, normal, rms_norm, rope

import treadle
from treadle import Spec, ops
from treadle.graph import row_sum


def test_several_writes_in_place_are_one_kernel(kind_of_device):
    @treadle.op
    def swap(x, y):
        first, second = y + 1, x * 2
        ops.pointwise("identity", first, out=x)
        ops.pointwise("identity", second, out=y)

    x, y = np.arange(3000, dtype="f4"), np.ones(3000, "f4")
    swap(x, y, device=kind_of_device)
    assert (x == 2).all() and (y == np.arange(0, 6000, 2)).all()
    plan = swap.plan(x, y)
    assert len(plan.launches) == 1 and not plan.bins


@pytest.mark.parametrize("seed", range(10))
def test_random_reads_and_writes_happen_in_order(kind_of_device, seed):
    def program(arrays, write):
        random, values = np.random.default_rng(seed), []
        for _ in range(7):
            pool = [*arrays, *values]
            a, b = (pool[place] for place in random.integers(len(pool), size=2))
            value = a - [b, b, b.transpose(), b[3]][random.integers(4)] * 2
            if random.random() < 0.4:
                write(value, arrays[random.integers(3)])
            else:
                values.append(value)
        return values

    arrays = list(np.random.default_rng(seed).integers(-9, 9, (3, 40, 40)))
    copies = [array.copy() for array in arrays]
    expected = program(copies, lambda value, out: np.copyto(out, value))
    run = treadle.op(lambda *arrays: program(arrays, lambda value, out: ops.pointwise("identity", value, out=out)))
    np.testing.assert_array_equal([*run(*arrays, device=kind_of_device), *arrays], [*expected, *copies])


def test_shared_steps_are_broadcast_once():
    @treadle.op
    def doubled(x, bias):
        for _ in range(60):
            bias = bias + bias
        return x + bias

    x, bias = np.zeros((4, 8), "f4"), np.ones((4, 1), "f4")
    assert (doubled(x, bias) == 2.0**60).all() and len(doubled.plan(x, bias, target="sm_90").launches) == 1


def test_the_norms_and_ropes_of_q_and_k_share_a_launch(kind_of_device):
    def heads(q, k, cache, positions):
        q = ops.rope(ops.rms_norm(q), positions)
        ops.set_rows(cache, ops.rope(ops.rms_norm(k), positions), positions)
        return q

    random = np.random.default_rng(4)
    q, k, positions = (
        random.standard_normal((2, 6, 64), "f4"),
        random.standard_normal((2, 2, 64), "f4"),
        np.int32([3, 1]),
    )
    cache, expected_cache = np.zeros((2, 4, 2, 64), "f4")
    got = treadle.op(heads)(q, k, cache, positions, device=kind_of_device)
    np.testing.assert_allclose(got, heads(q, k, expected_cache, positions), atol=2e-6, rtol=0)
    np.testing.assert_allclose(cache, expected_cache, atol=2e-6, rtol=0)
    assert_close(got, rope(rms_norm(q), positions))
    assert_close(cache[positions], rope(rms_norm(k), positions))
    specs = [Spec(array.shape, array.dtype) for array in (q, k, cache, positions)]
    assert len(treadle.op(heads).plan(*specs, target="sm_90").launches) == 1


def test_a_column_as_long_as_a_row_does_not_join_the_rows_sums(kind_of_device):
    @treadle.op
    def both(x, column):
        return row_sum(x.reshape(8, 8)), column.reshape(8, 1) * 2

    x, column = np.arange(64, dtype="f4"), np.arange(8, dtype="f4")
    sums, doubled = both(x, column, device=kind_of_device)
    np.testing.assert_array_equal([sums[:, 0], doubled[:, 0]], [x.reshape(8, 8).sum(1), 2 * column])


def test_a_map_joins_the_norm_before_it(kind_of_device):
    @treadle.op
    def both(x, y):
        normalised = ops.rms_norm(x)
        return normalised, normalised * y

    x, y = normal(6, 40), np.asfortranarray(normal(6, 40, seed=1))
    assert_close(both(x, y, device=kind_of_device), [rms_norm(x), rms_norm(x) * y])
    assert [schedule.name for schedule in both.plan(x, y).schedules] == ["reduce"]
