"""A CPU's maps: operands that repeat, several streams, and stores past the caches."""

import numpy as np
import pytest

import treadle
from treadle import Spec, ops
from treadle.motifs.rows import cpu_maps
from treadle.runtime import trace_schedule
from treadle.targets import find_target


def integers(shape, dtype):
    return np.random.default_rng(shape).integers(-50, 50, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "repeated", "dtype"),
    [((5, 700, 7), (700, 1), "f4"), ((3, 4001, 3), (3,), "i1"), ((99, 255), (255,), "f2")],
)
def test_repeating_operands_that_are_strided_or_boolean_in_place(shape, repeated, dtype):
    x, y = integers(shape, dtype), integers((*repeated, 2), dtype)[..., 1]
    keep, op = integers(repeated, "i1") > 0, treadle.op(ops.pointwise)
    expected = np.where(keep, x, y)
    assert op.plan("binary_select", x, y, keep, out=x).schedules[0].repeating
    np.testing.assert_array_equal(op("binary_select", x, y, keep, out=x), expected)


@pytest.mark.parametrize("width", [1031, 140_001])
def test_streams_write_past_the_caches_at_an_odd_address(monkeypatch, width):
    monkeypatch.setattr(cpu_maps, "_FROM_MEMORY", 1)
    monkeypatch.setattr(cpu_maps, "_PAST_CACHES", 1)
    x, y, op = integers((300_000 // width, width), "f4"), integers((width,), "f4"), treadle.op(ops.pointwise)
    memory = np.full(x.size + 2, 777, "f4")
    out = memory[1:-1].reshape(x.shape)
    assert op.plan("sub", x, y, out=out).schedules[0].streams > 1
    op("sub", x, y, out=out)
    np.testing.assert_array_equal(memory, np.r_[777, (x - y).ravel(), 777])


def test_maps_that_share_a_launch_share_its_scratch():
    def sums(*columns):
        return [sum(own[1:], own[0]) for own in (columns[first : first + 9] for first in range(0, 45, 9))]

    specs = [Spec((6000 + rows, width), "i64") for rows in range(5) for width in (3, *[1] * 8)]
    target = find_target("host")
    (schedule,) = treadle.op(sums).plan(*specs, target=target).schedules
    assert 0 < trace_schedule(schedule, target).shared_bytes < target.shared_bytes // 2
