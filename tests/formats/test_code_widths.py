"""A user's own format of each code width. The built-in ones leave out 1 and 7 bits, and most signed widths."""

import numpy as np
import pytest
from oracle import COARSE, MATMUL_ROUTES, assert_close, normal, wide

from treadle import Weight, ops
from treadle.motifs.formats import Field, Quantised, bits, half

N, K = 19, 384


def random_weight(width, kind, block):
    """A weight whose blocks are a scale and then codes end to end, and its values, found without its description."""
    random, middle = np.random.default_rng(width), 1 << width - 1
    steps = random.integers(-middle, middle, (N * K // block, block))
    scales = random.uniform(0.5, 2, (len(steps), 1)).astype(np.float16)
    zero = middle if kind == "unsigned" else 0
    code_bits = ((steps + zero)[..., None] >> np.arange(width) & 1).reshape(len(steps), -1)
    raw = np.hstack([scales.view(np.uint8), np.packbits(code_bits, axis=1, bitorder="little")])
    codes, fields = Field(1, lambda i: bits(2, width * i, width), kind), {"d": half(0, block)}
    format = Quantised("mine", block, raw.shape[1], codes, fields, lambda f: f.d, zero=zero, listed=False)
    return Weight.from_blocks(raw, format, (N, K)), (steps * wide(scales)).reshape(N, K)


@pytest.mark.parametrize("width", range(1, 9))
def test_every_width_packs_and_multiplies(kind_of_device, width):
    weight, values = random_weight(width, "signed" if width % 2 else "unsigned", (32, 16, 128)[width % 3])
    np.testing.assert_array_equal(weight.dequantize(), values)
    np.testing.assert_array_equal(ops.get_rows(weight, np.arange(N), device=kind_of_device), values)
    for route, tokens in zip(MATMUL_ROUTES, (1, 3, 20)):
        x = normal(tokens, K)
        assert_close(ops.matmul(x, weight, device=kind_of_device, route=route), wide(x) @ values.T, COARSE)
