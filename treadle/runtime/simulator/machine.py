"""One block's view of the chip: its loads, stores and atomics, and the `Machine` that records with effects call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.lang.ir import Access, BoxMap
from treadle.runtime.simulator.boxes import read_box
from treadle.runtime.simulator.faults import Violation
from treadle.runtime.simulator.global_memory import GlobalMemory
from treadle.runtime.simulator.in_flight import InFlight
from treadle.runtime.simulator.masks import Mask, bits_of
from treadle.runtime.simulator.ordering import NEVER
from treadle.runtime.simulator.shared_memory import SharedMemory, Touch
from treadle.runtime.simulator.storage import Region

_NO_CLOCK = np.zeros(0, np.int32)
SIGNAL_BYTES, _PIECE = 8, 16


class Site(NamedTuple):
    """A statement with effects: its number, and the shared memory that it may touch (None for a global access)."""

    number: int
    region: Region | None


@dataclass(eq=False)
class Signal:
    """An mbarrier. A phase ends when all its arrivals and all the bytes that they announced have come."""

    arrivals: int
    missing_arrivals: int
    #: The actor of the copies that complete on it.
    actor: int
    #: What the arrivals so far had done, and what they had when the last phase ended.
    gathered: np.ndarray
    released: np.ndarray
    missing_bytes: int = 0
    phase: int = 0


def _by_value(values: np.ndarray, *columns: np.ndarray) -> Iterator[tuple]:
    """Each different value, with the rows of `columns` that have it."""
    different = dict.fromkeys(values.tolist())
    for value in different:
        rows = slice(None) if len(different) == 1 else values == value
        yield value, *(column[rows] for column in columns)


class BlockMachine:
    #: The threads that run now, and the statement that they are at.
    mask: Mask
    site: Site

    def __init__(self, memory: GlobalMemory, shared: SharedMemory, cluster: int) -> None:
        self.memory, self.shared, self.ordering, self.cluster = memory, shared, shared.ordering, cluster
        #: The threads that have yet to wait for the launch before, and those whose signal was not ready.
        self.early = self.waiting = 0
        #: Counts what could end another thread's wait.
        self.changes = 0
        self._signals: dict[int, Signal] = {}
        self._flags: dict[int, np.ndarray] = {}
        self._copies, self._reads = InFlight(self.ordering.size), InFlight(self.ordering.nobody)

    @property
    def waves(self) -> np.ndarray:
        """Those that run now, by their numbers in their own blocks."""
        return self.mask.waves % (self.ordering.waves // self.cluster)

    def in_block(self, address: np.ndarray, block: np.ndarray) -> np.ndarray:
        if np.any(block >= self.cluster):
            raise Violation(f"out of bounds: a thread names block {block.max()} of a cluster of {self.cluster}")
        return address % self.shared.pitch + block.astype(np.int64) * self.shared.pitch

    def check_whole_waves(self, what: object) -> None:
        mask, wave = self.mask, self.ordering.wave
        if not mask.whole_waves:
            lanes = np.bincount(mask.threads // wave)
            first = np.flatnonzero(lanes % wave)[0]
            raise Violation(f"divergence: only {lanes[first]} of the {wave} lanes of wave {first} reach {what}")

    def _check_not_early(self) -> None:
        if early := self.early & self.mask.bits:
            thread = (early & -early).bit_length() - 1
            raise Violation(
                f"too early: thread {thread} touches global memory that is not constant before await_predecessor()"
            )

    def _touch(self, offsets: np.ndarray, size: int, alignment: int, threads: np.ndarray | None = None) -> Touch:
        threads = self.mask.threads if threads is None else threads
        return self.shared.touch(offsets, threads, size, alignment, self.site.region or (0, 0), self.site.number)

    def load(self, address: np.ndarray, size: int, access: Access) -> np.ndarray:
        """Takes and returns a value, which is bytes."""
        mask = self.mask
        if self.site.region is None:
            if access.sharing not in ("constant", "hint"):
                self._check_not_early()
            addresses = (address if len(address) == 1 else mask.take(address))[:, 0]
            return mask.spread(self.memory.load(addresses, mask.threads, size, access.alignment))
        offsets = mask.take(address)[:, 0]
        touch = self._touch(offsets, size, access.alignment)
        if access.sharing == "shared":
            self._acquire(offsets)
            self.shared.watch(touch)
        else:
            self.shared.read(touch)
        return mask.spread(self.shared.data.gather(offsets[: len(address)], size, access.alignment))

    def store(self, address: np.ndarray, value: np.ndarray, access: Access) -> None:
        addresses, data = self.mask.take(address)[:, 0], np.ascontiguousarray(self.mask.take(value)).view(np.uint8)
        self.changes += 1
        if self.site.region is None:
            self._check_not_early()
            self.memory.store(addresses, self.mask.threads, data, access.alignment)
            return
        touch = self._touch(addresses, data.shape[1], access.alignment)
        if access.sharing == "shared" and not self.shared.is_unwritten(touch):
            self.shared.update(touch)
            self.shared.data.scatter(addresses, data, access.alignment)
        else:
            self.shared.write(touch, addresses, data, access.alignment)
        if access.sharing == "shared":
            self._release(addresses)

    def atomic(self, kind: str, address: np.ndarray, value: np.ndarray, *expected: np.ndarray) -> np.ndarray:
        """The threads take their turns in the order of their indices."""
        mask, size = self.mask, value.itemsize
        addresses, values, *compared = (mask.take(operand)[:, 0] for operand in (address, value, *expected))
        if self.site.region is None:
            self._check_not_early()
            before = self.memory.load(addresses, mask.threads, size, size)
        else:
            touch = self._touch(addresses, size, size)
            self._acquire(addresses)
            self.shared.update(touch)
            self._release(addresses)
            before = self.shared.data.gather(addresses, size, size)
        places, found = addresses.tolist(), before.view(value.dtype)[:, 0].copy()
        held = dict(zip(places, found))
        for turn, place in enumerate(places):
            found[turn] = old = held[place]
            if kind != "compare" or old == compared[0][turn]:
                held[place] = old + values[turn] if kind == "add" else values[turn]
        after = np.array([[held[place]] for place in places], value.dtype).view(np.uint8)
        self.changes += not np.array_equal(before, after)
        if self.site.region is None:
            self.memory.store(addresses, mask.threads, after, size)
        else:
            self.shared.data.scatter(addresses, after, size)
        return mask.spread(found[:, None])

    def _acquire(self, offsets: np.ndarray) -> None:
        for offset, threads in _by_value(offsets, self.mask.threads):
            if offset in self._flags:
                self.ordering.acquire(threads, self._flags[offset])

    def _release(self, offsets: np.ndarray) -> None:
        for offset, threads in _by_value(offsets, self.mask.threads):
            self._flags[offset] = self.ordering.release(threads, self._flags.get(offset, _NO_CLOCK))

    def read(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Whole waves read, until `await_reads`. The first axis has an entry for each of them, or one for all."""
        shared, waves, size = self.shared, self.mask.waves, dtype.itemsize
        ranks = waves // (self.ordering.waves // self.cluster)
        #: The waves that read alike, and which of those groups each wave is in.
        _, leaders, groups = np.unique(ranks if len(addresses) == 1 else waves, return_index=True, return_inverse=True)
        rows = addresses.reshape(len(addresses), -1)
        rows = rows % shared.pitch + ranks[leaders, None] * shared.pitch if self.cluster > 1 else rows
        for group, offsets in enumerate(rows):
            readers = waves[groups == group]
            first = np.broadcast_to(readers[0] * self.ordering.wave, offsets.shape)
            cells = np.flatnonzero(np.bincount(self._touch(offsets, size, size, first).cells))
            actors = (readers + self.ordering.size).repeat(len(cells))
            touch = Touch(np.tile(cells, len(readers)), actors, self.site.number)
            shared.begin_read(touch)
            self._reads.add(touch)
        found = shared.data.gather(rows.ravel(), size, size).view(dtype).reshape(len(rows), *addresses.shape[1:])
        return found if len(found) == 1 else found[groups]

    def read_now(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """Each thread's `size` bytes of shared memory."""
        self.shared.read(self._touch(addresses.ravel(), size, size))
        return self.shared.data.gather(addresses.ravel(), size, size).reshape(*addresses.shape[:-1], size)

    def commit_reads(self) -> None:
        self._reads.commit(self.mask.waves + self.ordering.size)

    def await_reads(self, pending: int) -> None:
        for touch in self._reads.finish(self.mask.waves + self.ordering.size, pending):
            self.shared.end_read(touch)
        self.ordering.wave_barrier(self.mask)  # The wait is the whole wave's, so any lane may then speak for it.

    def _write(self, destination: np.ndarray, data: np.ndarray, threads: np.ndarray) -> Touch:
        """The bytes move at once, and the caller says when they may be seen."""
        touch = self._touch(destination, data.shape[1], data.shape[1], threads)
        self.shared.write(touch, destination, data, data.shape[1])
        return touch

    def copy_async(self, destination: np.ndarray, source: np.ndarray) -> None:
        threads = self.mask.threads
        touch = self._write(destination[:, 0], self.memory.load(source[:, 0], threads, _PIECE, _PIECE), threads)
        self.shared.stamp(touch.cells, self.ordering.copy_in_flight, NEVER)
        self._copies.add(touch)

    def commit_copies(self) -> None:
        self._copies.commit(self.mask.threads)

    def await_copies(self, pending: int) -> None:
        for touch in self._copies.finish(self.mask.threads, pending):
            self.shared.stamp(touch.cells, touch.actors, self.ordering.now)

    def _deliver(self, destination: np.ndarray, data: np.ndarray, threads: np.ndarray, signal: int) -> None:
        """Writes rows of bytes that those who wait for the signal may see."""
        senders = np.unique(threads)
        found, touch = self._signal(signal, senders), self._write(destination, data, threads)
        self.shared.stamp(touch.cells, found.actor, self.ordering.now)
        found.gathered = self.ordering.release(senders, found.gathered)
        found.gathered[found.actor] = self.ordering.tick()
        found.missing_bytes -= data.size
        self._advance(found)

    def copy_bulk(self, destination: np.ndarray, source: np.ndarray, size: np.ndarray, signal: np.ndarray) -> None:
        rows = np.column_stack([self.mask.threads, destination, source, size, signal])
        for thread, to, start, length, offset in rows.tolist():
            if length % _PIECE or not length:
                raise Violation(f"misaligned access: thread {thread} copies {length} bytes, not a multiple of 16")
            steps = np.arange(0, length, _PIECE)
            threads = np.full(len(steps), thread)
            self._deliver(to + steps, self.memory.load(start + steps, threads, _PIECE, _PIECE), threads, offset)

    def copy_box(self, destination: np.ndarray, map: np.ndarray, corner: np.ndarray, signal: np.ndarray) -> None:
        for place, thread in enumerate(self.mask.threads.tolist()):
            if (to := int(destination[place, 0])) % 128:
                raise Violation(f"misaligned access: thread {thread} copies a box to byte {to}, not a multiple of 128")
            data = read_box(self.memory, BoxMap(*map[place].tolist()), corner[place].tolist(), thread)
            places = to + _PIECE * np.arange(len(data))
            self._deliver(places ^ places >> 3 & 0x70, data, np.full(len(data), thread), int(signal[place, 0]))

    def send(self, destination: np.ndarray, values: np.ndarray, signal: np.ndarray) -> None:
        data = np.ascontiguousarray(values).view(np.uint8)
        for offset, *parts in _by_value(signal[:, 0], destination[:, 0], data, self.mask.threads):
            self._deliver(*parts, offset)  # type: ignore[call-arg]

    def publish_signals(self) -> None:
        """Their creation comes before whatever any thread does next."""
        self.shared.stamp(np.array(list(self._signals), np.int64) // self.shared.cell, 0, 0)

    def create_signal(self, signal: np.ndarray, arrivals: np.ndarray) -> None:
        offsets, counts = signal[:, 0], arrivals.astype(np.int64)
        touch = self._touch(offsets, SIGNAL_BYTES, SIGNAL_BYTES)
        self.shared.write(touch, offsets, counts.view(np.uint8), SIGNAL_BYTES)
        for offset, count in zip(offsets.tolist(), counts[:, 0].tolist()):
            self._signals[offset] = Signal(count, count, self.ordering.new_actor(), _NO_CLOCK, _NO_CLOCK)

    def _signal(self, offset: int, threads: np.ndarray) -> Signal:
        if offset not in self._signals:
            raise Violation(f"unwritten memory: thread {threads[0]} uses a signal at byte {offset} that nobody created")
        self.shared.watch(Touch(np.full(len(threads), offset // self.shared.cell), threads, self.site.number))
        return self._signals[offset]

    def _advance(self, signal: Signal) -> None:
        if not signal.missing_arrivals and not signal.missing_bytes:
            signal.phase, signal.missing_arrivals, signal.released = signal.phase + 1, signal.arrivals, signal.gathered
            self.changes += 1
            self.waiting = 0

    def arrive(self, signal: np.ndarray, expected_bytes: np.ndarray | None = None) -> None:
        announced = np.zeros_like(signal) if expected_bytes is None else expected_bytes
        for offset, threads, sizes in _by_value(signal[:, 0], self.mask.threads, announced):
            found = self._signal(offset, threads)
            if len(threads) > found.missing_arrivals:
                raise Violation(
                    f"race: {len(threads)} threads arrive at a signal whose phase lacks {found.missing_arrivals}"
                )
            found.gathered = self.ordering.release(threads, found.gathered)
            found.missing_arrivals -= len(threads)
            found.missing_bytes += int(sizes.sum())
            self._advance(found)

    def await_signal(self, signal: np.ndarray, parity: np.ndarray) -> None:
        for key, threads in _by_value(2 * signal[:, 0] + (parity[:, 0] & 1), self.mask.threads):
            found = self._signal(key // 2, threads)
            if found.phase % 2 != key % 2:
                self.ordering.acquire(threads, found.released)
            else:
                self.waiting |= bits_of(np.bincount(threads))
