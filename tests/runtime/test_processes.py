"""The kernel cache and the thread pool, among processes, forks and threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from oracle import assert_close, normal, wide

import treadle
from treadle import ops

USER = """
import numpy as np, treadle

def helper(x):
    return x + AMOUNT

@treadle.motif
def shifted(x):
    return helper(x)

run = treadle.op(shifted)
print(run(np.zeros(1 << 20, np.float32)).mean(), flush=True)
"""

FORKING = """
import os
if (child := os.fork()) == 0:
    ones = np.ones(1 << 20, np.float32)
    print(run(ones).mean(), treadle.ops.rms_norm(ones[:4], eps=0.0)[0], flush=True)
    os._exit(0)
raise SystemExit(os.waitpid(child, 0)[1])
"""


@pytest.fixture
def start(tmp_path):
    def start(amount, more="", **environment):
        environment = os.environ | {"TREADLE_CACHE": str(tmp_path / "cache"), "TREADLE_THREADS": "2"} | environment
        command = [sys.executable, "-W", "ignore", "-c", USER.replace("AMOUNT", str(amount)) + more]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return start


def output(process):
    try:
        return process.communicate(timeout=120)[0].split()
    finally:
        process.kill()


def test_editing_a_helper_recompiles_and_nothing_else_does(start, tmp_path):
    def entries():
        return {(entry.name, entry.stat().st_ino) for entry in (tmp_path / "cache").iterdir()}

    assert output(start(1)) == ["1.0"]
    before = entries()
    assert output(start(1)) == ["1.0"] and entries() == before
    assert output(start(2)) == ["2.0"] and len(entries() - before) == 1


def test_a_shared_and_damaged_cache(start, tmp_path):
    killed, *others = (start(1) for _ in range(8))
    assert output(others.pop()) == ["1.0"]
    killed.kill()
    killed.communicate()
    entries = list((tmp_path / "cache").glob("?" * 40))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    assert [output(process) for process in others] == [["1.0"]] * 6
    assert output(start(1)) == ["1.0"]


def test_a_cache_that_cannot_be_written_only_costs_time(start, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert output(start(1)) == ["1.0"]


def test_a_fork_after_the_threads_have_started(start):
    assert output(start(1, FORKING)) == ["1.0", "2.0", "1.0"]


def test_a_wrong_thread_count_is_named(start):
    assert "TREADLE_THREADS must be a positive whole number" in " ".join(output(start(1, TREADLE_THREADS="many")))


def test_threads_share_ops_weights_and_scratch(kind_of_device):
    w, calls = treadle.quantize(normal(40, 256, seed=5), "f32"), 8 if kind_of_device.startswith("sim") else 300
    inputs = [normal(17 + seed % 15, 256, seed=seed) for seed in range(calls)]
    with ThreadPoolExecutor(4) as threads:
        for x, found in zip(inputs, threads.map(lambda x: ops.matmul(x, w, device=kind_of_device), inputs)):
            assert_close(found, wide(x) @ wide(w).T)
