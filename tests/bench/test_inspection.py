"""Looking inside a function of ops: its profile, and the first op that departs."""

import numpy as np
import pytest
from oracle import normal

import treadle
from treadle import ops
from treadle.bench import profiles
from treadle.lang import Value

X, W = normal(1, 256), treadle.quantize(normal(64, 256) / 16, "q8_0")


@pytest.fixture(autouse=True)
def fixed_limits(monkeypatch):
    monkeypatch.setattr(profiles, "measure_limits", lambda _: dict.fromkeys(["read", "f32", "int8", "matrix"], 1e9))
    monkeypatch.setattr(profiles, "_ROUNDS", 2)


@treadle.op
def advance(x, cache, state):
    ops.set_rows(cache, ops.matmul(x, W), state)
    ops.pointwise("add", state, 1, out=state)
    return ops.attention(x.reshape(1, 4, 64), cache[:, None], cache[:, None], length=state)


def test_a_profile_counts_what_each_launch_touches_and_changes_nothing(kind_of_device):
    cache, state = (treadle.Array.of(a, kind_of_device) for a in (normal(10, 64), np.array([8], np.int32)))
    profile = treadle.profile(advance, X, cache, state, device=kind_of_device)
    assert state.numpy() == 8 and np.array_equal(cache.numpy(), normal(10, 64))
    product, attention = (next(row for row in profile.launches if word in row.name) for word in ("matmul", "attention"))
    assert (product.cost.bytes, product.cost.operations) == (W.nbytes + X.nbytes + 256 + 4, 2 * 64 * 256)
    assert attention.cost.operations == 4 * 256 * 8 == sum(row.cost.operations for row in profile.launches) - 2**15
    assert product.shares["read"] == pytest.approx(product.cost.bytes / product.seconds / 1e9)
    assert product.name in str(profile) and sum(count for _, count in profile.kernels) == len(profile.launches)


@treadle.motif
def miscompiled(x):
    return x * (1.01 if isinstance(x, Value) else 1)


@treadle.op
def halve(x):
    return x * 0.5


def test_the_first_departure_is_named_with_its_line(kind_of_device):
    @treadle.op
    def function(x, cache):
        y = miscompiled(halve(ops.matmul(x, W)))
        return ops.set_rows(cache, miscompiled(y), [1])

    comparison = treadle.compare_ops(function, X, np.zeros((2, 64), np.float32), device=kind_of_device)
    assert [finding.op for finding in comparison.findings] == ["matmul", "mul in halve", "miscompiled"]
    assert comparison.first_departure is comparison.findings[-1]
    assert comparison.first_departure.line.endswith("y = miscompiled(halve(ops.matmul(x, W)))")


def test_a_right_function_has_no_departure_and_keeps_its_arguments():
    cache, state = normal(10, 64), np.array([8], np.int32)
    comparison = treadle.compare_ops(advance, X, cache, state)
    assert [f.op for f in comparison.findings if f.verdict] == [
        "matmul", "set_rows", "pointwise", "attention", "the fused plan of advance",
    ]  # fmt: skip
    assert comparison.first_departure is None and state == 8 and np.array_equal(cache, normal(10, 64))


def test_an_op_is_judged_by_the_reference_that_it_is_given():
    function = treadle.op(lambda x: ops.sample(halve(x), 1))
    right, wrong = (treadle.compare_ops(function, X, references={halve: f}) for f in (lambda x: x / 2, lambda x: x / 3))
    assert wrong.first_departure.op == "halve" and right.first_departure is None
    assert "sample: not judged" in str(right)


def test_a_fault_of_fusion_alone_is_found():
    traced = []

    @treadle.motif
    def wrong_later(x):
        return x * (2.0 if isinstance(x, Value) and len(traced) > 1 else 1.0)

    comparison = treadle.compare_ops(treadle.op(lambda x: traced.append(1) or wrong_later(x + 1)), X)
    assert comparison.first_departure.op.startswith("the fused plan") and len(comparison.findings) == 3
