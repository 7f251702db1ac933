"""The examples that extend Treadle. `.ci/installs` also runs the tutorial's commands on them, from a wheel."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle import InputError, ops
from treadle.manifest import Call, read_manifest
from treadle.motifs.formats import FORMATS
from treadle.suite.selection import kernel_cases
from treadle.targets.catalogue import target_names

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def nf4():
    yield runpy.run_path(str(EXAMPLES / "weight_format/nf4.py"))
    del FORMATS["nf4"]


def test_the_epilogue_is_inside_the_product_on_every_route_of_every_target():
    entry = read_manifest(EXAMPLES / "epilogue/manifest.toml").entry("capped_matmul")
    for target in target_names():
        for family, tokens in (("vector", 1), ("skinny", 4), ("tiled", 512)):
            plan = Call(entry, {"m": tokens, "n": 4096, "k": 4096}, "q4_k", "f32").plan(target)
            assert [route.family for route in plan.routes] == [family] and "softcap" in plan.launches[-1].label


def test_a_new_format_joins_the_cases_of_a_new_op(nf4):
    entry = read_manifest(EXAMPLES / "epilogue/manifest.toml").entry("capped_matmul")
    pairs = {(case.call.format, case.call.route) for case in kernel_cases(entry).values()}
    assert pairs >= {(format, route) for format in ("nf4", "q4_k") for route in ("vector", "skinny", "tiled")}


def test_the_format_means_what_its_bytes_say(nf4, kind_of_device):
    random = np.random.default_rng(0)
    floats, x = random.normal(size=(17, 192)), random.standard_normal((1, 192), np.float32)
    weight = treadle.quantize(floats, "NF4")
    blocks = weight.blocks().reshape(-1, 34)
    codes = np.stack([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], -1).reshape(-1, 64)
    values = (blocks[:, :2].copy().view(np.float16).astype(float) * np.array(nf4["LEVELS"])[codes]).reshape(17, 192)
    assert np.linalg.norm(values - floats) < 0.1 * np.linalg.norm(floats)
    error = ops.matmul(x, weight, device=kind_of_device) - x @ values.T
    assert np.linalg.norm(error) < 1e-2 * np.linalg.norm(x @ values.T)


def test_the_softmax_is_right_and_takes_an_epilogue(script):
    *lines, last = script("core_kernel/softmax.py").splitlines()
    assert lines[:3] == ["right on cpu", "right on sim:sm_90", "right on sim:gfx942"]
    assert last == "softmax_rows: softmax + mul"


def test_each_mistake_is_reported_at_its_own_line(script):
    source = (EXAMPLES / "core_kernel/mistakes.py").read_text().splitlines()
    reports = script("core_kernel/mistakes.py").strip().split("\n\n")
    expected = [("no truth", "if x[column] > 0"), ("out of bounds", "x[column + 1]"), ("race", "x.width - 1")]
    for report, (cause, code) in zip(reports, expected, strict=True):
        assert cause in report and code in source[int(re.findall(r"at \S*mistakes.py:(\d+)", report)[0]) - 1]


def test_the_bundle_serves_the_widths_that_it_lists_and_no_other(cli, script, tmp_path):
    assert cli("build --target host --out", tmp_path, EXAMPLES / "bundle/manifest.toml")[0] == 0
    assert "1000 tokens of width 4096" in script("bundle/serve.py", tmp_path)
    x = np.ones((64, 512), np.float32)
    with pytest.raises(InputError, match="not built for"):
        treadle.load_library(tmp_path).project(x, x[0], treadle.quantize(x, "q8_0"))
