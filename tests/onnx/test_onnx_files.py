"""Model files and their external data."""

import numpy as np
import onnx
import pytest
from onnx_graphs import model_of, node

from treadle import InputError
from treadle.onnx import Session

ONES, WEIGHT = {"x": np.ones(4, np.float32)}, np.arange(4, dtype=np.float32)


def save(path, location):
    model = model_of([node("Add", "x,weight")], ONES, {"weight": WEIGHT})
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(location))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_short_external_data_names_the_tensor(tmp_path):
    (tmp_path / "data").write_bytes(WEIGHT.tobytes()[:-1])
    with pytest.raises(InputError, match="tensor 'weight' is in 'data', but only 15 of its 16 bytes"):
        Session(save(tmp_path / "model.onnx", "data"), "cpu")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_data_outside_the_folder_is_refused(tmp_path, way):
    (tmp_path / "data").write_bytes(WEIGHT.tobytes())
    path = save(
        tmp_path / "inner/model.onnx", {"parent": "../data", "absolute": tmp_path / "data", "link": "link"}[way]
    )
    (tmp_path / "inner/link").symlink_to(tmp_path / "data")
    with pytest.raises(InputError, match="leaves the model's folder"):
        Session(path, "cpu")


def test_a_cache_of_linked_blobs_loads(tmp_path):
    save(tmp_path / "blobs/aa", "data")
    (tmp_path / "blobs/bb").write_bytes(WEIGHT.tobytes())
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("model.onnx", "aa"), ("data", "bb")):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert Session(tmp_path / "snapshot/model.onnx", "cpu").run(["y"], ONES)[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("contents", [b"", b"version https://git-lfs"])
def test_a_file_that_is_no_model_is_refused(tmp_path, contents):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(InputError, match="is not a whole ONNX model"):
        Session(tmp_path / "model.onnx", "cpu")
