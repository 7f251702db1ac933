"""The manual's examples run. Fragments are given the arrays and files that they name."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_close, normal

import treadle
from treadle import hipdnn, ops
from treadle.manifest import read_manifest
from treadle.tuning.sweep import own_sweep, read_file

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language="python"):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert found
    return found


def run(page, **names):
    names |= {"treadle": treadle, "ops": ops}
    exec("\n".join(blocks(f"docs/{page}.md")), names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/ops.md", "docs/language.md"])
def test_examples_run(page):
    Path("examples.py").write_text("\n".join(blocks(page)))
    subprocess.run([sys.executable, "examples.py"], check=True)


def test_the_tutorial_quotes_the_examples():
    files = [path.read_text() for path in ROOT.glob("examples/*/*") if path.suffix in (".py", ".toml")]
    quoted = [*blocks("docs/tutorial.md"), *blocks("docs/tutorial.md", "toml")]
    assert [block for block in quoted if not any(block in text for text in files)] == []


def test_gemm():
    given = {name: normal(4, 4, seed=seed) for seed, name in enumerate(["a0", "a1", "b", "b0", "b1", "d", "d0", "d1"])}
    assert_close(run("gemm", **given)["e"], (given["a0"] - given["a1"]) @ given["b"] * given["d"] + 1)


def test_pointwise():
    node = {"inputs": {"operation": "add", "in_0_tensor_uid": 1, "in_1_tensor_uid": 2}}
    graph = {"nodes": [node | {"outputs": {"out_0_tensor_uid": 3}}], "io_data_type": "float"}
    tensors = [{"uid": uid, "dims": [4], "strides": [1]} for uid in (1, 2, 3)]
    hipdnn.write(graph | {"tensors": tensors, "compute_data_type": "float"}, "graph.json")
    x = np.float32([-1, 1, 5, 9])
    assert run("pointwise", x=x, a=x, b=x, bias=x.copy(), mask=x > 0)["results"][3].tolist() == [-1, 2, 10, 15]


def test_pytorch():
    pytest.importorskip("torch")
    layers = run("pytorch")["model"]
    assert [type(layer).__name__ for layer in layers] == ["QuantizedLinear", "SiLU", "Linear"]


def test_routes():
    assert run("routes")["route"].family == "skinny"


@pytest.mark.filterwarnings("ignore:Unknown pytest.mark.needs")  # `treadle suite` registers it.
def test_suite():
    run("suite")["test_norm"]("cpu", 0)


def test_the_manifest_fits_the_readmes_op():
    Path("my_ops.py").write_text(blocks("README.md")[0].partition("\nweight =")[0])
    Path("manifest.toml").write_text(blocks("docs/manifest.md", "toml")[0])
    assert {"capped_logits", "matmul"} <= read_manifest("manifest.toml").entries.keys()


def test_the_sweep():
    Path("sweep.toml").write_text(blocks("docs/tuning.md", "toml")[0])
    assert own_sweep(read_file(Path("sweep.toml"))).settings["tile_m"] == [64, 128, 192, 256]


def test_onnx():
    onnx = pytest.importorskip("onnx")
    inputs = ", ".join(f"int64[batch_size, sequence_length] {name}" for name in ("input_ids", "attention_mask"))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        masked ({inputs}, int64[batch_size, sequence_length] token_type_ids) => (int64[?, ?] y) {{
            sum = Add(input_ids, token_type_ids)
            y = Mul(sum, attention_mask)
        }}""")
    onnx.save(model, "model.onnx")
    given = {"ids": np.int64([[4, 5]]), "mask": np.int64([[1, 0]]), "types": np.int64([[1, 1]])}
    assert run("onnx", Session=treadle.onnx.Session, path="model.onnx", **given)["outputs"][0].tolist() == [[5, 0]]
