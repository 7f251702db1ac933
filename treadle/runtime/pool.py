"""The CPU's thread pool. Its scheduling is written in the kernel language, so a whole program is one native call.

Each worker owns a contiguous run of a launch's blocks, which keeps its memory streams long, and takes from the
others' runs when its own is done. A launch ends when its *blocks* are done, so a worker that is asleep or
descheduled holds nobody up. While a worker waits, it lets the next launch prefetch. Idle workers spin briefly, then
return to Python and sleep.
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
    Variable,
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
    smaller,
    target,
    variable,
    when,
    zeros,
)

#: Places in the control block, in words. Those that workers write have 128 bytes to themselves.
_LINE = 16
_GATE, _JOB, _WORKERS = 0, 1, _LINE
#: Each worker's: a launch's stamp plus how much of its share is taken, and the blocks of the job that it has run.
#: Many cores adding to one count would queue for its line.
_CLAIM, _FINISHED = 0, _LINE
#: The gate holds the job's number, whether it is open, and how many workers are inside.
_OPEN, _NUMBER = 1 << 31, 1 << 32
_IDLE_SPINS, _SPINS_BEFORE_YIELD, _EARLY_TURNS = 4000, 2000, 24

NativeKernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)


@contextmanager
def _spinning() -> Iterator[Value]:
    """Repeats its body with a pause, and after a while lets other threads run. It yields the count of turns."""
    turns = variable(zeros(i64))
    with repeat():
        yield turns
        turns += 1
        with when(turns > _SPINS_BEFORE_YIELD):
            call(parameter("yield"))
        if target().has("pause"):
            run("pause")


class _Launch:
    """A job is a count, then a function, its arguments and its number of blocks for each launch."""

    def __init__(self, job: Pointer, number: Value) -> None:
        self.number = number
        self.function, self.arguments, self.blocks = (job + 1 + 3 * number).aligned(8).load(3)

    def run(self, block: Value, visit: Index) -> None:
        call(self.function, self.arguments, block, parameter("scratch"), visit)

    def share(self, owner: Value) -> tuple[Value, Value]:
        """A worker's first block, and the block after its last."""
        workers = parameter("workers")
        return (self.blocks * owner + workers - 1) // workers, (self.blocks * (owner + 1) + workers - 1) // workers


def _own(control: Pointer, worker: Value) -> Pointer:
    return control + _WORKERS + 2 * _LINE * worker


def _take(launch: _Launch, control: Pointer, owner: Value, finished: Variable, before: Value) -> None:
    """Runs whatever blocks are left of a worker's share."""
    (first, end), stamp, claim = launch.share(owner), launch.number * _NUMBER, _own(control, owner) + _CLAIM
    known = finished.get()
    with when(first < end), repeat():
        seen = claim.load()
        ticket = larger(seen, stamp)
        leave(first + ticket - stamp >= end)
        with when(claim.compare_and_swap(seen, ticket + 1) == seen):
            launch.run(first + ticket - stamp, select(finished == before, 1, 0))
            finished += 1
    with when(finished > known):
        _own(control, parameter("worker"))[_FINISHED] = finished.get()


def _work(control: Pointer) -> None:
    me, workers, job = parameter("worker"), parameter("workers"), pointer_at(control[_JOB], i64)
    goal, finished = variable(zeros(i64)), variable(zeros(i64))
    for number in loop(job[0]):
        launch, successor, before = _Launch(job, number), _Launch(job, smaller(number + 1, job[0] - 1)), finished.get()
        first, end = successor.share(me)
        goal += launch.blocks
        with _spinning() as turns:
            with when(turns < workers):
                _take(launch, control, (me + turns) % workers, finished, before)
            with when((turns < _EARLY_TURNS) & (first < end) & (successor.number > number)):
                successor.run(first, -1 - turns)
            total = variable(zeros(i64))
            for worker in loop(workers):
                total += _own(control, worker)[_FINISHED]
            leave(total >= goal)


def lead() -> None:
    """The caller's part: opens a job, works on it, and returns when every worker has left it."""
    control, job = pointer("control", i64).synchronised(), pointer("job", i64)
    with when(parameter("workers") == 1):
        for number in loop(job[0]):
            launch = _Launch(job, number)
            for block in loop(launch.blocks):
                launch.run(block, select(block == 0, 1, 0))
    with otherwise():
        control[_JOB] = job.address.view(i64)
        for worker in loop(parameter("workers")):
            _own(control, worker)[_CLAIM] = _own(control, worker)[_FINISHED] = 0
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
        self._control = allocate(8 * (_WORKERS + 2 * _LINE * workers))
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
