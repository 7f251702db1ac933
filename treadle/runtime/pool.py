"""The CPU's thread pool. Its scheduling is written in the kernel language, so a whole program is one native call.

Each worker owns a contiguous run of a launch's blocks, which keeps its memory streams long, and takes from the
others' runs when its own is done. A launch ends when its *blocks* are done, so a worker that is asleep or
descheduled holds nobody up. Idle workers spin briefly, then return to Python and sleep.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from treadle.lang import (
    Index,
    Pointer,
    Value,
    call,
    i64,
    larger,
    leave,
    loop,
    otherwise,
    parameter,
    pointer,
    pointer_at,
    repeat,
    run,
    select,
    target,
    variable,
    when,
    zeros,
)

#: Places in the control block, in words. Those that workers write have 128 bytes to themselves.
_LINE = 16
_GATE, _JOB, _DONE, _CLAIMS = 0, 1, _LINE, 2 * _LINE
#: The gate holds the job's number, whether it is open, and how many workers are inside.
_OPEN, _NUMBER = 1 << 31, 1 << 32
_IDLE_SPINS, _SPINS_BEFORE_YIELD = 4000, 2000

NativeKernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)


@contextmanager
def _spinning() -> Iterator[Value]:
    """Repeats its body with a pause, and after a while lets other threads run. It yields the count of turns."""
    turns = variable(0)
    with repeat():
        yield turns
        turns += 1
        with when(turns > _SPINS_BEFORE_YIELD):
            call(parameter("yield"))
        if target().has("pause"):
            run("pause")


def _launches(job: Pointer) -> Iterator[tuple[Value, Value, Callable[[Value, Index], Value]]]:
    """A job is a count, then a function, its arguments and its number of blocks for each launch."""
    for launch in loop(job[0]):
        function, arguments, blocks = (job + 1 + 3 * launch).aligned(8).load(3)
        yield launch, blocks, lambda block, fresh: call(function, arguments, block, parameter("scratch"), fresh)


def _work(control: Pointer) -> None:
    me, workers = parameter("worker"), parameter("workers")
    goal = variable(zeros(i64))
    for launch, blocks, run_block in _launches(pointer_at(control[_JOB], i64)):
        stamp, finished = launch * _NUMBER, variable(zeros(i64))
        goal += blocks
        for distance in loop(workers):
            owner = (me + distance) % workers
            first, end = ((blocks * worker + workers - 1) // workers for worker in (owner, owner + 1))
            claim = control + _CLAIMS + owner * _LINE  # The launch's stamp, plus how many blocks are taken.
            with when(first < end), repeat():
                seen = claim.load()
                ticket = larger(seen, stamp)
                leave(first + ticket - stamp >= end)
                with when(claim.compare_and_swap(seen, ticket + 1) == seen):
                    run_block(first + ticket - stamp, select(finished == 0, 1, 0))
                    finished += 1
        with when(finished > 0):
            (control + _DONE).atomic_add(finished)
        with _spinning():
            leave(control[_DONE] >= goal)


def lead() -> None:
    """The caller's part: opens a job, works on it, and returns when every worker has left it."""
    control, job = pointer("control", i64).synchronised(), parameter("job")
    with when(parameter("workers") == 1):
        for _, blocks, run_block in _launches(pointer_at(job, i64)):
            for block in loop(blocks):
                run_block(block, select(block == 0, 1, 0))
    with otherwise():
        control[_JOB], control[_DONE] = job, 0
        for worker in loop(parameter("workers")):
            control[_CLAIMS + worker * _LINE] = 0
        (control + _GATE).atomic_add(_NUMBER + _OPEN)
        _work(control)
        (control + _GATE).atomic_add(-_OPEN)
        with _spinning():
            leave(control[_GATE] % _NUMBER == 0)


def follow() -> None:
    """A worker's part: joins each job that opens, and returns once none has for a while."""
    control, last = pointer("control", i64).synchronised(), variable(zeros(i64))
    with _spinning() as turns:
        leave(turns > _IDLE_SPINS)
        gate = control[_GATE]
        with when((gate & _OPEN != 0) & (gate // _NUMBER != last)):
            with when((control + _GATE).compare_and_swap(gate, gate + 1) == gate):
                _work(control)
                (control + _GATE).atomic_add(-1)
                last.set(gate // _NUMBER)
                turns -= turns


@dataclass(frozen=True)
class _Part:
    name: str
    threads, residency = 1, 1

    def body(self) -> None:
        {"lead": lead, "follow": follow}[self.name]()


SCHEDULES = (_Part("lead"), _Part("follow"))


class Pool:
    """Runs one job at a time; the caller holds the device's lock."""

    def __init__(
        self,
        workers: int,
        entries: list[tuple[int, tuple[str, ...]]],
        allocate: Callable[[int], np.ndarray],
        scratch: int,
    ) -> None:
        self._workers, self._allocate, self._scratch = workers, allocate, scratch
        self._control = allocate(8 * (_CLAIMS + workers * _LINE))
        self._control[:] = 0
        self._kept: list[np.ndarray] = []
        (address, names), self._follow = entries
        self._lead, self._words = NativeKernel(address), self._arguments(names, 0)
        self._address, self._view = self._words.ctypes.data, self._words.data
        self._job, self._team = names.index("job"), names.index("workers")
        self._wake = threading.Condition()
        self._asleep, self._busy, self._started = 0, False, False

    def _arguments(self, names: tuple[str, ...], worker: int) -> np.ndarray:
        self._kept.append(self._allocate(self._scratch))
        values = {
            "control": self._control.ctypes.data,
            "scratch": self._kept[-1].ctypes.data,
            "yield": ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value,
            "worker": worker,
            "workers": self._workers,
            "job": 0,
        }
        return np.array([values[name] for name in names], np.int64)

    def _serve(self, words: np.ndarray) -> None:
        follow = NativeKernel(self._follow[0])
        while True:
            follow(words.ctypes.data, 0, 0, 0)
            with self._wake:
                self._asleep += 1
                if not self._busy:
                    self._wake.wait()
                self._asleep -= 1

    def _rouse(self) -> None:
        if not self._started:
            self._started = True
            for worker in range(1, self._workers):
                words = self._arguments(self._follow[1], worker)
                threading.Thread(target=self._serve, args=(words,), name=f"treadle-{worker}", daemon=True).start()
        with self._wake:
            self._wake.notify_all()

    def run(self, job: int, parallel: bool) -> None:
        self._view[self._job], self._view[self._team] = job, self._workers if parallel else 1
        self._busy = parallel
        try:
            if parallel and (self._asleep or not self._started):
                self._rouse()
            self._lead(self._address, 0, 0, 0)
        finally:
            self._busy = False
