"""What the judge and its guards let pass."""

import numpy as np
import pytest

from treadle.lang import bf16, f16
from treadle.manifest import describe_call
from treadle.runtime import open_device
from treadle.suite import judge as judging
from treadle.suite.guarded import LAYOUTS, Guarded
from treadle.suite.judge import WrongResult, compare, judge
from treadle.suite.reference import Estimate


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_on_either_side_breaks_a_guard(layout):
    device, values = open_device("cpu"), np.arange(6, dtype=np.float16).reshape(2, 3)
    for side in (-1, 1):
        array = Guarded.of(device, "x", values, layout)
        assert np.array_equal(array.read()[0], values) and array.read()[1]
        last = 2 * (array.strides[0] + 2 * array.strides[1])
        device.write(array.address + (-1 if side < 0 else last + 2), np.zeros(1, np.uint8))
        assert not array.read()[1]


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_rounding_passes_and_two_percent_fails(dtype):
    values = np.random.default_rng(0).normal(size=4096)
    expected = Estimate.exact(values).rounded(dtype)
    compare("y", values.astype(dtype.numpy), expected)
    with pytest.raises(WrongResult):
        compare("y", (1.02 * values).astype(dtype.numpy), expected)


def test_results_that_differ_between_runs_fail(monkeypatch):
    run, runs = judging._run, []

    def drifting(*arguments):
        runs.append(run(*arguments))
        runs[-1][0].view(np.uint32)[0, 0] += len(runs) - 1
        return runs[-1]

    monkeypatch.setattr(judging, "_run", drifting)
    with pytest.raises(WrongResult, match="different bits"):
        judge(describe_call("rms_norm", {"k": 33}), open_device("cpu"), 0)
