"""Weight formats against the gguf package."""

import gguf
import numpy as np
import pytest
from oracle import normal, wide

import treadle
from treadle import InputError, Weight, ops
from treadle.motifs.formats import FORMATS

#: Relative L2 error on normal weights, a little above that of llama.cpp's quantisers where gguf has none.
LIMITS = {"q2_k": 0.33, "q3_k": 0.17, "q4_k": 0.08, "q5_k": 0.04, "q6_k": 0.02, "iq4_nl": 0.085, "iq4_xs": 0.085}


def ggml_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def random_blocks(format, rows, columns):
    """Random bytes in blocks whose values are all finite, and those values."""
    block, size = gguf.GGML_QUANT_SIZES[ggml_type(format)]
    count = rows * columns // block
    raw = np.random.default_rng(0).integers(256, size=(3 * count, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        raw = raw[np.isfinite(gguf.dequantize(raw, ggml_type(format))).all(1)][:count]
    return raw, gguf.dequantize(raw, ggml_type(format)).reshape(rows, columns)


@pytest.mark.parametrize("format", FORMATS)
def test_random_bytes_decode_as_in_gguf_before_and_after_packing(kind_of_device, format):
    raw, expected = random_blocks(format, 19, 512)
    weight = Weight.from_blocks(raw, format, shape=expected.shape)
    np.testing.assert_array_equal(weight.dequantize(), expected)
    rows = [18, 0, 7, 16]
    error = np.abs(wide(ops.get_rows(weight, rows, device=kind_of_device)) - expected[rows])
    assert (error <= 2e-7 * np.abs(expected[rows]).reshape(4, -1, 32).max(2).repeat(32, 1)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_is_as_close_as_ggml(format):
    floats = normal(2, 16, 512) / 50

    def error(values):
        return np.linalg.norm(values - floats) / np.linalg.norm(floats)

    kind = ggml_type(format)
    limit = LIMITS.get(format) or 1.001 * error(gguf.dequantize(gguf.quantize(floats, kind), kind))
    assert error(wide(treadle.quantize(floats, format))) <= limit


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_and_no_rows_are_fine(format):
    assert not treadle.quantize(np.zeros((2, 256), np.float32), format).dequantize().any()
    assert treadle.quantize(np.zeros((0, 256), np.float32), format).dequantize().shape == (0, 256)


@pytest.mark.parametrize("format", ["f32", "q8_0"])
def test_a_weight_keeps_its_own_copy(format):
    floats = normal(2, 32)
    weight = treadle.quantize(floats, format)
    before = weight.dequantize().copy()
    floats[...] = weight.dequantize()[...] = 0
    np.testing.assert_array_equal(weight.dequantize(), before)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("format 'q4_9'", lambda: treadle.quantize(normal(2, 32), "q4_9")),
        ("multiple of 256, not 32", lambda: treadle.quantize(normal(2, 32), "q4_k")),
        (r"not \[32\]", lambda: treadle.quantize(normal(32), "q4_0")),
        ("floats, not int", lambda: treadle.quantize(np.ones((2, 32), int), "q4_0")),
        ("NaN", lambda: treadle.quantize(np.full((2, 32), np.nan), "q4_0")),
        ("too large", lambda: treadle.quantize(np.full((2, 32), 1e9), "q8_0")),
        ("too large", lambda: treadle.quantize(np.full((2, 32), 1e9), "f16")),
        ("36 bytes, not 35", lambda: Weight.from_blocks(bytes(35), "q4_0", (2, 32))),
        ("shape is whole numbers.* not 32", lambda: Weight.from_blocks(bytes(18), "q4_0", shape=32)),
        ("shape is whole numbers", lambda: Weight.from_blocks(bytes(18), "q4_0", shape=(1, 32.0))),
        ("uint8", lambda: Weight.from_blocks(normal(9), "q4_0", (2, 32))),
        ("too large", lambda: Weight.from_blocks(b"", "q4_0", (2**32, 2**32))),
    ],
)
def test_refusals(message, call):
    with pytest.raises(InputError, match=message):
        call()
