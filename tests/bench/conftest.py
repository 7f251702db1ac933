from pathlib import Path

import pytest

from treadle.bench import peers
from treadle.runtime import timing


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "SPIN_SECONDS", 0)
    monkeypatch.setattr(peers, "MOST_COPIES", 2)


@pytest.fixture
def model_file(tmp_path):
    import random_gguf

    return random_gguf.ensure("tiny", "Q4_K_M", tmp_path)
