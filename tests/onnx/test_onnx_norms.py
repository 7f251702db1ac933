"""Microsoft's norms with a skip connection."""

import numpy as np
import pytest
from onnx_graphs import MICROSOFT, assert_close, model_of, node, normal, reference

from treadle.onnx import Session


@pytest.mark.parametrize(
    ("operator", "inputs"),
    [
        ("SkipSimplifiedLayerNormalization", "x,skip,gain"),
        ("SkipSimplifiedLayerNormalization", "x,skip,gain,bias"),
        ("SkipLayerNormalization", "x,skip,gain,shift,bias"),
    ],
)
def test_skip_norms_agree_with_onnxruntime(kind_of_device, operator, inputs):
    """The values are small, so that an epsilon other than 1e-12 would show."""
    rng, sizes = np.random.default_rng(5), {"gain": 1, "shift": 1}
    shapes = {"x": (2, 3, 40), "skip": (1, 3, 40)}
    feeds = {name: normal(rng, *shapes.get(name, [40])) * sizes.get(name, 1e-4) for name in inputs.split(",")}
    model = model_of([node(operator, inputs, "y,,,sum", MICROSOFT)], feeds, outputs="y,sum")
    assert_close(Session(model, kind_of_device).run(None, feeds), reference(model, feeds))
