import numpy as np
import pytest
from onnx_graphs import MICROSOFT, assert_close, model_of, node, normal, reference, rope_tables

from treadle import InputError
from treadle.onnx import Session

SLOTS = "q,k,v,past_k,past_v,seqlens,total,cos,sin,positions,bias,sink,,,q_gain,k_gain,counts"
HEADS, KV_HEADS, HEAD = 4, 2, 32


def grouped_query(feeds, constants=None, **attributes):
    names = ",".join(name if name in {**feeds, **(constants or {})} else "" for name in SLOTS.split(",")).rstrip(",")
    heads = {"num_heads": HEADS, "kv_num_heads": KV_HEADS}
    attention = node("GroupQueryAttention", names, "y,keys,values", MICROSOFT, **heads, **attributes)
    return model_of([attention], feeds, constants, "y,keys,values")


def random_feeds(rng, tokens, lengths, held, packed=False):
    """`lengths` count the new tokens too. The caches hold `held` rows, or with None are left out."""
    batch, widths = len(lengths), {"q": HEADS + 2 * KV_HEADS} if packed else {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}
    feeds = {name: normal(rng, batch, tokens, heads * HEAD) for name, heads in widths.items()}
    if held is not None:
        feeds |= {name: normal(rng, batch, KV_HEADS, held, HEAD) for name in ("past_k", "past_v")}
    return feeds | {"seqlens": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}


CASES = {
    "first prompt": (5, [5, 5], None, "", {}),
    "uneven decode": (1, [7, 3], 6, "packed", {"do_rotary": 1, "scale": 0.3}),
    "second prompt": (3, [9], 12, "partial", {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 4}),
    "positions and bias": (1, [7, 7], 6, "positions bias", {"do_rotary": 1, "softcap": 2.0}),
    "sinks": (1, [7], 6, "sink", {}),
    "smooth": (1, [7], 6, "", {"smooth_softmax": 1}),
    "bidirectional": (5, [5], None, "", {"causal": 0}),
}


@pytest.mark.parametrize("case", CASES)
def test_grouped_query_attention_agrees_with_onnxruntime(kind_of_device, case):
    rng, (tokens, lengths, held, extras, attributes) = np.random.default_rng(0), CASES[case]
    feeds = random_feeds(rng, tokens, lengths, held, "packed" in extras)
    optional = {"positions": np.array([[11], [2]]), "bias": normal(rng, 2, 1, 1, 7), "sink": normal(rng, HEADS)}
    feeds |= {name: values for name, values in optional.items() if name in extras}
    tables = rope_tables(16, 8 if "partial" in extras else 16) if "do_rotary" in attributes else {}
    model = grouped_query(feeds, tables, **attributes)
    assert_close(Session(model, kind_of_device).run(None, feeds), reference(model, feeds))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("counts", "lengths", "given"), [([4, 2], [4, 2], False), ([1, 3], [8, 5], True)])
def test_padding_on_the_right_changes_no_real_row(shared, counts, lengths, given):
    feeds = random_feeds(np.random.default_rng(1), 4, lengths, 12) | ({"counts": np.int32(counts)} if given else {})
    model = grouped_query(feeds, rope_tables(16, 16), do_rotary=1)
    wanted, results = reference(model, feeds), Session(model, "cpu", shared_cache=shared).run(None, feeds)
    for row, (count, length) in enumerate(zip(counts, lengths)):
        real, expected = ([y[row, :count], k[row, :, :length], v[row, :, :length]] for y, k, v in (results, wanted))
        assert_close(real, expected)
    assert (results[1] is feeds["past_k"]) == shared


def test_a_full_shared_cache_is_refused_and_left_unchanged():
    feeds = random_feeds(np.random.default_rng(2), 1, [7], 6)
    before = feeds["past_k"].copy()
    with pytest.raises(InputError, match="reach 7 tokens, but the shared cache holds 6"):
        Session(grouped_query(feeds), "cpu", shared_cache=True).run(None, feeds)
    np.testing.assert_array_equal(feeds["past_k"], before)


def test_heads_are_normalised_before_rope():
    """onnxruntime's CPU lacks these inputs, so it is given Q and K already normalised."""
    rng, tables = np.random.default_rng(3), rope_tables(16, 16)
    feeds, gains = random_feeds(rng, 1, [7], 6), {"q_gain": normal(rng, HEAD), "k_gain": normal(rng, HEAD)}
    heads = {name: feeds[name].reshape(-1, HEAD) for name in "qk"}
    normalised = feeds | {
        name: (x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * gains[f"{name}_gain"]).reshape(1, 1, -1)
        for name, x in heads.items()
    }
    results = Session(grouped_query(feeds, tables | gains, do_rotary=1), "cpu").run(None, feeds)
    assert_close(results, reference(grouped_query(feeds, tables, do_rotary=1), normalised))


@pytest.mark.parametrize(("shape", "positions"), [((2, 3, 64), [4]), ((2, 2, 3, 32), [[1, 5, 2], [0, 9, 9]])])
def test_microsoft_rotary_embedding(shape, positions):
    feeds = {"x": normal(np.random.default_rng(4), *shape), "positions": np.array(positions)}
    model = model_of([node("RotaryEmbedding", "x,positions,cos,sin", "y", MICROSOFT)], feeds, rope_tables(16, 16))
    assert_close(Session(model, "cpu").run(None, feeds), reference(model, feeds))


def attention_feeds(seed, value_size, mask_rows):
    rng = np.random.default_rng(seed)
    shapes = {"q": (2, 3, 5, 16), "k": (2, 3, 16, 7), "v": (2, 3, 7, value_size), "mask": (2, 1, mask_rows, 7)}
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


def assert_right_and_fused(model, feeds, fused):
    session = Session(model, "cpu")
    assert_close(session.run(None, feeds), reference(model, feeds))
    assert ("attention" in str(session.plan())) == fused


@pytest.mark.parametrize(("value_size", "axis", "fused"), [(16, -1, True), (8, -1, False), (16, 2, False)])
def test_attention_spelt_out_is_recognised_only_where_it_is_attention(value_size, axis, fused):
    feeds = attention_feeds(6, value_size, mask_rows=1)
    nodes = [
        node("MatMul", "q,k", "scores"),
        node("Div", "scores,four", "scaled"),
        node("Add", "mask,scaled", "masked"),
        node("Softmax", "masked", "weights", axis=axis),
        node("MatMul", "weights,v"),
    ]
    model = model_of(nodes, feeds, {"four": np.float32(4)})
    assert_right_and_fused(model, feeds, fused)


@pytest.mark.parametrize(("value_size", "fused"), [(16, True), (8, False)])
def test_attention_as_pytorch_exports_it(value_size, fused):
    """Q and K each take the root of the scale, and a query that sees no key gives zeros."""
    feeds = attention_feeds(7, value_size, mask_rows=5)
    feeds["mask"][1, :, 2] = -np.inf
    nodes = [
        node("Mul", "q,half", "queries"),
        node("Mul", "k,half", "keys"),
        node("MatMul", "queries,keys", "scores"),
        node("Add", "scores,mask", "masked"),
        node("Softmax", "masked", "weights"),
        node("IsNaN", "weights", "unseen"),
        node("Where", "unseen,zero,weights", "numbers"),
        node("Cast", "numbers", "narrowed", to=1),
        node("MatMul", "narrowed,v"),
    ]
    model = model_of(nodes, feeds, {"half": np.float32([0.5]), "zero": np.float32([0])})
    assert_right_and_fused(model, feeds, fused)
