"""The examples that are single scripts. Each asserts its own results."""

import pytest


def test_torch_ops(script):
    pytest.importorskip("transformers")
    output = script("torch_ops.py", "cpu", "aot_eager")
    assert "wrote row 5" in output and "QuantizedLinear(Weight(q8_0[256, 256])" in output


def test_torch_ops_on_a_gpu(script, cuda, cuda_torch):
    assert "wrote row 5" in script("torch_ops.py", cuda)


def test_inspect_plan(script, tmp_path):
    output = script("inspect_plan.py")
    assert "as one program" in output and "M = 1: vector" in output and (tmp_path / "routes.svg").exists()
    assert "gated_matmul departs" in output and "hidden = ops.gated_matmul(normal, gate, up)" in output
