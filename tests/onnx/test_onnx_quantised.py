import ml_dtypes
import numpy as np
import pytest
from onnx_graphs import MICROSOFT, RYZEN_AI, assert_close, model_of, node, normal, quantised, reference

from treadle import InputError
from treadle.motifs.formats import FORMATS
from treadle.onnx import Session


def matmul_nbits(x, constants, attributes, level=0):
    slots = [name if name in constants else "" for name in ("w", "w_s", "w_z", "g_idx", "bias")]
    product = node("MatMulNBits", ",".join(["x", *slots]), "y", MICROSOFT, accuracy_level=level, **attributes)
    return model_of([product], {"x": x}, constants)


@pytest.mark.parametrize(
    ("bits", "block", "k", "zeros", "rows", "level"),
    [
        (2, 16, 72, "packed", 1, 4),
        (2, 64, 128, None, 3, 0),
        (4, 16, 41, "float", 2, 0),
        (4, 32, 96, "packed", 20, 4),
        (4, 512, 600, "packed", 1, 4),
        (8, 32, 70, "packed", 1, 0),
        (8, 128, 256, None, 4, 4),
    ],
)
def test_matmul_nbits_agrees_with_onnxruntime(kind_of_device, bits, block, k, zeros, rows, level):
    rng, listed = np.random.default_rng(k), list(FORMATS)
    constants, attributes = quantised(rng, "w", 19, k, bits, block, zeros)
    x, constants["bias"] = normal(rng, 1, rows, k), normal(rng, 19) / 4
    results = Session(matmul_nbits(x, constants, attributes, level), kind_of_device).run(None, {"x": x})
    assert_close(results, reference(matmul_nbits(x, constants, attributes), {"x": x}), 1e-2 if level else 1e-5)
    assert list(FORMATS) == listed


@pytest.mark.parametrize(("scale_type", "tolerance"), [(np.float16, 2e-3), (ml_dtypes.bfloat16, 1e-5)])
def test_narrow_scales(kind_of_device, scale_type, tolerance):
    """f16 throughout, and f32 scales that bf16 holds exactly."""
    rng, dtype = np.random.default_rng(1), np.float16 if scale_type is np.float16 else np.float32
    constants, attributes = quantised(rng, "w", 16, 64)
    x, constants["w_s"] = normal(rng, 1, 64).astype(dtype), constants["w_s"].astype(scale_type).astype(dtype)
    model = matmul_nbits(x, constants, attributes)
    assert_close(Session(model, kind_of_device).run(None, {"x": x}), reference(model, {"x": x}), tolerance)


@pytest.mark.parametrize("groups", ["in order", "shuffled", "uneven"])
def test_g_idx(groups):
    """With g_idx, onnxruntime 1.32 drops packed zero points, so it is given the same ones as floats."""
    rng, in_order = np.random.default_rng(2), np.arange(96) // 32
    constants, attributes = quantised(rng, "w", 16, 96)
    chosen = {"in order": in_order, "shuffled": rng.permutation(in_order), "uneven": rng.integers(0, 3, 96)}[groups]
    x, constants["g_idx"] = normal(rng, 2, 96), chosen.astype(np.int32)
    zeros = np.stack([constants["w_z"] % 16, constants["w_z"] // 16], -1).reshape(16, 4)[:, :3].astype(np.float32)
    expected = reference(matmul_nbits(x, constants | {"w_z": zeros}, attributes), {"x": x})
    assert_close(Session(matmul_nbits(x, constants, attributes), "cpu").run(None, {"x": x}), expected)


@pytest.mark.parametrize(
    ("domain", "inputs", "expected"),
    [
        (MICROSOFT, "x,w,s,z", [1472, 800]),
        (MICROSOFT, "x,w,s,z,,bias", [1482, 820]),
        (MICROSOFT, "x,w,s,,,bias", [234, 244]),
        (RYZEN_AI, "x,w,s,z,bias,packed", [1482, 820]),
        (RYZEN_AI, "x,w,s,,bias", [234, 244]),
    ],
)
def test_zero_points_of_an_odd_number_of_blocks_apply_whatever_follows(kind_of_device, domain, inputs, expected):
    feeds = {"x": np.ones((1, 96), np.float32)}
    constants = {
        "w": np.full((2, 3, 16), 0x99, np.uint8),
        "s": np.float32([[1, 2, 4]] * 2),
        "z": np.uint8([[0x21, 0x03], [0x54, 0x06]]),
        "bias": np.float32([10, 20]),
        "packed": np.ones(7, np.uint8),
    }
    model = model_of([node("MatMulNBits", inputs, "y", domain, K=96, N=2, bits=4, block_size=32)], feeds, constants)
    assert Session(model, kind_of_device).run(None, feeds)[0].tolist() == [expected]


def test_scales_of_the_wrong_size_are_refused():
    rng = np.random.default_rng(3)
    (constants, attributes), x = quantised(rng, "w", 4, 64), normal(rng, 1, 64)
    with pytest.raises(InputError, match=r"MatMulNBits node.*scales has shape \[7\], but needs 4 x 2"):
        Session(matmul_nbits(x, constants | {"w_s": constants["w_s"][1:]}, attributes), "cpu").run(None, {"x": x})


@pytest.mark.parametrize(
    ("dtype", "with_zeros"),
    [(np.uint8, True), (ml_dtypes.int4, True), (ml_dtypes.int4, False), (ml_dtypes.uint4, False)],
)
def test_gather_block_quantized(kind_of_device, dtype, with_zeros):
    rng, feeds = np.random.default_rng(4), {"ids": np.array([[3, -1], [0, 17]])}
    low, high = {np.uint8: (0, 256), ml_dtypes.int4: (-8, 8), ml_dtypes.uint4: (0, 16)}[dtype]
    columns, zeros = (48, 2) if dtype is np.uint8 else (96, 3)
    constants = {"w": rng.integers(low, high, (20, columns)).astype(dtype), "s": normal(rng, 20, 3)}
    constants |= {"z": rng.integers(low, high, (20, zeros)).astype(dtype)} if with_zeros else {}
    gather = node("GatherBlockQuantized", "w,ids,s" + ",z" * with_zeros, "y", MICROSOFT, block_size=32)
    model = model_of([gather], feeds, constants)
    assert_close(Session(model, kind_of_device).run(None, feeds), reference(model, feeds))


@pytest.mark.parametrize("kept", ["y", "y,both"])
def test_a_product_that_is_split_into_a_gate_and_its_partner_has_one_epilogue(kept):
    rng = np.random.default_rng(0)
    constants, attributes = quantised(rng, "w", 96, 64)
    nodes = [
        node("MatMulNBits", "x,w,w_s,w_z", "both", MICROSOFT, **attributes),
        node("Split", "both", "gate,up", axis=-1, num_outputs=2),
        node("Sigmoid", "gate", "share"),
        node("Mul", "share,up", "y"),
    ]
    model = model_of(nodes, feeds := {"x": normal(rng, 3, 64)}, constants, kept)
    session = Session(model, "cpu")
    assert_close(session.run(None, feeds), reference(model, feeds))
    assert len(session.plan().launches) == len(kept.split(","))
