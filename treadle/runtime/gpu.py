"""What CUDA and HIP devices share. A subclass supplies the driver's calls."""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from treadle.errors import DeviceError
from treadle.runtime.device import Buffer, Device, Program, Step
from treadle.targets import Module, usable_cores

#: A program of more launches than this runs as a graph.
_DIRECT_LAUNCHES = 3
_GRAPHS_KEPT = 8

#: Starts one launch on a stream.
Launcher = Callable[[int], None]

#: Each says whether another library is capturing a graph on this thread's current stream. Allocating, freeing or
#: waiting would then spoil the capture.
CAPTURE_WATCHERS: list[Callable[[], bool]] = []


def _in_capture() -> bool:
    return any(watcher() for watcher in CAPTURE_WATCHERS)


class Gpu(Device):
    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()
        self._mailboxes: dict[int, list[tuple[np.ndarray, Any]]] = {}
        self._dropped: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._captured_scratch: set[Buffer] = set()

    @abstractmethod
    def make_current(self) -> None: ...
    @abstractmethod
    def reserve(self, size: int) -> int: ...
    @abstractmethod
    def release(self, address: int) -> None: ...
    @abstractmethod
    def mapped_memory(self, size: int) -> tuple[int, int]:
        """Pinned host memory that kernels can reach: its address on the host, and on the device."""

    @abstractmethod
    def launcher(self, step: Step, pointers: int) -> Launcher:
        """`pointers` is the address of an array with the address of each argument."""

    @abstractmethod
    def is_capturing(self, stream: int) -> bool: ...
    @abstractmethod
    def capture(self, launch: Launcher) -> Any:
        """An executable graph of what `launch` starts."""

    @abstractmethod
    def launch_graph(self, graph: Any, stream: int) -> None: ...
    @abstractmethod
    def destroy_graph(self, graph: Any) -> None: ...
    @abstractmethod
    def wait(self, stream: int | None = None) -> None:
        """Waits for a stream, or for the whole device."""

    @abstractmethod
    def start_read(self, address: int, host: int, size: int) -> None:
        """Starts a copy to pinned memory, on the default stream."""

    @abstractmethod
    def create_event(self, timed: bool) -> Any: ...
    @abstractmethod
    def record_event(self, event: Any, stream: int) -> None: ...
    @abstractmethod
    def await_event(self, event: Any) -> None: ...
    @abstractmethod
    def milliseconds(self, start: Any, end: Any) -> float: ...
    @abstractmethod
    def destroy_event(self, event: Any) -> None: ...

    def seconds(self, work: Callable[[], object], stream: int = 0) -> float:
        return self.seconds_of_each([work], stream)[0]

    def seconds_of_each(self, works: Sequence[Callable[[], object]], stream: int = 0) -> list[float]:
        """The device's time, between events, for what each work puts on the stream. The host waits only at the end."""
        self.enter()
        events = [self.create_event(timed=True) for _ in range(len(works) + 1)]
        try:
            for event, work in zip(events, works):
                self.record_event(event, stream)
                work()
            self.record_event(events[-1], stream)
            self.await_event(events[-1])
            return [self.milliseconds(start, end) / 1e3 for start, end in pairwise(events)]
        finally:
            for event in events:
                self.destroy_event(event)

    def read_later(self, address: int, destination: np.ndarray) -> Callable[[], None]:
        self.enter()
        size = destination.nbytes
        spare = self._mailboxes.setdefault(size, [])
        words, event = spare.pop() if spare else (self.mapped_words(-(-size // 4))[0], self.create_event(timed=False))
        self.start_read(address, words.ctypes.data, size)
        self.record_event(event, 0)

        def complete() -> None:
            self.enter()
            self.await_event(event)
            destination.reshape(-1).view(np.uint8)[:] = words.view(np.uint8)[:size]
            spare.append((words, event))
            self.raise_fault()

        return complete

    def enter(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(f"{self.name} was opened before this process forked; start processes with 'spawn'")
        self.make_current()

    def mapped_words(self, count: int) -> tuple[np.ndarray, int]:
        host, device = self.mapped_memory(4 * count)
        words = np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(host))
        words[:] = 0
        return words, device

    def open_fault_word(self) -> None:
        word, self.fault_address = self.mapped_words(1)
        self.fault = word.data.cast("B").cast("i")

    def when_dropped(self, owner: object, undo: Callable[[Any], None], handle: Any) -> None:
        def finish() -> None:
            self._dropped.append((undo, handle))
            if os.getpid() == self._process and not _in_capture():
                self.make_current()
                self._free_dropped()

        weakref.finalize(owner, finish).atexit = False

    def _free_dropped(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while self._dropped:
                undo, handle = self._dropped.popleft()
                undo(handle)

    def _enter_outside_capture(self) -> None:
        self.enter()
        if _in_capture():
            raise DeviceError(
                f"{self.name} cannot allocate or wait while a graph is captured. Make the same call once before "
                "the capture, and keep all its arrays on the GPU."
            )
        self._free_dropped()

    def scratch(self, size: int, stream: int = 0) -> Buffer:
        """A graph holds only an address, so what it was captured with must outlast a larger buffer's arrival."""
        buffer = super().scratch(size, stream)
        if stream and self.is_capturing(stream):
            self._captured_scratch.add(buffer)
        return buffer

    def allocate(self, size: int) -> Buffer:
        if size > self.memory_bytes:
            raise DeviceError(
                f"{self.name} is out of memory: {size:,} bytes were needed, and it has {self.memory_bytes:,}"
            )
        self._enter_outside_capture()
        buffer = Buffer(self.reserve(max(size, 1)), size, None)
        self.when_dropped(buffer, self.release, buffer.address)
        return buffer

    def synchronize(self) -> None:
        self._enter_outside_capture()
        self.wait()
        self.raise_fault()

    def each(self, link: Callable[[Module], Any], modules: Sequence[Module]) -> list[Any]:
        with ThreadPoolExecutor(usable_cores()) as threads:  # The driver's own compile runs outside Python's lock.
            return list(threads.map(link, modules))

    def program(self, steps: Sequence[Step]) -> Program:
        return GpuProgram(self, steps)


class _Graph:
    def __init__(self, device: Gpu, launch: Launcher) -> None:
        self.handle = device.capture(launch)
        device.when_dropped(self, device.destroy_graph, self.handle)


class GpuProgram(Program):
    def __init__(self, device: Gpu, steps: Sequence[Step]) -> None:
        super().__init__(steps)
        self.device = device
        self._pointers = self.words.ctypes.data + 8 * np.arange(len(self.words), dtype=np.int64)
        table = self._pointers.ctypes.data
        self._launchers = [device.launcher(step, table + 8 * start) for step, start in zip(steps, self.starts)]
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    def run(self, addresses: Sequence[int], stream: int = 0) -> None:
        device = self.device
        with device.lock:
            device.enter()
            device.raise_fault()
            if len(self._launchers) <= _DIRECT_LAUNCHES or device.is_capturing(stream):
                self.place(addresses)
                self._launch_each(stream)
            else:
                device.launch_graph(self._graph(tuple(addresses)).handle, stream)

    def _launch_each(self, stream: int) -> None:
        for launch in self._launchers:
            launch(stream)

    def _graph(self, addresses: tuple[int, ...]) -> _Graph:
        graph = self._graphs.pop(addresses, None)
        if graph is None:
            self.place(addresses)
            graph = _Graph(self.device, self._launch_each)
            if len(self._graphs) >= _GRAPHS_KEPT:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[addresses] = graph
        return graph
