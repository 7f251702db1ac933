"""What CUDA and HIP devices share. A subclass supplies the driver's calls."""

from __future__ import annotations

import ctypes
import os
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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


class Gpu(Device):
    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()
        self._mailboxes: dict[int, list[tuple[np.ndarray, Any]]] = {}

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
        """The device's time, between two events, for what `work` puts on the stream."""
        self.enter()
        start, end = (self.create_event(timed=True) for _ in range(2))
        try:
            self.record_event(start, stream)
            work()
            self.record_event(end, stream)
            self.await_event(end)
            return self.milliseconds(start, end) / 1e3
        finally:
            self.destroy_event(start)
            self.destroy_event(end)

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
            if os.getpid() == self._process:
                self.make_current()
                undo(handle)

        weakref.finalize(owner, finish).atexit = False

    def allocate(self, size: int) -> Buffer:
        if size > self.memory_bytes:
            raise DeviceError(
                f"{self.name} is out of memory: {size:,} bytes were needed, and it has {self.memory_bytes:,}"
            )
        self.enter()
        buffer = Buffer(self.reserve(max(size, 1)), size, None)
        self.when_dropped(buffer, self.release, buffer.address)
        return buffer

    def synchronize(self) -> None:
        self.enter()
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
