"""Running trials in other processes, on this machine or on a Dask cluster."""

from __future__ import annotations

import fcntl
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import IO

from treadle.errors import DeviceError, InputError
from treadle.suite.process import call_forked
from treadle.targets import store
from treadle.tuning.trial import Outcome, Trial, attempt

#: Runs the trials, and gives each one's outcome as soon as there is one.
Runner = Callable[[Sequence[Trial]], Iterator[Outcome]]
_SERVE = "from treadle.tuning.workers import serve; serve()"


def _lock_file() -> IO[bytes]:
    """If the cache cannot be written, this file serves: every worker can open it, and a lock changes no file."""
    try:
        store.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        return open(store.folder() / "timing.lock", "wb")
    except OSError:
        return open(__file__, "rb")


def _isolated(trial: Trial) -> Outcome:
    with _lock_file() as lock:
        # A timing has the machine to itself, whichever worker or sweep it belongs to.
        fcntl.flock(lock, fcntl.LOCK_EX if trial.measures else fcntl.LOCK_SH)
        ending = call_forked(partial(attempt, trial), trial.timeout)
    said = [*ending.fault.splitlines()[:1], *ending.output.strip().splitlines()[-1:]]
    return ending.result or Outcome(trial.candidate.name, "failed", detail=": ".join(said))


def serve() -> None:
    """It opens no device and starts no thread, so it can fork for each trial."""
    for module in ("networkx", "treadle.ops"):
        import_module(module)
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            pickle.dump(_isolated(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


class Worker:
    """A process that takes one trial at a time."""

    def __init__(self) -> None:
        environment, pipe = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, subprocess.PIPE
        self.process = subprocess.Popen([sys.executable, "-P", "-c", _SERVE], 0, None, pipe, pipe, env=environment)

    def run(self, trial: Trial) -> Outcome:
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(trial, self.process.stdin)
            outcome: Outcome = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            raise DeviceError("a tuning worker was ended from outside; run the same command to resume") from None
        return outcome

    def close(self) -> None:
        with self.process:
            self.process.kill()


def run_alone(trial: Trial) -> Outcome:
    with closing(Worker()) as worker:
        return worker.run(trial)


@contextmanager
def local_runner(jobs: int) -> Iterator[Runner]:
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def run(trial: Trial) -> Outcome:
        worker = idle.get()
        try:
            return worker.run(trial)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(jobs)
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(jobs):
            idle.put(stack.enter_context(closing(Worker())))
        yield lambda trials: (done.result() for done in as_completed([threads.submit(run, t) for t in trials]))


@contextmanager
def cluster_runner(address: str) -> Iterator[Runner]:
    """Dask gives the trials of a worker that dies to another."""
    try:
        distributed = import_module("distributed")
        client = distributed.Client(address, timeout=10)
    except ModuleNotFoundError:
        raise InputError("--scheduler needs Dask: pip install 'treadle[cluster]'") from None
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None

    def run(trials: Sequence[Trial]) -> Iterator[Outcome]:
        names = {client.submit(run_alone, trial, pure=False, retries=2): trial.candidate.name for trial in trials}
        for done in distributed.as_completed(names):
            if done.status == "cancelled":
                raise DeviceError(f"the scheduler at {address} dropped the sweep; run the same command to resume")
            error = done.exception()
            yield Outcome(names[done], "failed", detail=repr(error)) if error else done.result()

    with client:
        yield run
