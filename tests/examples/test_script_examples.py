"""The examples that are single scripts. Each asserts its own results."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out

    return run


def test_torch_ops(run):
    pytest.importorskip("transformers")
    output = run("torch_ops.py", "cpu", "aot_eager")
    assert "wrote row 5" in output and "QuantizedLinear(Weight(q8_0[256, 256])" in output


def test_torch_ops_on_a_gpu(run, cuda):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    assert "wrote row 5" in run("torch_ops.py", cuda)


def test_inspect_plan(run, tmp_path):
    output = run("inspect_plan.py")
    assert "as one program" in output and "M = 1: vector" in output and (tmp_path / "routes.svg").exists()
    assert "gated_matmul departs" in output and "hidden = ops.gated_matmul(normal, gate, up)" in output
