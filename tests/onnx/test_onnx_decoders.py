"""Whole language models: through a session, as Ryzen AI's nodes, and from an onnxruntime-genai folder."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_graphs import HEAD, HIDDEN, KV_HEADS, RYZEN_AI, VOCAB, assert_close, decoder, decoder_feeds, reference

import treadle
from treadle.onnx import Session

IDS = np.random.default_rng(0).integers(0, VOCAB, (2, 4))


@pytest.mark.parametrize("device", ["cpu", "sim:sm_90"])
def test_a_layer_with_a_shared_cache_is_five_launches(device):
    sessions = (Session(decoder(layers, level=4), device, shared_cache=True) for layers in (2, 3))
    fewer, more = (len(session.plan(batch=1, tokens=1, total=9, past=64).launches) for session in sessions)
    assert more - fewer == 5


def as_hybrid(model, biases=False):
    """Each layer as one GQO and one SSMLP, with inputs for the NPU that hold rubbish."""
    made, graph = {node.output[0]: node for node in model.graph.node}, model.graph
    graph.initializer.append(numpy_helper.from_array(np.full(9, 0xAB, np.uint8), "packed"))

    def settings(name, prefix=""):
        return {prefix + each.name: helper.get_attribute_value(each) for each in made[name].attribute}

    for i in range(2):
        attention, inputs = made[f"a{i}"], [f"in{i}_sum", f"o{i}", f"mid{i}_g"]
        slots = [*attention.input, "", "", "", *made[f"o{i}"].input[1:], "", "packed"]
        attributes = settings(f"a{i}") | settings(f"o{i}", "o_proj_")
        both = helper.make_node("GQO", slots, [*attention.output[1:], f"o{i}"], domain=RYZEN_AI, **attributes)
        attributes = settings(f"mid{i}")
        for name in ("gate", "up", "down"):
            inputs += [*made[f"{name}{i}"].input[1:], *[f"{name}{i}_b"] * biases]
            attributes |= settings(f"{name}{i}", f"{name}_")
        inputs += [f"in{i + 1}_g", *["packed"] * (0 if biases else 3)]
        mlp = helper.make_node("SSMLP", inputs, [f"in{i + 1}", f"in{i + 1}_sum"], domain=RYZEN_AI, **attributes)
        for name in ("a", "o", "mid", "gate", "up", "sigmoid", "silu", "gated", "down"):
            del made[f"{name}{i}"]
        made |= {f"o{i}": both, f"in{i + 1}": mlp}
    hybrid = onnx.ModelProto()
    hybrid.CopyFrom(model)
    del hybrid.graph.node[:]
    hybrid.graph.node.extend(made.values())
    return hybrid


@pytest.mark.parametrize("biases", [False, True])
def test_a_hybrid_model_agrees_with_onnxruntime_on_the_original(kind_of_device, biases):
    model, feeds, rng = decoder(), decoder_feeds(IDS[:, :3]), np.random.default_rng(1)
    biased = [node for node in model.graph.node if biases and node.output[0][:-1] in ("gate", "up", "down")]
    hybrid = as_hybrid(model, biases)
    for node in biased:
        rows = next(attribute.i for attribute in node.attribute if attribute.name == "N")
        node.input.extend(["", f"{node.output[0]}_b"])
        bias = numpy_helper.from_array(rng.standard_normal(rows, np.float32), node.input[-1])
        model.graph.initializer.append(bias)
        hybrid.graph.initializer.append(bias)
    session = Session(hybrid, kind_of_device, shapes={name: x.shape for name, x in feeds.items()})
    assert_close(session.run(None, feeds), reference(model, feeds))


def test_what_only_the_npu_can_compute_is_refused_by_name():
    hybrid = as_hybrid(decoder())
    attention, mlp = ([node for node in hybrid.graph.node if node.op_type == name] for name in ("GQO", "SSMLP"))
    hybrid.graph.initializer.append(numpy_helper.from_array(np.empty(0, np.uint8), "empty"))
    attention[0].name, mlp[1].name, mlp[1].input[3] = "old form", "npu only", "empty"
    del attention[0].input[11:]
    hybrid.graph.node.append(helper.make_node("SLRN", ["in0"], ["unused"], "norm", domain=RYZEN_AI))
    with pytest.raises(treadle.InputError) as refusal:
        Session(hybrid, "cpu")
    for words in ("GQO: the layout with 11 inputs", "(old form)", "SSMLP: it has only the NPU's", "(npu only)", "SLRN"):
        assert words in str(refusal.value)


@pytest.fixture
def folder(tmp_path):
    onnx.save(decoder(), tmp_path / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    sizes = {"head_size": HEAD, "hidden_size": HIDDEN, "num_hidden_layers": 2, "num_key_value_heads": KV_HEADS}
    settings = {"context_length": 256, "vocab_size": VOCAB, "decoder": {"filename": "model.onnx", **sizes}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": settings}), encoding="utf-8-sig")
    return tmp_path


def test_a_genai_folder_generates_what_onnxruntime_would(kind_of_device, folder):
    model, original = treadle.load_model(folder, kind_of_device), decoder()
    prompts = [IDS[0].tolist(), IDS[1, :3].tolist()]
    for prompt, reply in zip(prompts, zip(*model.stream_batch(prompts, 3)), strict=True):
        (logits,), *_ = reference(original, decoder_feeds(np.array([[*prompt, *reply[:-1]]])))
        assert list(reply) == logits[-3:].argmax(1).tolist()
    assert_close([model.logits(IDS[0])], reference(original, decoder_feeds(IDS[:1]))[0])


def test_a_genai_folder_cannot_be_quantised_again(folder):
    with pytest.raises(treadle.InputError, match="Leave out quantize"):
        treadle.load_model(folder, quantize="q8_0")
