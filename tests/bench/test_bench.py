"""One op's benchmark: its cost, its check and its peers."""

import json

import numpy as np
import pytest

from treadle import Array
from treadle.bench import formulas, peers
from treadle.bench.calls import CallBench
from treadle.bench.checking import check_call
from treadle.bench.costs import cost_of_call
from treadle.manifest import read_manifest
from treadle.manifest.questions import describe_call
from treadle.runtime import open_device
from treadle.suite.inputs import random_inputs
from treadle.suite.judge import WrongResult
from treadle.suite.reference import flatten, from_function, interpret
from treadle.targets import find_target

ATTENTION = {"m": 40, "s": 40, "kv_heads": 1, "group": 2, "d": 32}


@pytest.mark.parametrize("op", read_manifest().entries)
def test_every_op_is_checked_and_counted(op):
    entry = read_manifest().entry(op)
    call = describe_call(op, entry.shapes[0] | {"m": 25}).in_whole_blocks()
    bench = CallBench(call, open_device("cpu"))
    assert bench.cost.bytes > 0 and not [note for note in bench.notes if "failed" in note]


def test_costs_count_what_is_touched():
    def cost(*described, **options):
        call = describe_call(*described, **options)
        return cost_of_call(call, random_inputs(call, 0), find_target("sm_90"))

    matmul = cost("matmul", {"m": 3, "n": 16, "k": 64}, "q4_0")
    assert (matmul.bytes, matmul.operations, matmul.arithmetic) == (16 * 36 + 3 * 4 * 80, 2 * 3 * 16 * 64, "matrix")
    assert cost("attention", ATTENTION, "f16", variant="causal").operations == 4 * 2 * 32 * (40 * 41 // 2)
    assert cost("get_rows", {"m": 1, "n": 100, "k": 64}, "f32").bytes == 256 + 4 + 256


@pytest.mark.parametrize("token", [0, 20, 39])
def test_a_wrong_token_fails_a_sampled_check(token):
    call = describe_call("attention", ATTENTION, "f16", variant="causal")
    inputs = random_inputs(call, 0)
    result = call.entry.op(**call.keywords(lambda name, _: inputs[name]))
    check_call(call, inputs, {}, Array.of(result, "cpu"))
    result[token] *= 1.1
    with pytest.raises(WrongResult):
        check_call(call, inputs, {}, Array.of(result, "cpu"))


@pytest.mark.parametrize("op", read_manifest().entries)
def test_peers_compute_the_same_function(op):
    entry = read_manifest().entry(op)
    sizes = ATTENTION if op == "attention" else entry.shapes[0] | {"m": 3}
    weight = None if not entry.known_formats else "array" if op.startswith("gemm") else "f32"
    call = describe_call(op, sizes, weight, "f32", {"attention": "causal", "rms_norm": "gain"}.get(op, "plain"))
    inputs = random_inputs(call, 0)
    if "positions" in inputs:
        inputs["positions"] %= 50  # The peers take their angles in f32.
    found = {name: prepare() for name, prepare in peers.peers_of(call, inputs, open_device("cpu"), eager=True)}
    assert {"numpy f32", "torch f32"} <= set(found) and ("onnxruntime f32" in found) == (op in formulas.IN_ONNX)
    expected = expected_of(call, call.keywords(lambda name, _: inputs[name]))
    for name, peer in found.items():
        for theirs, exact in zip(flatten(peer.run()), expected, strict=True):
            theirs = theirs[0].transpose(0, 1) if (op, name) == ("attention", "torch f32") else theirs
            tolerance = 1e-4 * (1 + np.nanmax(abs(exact)) * (op == "gemm_scaled"))
            np.testing.assert_allclose(theirs, exact, atol=tolerance, err_msg=name)


def expected_of(call, keywords):
    op, reference = call.entry.op, call.entry.reference
    expected = from_function(reference, op, keywords) if reference else interpret(op, keywords)
    return [estimate.value for estimate, _ in expected.results] or [expected.changed["cache"].value]


def test_an_op_as_json_and_as_a_plot(cli, tmp_path):
    status, out, _ = cli(f"bench matmul --n 32 --k 64 --device cpu --json --plot {tmp_path}/chart.png")
    report = json.loads(out)
    (row,) = report["rows"]
    assert status == 0 and set(report["limits"]) == {"read", "f32", "int8"}
    assert {"numpy f32", "torch f32"} <= set(row["ratios"]) and set(row["shares"]) == {"read", "int8"}
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
