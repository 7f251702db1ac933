"""Small ONNX models for the tests, and onnxruntime as their reference."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph

MICROSOFT, RYZEN_AI = "com.microsoft", "com.ryzenai"


def node(operator, inputs, outputs="y", domain="", **attributes):
    """Names are separated by commas, and may be empty."""
    return helper.make_node(operator, inputs.split(","), outputs.split(","), domain=domain, **attributes)


def model_of(nodes, feeds, constants=None, outputs="y", shapes=None, opset=21):
    """Its inputs have the shapes of the feeds, except those named in `shapes`."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), (shapes or {}).get(name, x.shape))
        for name, x in feeds.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(values), name) for name, values in (constants or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split(",")]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(
        helper.make_graph(nodes, "test", inputs, results, stored), opset_imports=opsets, ir_version=10
    )


def reference(model, feeds):
    """onnxruntime 1.32 takes every model of these tests. Older ones lack some inputs and attributes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    except (Fail, InvalidArgument, InvalidGraph) as error:
        if tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 32):
            raise
        pytest.skip(f"onnxruntime {onnxruntime.__version__} refuses the reference model: {error}")


def assert_close(results, expected, tolerance=1e-5):
    """Each element is within the tolerance, as a share of its array's largest."""
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * float(np.abs(wanted).max(initial=0)))


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def quantised(rng, name, n, k, bits=4, block=32, zeros="packed"):
    """The constants NAME, NAME_s and NAME_z of a random MatMulNBits, and its attributes."""
    count = -(-k // block)
    constants = {
        name: rng.integers(0, 256, (n, count, block * bits // 8), np.uint8),
        f"{name}_s": (normal(rng, n * count) / (2**bits * k**0.5) * 2).astype(np.float32),
    }
    if zeros == "packed":
        constants[f"{name}_z"] = rng.integers(0, 256, (n, -(-count * bits // 8)), np.uint8)
    elif zeros == "float":
        constants[f"{name}_z"] = rng.uniform(0, 2**bits - 1, (n, count)).astype(np.float32)
    return constants, {"K": k, "N": n, "bits": bits, "block_size": block}


def rope_tables(positions, pairs):
    angles = np.arange(positions)[:, None] * 1e4 ** (-np.arange(pairs) / pairs)
    return {"cos": np.cos(angles).astype(np.float32), "sin": np.sin(angles).astype(np.float32)}


HIDDEN, HEADS, KV_HEADS, HEAD, FFN, VOCAB = 64, 4, 2, 16, 96, 80


def decoder(layers=2, level=0):
    """A language model with random weights, laid out as onnxruntime-genai's builder lays one out."""
    rng = np.random.default_rng(0)
    constants = {"one": np.array([1]), "axis": np.array(1), "flat": np.array([VOCAB, HIDDEN // 2])}
    constants |= rope_tables(256, HEAD // 2)

    def product(x, name, n, k, zeros="packed"):
        weights, attributes = quantised(rng, f"{name}_w", n, k, zeros=zeros)
        constants.update(weights)
        return node("MatMulNBits", ",".join([x, *weights]), name, MICROSOFT, accuracy_level=level, **attributes)

    def skip_norm(first, second, name):
        constants[f"{name}_g"] = 1 + normal(rng, HIDDEN) / 4
        inputs, outputs = f"{first},{second},{name}_g", f"{name},,,{name}_sum"
        return node("SkipSimplifiedLayerNormalization", inputs, outputs, MICROSOFT, epsilon=1e-5)

    head = product(f"in{layers}", "logits", VOCAB, HIDDEN, None)
    constants |= {"in0_g": 1 + normal(rng, HIDDEN) / 4, "logits_w_s": constants["logits_w_s"].reshape(VOCAB, -1)}
    nodes = [
        node("ReduceSum", "attention_mask,one", "lengths", keepdims=0),
        node("Sub", "lengths,one", "last"),
        node("Cast", "last", "seqlens", to=6),
        node("Shape", "attention_mask", "mask_shape"),
        node("Gather", "mask_shape,axis", "width"),
        node("Cast", "width", "total", to=6),
        node("Reshape", "logits_w,flat", "table"),
        node("GatherBlockQuantized", "table,input_ids,logits_w_s", "in0_sum", MICROSOFT, bits=4, block_size=32),
        node("SimplifiedLayerNormalization", "in0_sum,in0_g", "in0", epsilon=1e-5),
    ]
    for i in range(layers):
        past, present = (f"{name}.{i}.key,{name}.{i}.value" for name in ("past_key_values", "present"))
        heads = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1}
        nodes += [
            product(f"in{i}", f"qkv{i}", (HEADS + 2 * KV_HEADS) * HEAD, HIDDEN),
            node(
                "GroupQueryAttention", f"qkv{i},,,{past},seqlens,total,cos,sin", f"a{i},{present}", MICROSOFT, **heads
            ),
            product(f"a{i}", f"o{i}", HIDDEN, HEADS * HEAD),
            skip_norm(f"in{i}_sum", f"o{i}", f"mid{i}"),
            product(f"mid{i}", f"gate{i}", FFN, HIDDEN),
            product(f"mid{i}", f"up{i}", FFN, HIDDEN),
            node("Sigmoid", f"gate{i}", f"sigmoid{i}"),
            node("Mul", f"gate{i},sigmoid{i}", f"silu{i}"),
            node("Mul", f"silu{i},up{i}", f"gated{i}"),
            product(f"gated{i}", f"down{i}", HIDDEN, FFN),
            skip_norm(f"mid{i}_sum", f"down{i}", f"in{i + 1}"),
        ]
    feeds = decoder_feeds(np.zeros((1, 1), np.int64), layers=layers)
    shapes = dict.fromkeys(feeds, ("batch", KV_HEADS, "past", "head"))
    shapes |= {"input_ids": ("batch", "tokens"), "attention_mask": ("batch", "total")}
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in list(feeds)[2:])]
    return model_of([*nodes, head], feeds, constants, ",".join(outputs), shapes)


def decoder_feeds(ids, past=None, layers=2, length=None):
    """`length` counts the past tokens, if the caches have room for more."""
    names = [f"past_key_values.{i}.{kind}" for i in range(layers) for kind in ("key", "value")]
    past = past or [np.zeros((len(ids), KV_HEADS, 0, HEAD), np.float32) for _ in names]
    mask = np.ones((len(ids), (past[0].shape[2] if length is None else length) + ids.shape[1]), np.int64)
    return {"input_ids": ids, "attention_mask": mask, **dict(zip(names, past))}


def bert():
    """An encoder of two layers with random weights, spelt out as PyTorch exported all-MiniLM-L6-v2."""
    rng, nodes = np.random.default_rng(0), []
    constants = {"zero": [0], "one": [1], "two": [2], "middle": [1, 2], "split": [HEADS, HEAD], "joined": [HIDDEN]}
    numbers = {"1": 1, "2": 2, "half": 0.5, "root2": 2**0.5, "root": HEAD**0.5, "epsilon": 1e-12, "lowest": -3.4e38}
    constants |= {name: np.float32(number) for name, number in numbers.items()} | {"positions": [np.arange(64)]}

    def step(operator, *inputs, **attributes):
        nodes.append(node(operator, ",".join(inputs), f"v{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def stored(*shape, scale=1.0):
        constants[name := f"w{len(constants)}"] = normal(rng, *shape) * np.float32(scale)
        return name

    def linear(x, k, n):
        return step("Add", stored(n), step("MatMul", x, stored(k, n, scale=k**-0.5)))

    def norm(x):
        centred = step("Sub", x, step("ReduceMean", x, axes=[-1]))
        spread = step("Sqrt", step("Add", step("ReduceMean", step("Pow", centred, "2"), axes=[-1]), "epsilon"))
        return step("Add", step("Mul", step("Div", centred, spread), stored(HIDDEN)), stored(HIDDEN))

    def reshaped(x, last):
        return step("Reshape", x, step("Concat", step("Slice", step("Shape", x), "zero", "two"), last, axis=0))

    def heads(x, *order):
        return step("Transpose", reshaped(linear(x, HIDDEN, HIDDEN), "split"), perm=order)

    places = step("Slice", "positions", "zero", step("Gather", step("Shape", "ids"), "one"), "one")
    x = norm(step("Add", step("Gather", stored(VOCAB, HIDDEN), "ids"), step("Gather", stored(64, HIDDEN), places)))
    mask = step("Mul", step("Sub", "1", step("Cast", step("Unsqueeze", "mask", "middle"), to=1)), "lowest")
    for _ in range(2):
        scores = step("Div", step("MatMul", heads(x, 0, 2, 1, 3), heads(x, 0, 2, 3, 1)), "root")
        mixed = step("MatMul", step("Softmax", step("Add", scores, mask), axis=-1), heads(x, 0, 2, 1, 3))
        x = norm(
            step("Add", linear(reshaped(step("Transpose", mixed, perm=[0, 2, 1, 3]), "joined"), HIDDEN, HIDDEN), x)
        )
        up = linear(x, HIDDEN, FFN)
        gelu = step("Mul", step("Mul", up, step("Add", step("Erf", step("Div", up, "root2")), "1")), "half")
        x = norm(step("Add", linear(gelu, FFN, HIDDEN), x))
    feeds = bert_feeds(1, 1)
    return model_of(nodes, feeds, constants, x, dict.fromkeys(feeds, ("batch", "tokens")), opset=14)


def bert_feeds(batch, tokens):
    """Each sequence is a token shorter than the one before."""
    mask = np.arange(tokens) < np.maximum(tokens - np.arange(batch), 1)[:, None]
    return {"ids": np.random.default_rng(tokens).integers(0, VOCAB, (batch, tokens)), "mask": mask.astype(np.int64)}
