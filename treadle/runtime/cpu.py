"""The CPU as a device."""

from __future__ import annotations

import ctypes
import os
import threading
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from treadle.errors import DeviceError, InputError
from treadle.runtime import pool
from treadle.runtime.device import Buffer, Device, Program, Step
from treadle.targets import Module, find_target, usable_cores
from treadle.targets.catalogue import host_features
from treadle.targets.compiler import start_llvm

_ALIGNMENT, _HUGE_PAGE = 256, 1 << 21
_SLAB = 8 * _HUGE_PAGE


def thread_count() -> int:
    """`TREADLE_THREADS`, but no more than the usable cores: extra threads would only take turns."""
    asked = os.environ.get("TREADLE_THREADS", "").strip()
    if asked and not (asked.isdecimal() and int(asked) > 0):
        raise InputError(f"TREADLE_THREADS must be a positive whole number, not {asked!r}")
    return min(int(asked or usable_cores()), usable_cores())


def aligned_bytes(size: int) -> np.ndarray:
    """NumPy asks for huge pages for large arrays, which they get where they are aligned."""
    alignment = _HUGE_PAGE if size >= _SLAB else _ALIGNMENT
    try:
        room = np.empty(size + alignment, np.uint8)
    except (MemoryError, ValueError):
        raise DeviceError(f"cpu is out of memory: {size:,} bytes were needed") from None
    start = -room.ctypes.data % alignment
    return room[start : start + size]


@cache
def _linker() -> llvm.LLJIT:
    """It is never closed: a worker may still be spinning in its code when Python exits."""
    start_llvm()
    linker = llvm.create_lljit_compiler()
    linker._owned = True
    return linker


class Cpu(Device):
    is_host = True
    dlpack = (1, 0)

    def __init__(self, target_name: str = "host") -> None:
        super().__init__()
        target = find_target(target_name)
        if target.is_gpu or target.llvm[0] != llvm.get_process_triple():
            raise DeviceError(f"this processor cannot run {target_name} code")
        if missing := target.features - host_features() - {"f16"} if target_name != "host" else None:
            raise DeviceError(f"this processor cannot run {target_name} code: it lacks {', '.join(sorted(missing))}")
        self.name = "cpu" if target_name == "host" else f"cpu:{target_name}"
        threads = thread_count()
        share = threads / target.processors
        self.target = replace(
            target, processors=threads, bandwidth=target.bandwidth * share, flops=target.flops * share
        )
        self.memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        word = np.zeros(1, np.int32)
        self.fault, self.fault_address = word.data, word.ctypes.data
        self._pool: pool.Pool | None = None
        self._slab = aligned_bytes(0)
        os.register_at_fork(after_in_child=self._forget_threads)

    @property
    def description(self) -> str:
        return f"{llvm.get_host_cpu_name()}, {self.target.processors} threads, {32 * self.target.lanes}-bit vectors"

    def _forget_threads(self) -> None:
        self._pool, self.lock = None, threading.RLock()

    def workers(self) -> pool.Pool:
        if self._pool is None:
            parts = self.functions(pool.SCHEDULES)
            entries = [(part.handle, part.parameters) for part in parts]
            self._pool = pool.Pool(self.target.processors, entries, aligned_bytes, self.target.shared_bytes)
        return self._pool

    def allocate(self, size: int) -> Buffer:
        memory = aligned_bytes(size)
        return Buffer(memory.ctypes.data, size, memory)

    def allocate_for_streaming(self, size: int) -> Buffer:
        """Buffers too small for huge pages of their own share slabs. A slab is freed with the last of its buffers."""
        if not _SLAB // 256 <= size < _SLAB:
            return self.allocate(size)
        with self.lock:
            if len(self._slab) < size:
                self._slab = aligned_bytes(max(_SLAB, 4 * size))
            memory, self._slab = self._slab[:size], self._slab[size + -size % _ALIGNMENT :]
        return Buffer(memory.ctypes.data, size, memory)

    def write(self, address: int, source: np.ndarray, stream: int = 0) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def read(self, address: int, destination: np.ndarray, stream: int = 0) -> None:
        ctypes.memmove(destination.ctypes.data, address, destination.nbytes)

    def link(self, module: Module, binary: bytes) -> int:
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process().export_symbol(module.name)
        library = builder.link(_linker(), uuid.uuid4().hex)
        library._owned = True
        return int(library[module.name])

    def program(self, steps: Sequence[Step]) -> Program:
        return CpuProgram(self, steps)


class CpuProgram(Program):
    def __init__(self, device: Cpu, steps: Sequence[Step]) -> None:
        super().__init__(steps)
        self.device, words = device, self.words.ctypes.data
        launches = [(step.function.handle, words + 8 * start, step.blocks) for step, start in zip(steps, self.starts)]
        self._job = np.array([len(steps), *(word for launch in launches for word in launch)], np.int64)
        self._address = self._job.ctypes.data
        self._parallel = device.target.processors > 1 and any(step.blocks > 1 for step in steps)

    def run(self, addresses: Sequence[int], stream: int = 0) -> None:
        with self.device.lock:
            self.place(addresses)
            self.device.workers().run(self._address, self._parallel)
            self.device.raise_fault()
