"""Preparing rows in parallel processes, and then timing them one at a time."""

from __future__ import annotations

import multiprocessing
import os
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import random_gguf
from overheads import CallOverhead
from table import OpCall, failure

from treadle.bench.calls import CallBench
from treadle.bench.limits import measure_limits, prepare_limits
from treadle.bench.llama_cpp import LlamaCpp
from treadle.bench.models import ModelBench, Task
from treadle.bench.report import Row
from treadle.models import load_model
from treadle.runtime import open_device

LIMITS = "limits"
_load = cache(load_model)


@dataclass(frozen=True)
class ModelTask:
    model: str
    recipe: str
    task: Task


@dataclass(frozen=True)
class Setting:
    device: str
    models: Path
    llama_cpp: Path | None
    #: The seconds after which a silent process is taken to hang.
    patience: float


def _prepared(work: object, setting: Setting) -> Any:
    """What measures the work."""
    device = open_device(setting.device)
    if isinstance(work, OpCall):
        return CallBench(work.call(), device, work.with_peers).measure
    if isinstance(work, ModelTask):
        path = random_gguf.ensure(work.model, work.recipe, setting.models)
        peers = {"llama.cpp": LlamaCpp(setting.llama_cpp, path, device)} if setting.llama_cpp else {}
        return ModelBench(_load(path, setting.device, cache="f16"), work.task, peers).measure
    if work == LIMITS:
        prepare_limits(device)
        return lambda: measure_limits(device)
    return CallOverhead(device).measure


def _serve(pipe: Connection, works: Sequence[object], setting: Setting) -> None:
    """Prepares everything, says so, and then measures each work in order when asked."""

    def attempt(action: Any, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            traceback.print_exc(limit=-3)
            return failure(error)

    def is_sound() -> bool:
        """After a kernel's fault, a GPU refuses all further work from the process."""
        return attempt(open_device(setting.device).synchronize) is None

    ready = []
    for work in works:
        ready.append(attempt(_prepared, work, setting))
        if isinstance(ready[-1], Row) and not is_sound():
            pipe.send((len(ready) - 1, ready[-1]))
            return
    pipe.send(None)
    for measure in ready:
        pipe.recv()
        pipe.send((measure if isinstance(measure, Row) else attempt(measure), is_sound()))
    pipe.recv()  # Freeing memory now would disturb whoever is timed next.


class Worker:
    """A process that holds some works. If one breaks it, a new process takes the rest."""

    def __init__(self, works: Sequence[object], setting: Setting) -> None:
        self.works, self.setting = dict(enumerate(works)), setting
        self.failed: dict[int, Row] = {}
        self.done = 0
        self._start()

    def _start(self) -> None:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each process computes references.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, list(self.works.values()), self.setting), daemon=True
        )
        self.process.start()
        theirs.close()
        self.is_ready = False

    def _receive(self) -> Any:
        if not self.pipe.poll(self.setting.patience):
            raise TimeoutError(f"no answer in {self.setting.patience:g} s")
        return self.pipe.recv()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def wait(self) -> None:
        """Until all that can be prepared has been."""
        while self.works and not self.is_ready:
            if not self.process.is_alive() and self.pipe.closed:
                self._start()
            try:
                broken = self._receive()
            except (EOFError, OSError) as error:
                self.failed |= {index: failure(self._named(error)) for index in self.works}
                self.works = {}
                self._discard()
                return
            if broken is None:
                self.is_ready = True
            else:
                index = list(self.works)[broken[0]]
                self.failed[index] = broken[1]
                del self.works[index]
                self._discard()

    def _named(self, error: BaseException) -> BaseException:
        return error if isinstance(error, TimeoutError) else ChildProcessError("its process died")

    def _discard(self) -> None:
        self.stop()
        self.pipe.close()
        self.is_ready = False

    def measure_next(self) -> Any:
        self.wait()
        index, self.done = self.done, self.done + 1
        if index in self.failed:
            return self.failed[index]
        del self.works[index]
        try:
            self.pipe.send(None)
            result, sound = self._receive()
        except (EOFError, OSError) as error:
            result, sound = failure(self._named(error)), False
        if not sound:
            self._discard()
        return result
