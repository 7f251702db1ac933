"""A block's shared memory, which checks each access against the earlier ones.

It keeps its records by the *cell*: the kernel's narrowest write. Every write covers whole cells, so none is lost.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from treadle.runtime.simulator.faults import Violation, check_alignment
from treadle.runtime.simulator.ordering import NEVER, Ordering
from treadle.runtime.simulator.storage import Bytes, Region, first_outside, pieces
from treadle.runtime.simulator.visits import Visits


class Touch(NamedTuple):
    """The cells that one statement touches, and the actor for each."""

    cells: np.ndarray
    actors: np.ndarray
    site: int

    def part(self, chosen: np.ndarray) -> Touch:
        return Touch(self.cells[chosen], self.actors[chosen], self.site)


@lru_cache(2048)
def _cells(
    packed_offsets: bytes, packed_threads: bytes, size: int, alignment: int, region: Region, pitch: int, cell: int
) -> tuple[np.ndarray, np.ndarray]:
    """Loops and blocks come back to the same shared addresses, so each pattern is checked once."""
    offsets, threads = np.frombuffer(packed_offsets, np.int64), np.frombuffer(packed_threads, np.int64)
    action = f"accesses {size} bytes of shared memory"
    check_alignment(offsets, threads, alignment, action)
    if (bad := first_outside(own := np.fmod(offsets, pitch), size, region)) is not None:
        raise Violation(
            f"out of bounds: thread {threads[bad]} {action} at byte {own[bad] - region[0]} of a region of {region[1]}"
        )
    if alignment < min(size, cell):
        cells = pieces(offsets, size, alignment) * alignment // cell
    else:
        cells = pieces(offsets, size + -size % cell, cell)
    return cells.ravel(), threads.repeat(cells.shape[1])


class SharedMemory:
    def __init__(self, size: int, pitch: int, cell: int, ordering: Ordering) -> None:
        """In a cluster, each block's memory starts `pitch` after that of the one before."""
        self.data, self.cell, self.ordering, self.pitch = Bytes(size, 0xFF), cell, ordering, pitch
        self._wrap = pitch if size > pitch else 1 << 62
        cells = len(self.data.array) // cell
        self._writers, self._times = np.full(cells, ordering.nobody), np.full(cells, NEVER, np.int32)
        self._sites = np.zeros(cells, np.int32)
        #: How many asynchronous reads of each cell are under way, and the site of the last.
        self._open_reads, self._open_site = np.zeros(cells, np.int64), 0
        self._reads, self._atomics = Visits(ordering, cells), Visits(ordering, cells)

    def touch(
        self, offsets: np.ndarray, threads: np.ndarray, size: int, alignment: int, region: Region, site: int
    ) -> Touch:
        return Touch(
            *_cells(offsets.tobytes(), threads.tobytes(), size, alignment, region, self._wrap, self.cell), site
        )

    def read(self, touch: Touch) -> None:
        self._check_writes(touch, "reads")
        self._check_visits(touch, "reads", self._atomics, "updated")
        self._reads.record(*touch)

    def begin_read(self, touch: Touch) -> None:
        self.watch(touch)
        np.add.at(self._open_reads, touch.cells, 1)
        self._open_site = touch.site

    def end_read(self, touch: Touch) -> None:
        np.subtract.at(self._open_reads, touch.cells, 1)
        self._reads.record(*touch)

    def update(self, touch: Touch) -> None:
        """An atomic access, which does not race with other atomic accesses."""
        self._check_writes(touch, "updates")
        self._check_visits(touch, "updates", self._reads, "read")
        self._atomics.record(*touch)

    def watch(self, touch: Touch) -> None:
        """An atomic load."""
        self._check_writes(touch, "reads")

    def is_unwritten(self, touch: Touch) -> bool:
        return bool(np.any(self._writers[touch.cells] == self.ordering.nobody))

    def write(self, touch: Touch, offsets: np.ndarray, data: np.ndarray, alignment: int) -> None:
        if self._open_site and np.count_nonzero(busy := self._open_reads.take(touch.cells)):
            access = self._access(touch, int(busy.argmax()), "writes")
            raise Violation(f"race: {access} before the wait for an instruction that reads it", self._open_site)
        harmless = self._writers.take(touch.cells) == self.ordering.nobody
        if np.count_nonzero(again := self._sites.take(touch.cells) == touch.site):
            # Waves may reach one statement at different moments, and equal values are no race then either.
            same = (self.data.gather(offsets, data.shape[1], alignment) == data).reshape(len(again), -1).all(1)
            harmless |= again & same & (self._writers.take(touch.cells) < self.ordering.size)
        self._check_writes(touch, "writes", harmless)
        self._check_visits(touch, "writes", self._reads, "read")
        self._check_visits(touch, "writes", self._atomics, "updated")
        self.data.scatter(offsets, data, alignment)
        self._sites[touch.cells] = touch.site
        self.stamp(touch.cells, touch.actors, self.ordering.now)
        if np.count_nonzero(lost := self.data.gather(offsets, data.shape[1], alignment) != data):
            place = int(lost.argmax()) // self.cell
            raise self._race(touch, place, "writes", int(self._writers[touch.cells[place]]), "wrote", touch.site)

    def stamp(self, cells: np.ndarray, writers: np.ndarray | int, time: int) -> None:
        self._writers[cells], self._times[cells] = writers, time

    def _check_writes(self, touch: Touch, verb: str, harmless: np.ndarray | None = None) -> None:
        ordering, writers = self.ordering, self._writers.take(touch.cells)
        late = ordering.unordered(touch.actors, writers, self._times.take(touch.cells))
        if harmless is not None:
            late &= ~harmless
        if not np.count_nonzero(late):
            return
        place = int(late.argmax())
        writer, site = int(writers[place]), int(self._sites[touch.cells[place]])
        if writer == ordering.nobody:
            raise Violation(f"unwritten memory: {self._access(touch, place, verb)}, which nothing has written")
        if writer > ordering.nobody:
            kind = "race" if verb == "writes" else "unwritten memory"
            raise Violation(f"{kind}: {self._access(touch, place, verb)} before a wait for the copy into it", site)
        raise self._race(touch, place, verb, writer, "wrote", site)

    def _check_visits(self, touch: Touch, verb: str, visits: Visits, past: str) -> None:
        if clash := visits.clash(touch.cells, touch.actors):
            raise self._race(touch, clash[0], verb, clash[1], past, clash[2])

    def _access(self, touch: Touch, place: int, verb: str) -> str:
        return (
            f"{self.ordering.name(touch.actors[place])} {verb} byte {touch.cells[place] * self.cell} of shared memory"
        )

    def _race(self, touch: Touch, place: int, verb: str, other: int, past: str, site: int) -> Violation:
        clash = f"{self._access(touch, place, verb)}, which {self.ordering.name(other)} {past}"
        return Violation(f"race: {clash} with no barrier or signal between them", site)
