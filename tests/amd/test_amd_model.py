"""A tiny Llama on simulated AMD chips."""

import numpy as np
import pytest
import tiny

import treadle

TOKENS = list(range(3, 300, 8))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.write_folder(tiny.make_model("llama"), tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("chip", ["gfx942", "gfx1151", "gfx1201"])
@pytest.mark.parametrize(("format", "tolerance"), [("f16", 2e-3), ("q4_0", 1e-2)])
def test_a_tiny_llama_gives_the_cpus_logits(llama, chip, format, tolerance):
    expected = treadle.load_model(llama, "cpu", format, precision="exact").logits(TOKENS)
    found = treadle.load_model(llama, f"sim:{chip}", format).logits(TOKENS)
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)
