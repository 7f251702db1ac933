"""The simulator as a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from treadle.errors import DeviceError, InputError
from treadle.lang import Kernel
from treadle.runtime.device import Buffer, Device, Function, Program, Step
from treadle.runtime.simulator.block import RunningBlock
from treadle.runtime.simulator.global_memory import GlobalMemory
from treadle.runtime.simulator.translation import translate
from treadle.targets import Module, find_target
from treadle.targets.lowering import launch_parameters

#: Few, so that schedules choose small grids.
_PROCESSORS = 4
#: Blocks that poll memory this many times, while none of it changes, are deadlocked.
_IDLE_ROUNDS = 1000


class Simulator(Device):
    memory_bytes, runs_binaries = 4 << 30, False
    #: DLPack's number for a device that it has no name for.
    dlpack = (12, 0)

    def __init__(self, target_name: str) -> None:
        super().__init__()
        target = find_target(target_name)
        if not target.is_gpu:
            raise InputError(f"the simulator runs GPU targets, and {target_name} is not one: use cpu:{target_name}")
        self.name, share = f"sim:{target_name}", _PROCESSORS / target.processors
        self.target = replace(
            target, processors=_PROCESSORS, bandwidth=target.bandwidth * share, flops=target.flops * share
        )
        self.memory = GlobalMemory()
        self._fault_word = self.upload(np.zeros(1, np.int32))
        self.fault_address = self._fault_word.address
        self.fault = self.memory.copy_out(self.fault_address, 4).data.cast("i")

    @property
    def description(self) -> str:
        return f"{self.target.name}, simulated with {_PROCESSORS} processors"

    def allocate(self, size: int) -> Buffer:
        if size > self.memory_bytes:
            raise DeviceError(f"{self.name} is out of memory: it cannot hold {size:,} bytes")
        allocation = self.memory.allocate(size)
        return Buffer(allocation.address, size, allocation)

    def write(self, address: int, source: np.ndarray, stream: int = 0) -> None:
        if source.size:
            self.memory.copy_in(address, source.reshape(-1).view(np.uint8))

    def read(self, address: int, destination: np.ndarray, stream: int = 0) -> None:
        if destination.size:
            destination.reshape(-1).view(np.uint8)[:] = self.memory.copy_out(address, destination.nbytes)
        self.raise_fault()

    def load(
        self, kernels: Sequence[Kernel], finished: Callable[[Module], None] = lambda module: None
    ) -> list[Function]:
        return [
            Function(
                kernel.name,
                tuple(launch_parameters(kernel)),
                kernel.threads,
                kernel.shared_bytes,
                (translate(kernel, self.target), kernel.residency),
            )
            for kernel in kernels
        ]

    def link(self, module: Module, binary: bytes) -> Any:
        raise DeviceError(f"{self.name} runs traced kernels, and cannot load the compiled {module.name}")

    def program(self, steps: Sequence[Step]) -> Program:
        return SimulatedProgram(self, steps)

    def launch(self, step: Step, words: np.ndarray) -> None:
        """Blocks run one after another. While some poll memory, as many more start as are sure to fit on the chip."""
        code, residency = step.function.handle
        if step.blocks % code.cluster:
            raise DeviceError(f"{code.name} has clusters of {code.cluster}, so it cannot launch {step.blocks} blocks")
        unstarted = (RunningBlock(code, self.memory, index, words) for index in range(0, step.blocks, code.cluster))
        running, idle = list(islice(unstarted, 1)), 0
        while running:
            changes = sum(block.changes for block in running)
            polling = [block for block in running if not block.advance()]
            stuck = len(polling) == len(running) and changes == sum(block.changes for block in running)
            idle = idle + 1 if stuck else 0
            if idle > _IDLE_ROUNDS:
                raise polling[0].deadlock()
            running = polling + list(islice(unstarted, int(len(polling) < _PROCESSORS * residency)))


class SimulatedProgram(Program):
    def __init__(self, device: Simulator, steps: Sequence[Step]) -> None:
        super().__init__(steps)
        self.device = device

    def run(self, addresses: Sequence[int], stream: int = 0) -> None:
        with self.device.lock, np.errstate(all="ignore"):
            self.device.raise_fault()
            self.place(addresses)
            for step, start, stop in zip(self.steps, self.starts, self.starts[1:]):
                self.device.launch(step, self.words[start:stop])
