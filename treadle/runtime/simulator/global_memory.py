"""The simulated device's memory: separate allocations, far apart, that know which of their bytes were written."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from weakref import WeakValueDictionary

import numpy as np

from treadle.errors import DeviceError
from treadle.runtime.simulator.faults import Violation, check_alignment
from treadle.runtime.simulator.storage import Bytes, first_outside

#: An allocation starts in the middle of its own 2**37 addresses, so no 32-bit index reaches another.
_SPACING = 37


class Allocation:
    def __init__(self, number: int, size: int) -> None:
        self.address, self.size = (2 * number + 1) << _SPACING - 1, size
        self.data, self.written = Bytes(size, 0xFF), Bytes(size, 0)
        self.all_written = False


class GlobalMemory:
    def __init__(self) -> None:
        self._allocations: WeakValueDictionary[int, Allocation] = WeakValueDictionary()
        self._numbers = count(1)

    def allocate(self, size: int) -> Allocation:
        """It is freed when the last reference to it goes."""
        number = next(self._numbers)
        allocation = self._allocations[number] = Allocation(number, size)
        return allocation

    def _span(self, address: int, size: int) -> tuple[Allocation, slice]:
        allocation = self._allocations.get(address >> _SPACING)
        if allocation is None or not 0 <= (start := address - allocation.address) <= allocation.size - size:
            raise DeviceError(f"a copy of {size} bytes at {address:#x} is not inside one live allocation")
        return allocation, slice(start, start + size)

    def copy_in(self, address: int, source: np.ndarray) -> None:
        allocation, span = self._span(address, source.size)
        allocation.data.array[span], allocation.written.array[span] = source, 1
        allocation.all_written |= source.size == allocation.size

    def copy_out(self, address: int, size: int) -> np.ndarray:
        allocation, span = self._span(address, size)
        return allocation.data.array[span]

    def _locate(
        self, addresses: np.ndarray, threads: np.ndarray, size: int, alignment: int, verb: str
    ) -> Iterator[tuple[Allocation, np.ndarray, slice | np.ndarray]]:
        """Each allocation that the addresses name, the offsets in it, and which of the addresses those are."""
        action = f"{verb} {size} bytes of global memory"
        check_alignment(addresses, threads, alignment, action)
        allocation = self._allocations.get(int(addresses[0]) >> _SPACING)
        if allocation and first_outside(offsets := addresses - allocation.address, size, (0, allocation.size)) is None:
            yield allocation, offsets, slice(None)
            return
        numbers = addresses >> _SPACING
        for number in np.unique(numbers).tolist():
            rows, allocation = np.flatnonzero(numbers == number), self._allocations.get(number)
            if allocation is None:
                raise Violation(
                    f"out of bounds: thread {threads[rows[0]]} {action} at {addresses[rows[0]]:#x}, "
                    "which is in no live allocation"
                )
            offsets = addresses[rows] - allocation.address
            if (bad := first_outside(offsets, size, (0, allocation.size))) is not None:
                raise Violation(
                    f"out of bounds: thread {threads[rows[bad]]} {action} at byte {offsets[bad]} "
                    f"of an allocation of {allocation.size}"
                )
            yield allocation, offsets, rows

    def load(self, addresses: np.ndarray, threads: np.ndarray, size: int, alignment: int) -> np.ndarray:
        loaded = np.empty((len(addresses), size), np.uint8)
        for allocation, offsets, rows in self._locate(addresses, threads, size, alignment, "reads"):
            if not allocation.all_written:
                written = allocation.written.gather(offsets, size, alignment)
                if np.count_nonzero(written) < written.size:
                    row, byte = np.argwhere(written == 0)[0]
                    raise Violation(
                        f"unwritten memory: thread {threads[rows][row]} reads byte {offsets[row] + byte} "
                        f"of a global allocation of {allocation.size}, which nothing has written"
                    )
            loaded[rows] = allocation.data.gather(offsets, size, alignment)
        return loaded

    def store(self, addresses: np.ndarray, threads: np.ndarray, data: np.ndarray, alignment: int) -> None:
        for allocation, offsets, rows in self._locate(addresses, threads, data.shape[1], alignment, "writes"):
            allocation.data.scatter(offsets, data[rows], alignment)
            if not allocation.all_written:
                allocation.written.scatter(offsets, np.ones_like(data[rows]), alignment)
