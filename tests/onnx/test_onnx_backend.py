"""ONNX's own node tests, for every operator in the table."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from treadle import InputError
from treadle.onnx import backend
from treadle.onnx.registry import OPERATORS

#: The cases with a type or an attribute that is not supported. Each must be refused.
REFUSED = re.compile(
    "training_mode|FLOAT4|float4|e8m0|FLOAT(16)?_to_U?INT[24]|_string|identity_(sequence|opt)|mod_.*(float|fmod)"
    "|logsoftmax_.*(float64|tied)|attention_local_window_gqa_rank4_mask"
)
STANDARD = sorted(name for domain, name in OPERATORS if not domain and onnx.defs.has(name))

MANUAL = Path(__file__).parents[2] / "docs/onnx.md"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        every = collect_testcases(None)
    return [case for case in every if len(case.model.graph.node) == 1 and "expanded" not in case.name]


def as_arrays(values):
    return [onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values]


def check(case, device):
    for inputs, outputs in case.data_sets:
        if REFUSED.search(case.name):
            with pytest.raises(InputError):
                backend.run_model(case.model, as_arrays(inputs), device)
        else:
            results = backend.run_model(case.model, as_arrays(inputs), device)
            Runner.assert_similar_outputs([*map(np.asarray, as_arrays(outputs))], results, case.rtol, case.atol)


def cases_of(cases, operator):
    chosen = [case for case in cases if case.model.graph.node[0].op_type == operator]
    assert chosen
    return chosen


@pytest.mark.parametrize("operator", STANDARD)
def test_every_case_on_the_cpu(cases, operator):
    for case in cases_of(cases, operator):
        print(case.name)
        check(case, "CPU")


@pytest.mark.parametrize("operator", ["Concat", "Conv", "Gather", "MatMul", "Pad", "Slice", "Softmax", "ReduceMean"])
def test_the_cases_that_move_data_on_each_kind_of_device(cases, operator, kind_of_device):
    for case in cases_of(cases, operator)[::2]:
        check(case, kind_of_device)


def test_the_manual_lists_every_operator():
    words = set(re.findall(r"\w+", MANUAL.read_text()))
    assert {name for domain, name in OPERATORS if domain != "treadle"} <= words


def test_the_manual_counts_the_cases(cases):
    pattern = r"ONNX ([\d.]+) has (\d+) single-node .*? (\d+) pass, and the other (\d+)"
    version, *counts = re.search(pattern, " ".join(MANUAL.read_text().split())).groups()
    if not onnx.__version__.startswith(f"{version}."):
        pytest.skip(f"the manual counts the cases of ONNX {version}")
    refused = [bool(REFUSED.search(case.name)) for operator in STANDARD for case in cases_of(cases, operator)]
    assert list(map(int, counts)) == [len(refused), refused.count(False), refused.count(True)]
