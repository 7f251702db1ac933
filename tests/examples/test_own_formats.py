from dataclasses import replace

import numpy as np
import pytest
from oracle import wide

import treadle
from treadle import InputError
from treadle.motifs.formats import FORMATS, Field, bits, half
from treadle.motifs.formats.legacy import Q4_0

MANIFEST = """version = 1
[ops.get_rows]
source = "treadle.ops"
arguments.table = { shape = [16, 32], kind = "weight", dtype = "mine" }
arguments.indices = { shape = [1], kind = "indices", below = 16 }
"""


def mine(**changes):
    return replace(Q4_0, **{"name": "mine", "scale": lambda f: f.d, **changes})


@pytest.fixture(autouse=True)
def unregistering():
    yield
    FORMATS.pop("mine", None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "q4_0"}, "q4_0 is a built-in format"),
        ({"name": "Mine"}, "lower-case"),
        ({"block": 48}, "a block has 16, 32"),
        ({"size": 17}, r"codes\[15\] lies in byte 17, outside"),
        ({"codes": Field(1, lambda i: bits(2, 9 * i, 9))}, "1 to 8 bits"),
        ({"codes": Field(1, lambda i: bits(2, 4 * i, 4 - i // 31))}, r"codes\[31\] has 3 bits"),
        ({"fields": {}}, "needs a field"),
        ({"fields": {"d": half(0, 8)}}, "d covers 8 weights"),
        ({"fields": {"d": half(1, 32)}}, r"d\[0\] and codes\[0\] both use bit 0 of byte 2"),
        ({"fields": {"d": Field(32, lambda _: bits(0), "f16")}}, "d is 8 bits of 'f16'"),
        ({"zero": 7.5}, "zero must be one of the codes"),
        ({"zero": 0, "codebook": tuple(range(0, 256, 16))}, "from -128 to 127"),
        ({"codebook": tuple(range(16))}, "and no zero"),
    ],
)
def test_a_description_that_kernels_would_misread_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        mine(**changes)
    assert "mine" not in FORMATS and FORMATS["q4_0"] is Q4_0


def test_a_bundle_refuses_a_format_that_has_changed_under_its_name(cli, tmp_path):
    floats, rows = np.arange(512.0).reshape(16, 32), np.int32([3])
    weight = treadle.quantize(floats, mine())
    (tmp_path / "manifest.toml").write_text(MANIFEST)
    assert cli("build --target host --out", tmp_path / "out", tmp_path / "manifest.toml")[0] == 0
    expected = wide(treadle.Weight.from_blocks(weight.blocks(), "q4_0", floats.shape))
    assert np.array_equal(treadle.load_library(tmp_path / "out").get_rows(weight, rows), expected[rows])
    with pytest.raises(InputError, match="mine has changed since the bundle was built"):
        treadle.load_library(tmp_path / "out").get_rows(treadle.quantize(floats, mine(zero=7)), rows)
