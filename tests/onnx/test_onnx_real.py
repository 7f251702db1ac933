"""A real encoder, which is downloaded once."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx_graphs import reference

from treadle.onnx import Session


def test_minilm_matches_onnxruntime():
    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(str(error))
    ids = np.random.default_rng(0).integers(0, 30000, (2, 16))
    feeds = {"input_ids": ids, "attention_mask": (np.arange(16) < [[16], [9]]) * 1, "token_type_ids": ids % 2}
    session = Session(path, bounds={"batch_size": (2, 2), "sequence_length": (9, 16)})
    np.testing.assert_allclose(session.run(None, feeds)[0], reference(onnx.load(path), feeds)[0], rtol=0, atol=1e-4)
    assert session.shapes()["last_hidden_state"] == ["batch_size", "sequence_length", 384]
    assert sum(route.table == "attention" for route in session.plan(feeds).routes) == 6
