"""A session's symbols, feeds, results and refusals."""

import ml_dtypes
import numpy as np
import pytest
from onnx_graphs import assert_close, model_of, node, normal, reference

from treadle import InputError
from treadle.onnx import Session, backend


def added(**settings):
    rng = np.random.default_rng(0)
    feeds = {"a": normal(rng, 3, 1, 4), "b": normal(rng, 3, 2, 4)}
    shapes = {"a": ["batch", 1, 4], "b": ["batch", None, 4]}
    return Session(model_of([node("Add", "a,b")], feeds, shapes=shapes), "cpu", **settings), feeds


def test_symbols_survive_broadcasting_and_can_be_overridden():
    assert added()[0].shapes()["y"] == ["batch", "b_d1", 4]
    assert added(shapes={"b": ["batch", "seq + 1", 4]})[0].shapes()["y"] == ["batch", "seq + 1", 4]
    assert "y: [batch, b_d1, 4]\nroutes:\n  rows" in added()[0].explain()


def test_an_override_of_one_input_leaves_the_others_sizes_that_fit_it():
    assert added(shapes={"a": [2, None, 4]}, bounds={"batch": (1, None)})[0].shapes(a_d1=1)["b"] == [2, "b_d1", 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": {"batch": 512}}, "the bounds of batch are 512; give the least size"),
        ({"bounds": {"batch": (4, 2)}}, "give the least size, then the greatest"),
        ({"bounds": {"seq": (1, 2)}}, "unknown dimension 'seq'"),
        ({"shapes": {"a": [1.5, 1, 4]}}, "the shape of 'a' must be a list of sizes and names"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        added(**settings)


def test_a_list_of_fractions_is_not_cut_to_indices():
    with pytest.raises(InputError, match="input 'ids' must be an array of int64"):
        Session(encoder(), "cpu").run(None, {"ids": [[1.7]]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": np.ones((5, 2, 4), np.float32)}, "batch is 3 in input 'a' but 5 in input 'b'"),
        ({"b": np.ones((3, 9, 4), np.float32)}, "b_d1 is 9 in input 'b', outside its bounds of 1 to 8"),
        ({"a": np.ones((3, 2, 4), np.float32)}, r"input 'a' has shape \[3, 2, 4\], but the model takes"),
        ({"a": np.ones((3, 1, 4))}, "input 'a' is float64, but the model takes float32"),
        ({"c": np.ones(1)}, "unknown input 'c'"),
    ],
)
def test_bad_feeds_are_refused(change, message):
    session, feeds = added(bounds={"b_d1": (1, 8)})
    with pytest.raises(InputError, match=message):
        session.run(None, feeds | change)


def encoder():
    """Positions, a convolution, a reshape by computed sizes, a softmax along the sequence, and pooling."""
    nodes = [
        node("Shape", "ids", "shape"),
        node("Gather", "shape,one", "length"),
        node("Range", "zero,length,one", "positions"),
        node("Gather", "table,ids", "words"),
        node("Gather", "table,positions", "places"),
        node("Add", "words,places", "x"),
        node("Transpose", "x", "channels", perm=[0, 2, 1]),
        node("Conv", "channels,filters,bias", "mixed", pads=[1, 1]),
        node("Softmax", "mixed", "weights"),
        node("Transpose", "weights", "rows", perm=[0, 2, 1]),
        node("Concat", "shape,heads", "split", axis=0),
        node("Reshape", "rows,split", "y"),
        node("Concat", "rows,x", "joined", axis=1),
        node("ReduceMean", "joined,along", "pooled", keepdims=0),
    ]
    rng = np.random.default_rng(0)
    constants = {"zero": 0, "one": 1, "along": [1], "heads": [2, -1], "table": normal(rng, 160, 8)}
    constants |= {"filters": normal(rng, 8, 8, 3), "bias": normal(rng, 8)}
    return model_of(nodes, {"ids": np.zeros((1, 1), np.int64)}, constants, "y,pooled", {"ids": ["batch", "seq"]})


def test_shape_arithmetic_folds_away_and_one_plan_serves_other_lengths(kind_of_device):
    model, rng = encoder(), np.random.default_rng(1)
    session, plans = Session(model, kind_of_device, bounds={"batch": (2, 2), "seq": (9, 16)}), []
    assert session.shapes()["pooled"] == ["batch", 8]
    for shape in ((2, 11), (2, 13)):
        feeds = {"ids": rng.integers(-160, 160, shape)}
        assert_close(session.run(None, feeds), reference(model, feeds))
        plans.append(session.plan(feeds))
    assert plans[0] is plans[1]


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(InputError, match="out of range"):
        Session(encoder(), "cpu", bounds={"batch": (2, 2), "seq": (9, 16)}).run(None, {"ids": np.full((2, 11), 160)})


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz])
def test_fp8_results_are_rounded_after_each_operator(dtype):
    every = np.arange(256, dtype=np.uint8).view(dtype)
    feeds = {"a": every[:, None], "b": every}
    model = model_of([node("Add", "a,b", "sum"), node("Cast", "sum", to=1)], feeds)
    with np.errstate(invalid="ignore"):
        expected = (feeds["a"].astype(np.float32) + feeds["b"].astype(np.float32)).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(Session(model, "cpu").run(None, feeds)[0], expected)


def test_one_error_at_load_lists_every_unsupported_node():
    nodes = [
        node("Det", "x", "a", name="first"),
        node("Det", "a", "b", name="second"),
        node("Gelu", "b", "c", name="third", approximate="cubic"),
        node("Relu", "c", "d", name="fourth", leak=1),
        node("Mystery", "d", "y", "org.example", name="fifth"),
    ]
    with pytest.raises(InputError) as refusal:
        Session(model_of(nodes, {"x": np.ones((2, 2), np.float32)}), "cpu")
    assert str(refusal.value).splitlines()[1:] == [
        "  Det: the operator is not supported (first, second)",
        "  Gelu: approximate='cubic' is not supported (third)",
        "  Relu: attribute leak is not supported (fourth)",
        "  org.example.Mystery: the operator is not supported (fifth)",
    ]


def test_run_node():
    assert backend.run_node(node("Sub", "a,b"), [np.int32([[10], [20]]), np.int32([1, 2])])[0].tolist() == [
        [9, 8],
        [19, 18],
    ]


def test_a_model_with_no_array_input_gives_host_arrays(kind_of_device):
    feeds = {"limit": np.array(5, np.int32)}
    model = model_of([node("Range", "one,limit,one")], feeds, {"one": np.int32(1)})
    assert_close(Session(model, kind_of_device).run(None, feeds), reference(model, feeds))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_integers_divide_toward_zero_to_the_ends_of_their_range(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    cases = [(least, 2, least // 2), (least, -4, -least // 4), (least, least, 1), (most, least, 0), (least, most, -1)]
    a, b, expected = np.array([*cases, (-7, 2, -3), (7, -2, -3), (-7, -2, 3), (-5, 0, 0)], dtype).T.copy()
    model = model_of([node("Div", "a,b"), node("Div", "c,d", "folded")], {"a": a, "b": b}, {"c": a, "d": b}, "y,folded")
    for result in Session(model, "cpu").run(None, {"a": a, "b": b}):
        np.testing.assert_array_equal(result, expected, strict=True)
