"""Empty axes, very many matrices, older opsets, and errors that must name their cause."""

import numpy as np
import pytest
from onnx import helper
from onnx_graphs import MICROSOFT, assert_close, model_of, node, normal, reference

from treadle import InputError
from treadle.onnx import Session


def agrees(model, feeds, device="cpu"):
    assert_close(Session(model, device).run(None, feeds), reference(model, feeds))


def test_a_symbol_may_be_zero_when_that_empties_the_scratch(kind_of_device):
    feeds = {"x": np.zeros((0, 3), np.float32)}
    agrees(model_of([node("Softmax", "x", axis=0)], feeds, shapes={"x": ["s", 3]}), feeds, kind_of_device)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((400, 12, 4, 8), (400, 12, 8, 4)),
        ((2, 1, 3, 8), (4097, 8, 2)),
        ((8,), (4097, 8, 2)),
        ((0, 2, 3), (0, 3, 2)),
    ],
)
def test_matmul_takes_any_number_of_matrices(a, b):
    rng = np.random.default_rng(0)
    feeds = {"a": normal(rng, *a), "b": normal(rng, *b)}
    agrees(model_of([node("MatMul", "a,b")], feeds), feeds)


def test_a_long_stack_of_matrices_must_still_fit():
    feeds = {"a": np.zeros((4097, 1, 3), np.float32), "b": np.zeros((4097, 2, 1), np.float32)}
    with pytest.raises(InputError, match=r"MatMul node.*\[4097, 1, 3\].*K"):
        Session(model_of([node("MatMul", "a,b")], feeds), "cpu").run(None, feeds)


@pytest.mark.parametrize(("stored", "each"), [("w", 1), ("", 2)])
def test_conv_takes_any_number_of_groups(stored, each, kind_of_device):
    rng, groups = np.random.default_rng(0), 4097
    feeds = {"x": normal(rng, 2, groups, 5), "w": normal(rng, groups * each, 1, 4), "b": normal(rng, groups * each)}
    constants = {name: feeds.pop(name) for name in stored}
    model = model_of([node("Conv", "x,w,b", group=groups)], feeds, constants)
    if kind_of_device.startswith("sim"):  # Simulating so many blocks takes too long.
        assert Session(model, kind_of_device).plan().launches
    else:
        agrees(model, feeds, kind_of_device)


def test_group_normalization_has_a_scale_for_each_group_in_opset_18():
    rng = np.random.default_rng(0)
    feeds = {"x": normal(rng, 2, 6, 3), "gain": normal(rng, 2), "bias": normal(rng, 2)}
    nodes = [node("GroupNormalization", "x,gain,bias", num_groups=2)]
    repeated = feeds | {name: feeds[name].repeat(3) for name in ("gain", "bias")}
    expected = reference(model_of(nodes, repeated), repeated)
    assert_close(Session(model_of(nodes, feeds, opset=18), "cpu").run(None, feeds), expected)
    with pytest.raises(InputError, match="one value for each channel"):
        Session(model_of(nodes, feeds), "cpu").run(None, feeds)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_length_of_integers_is_rounded_down(dtype, kind_of_device):
    x = np.array([[3, 5], [-3, 4], [0, 0], [1, 1], [30000, 40000], [2**30 + 1, 0], [2**30 - 1, 46340]], dtype)
    model = model_of([node("ReduceL2", "x,axes", keepdims=0)], {"x": x}, {"axes": [1]})
    expected = np.array([5, 5, 0, 1, 50000, 2**30 + 1, 2**30 - 1], dtype)
    assert_close(Session(model, kind_of_device).run(None, {"x": x}), [expected], 0)


def test_feeding_an_initializer_says_why_it_is_refused():
    x = np.ones(2, np.float32)
    model = model_of([node("Add", "x,w")], {"x": x}, {"w": x})
    model.graph.input.append(helper.make_tensor_value_info("w", 1, [2]))
    with pytest.raises(InputError, match="input 'w' has an initializer"):
        Session(model, "cpu").run(None, {"x": x, "w": x})


def test_a_length_past_the_cache_names_its_node_and_input():
    nodes = [
        node("GroupQueryAttention", f"{q},x,x,,,last,total", outputs, MICROSOFT, num_heads=1, kv_num_heads=1)
        for q, outputs in [("x", "first,k0,v0"), ("first", "y,k1,v1")]
    ]
    feeds = {"x": np.ones((1, 3, 16), np.float32), "last": np.array([2], np.int32), "total": np.array(3, np.int32)}
    session = Session(model_of(nodes, feeds), "cpu")
    session.run(None, feeds)
    for last in (3, 9):
        with pytest.raises(InputError, match=f"Attention node '#0': seqlens_k 'last' holds {last}, .* 0 to 2"):
            session.run(None, feeds | {"last": np.array([last], np.int32)})
    assert len(session.plan(feeds).checks) == 1, "a step of decoding must not pay for a check in each layer"
