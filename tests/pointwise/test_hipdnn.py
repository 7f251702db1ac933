"""hipDNN's JSON graphs."""

import json

import msgspec
import numpy as np
import pytest

from treadle import InputError, TreadleError, hipdnn


def node(name, operation, inputs, output, **parameters):
    uids = {f"in_{slot}_tensor_uid": uid for slot, uid in enumerate(inputs)}
    inputs, outputs = {"operation": operation, **uids, **parameters}, {"out_0_tensor_uid": output}
    return {"name": name, "type": "PointwiseAttributes", "inputs": inputs, "outputs": outputs}


def graph(nodes, tensors):
    types = {"compute_data_type": "float", "intermediate_data_type": "float", "io_data_type": "half"}
    return {"name": "test", **types, "nodes": nodes, "tensors": [{"uid": uid, **t} for uid, t in tensors.items()]}


def block(batch=2):
    """Its nodes are out of order. Outputs 4, 8 and 9 have two shapes, and 5 is broadcast."""
    dims, virtual = [batch, 8, 3, 5], {"virtual": True}
    nodes = [
        node("pick", "binary_select", [6, 11, 8], 9),
        node("scale", "mul", [2, 3], 5),
        node("shift", "add", [1, 5], 6),
        node("test", "cmp_gt", [6, 7], 8),
        node("place", "gen_index", [1], 7, axis_tensor_uid=2),
        node("clip", "relu_fwd", [5], 4, relu_upper_clip=1.0),
        node("flip", "neg", [1], 11),
    ]
    tensors = {1: {"dims": dims}, 2: {"dims": [8, 1, 1]}, 3: {"dims": [1], "value_type": "Float32Value", "value": 0.5}}
    tensors |= {4: {}, 5: virtual, 6: virtual, 7: virtual, 11: virtual, 8: {"data_type": "boolean"}}
    return graph(nodes, tensors | {9: {"dims": dims, "strides": [120, 1, 40, 8]}})


def block_case(batch=2):
    random = np.random.default_rng(5)
    x, bias = random.normal(0, 2, (batch, 8, 3, 5)).astype("f2"), random.normal(0, 2, (8, 1, 1)).astype("f2")
    total = x.astype("f4") + bias.astype("f4") / 2
    mask = total > np.arange(3)[:, None]
    return {1: x, 2: bias}, {4: np.clip(bias / 2, 0, 1), 8: mask, 9: np.where(mask, total, -x).astype("f2")}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for uid in expected:
        np.testing.assert_array_equal(got[uid], expected[uid], strict=True)


def test_a_graph_is_one_kernel_with_no_workspace(device):
    plan, (inputs, expected) = hipdnn.plan(block(), device), block_case()
    assert hipdnn.support(block()) and plan.workspace_size == 0 and len(plan.launches().launches) == 1
    got = plan.execute(inputs)
    assert_same(got, expected)
    assert got[9].strides == (240, 2, 80, 16)


def test_another_size_compiles_nothing(loaded):
    for batch in (2, 7):
        loaded.clear()
        inputs, expected = block_case(batch)
        assert_same(hipdnn.plan(block(batch)).execute(inputs), expected)
    assert not loaded


def test_outputs_go_to_given_arrays_even_an_inputs(kind_of_device):
    inputs, expected = block_case()
    got = hipdnn.plan(block(), kind_of_device).execute(inputs | {9: inputs[1], 8: np.zeros((2, 8, 3, 5), bool)})
    assert_same(got, expected)
    assert got[9] is inputs[1]


def test_flat_memory_has_the_graphs_strides_and_a_number_may_come_at_run_time():
    tensors = {1: {"dims": [2, 2], "strides": [1, 3]}, 2: {"dims": [1], "is_runtime_pass_by_value": True}, 3: {}}
    plan = hipdnn.plan(graph([node("scale", "mul", [1, 2], 3)], tensors))
    for factor in (2, 0.5):
        assert_same(plan.execute({1: np.arange(5, dtype="f2"), 2: factor}), {3: np.float16([[0, 3], [1, 4]]) * factor})


def test_a_number_may_be_an_array_with_no_axes():
    plan = hipdnn.plan(graph([ADD], PAIR | {2: {"dims": [1, 1], "is_runtime_pass_by_value": True}}))
    assert_same(plan.execute({1: X, 2: np.array(3, "f2")}), {3: X * 4})


def test_a_dense_output_stays_dense_beside_a_transposed_input():
    plan = hipdnn.plan(graph([ADD], PAIR | {3: {"dims": [2, 3], "strides": [3, 1]}}))
    got = plan.execute({1: np.asfortranarray(X), 2: np.float16([0, 1, 2])})[3]
    assert got.strides == (6, 2) and got.tolist() == [[1, 2, 3]] * 2


def test_a_dense_output_stays_dense_beside_a_transposed_output():
    outputs = {3: {"dims": [2, 3], "strides": [3, 1]}, 4: {"dims": [2, 3], "strides": [1, 2]}}
    nodes = [node("flip", "neg", [1], 4), node("shift", "add", [4, 2], 3)]
    got = hipdnn.plan(graph(nodes, PAIR | outputs)).execute({1: X, 2: X[0]})
    assert (got[3].strides, got[4].strides) == ((6, 2), (2, 4))


def test_flat_memory_is_transposed_in_place():
    tensors = {1: {"dims": [40, 40], "strides": [40, 1]}, 2: {"dims": [40, 40], "strides": [1, 40]}}
    memory = np.arange(1600, dtype="f2")
    hipdnn.plan(graph([node("flip", "neg", [1], 2)], tensors)).execute({1: memory, 2: memory})
    assert (memory.reshape(40, 40).T.ravel() == -np.arange(1600)).all()


def test_an_integer_graph_divides_and_clips_exactly(kind_of_device):
    nodes = [node("share", "div", [1, 2], 3), node("clip", "relu_fwd", [1], 4, relu_lower_clip=-2)]
    whole = graph(nodes, {1: {"dims": [3]}, 2: {"dims": [3]}, 3: {}, 4: {}})
    plan = hipdnn.plan(whole | {"compute_data_type": "int32", "io_data_type": "int32"}, kind_of_device)
    got = plan.execute({1: np.int32([2**24 + 1, 2**31 - 1, -7]), 2: np.int32([1, 2, 2])})
    assert_same(got, {3: np.int32([2**24 + 1, 2**30 - 1, -3]), 4: np.int32([2**24 + 1, 2**31 - 1, -2])})


def test_a_virtual_tensor_is_rounded_to_its_type():
    nodes, ones = [node("up", "add", [1, 2], 3), node("down", "sub", [3, 2], 4)], np.float16([1])
    for data_type, expected in (("half", 0), ("float", 1)):
        tensors = {1: {"dims": [1]}, 2: {"dims": [1]}, 3: {"virtual": True, "data_type": data_type}, 4: {}}
        assert hipdnn.plan(graph(nodes, tensors)).execute({1: ones, 2: ones * 4096})[4] == expected


def test_a_long_chain_is_one_kernel():
    nodes = [node(f"step {uid}", "add", [uid, 0], uid + 1) for uid in range(1, 500)]
    tensors = {uid: {"virtual": True} for uid in range(501)} | {
        0: {"dims": [1]},
        1: {"dims": [3]},
        500: {"dims": [2, 3]},
    }
    plan = hipdnn.plan(graph(nodes, tensors))
    assert plan.execute({0: np.float16([1]), 1: np.float16([0, 1, 2])})[500].tolist() == [[499, 500, 501]] * 2
    assert len(plan.launches().launches) == 1


def test_every_field_survives_writing_and_reading(tmp_path):
    inputs = hipdnn.NodeInputs("relu_bwd", 1, 2, 2**62 + 1, -0.1, 6.5, 0.01, 1.702, 0.3, 20.0, 3)
    step = hipdnn.Node(inputs, hipdnn.NodeOutputs(4), 'nœud "1"', compute_data_type="double")
    tensor = hipdnn.TensorAttributes(1, "007", (2, 3), (1, 2), "int64", True, 4, True, "Int64Value", 2**60 + 1, 5)
    original = hipdnn.Graph((step,), (tensor,), "名", "half", "bfloat16", "int8", -7)
    for part in (inputs, step, tensor, original):
        assert all(getattr(part, f.name) != f.default for f in msgspec.structs.fields(part) if f.name != "type")
    written = hipdnn.write(original, tmp_path / "graph.json")
    assert hipdnn.read(tmp_path / "graph.json") == hipdnn.read(written) == original
    assert written["nodes"][0]["inputs"]["swish_beta"] == 1.702 and written["nodes"][0]["type"] == "PointwiseAttributes"


def test_infinities_survive_writing_and_reading(tmp_path):
    nodes = [node("cap", "relu_fwd", [1], 2, relu_lower_clip=-np.inf)]
    original = hipdnn.read(graph(nodes, {1: {"dims": [1], "value": -np.inf}, 2: {}}))
    hipdnn.write(original, tmp_path / "graph.json")
    assert hipdnn.read(tmp_path / "graph.json") == original
    with pytest.raises(InputError, match=r"cannot write .* No such file"):
        hipdnn.write(original, tmp_path / "absent" / "graph.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "graph.json").write_text(json.dumps(block(), indent=2), encoding, newline="\r\n")
    assert hipdnn.plan(str(tmp_path / "graph.json")).graph == hipdnn.read(block())


def test_files_that_are_not_graphs(tmp_path):
    for text, message in (("{", "is not JSON"), ("[]", "Expected `object`"), ("{}", "missing required field `nodes`")):
        (tmp_path / "graph.json").write_text(text)
        reason = hipdnn.support(tmp_path / "graph.json").reason
        assert message in reason and "graph.json" in reason
    assert "No such file" in hipdnn.support(tmp_path / "absent.json").reason


PAIR = {1: {"dims": [2, 3]}, 2: {"dims": [3]}, 3: {}}
ADD = node("culprit", "add", [1, 2], 3)


@pytest.mark.parametrize(
    ("nodes", "changes", "message"),
    [
        ([node("culprit", "add", [1], 3)], {}, "takes 2 inputs, not 1"),
        ([node("culprit", "add", [None, 1, 2], 3)], {}, "in_0_tensor_uid is missing"),
        ([node("culprit", "abs", [1, 2], 3)], {}, "takes 1 input, not 2"),
        ([node("culprit", "binary_select", [1, 1, 1, 1], 3)], {}, "unknown field `in_3_tensor_uid`"),
        ([node("culprit", "add", [1, 9], 3)], {}, "tensor 9 is missing"),
        ([node("culprit", "plus", [1, 2], 3)], {}, "unknown mode 'plus'"),
        ([node("culprit", "abs", [1], 3, elu_alpha=2)], {}, "no parameter elu_alpha"),
        ([ADD | {"type": "MatmulAttributes"}], {}, "only PointwiseAttributes"),
        ([node("other", "abs", [1], 3), ADD], {}, "already written by node 'other'"),
        ([ADD, node("other", "abs", [3], 2)], {}, "a cycle"),
        ([node("culprit", "abs", [3], 3)], {}, "a cycle"),
        ([ADD], {2: {"dims": [2]}}, "do not broadcast"),
        ([ADD], {3: {"dims": [1, 3]}}, "does not broadcast to [1, 3]"),
        ([ADD], {2: {"virtual": True}}, "no node writes it"),
        ([ADD], {3: {"dims": [2, 3], "strides": [0, 1]}}, "overlaps itself"),
        ([ADD], {3: {"dims": [2, 3], "strides": [2, 1]}}, "overlaps itself"),
        ([ADD], {3: {"dims": [2, 3], "strides": [1]}}, "2 dims but 1 strides"),
        ([ADD], {3: {"dims": [2, 3], "strides": [2**62, 1]}}, "negative or overflow"),
        ([ADD], {3: {"dims": [2, 3], "strides": [-3, 1]}}, "negative or overflow"),
        ([ADD], {3: {"dims": [1, 2, 3], "strides": [2**62, 3, 1]}}, "negative or overflow"),
        ([ADD], {3: {"dims": [9, 2, 3], "strides": [2**59, 3, 1]}}, "negative or overflow"),
        ([ADD], {3: {"dims": [0, 2**70, 2, 3]}}, "element count overflows"),
        ([ADD], {3: {"dims": [1] * 63 + [2, 3]}}, "at most 64"),
        ([ADD], {2: {"dims": [1], "value_type": "Float32Value"}}, "a value_type but no value"),
        ([ADD], {2: {"dims": [1], "data_type": "int32", "value": 2.5}}, "2.5 is not a whole number"),
        ([ADD], {3: {"is_runtime_pass_by_value": True}}, "cannot be written"),
        ([ADD], {3: {"value": 1}}, "cannot be written"),
        ([ADD], {3: {"dims": [2**32, 2**32, 2, 3]}}, "element count overflows"),
        ([ADD], {1: {"dims": [2**32, 1]}, 2: {"dims": [2**32]}}, "element count overflows"),
        ([ADD], {2: {"dims": [-3]}}, "negative extent"),
        ([ADD], {2: {"dims": [3], "data_type": "fp8_e4m3"}}, "unknown data type"),
        ([ADD], {2: {"dims": [3], "ragged_offset_tensor_uid": 1}}, "ragged"),
    ],
)
def test_a_bad_node_is_refused_by_name(nodes, changes, message):
    answer = hipdnn.support(graph(nodes, PAIR | changes))
    assert not answer and "node 'culprit'" in answer.reason and message in answer.reason


def test_bad_graphs():
    twice = graph([ADD], PAIR)
    twice["tensors"].append({"uid": 1})
    assert "two tensors have uid 1" in hipdnn.support(twice).reason
    assert "no output" in hipdnn.support(graph([ADD], PAIR | {3: {"virtual": True}})).reason
    assert "no data_type" in hipdnn.support(graph([ADD], PAIR) | {"io_data_type": "unset"}).reason
    record = hipdnn.read(graph([ADD], PAIR))
    product = msgspec.structs.replace(record.nodes[0], type="MatmulAttributes")
    assert "node 'culprit' has type" in hipdnn.support(hipdnn.Graph((product,), record.tensors)).reason
    with pytest.raises(TreadleError, match="abacus"):
        hipdnn.plan(record, "abacus")


X = np.ones((2, 3), "f2")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({1: X}, "node 'culprit': no array was given for tensor 2"),
        ({1: X, 2: X[0], 7: X}, "uid 7 is extra"),
        ({1: X[:1], 2: X[0]}, r"node 'culprit': tensor 1 is f16\[2, 3\], but its array is f16\[1, 3\]"),
        ({1: X[0], 2: X[0]}, "node 'culprit': tensor 1 is"),
        ({1: X.astype("f4"), 2: X[0]}, "node 'culprit': tensor 1 is"),
        ({1: X, 2: np.ones(4, "f2")}, "node 'culprit': tensor 2 is"),
        ([X, X[0]], "a dict of arrays by uid"),
        ({1: X, 2: X[0], 3: np.broadcast_to(X, X.shape)}, "node 'culprit': .* read-only"),
        ({1: X, 2: 1.0}, "node 'culprit': tensor 2 needs an array"),
        ({1: X, 2: X[0], 3: 1.0}, "node 'culprit': tensor 3 is an output"),
        ({1: X, 2: X[0], 3: np.lib.stride_tricks.as_strided(X, strides=(0, 2))}, "node 'culprit': .* overlaps itself"),
    ],
)
def test_bad_arrays_are_refused(arrays, message, loaded):
    with pytest.raises(InputError, match=message):
        hipdnn.plan(graph([ADD], PAIR)).execute(arrays)
    assert not loaded


@pytest.mark.parametrize(
    ("changes", "x", "message"),
    [
        ({1: {"dims": [2, 3], "strides": [4, 1]}}, np.ones(6, "f2"), r"its array is f16\[6\]"),
        ({1: {"dims": [2, 3], "strides": [3, 1]}}, np.ones((6, 2), "f2"), r"its array is f16\[6, 2\]"),
        ({1: {}}, X[0], r"tensor 1 is f16\[\]"),
        ({3: {"dims": [2, 3], "strides": [2**58, 1]}}, X, "too large for cpu"),
    ],
)
def test_memory_that_does_not_match_the_strides_is_refused(changes, x, message):
    with pytest.raises(InputError, match=f"node 'culprit': .*{message}"):
        hipdnn.plan(graph([ADD], PAIR | changes)).execute({1: x, 2: X[0]})
