"""Compiling many modules at once. llvmlite lets one thread into LLVM, so the workers are processes."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from treadle.targets import store
from treadle.targets.compiler import Module

_WORKER = "from treadle.targets.batch import serve; serve()"
#: Starting a worker costs about as much as compiling this much text.
_WORTH_A_WORKER = 150_000


def usable_cores() -> int:
    """The cores that affinity and a cgroup quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (root / files[0]).exists():
            quota, period = " ".join((root / name).read_text() for name in files).split()
            if quota.isdigit():
                cores = min(cores, -(-int(quota) // int(period)))
    return cores


def compile_all(
    modules: Iterable[Module], finished: Callable[[Module], None] = lambda module: None
) -> dict[str, bytes]:
    """The code of each module by its key, from the cache or compiled in parallel."""
    binaries: dict[str, bytes] = {}
    missing: queue.SimpleQueue[Module] = queue.SimpleQueue()
    work = 0
    for key, module in sorted({m.key: m for m in modules}.items(), key=lambda pair: -len(pair[1].text)):
        if (binary := store.fetch(key)) is not None:
            binaries[key] = binary
            finished(module)
        else:
            missing.put(module)
            work += len(module.text)

    def drain(compile_one: Callable[[Module], bytes]) -> None:
        while True:
            try:
                module = missing.get_nowait()
            except queue.Empty:
                return
            binaries[module.key] = compile_one(module)
            finished(module)

    def drain_through_worker() -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER], stdin=pipe, stdout=pipe, env=environment
        ) as worker:

            def ask(module: Module) -> bytes:
                assert worker.stdin and worker.stdout
                pickle.dump(module, worker.stdin)
                worker.stdin.flush()
                return bytes(pickle.load(worker.stdout))

            drain(ask)

    workers = min(usable_cores(), missing.qsize(), work // _WORTH_A_WORKER + 1) - 1 if work else 0
    with ThreadPoolExecutor(max(workers, 1)) as threads:
        helping = [threads.submit(drain_through_worker) for _ in range(workers)]
        drain(Module.binary)
        for helper in helping:
            helper.result()
    return binaries


def serve() -> None:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pickle.dump(pickle.load(sys.stdin.buffer).binary(), sys.stdout.buffer)
            sys.stdout.buffer.flush()
