"""Rings: runs of global memory that arrive in shared memory several steps ahead of their use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from treadle.lang.control import loop, when
from treadle.lang.math import smaller
from treadle.lang.memory import Pointer, lasting_shared, shared
from treadle.lang.threads import barrier, block_threads, lane_index, thread_index, wave_barrier, wave_index
from treadle.lang.tracing import target
from treadle.lang.types import u8, u32, u64
from treadle.lang.value import Index, Value, as_value, run

#: (step, byte offset in its slot) -> where those 16 bytes come from; or, to convert on the way, their values.
Pieces = Callable[[Value, Index], Any]


def ring(source: Callable[[Value], Pointer], steps: Index, size: int, slots: int, *, per_wave: bool = False) -> Ring:
    """A ring of `slots` buffers for the `size` bytes (a multiple of 16) at `source(step)`, for each of `steps`.

    It serves the whole block, or each wave separately, and uses the best copies that the target has.
    Call `start()`, then enter `with ring.take(step) as data` for every step in order.
    """
    chip = target()
    kind: type[Ring] = DirectRing if per_wave else PlainRing
    if chip.has("copy_async"):
        kind = BulkRing if chip.has("copy_bulk") else AsyncRing
    return kind(lambda step, offset: source(step).cast(u8) + offset, as_value(steps), size, slots, per_wave)


def gathering_ring(
    pieces: Pieces, steps: Index, size: int, slots: int, converts: bool = False, for_warpgroups: bool = False
) -> Ring:
    """A block's ring whose steps are put together from pieces of 16 bytes. Say if `warpgroup` will read them."""
    plain = PlainRing if slots > 1 else LateRing
    kind = AsyncRing if target().has("copy_async") and not converts else plain
    made = kind(pieces, as_value(steps), size, slots, False)
    made.publishes = for_warpgroups
    return made


def ring_bytes(size: int, slots: int, copies_ahead: bool, *, waves: int = 0) -> int:
    """The shared memory that `ring` takes, for the block or for each of `waves` waves."""
    if not copies_ahead:
        return 0 if waves else 2 * size + 1024
    return max(waves, 1) * slots * (size + 16) + 1024 + 64


class Ring:
    #: Hopper's copy engine and matrix unit need a fence to see what threads wrote. It is slow.
    publishes = True

    def __init__(self, source: Pieces, steps: Value, size: int, slots: int, per_wave: bool) -> None:
        self.source, self.steps, self.size, self.slots, self.per_wave = source, steps, size, slots, per_wave
        self.team = target().wave if per_wave else block_threads()
        self.member = lane_index() if per_wave else thread_index()
        self.teams = block_threads() // self.team
        self.allocate()

    def allocate(self) -> None:
        self.buffers = self._own(shared(u8, self.teams * self.slots * self.size, 1024), self.slots * self.size)

    def _own(self, memory: Pointer, each: int) -> Pointer:
        return memory + wave_index() * each if self.per_wave else memory

    def start(self, first: int = 0, end: int | None = None) -> None:
        """Asks for the first steps. The copy engine may be asked for some, from `first` to `end`, at a time."""

    @contextmanager
    def take(self, step: Index) -> Iterator[Pointer]:
        """Waits for a step's bytes, which stay valid inside the `with`."""
        step = as_value(step)
        yield self.acquire(step)
        self.release(step)

    def acquire(self, step: Value) -> Pointer:
        raise NotImplementedError

    def release(self, step: Value) -> None:
        pass

    def slot(self, step: Value) -> Value:
        return step.to(u32) % self.slots

    def buffer(self, step: Value) -> Pointer:
        return self.buffers + self.slot(step) * self.size

    def meet(self) -> None:
        if self.publishes and target().has("publish_to_copy_engine"):
            run("publish_to_copy_engine")
        (wave_barrier if self.per_wave else barrier)()

    def pieces(self) -> Iterator[tuple[Value, Value | bool]]:
        """The 16-byte pieces of a step that this thread copies, each with whether it exists."""
        for start in range(0, self.size, 16 * self.team):
            offset = self.member * 16 + start
            yield offset, start + 16 * self.team <= self.size or offset < self.size


class SignalledRing(Ring):
    """Signals in shared memory say when each slot fills and drains, so that waves need not keep in step."""

    def create_signals(self, fillers: int, drainers: int) -> None:
        count = self.slots * (2 if drainers else 1)
        self.filled = self._own(lasting_shared(u64, self.teams * count), count)
        self.drained = self.filled + self.slots
        with when(self.member == 0):
            for signal in range(count):
                run("create_signal", (self.filled + signal).address, fillers if signal < self.slots else drainers)
        self.meet()

    def wait(self, signals: Pointer, step: Value) -> None:
        run("await_signal", (signals + self.slot(step)).address, step.to(u32) // self.slots & 1)

    def arrive(self, signals: Pointer, step: Value) -> None:
        """One lane speaks for its wave."""
        wave_barrier()
        with when(lane_index() == 0):
            run("arrive", (signals + self.slot(step)).address)

    def acquire(self, step: Value) -> Pointer:
        self.wait(self.filled, step)
        return self.buffer(step)


class BulkRing(SignalledRing):
    """One thread hands whole steps to the copy engine. A wave's own ring is a stream, which the cache need not keep."""

    def allocate(self) -> None:
        super().allocate()
        self.create_signals(1, 0 if self.per_wave else self.team // target().wave)

    def request(self, step: Value) -> None:
        signal = (self.filled + self.slot(step)).address
        run("expect_bytes", signal, self.size)
        run(
            "stream_bulk" if self.per_wave else "copy_bulk",
            self.buffer(step).address,
            self.source(step, 0).address,
            self.size,
            signal,
        )

    def start(self, first: int = 0, end: int | None = None) -> None:
        with when(self.member == 0):
            for step in loop(first, min(self.slots, self.slots if end is None else end)):
                with when(step < self.steps):
                    self.request(step)

    def release(self, step: Value) -> None:
        if self.per_wave:
            wave_barrier()
        else:
            self.arrive(self.drained, step)
            step = step - 1  # Refilling the slot before this one seldom has to wait for a slower wave.
        with when((self.member == 0) & (step >= 0) & (step + self.slots < self.steps)):
            if not self.per_wave:
                self.wait(self.drained, step)
            self.request(step + self.slots)


class AsyncRing(Ring):
    """Every thread copies its pieces asynchronously, one group of copies a step."""

    def allocate(self) -> None:
        self.slots = max(self.slots, 2)
        super().allocate()

    def request(self, step: Value) -> None:
        with when(step < self.steps):
            buffer = self.buffer(step)
            for offset, exists in self.pieces():
                with when(exists):
                    run("copy_async", (buffer + offset).address, self.source(step, offset).address)
        run("commit_copies")

    def start(self, first: int = 0, end: int | None = None) -> None:
        for step in loop(self.slots - 1):
            self.request(step)

    def acquire(self, step: Value) -> Pointer:
        run(target().records["await_copies"](self.slots - 2))
        self.meet()
        self.request(step + self.slots - 1)
        return self.buffer(step)


def _words(found: list[Pointer | Value]) -> list[Value]:
    return [piece.cast(u32).load(4) if isinstance(piece, Pointer) else piece.view(u32) for piece in found]


class LateRing(Ring):
    """One slot, filled when it is needed, for a kernel with no registers to spare for the next step."""

    def acquire(self, step: Value) -> Pointer:
        stride = 16 * self.team
        together = math.gcd(-(-self.size // stride), 4)
        self.meet()
        for first in loop(0, self.size, together * stride):
            offsets = [smaller(first + self.member * 16 + i * stride, self.size - 16) for i in range(together)]
            for offset, piece in zip(offsets, _words([self.source(step, offset) for offset in offsets])):
                (self.buffers + offset).cast(u32).store(piece)
        self.meet()
        return self.buffers


class PlainRing(Ring):
    """Without asynchronous copies: the next step waits in registers while this one is used, in two slots."""

    def allocate(self) -> None:
        self.slots = 2
        super().allocate()

    def fetch(self, step: Value) -> None:
        step = smaller(step, self.steps - 1)
        self.fetched = _words([self.source(step, smaller(offset, self.size - 16)) for offset, _ in self.pieces()])

    def deposit(self, step: Value) -> None:
        # Spare threads store the last piece too. LLVM would sink a whole step's arithmetic below a branch here.
        for (offset, exists), piece in zip(self.pieces(), self.fetched):
            (self.buffer(step) + (offset if exists is True else smaller(offset, self.size - 16))).cast(u32).store(piece)

    def start(self, first: int = 0, end: int | None = None) -> None:
        with when(self.steps > 0):
            self.fetch(as_value(0))
            self.deposit(as_value(0))

    def acquire(self, step: Value) -> Pointer:
        self.meet()
        self.fetch(step + 1)
        return self.buffer(step)

    def release(self, step: Value) -> None:
        self.deposit(step + 1)


class DirectRing(Ring):
    """A wave that cannot copy ahead gains nothing from staging, so it reads global memory itself."""

    def allocate(self) -> None:
        pass

    def acquire(self, step: Value) -> Pointer:
        return self.source(step, 0)
