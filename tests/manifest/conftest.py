import pytest

SOURCE = """
import treadle
from treadle import ops
from treadle.lang import tanh


@treadle.motif
def softcap(x, cap):
    return cap * tanh(x / cap)


@treadle.op
def capped_logits(x, gain, weight, cap=2.0):
    return softcap(ops.matmul(ops.rms_norm(x, gain), weight), cap)
"""

MANIFEST = """version = 1

[ops.capped_logits]
source = "mes opérations.py"
arguments.x = { shape = ["m", "k"] }
arguments.gain = { shape = ["k"], kind = "gain" }
arguments.weight = { shape = ["n", "k"], kind = "weight" }
formats = ["Q4_0", "f16"]
variants.wide = { cap = 30.0 }
build = [{ sizes = { n = 48, k = 64 }, formats = ["Q4_0"] }]
"""


@pytest.fixture
def manifest(tmp_path):
    """A user's manifest, in a folder whose name has a space and an accent."""
    folder = tmp_path / "données 1"
    folder.mkdir()
    (folder / "mes opérations.py").write_text(SOURCE)
    (folder / "manifest.toml").write_text(MANIFEST, encoding="utf-8")
    return folder / "manifest.toml"
