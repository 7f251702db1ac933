"""What every device offers: memory, loaded kernels, and programs of launches."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from treadle.errors import InputError
from treadle.lang import Kernel, Target, trace
from treadle.runtime.recall import is_recalling, recall
from treadle.targets import Module, compile_all


class Schedule(Protocol):
    """A kernel before it is traced. It is hashable, and equal schedules trace to the same kernel."""

    @property
    def name(self) -> str: ...
    @property
    def threads(self) -> int: ...
    @property
    def residency(self) -> int: ...
    def body(self) -> None: ...


def trace_schedule(schedule: Schedule, target: Target) -> Kernel:
    return trace(schedule.name, schedule.body, target, schedule.threads, schedule.residency)


@dataclass(eq=False)
class Buffer:
    """Device memory, which lives as long as `owner` does."""

    address: int
    size: int
    owner: object


@dataclass(frozen=True, eq=False)
class Function:
    """A loaded kernel. `handle` is the device's own."""

    name: str
    parameters: tuple[str, ...]
    threads: int
    shared_bytes: int
    handle: Any


@dataclass(frozen=True)
class Step:
    """One launch. Each argument is (slot, number): that slot's address plus the number, or with no slot, itself."""

    function: Function
    blocks: int
    arguments: Sequence[tuple[int | None, int]]


class Program(ABC):
    """Launches whose sizes are fixed and whose addresses are given at each run. Its arguments lie end to end."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        arguments = [argument for step in steps for argument in step.arguments]
        self.words = np.array([number for _, number in arguments] + [0], np.int64)
        self.starts = np.cumsum([0] + [len(step.arguments) for step in steps]).tolist()
        self._view = self.words.data
        self._uses: dict[int, list[tuple[int, int]]] = {}
        for place, (slot, number) in enumerate(arguments):
            if slot is not None:
                self._uses.setdefault(slot, []).append((place, number))
        self._placed: Sequence[int] = ()

    def placed(self, addresses: Sequence[int]) -> list[Step]:
        """The steps with these addresses built in."""
        return [
            replace(
                step, arguments=[(None, n + (0 if slot is None else addresses[slot])) for slot, n in step.arguments]
            )
            for step in self.steps
        ]

    def place(self, addresses: Sequence[int]) -> None:
        """Brings `words` up to date."""
        placed, words = self._placed, self._view
        if addresses != placed:
            self._placed = ()
            for slot, uses in self._uses.items():
                address = addresses[slot]
                if not placed or address != placed[slot]:
                    for place, offset in uses:
                        words[place] = address + offset
            self._placed = addresses

    @abstractmethod
    def run(self, addresses: Sequence[int], stream: int = 0) -> None: ...


class Device(ABC):
    name: str
    target: Target
    memory_bytes: int
    #: Kernels can use host arrays where they lie.
    is_host = False
    runs_binaries = True
    #: (device type, index), as DLPack numbers them.
    dlpack: tuple[int, int]
    #: One word that a kernel sets when it meets a bad index, and where kernels find it.
    fault: memoryview
    fault_address: int

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._functions: dict[Schedule, Function] = {}
        self._scratch: dict[int, Buffer] = {}

    def __repr__(self) -> str:
        return self.name

    @property
    def home(self) -> str:
        """Where its arrays live. Every CPU target shares the host's memory."""
        return "cpu" if self.is_host else self.name

    @property
    def description(self) -> str:
        return self.name

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Uninitialised memory, aligned to at least 256 bytes."""

    @abstractmethod
    def write(self, address: int, source: np.ndarray, stream: int = 0) -> None:
        """Copies a contiguous host array to the device. The array may be reused on return."""

    @abstractmethod
    def read(self, address: int, destination: np.ndarray, stream: int = 0) -> None:
        """Copies to a contiguous host array, after the stream's earlier work."""

    @abstractmethod
    def link(self, module: Module, binary: bytes) -> Any:
        """Loads compiled code, and returns the handle for its `Function`."""

    @abstractmethod
    def program(self, steps: Sequence[Step]) -> Program: ...

    def read_later(self, address: int, destination: np.ndarray) -> Callable[[], None]:
        """Starts a small copy to the host, on the default stream. It is complete once the result has been called."""
        self.read(address, destination)
        return lambda: None

    def synchronize(self) -> None:
        """Waits for all work, and raises what it met."""
        self.raise_fault()

    def raise_fault(self) -> None:
        if self.fault[0]:
            self.fault[0] = 0
            raise InputError(f"an index on {self.name} was out of range; the rows that it named were skipped")

    def upload(self, source: np.ndarray, stream: int = 0) -> Buffer:
        buffer = self.allocate(source.nbytes)
        self.write(buffer.address, np.ascontiguousarray(source), stream)
        return buffer

    def allocate_for_streaming(self, size: int) -> Buffer:
        """Memory that will be kept, and read from end to end again and again."""
        return self.allocate(size)

    def borrow(self, source: np.ndarray) -> Buffer:
        """A contiguous host array for kernels to read: the array itself, if they can."""
        return Buffer(source.ctypes.data, source.nbytes, source) if self.is_host else self.upload(source)

    def scratch(self, size: int, stream: int = 0) -> Buffer:
        """Memory for one program's intermediates. Programs on a stream take turns, so they share it."""
        buffer = self._scratch.get(stream)
        if buffer is None or buffer.size < size:
            buffer = self._scratch[stream] = self.allocate(size)
        return buffer

    def functions(
        self, schedules: Sequence[Schedule], finished: Callable[[Module], None] = lambda module: None
    ) -> list[Function]:
        """Traces, compiles and loads whichever of the schedules this process has not met."""
        new = [schedule for schedule in dict.fromkeys(schedules) if schedule not in self._functions]
        if new and is_recalling.get() and self.runs_binaries:
            self.adopt(recall(new, self.target, partial(trace_schedule, target=self.target), finished))
        elif new:
            kernels = [trace_schedule(schedule, self.target) for schedule in new]
            self._functions.update(zip(new, self.load(kernels, finished)))
        return [self._functions[schedule] for schedule in schedules]

    def adopt(self, built: Mapping[Schedule, tuple[Module, bytes]]) -> None:
        """Loads code that was built ahead of time, so that these schedules are never traced."""
        new = {schedule: pair for schedule, pair in built.items() if schedule not in self._functions}
        binaries = {module.key: binary for module, binary in new.values()}
        self._functions.update(zip(new, self.link_all([module for module, _ in new.values()], binaries)))

    def load(
        self, kernels: Sequence[Kernel], finished: Callable[[Module], None] = lambda module: None
    ) -> list[Function]:
        modules = [Module.of(kernel, self.target) for kernel in kernels]
        return self.link_all(modules, compile_all(modules, finished))

    def link_all(self, modules: Sequence[Module], binaries: dict[str, bytes]) -> list[Function]:
        handles = self.each(lambda module: self.link(module, binaries[module.key]), modules)
        return [Function(m.name, m.parameters, m.threads, m.shared_bytes, h) for m, h in zip(modules, handles)]

    def each(self, link: Callable[[Module], Any], modules: Sequence[Module]) -> list[Any]:
        return [link(module) for module in modules]
