"""Asking which route a call takes."""

import pytest

import treadle
from treadle import InputError


@pytest.mark.parametrize("weight", ["Q4_K", "q4_0", "f16"])
@pytest.mark.parametrize("target", ["host", "x86-avx512", "arm-neon", "sm_80", "sm_90", "sm_120", "gfx942"])
def test_default_families(target, weight):
    routes = [treadle.route("matmul", m=m, n=4096, k=4096, weight=weight, target=target) for m in (1, 2, 4, 8, 256)]
    assert [route.family for route in routes] == ["vector", "skinny", "skinny", "skinny", "tiled"]


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("matmull", {}, "Did you mean 'matmul'"),
        ("matmul", {"target": "sm_9"}, "unknown target"),
        ("matmul", {"k": 100, "weight": "q4_k"}, "multiple of 256"),
        ("matmul", {"m": -1}, "whole number"),
        ("matmul", {"m": 0}, "a size is 0"),
        ("rms_norm", {"n": 4}, "unknown dimension"),
        ("rms_norm", {"weight": "q4_0"}, "has no weight"),
    ],
)
def test_route_ignores_nothing(op, options, message):
    with pytest.raises(InputError, match=message):
        treadle.route(op, **options)


def test_a_route_map_agrees_with_each_route(tmp_path, cli):
    asked = {"n": 4096, "k": 4096, "weight": "q4_k", "target": "sm_90"}
    ranges = treadle.route_map("matmul", **asked).ranges
    assert [family for family, *_ in ranges] == ["vector", "skinny", "tiled"] and ranges[-1][2] == 4096
    assert all(treadle.route("matmul", m=m, **asked).family == family for family, *ends in ranges for m in ends)
    status, output, _ = cli("route attention --size s=300 --plot", tmp_path / "a map.svg")
    assert status == 0 and "attention-f16" in (tmp_path / "a map.svg").read_text() and "chosen" in output
    with pytest.raises(InputError, match="covers every m"):
        treadle.route_map("matmul", m=4)
