import numpy as np
import pytest
from oracle import rms_norm

import treadle
from treadle import ops
from treadle.graph import elementwise
from treadle.runtime import recall
from treadle.runtime.cpu import Cpu

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def traces(monkeypatch, tmp_path, loaded):
    """Runs an op on a device that has loaded nothing, as a new process would, and counts the kernels it traces."""
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))

    def run(op, expected):
        loaded.clear()
        with recall.recalling():
            np.testing.assert_allclose(treadle.compile(op)(X, device=Cpu()), expected, rtol=1e-5)
        return len(loaded)

    return run


def test_own_kernels_are_traced_again_only_when_the_sources_or_the_cache_change(traces, monkeypatch, tmp_path):
    expected = rms_norm(X)
    first = traces(ops.rms_norm, expected)
    assert first > 0
    assert traces(ops.rms_norm, expected) == 0
    assert traces(lambda x: ops.rms_norm(x, eps=9.0), rms_norm(X, eps=9)) == 1
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:40])
    assert traces(ops.rms_norm, expected) == first
    monkeypatch.setattr(recall, "_SOURCES", "edited")
    assert traces(ops.rms_norm, expected) == first


def test_a_users_motif_is_always_traced(traces):
    settings = {"gain": 2.0}
    scaled = treadle.motif(lambda x: x * settings["gain"])
    traces(lambda x: scaled(x), 2 * X)
    settings["gain"] = 3.0
    assert traces(lambda x: scaled(x), 3 * X) == 1


def test_a_folder_whose_name_starts_like_the_packages_is_a_users(traces):
    names = {"__name__": "extras"}
    exec(compile("def scaled(x): return x * gain", f"{treadle.__path__[0]}_extras/scaled.py", "exec"), names)
    for names["gain"] in (2.0, 3.0):
        assert traces(lambda x: treadle.motif(names["scaled"])(x), names["gain"] * X) > 0


def test_a_users_kind_of_tuple_is_always_traced(traces):
    class Gain(tuple):
        __name__ = "gain"

        def __call__(self, x):
            return x * gain

    for gain in (2.0, 3.0):
        assert traces(lambda x: elementwise(Gain(), x), gain * X) > 0


def test_own_functions_on_one_line_are_told_apart(traces):
    doubled, tripled = eval(compile("lambda x: x * 2, lambda x: x * 3", recall.__file__, "eval"))
    traces(lambda x: elementwise(doubled, x), 2 * X)
    assert traces(lambda x: elementwise(tripled, x), 3 * X) == 1
