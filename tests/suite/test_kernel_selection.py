from itertools import combinations, product

import numpy as np
import pytest

from treadle.lang import bf16, f16
from treadle.manifest import describe_call, read_manifest
from treadle.motifs.formats import FORMATS
from treadle.runtime import open_device
from treadle.suite import judge as judging
from treadle.suite.covering import covering
from treadle.suite.guarded import LAYOUTS, Guarded
from treadle.suite.judge import WrongResult, compare, judge
from treadle.suite.reference import Estimate
from treadle.suite.selection import kernel_cases


@pytest.mark.parametrize("counts", [(1, 1), (3, 3, 3, 3), (17, 3, 3, 2, 9, 3, 4, 4)])
def test_every_pair_meets_in_few_rows(counts):
    rows = covering(counts)
    for a, b in combinations(range(len(counts)), 2):
        assert {(row[a], row[b]) for row in rows} == set(product(range(counts[a]), range(counts[b])))
    assert len(rows) <= 1.5 * np.prod(sorted(counts)[-2:])


@pytest.mark.parametrize("simulated", [False, True])
def test_every_format_meets_every_route(simulated):
    calls = [case.call for case in kernel_cases(read_manifest().entry("matmul"), simulated).values()]
    assert {(c.format, c.route) for c in calls} == set(product([*FORMATS, "array"], ["vector", "skinny", "tiled"]))
    assert {call.sizes["m"] for call in calls} >= {0, 1, 2, 8, 9, 16, 17, 64, 65}


def test_full_crosses_everything():
    entry = read_manifest().entry("matmul_residual")
    calls = [case.call for case in kernel_cases(entry, full=True).values()]
    crossed = {(c.format, c.dtype, c.route, c.precision, c.sizes["m"], c.sizes["n"]) for c in calls}
    assert len(crossed) == len(entry.formats) * 3 * 3 * 2 * len(entry.tokens) * len(entry.shapes)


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


def test_a_bad_manifest_stops_the_suite_with_one_line(project):
    (project.folder / "manifest.toml").write_text("version = 1\nextend = 'treadle'\n")
    run = project.run("--manifest", "manifest.toml", "--list")
    assert run.returncode == 2 and "Did you mean 'extends'" in run.stderr and run.stderr.count("\n") == 1
