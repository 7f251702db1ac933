"""What Treadle costs besides its kernels. Start-up is measured in new processes."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from treadle import Array, ops
from treadle.bench.report import MICROSECONDS, Row
from treadle.runtime import Device
from treadle.runtime.timing import wall_seconds
from treadle.suite.judge import WrongResult

_CALLS, _RUNS, _TOKENS = 500, 3, 128

_IMPORT = """
import json, os, sys, time
start = time.perf_counter()
import treadle
seconds = time.perf_counter() - start
print(json.dumps([seconds, len(os.listdir("/proc/self/task")), "cuda" in sys.modules or "rocm" in sys.modules]))
"""
_FIRST_TOKEN = """
import json, sys, time, treadle
text = next(treadle.load_model(sys.argv[1], "cpu").stream_text("What is the capital of France?"))
print(json.dumps([time.time(), text]))
"""
# getrusage would count the parent's memory from before the exec.
_MEMORY = f"""
import json, pathlib, re, sys, treadle
model = treadle.load_model(sys.argv[1], "cpu", cache="f16")
list(model.stream(list(range({_TOKENS // 2})), {_TOKENS // 2}, ignore_eos=True))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
print(json.dumps([peak, 4 * {_TOKENS} * model.config.layers * model.config.kv_heads * model.config.head_dim]))
"""
_COMPILES = """
import json
from treadle.manifest import read_manifest
from treadle.manifest.building import plan_all, tuned_target
from treadle.runtime import trace_schedule
from treadle.runtime.timing import wall_seconds
from treadle.targets import Module
chip = tuned_target("host")
schedules = plan_all(read_manifest().matching(None), chip).schedules
sample = schedules[:: max(len(schedules) // 25, 1)]
print(json.dumps([wall_seconds(lambda: Module.of(trace_schedule(each, chip), chip).binary()) for each in sample]))
"""
_COMMAND = "from treadle.cli import main; main()"
_CK_CANDIDATES = 16
_CK_SWEEP = {
    "tile_config": {
        "tile_m": {"values": [64, 128]},
        "tile_n": {"values": [64]},
        "tile_k": {"values": [64]},
        "warp_m": {"values": [2]},
        "warp_n": {"values": [2]},
        "warp_k": {"values": [1]},
        "warp_tile_m": {"values": [32]},
        "warp_tile_n": {"values": [32]},
        "warp_tile_k": {"values": [16]},
    },
    "trait_config": {"pipeline": {"values": ["compv4"]}, "persistent": {"values": [False]}},
    "multi_abd_config": {"num_a_tensors": [2, 3], "num_b_tensors": 2, "num_d_tensors": [1, 2]},
}


def _printed(script: str, *arguments: object, cold: bool = False) -> str:
    """The script's last line."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | ({"TREADLE_CACHE": empty} if cold else {})
        command = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError((done.stderr or done.stdout).strip()[-300:])
    return done.stdout.splitlines()[-1]


def _python(script: str, *arguments: object, cold: bool = False) -> Any:
    return json.loads(_printed(script, *arguments, cold=cold))


def import_time() -> Row:
    seconds, threads, driver = min(_python(_IMPORT) for _ in range(_RUNS))
    if threads > 1 or driver:
        raise WrongResult("importing started a thread or a driver")
    return Row("", seconds, "s")


def compile_time() -> Row:
    seconds = _python(_COMPILES, cold=True)
    return Row(
        "", statistics.median(seconds), "s", notes=[f"of {len(seconds)} shipped kernels; slowest {max(seconds):.2f}"]
    )


def sweep_build() -> Row:
    """The whole command, with two workers and an empty kernel cache."""
    with tempfile.TemporaryDirectory() as folder:
        (sweep := Path(folder, "ck.json")).write_text(json.dumps(_CK_SWEEP))
        line = ["tune", "gemm_multi_abd", "--target", "gfx942", "--build-only", "--jobs", 2]
        start = time.perf_counter()
        summary = _printed(_COMMAND, *line, "--sweep", sweep, "--out", sweep.with_suffix(".toml"), cold=True)
        seconds = time.perf_counter() - start
    if summary != f"{_CK_CANDIDATES} built":
        raise WrongResult(f"the sweep has {_CK_CANDIDATES} candidates, but it ended with {summary!r}")
    return Row("", seconds, "s", notes=[summary])


def first_token(model: Path, cold: bool) -> Row:
    def once() -> tuple[float, str]:
        start = time.time()
        end, text = _python(_FIRST_TOKEN, model, cold=cold)
        return end - start, text

    seconds, text = min(once() for _ in range(1 if cold else _RUNS + 1))
    return Row("", seconds, "s", notes=[f"it was {text!r}"])


def peak_memory(model: Path) -> Row:
    peak, cache = _python(_MEMORY, model)
    return Row("", peak / 1e6, "MB", bar=(1.15 * model.stat().st_size + cache) / 1e6 + 300)


class CallOverhead:
    """A warm call on a tiny input. On a GPU, the time of the bound call's launch is taken off."""

    def __init__(self, device: Device) -> None:
        values, self.device = np.random.default_rng(0).standard_normal((1, 64), np.float32), device
        x: Any = values if device.is_host else Array.of(values, device)
        out = {} if device.is_host else {"out": Array.empty(values.shape, "f32", device)}
        self.works = [lambda: ops.rms_norm(x, **out)] + ([] if device.is_host else [ops.rms_norm.bind(x, **out)])
        np.testing.assert_allclose(self.works[0](), values / np.sqrt((values**2).mean() + 1e-6), rtol=1e-5)

    def _seconds(self, work: Any) -> float:
        self.device.synchronize()
        return wall_seconds(lambda: all(work() is not None for _ in range(_CALLS))) / _CALLS

    def measure(self) -> Row:
        whole, *launch = np.min([[self._seconds(work) for work in self.works] for _ in range(5)], 0) * 1e6
        return Row("", float(whole - sum(launch)), MICROSECONDS, notes=[f"the launch takes {us:.1f}" for us in launch])
