"""AMD GPUs, through hip-python."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from rocm.bindings import hip

from treadle.errors import DeviceError
from treadle.runtime import comgr
from treadle.runtime.device import Step
from treadle.runtime.gpu import Gpu, Launcher
from treadle.targets import Module, find_target
from treadle.targets.amd import CHIPS

#: HIP counts a launch's threads in 32 bits.
_MOST_THREADS = 2**32 - 1


def _checked(answer: tuple[Any, ...]) -> Any:
    status = answer[0]
    if status:
        hip.hipGetLastError()  # Otherwise the next library to ask, such as PyTorch, takes the error for its own.
        raise DeviceError(f"HIP reports {status.name}: {hip.hipGetErrorString(status)[1]}")
    return answer[1] if len(answer) > 1 else None


@cache
def device_count() -> int:
    try:
        answer = hip.hipGetDeviceCount()
    except RuntimeError as error:
        reason = str(error).rpartition(": ")[2].strip("'\"")
        raise DeviceError(f"no ROCm was found (libamdhip64: {reason}); install it, or set ROCM_PATH") from None
    if answer[0] == hip.hipError_t.hipErrorNoDevice or not _checked(answer):
        raise DeviceError("ROCm is installed and found no GPU; if there is one, check your access to /dev/kfd")
    return int(answer[1])


class Hip(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.name, self.dlpack, self._index = f"hip:{index}", (10, index), index
        try:
            card = _checked(hip.hipGetDeviceProperties(index))
        except RuntimeError:  # ROCm 5 lacks the symbol.
            raise DeviceError("this ROCm is too old: Treadle needs ROCm 6 or later") from None
        # Modes follow the chip, as in gfx942:sramecc+:xnack-. Our code objects suit every mode.
        self._card, chip = card.name, card.gcnArchName.partition(":")[0]
        if chip not in CHIPS:
            raise DeviceError(f"{self.name} is an unsupported chip, {chip}: Treadle needs one of {', '.join(CHIPS)}")
        target = find_target(chip)
        self.target = replace(
            target, processors=card.multiProcessorCount, shared_bytes=min(target.shared_bytes, card.sharedMemPerBlock)
        )
        self.memory_bytes = card.totalGlobalMem
        comgr.installed()  # Without it nothing can be loaded, so the device does not count as working.
        self._images: list[bytes] = []
        self._retired_graphs: list[Any] = []
        self.make_current()
        self._recorder = _checked(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))
        self.open_fault_word()

    @property
    def description(self) -> str:
        return f"{self._card}, {self.target.name}, {self.target.processors} multiprocessors"

    def make_current(self) -> None:
        _checked(hip.hipSetDevice(self._index))

    def reserve(self, size: int) -> int:
        return int(_checked(hip.hipMalloc(size)))

    def release(self, address: int) -> None:
        hip.hipFree(address)  # It first waits for the device.

    def mapped_memory(self, size: int) -> tuple[int, int]:
        host = _checked(hip.hipHostMalloc(size, hip.hipHostMallocMapped | hip.hipHostMallocCoherent))
        return int(host), int(_checked(hip.hipHostGetDevicePointer(host, 0)))

    def _copy(self, destination: int, source: int, size: int, kind: Any, stream: int) -> None:
        """Returns when the copy is done. HIP's asynchronous copies may read host memory later than that."""
        self.enter()
        if size:
            _checked(hip.hipMemcpyWithStream(destination, source, size, kind, stream))

    def write(self, address: int, source: np.ndarray, stream: int = 0) -> None:
        self._copy(address, source.ctypes.data, source.nbytes, hip.hipMemcpyKind.hipMemcpyHostToDevice, stream)

    def read(self, address: int, destination: np.ndarray, stream: int = 0) -> None:
        kind = hip.hipMemcpyKind.hipMemcpyDeviceToHost
        self._copy(destination.ctypes.data, address, destination.nbytes, kind, stream)
        self.wait(stream)
        self.raise_fault()

    def start_read(self, address: int, host: int, size: int) -> None:
        _checked(hip.hipMemcpyDtoHAsync(host, address, size, 0))

    def link(self, module: Module, binary: bytes) -> Any:
        self.enter()
        image = comgr.code_object(binary, self.target.name)
        self._images.append(image)  # HIP does not promise to copy it.
        return _checked(hip.hipModuleGetFunction(_checked(hip.hipModuleLoadData(image)), module.name.encode()))

    def launcher(self, step: Step, pointers: int) -> Launcher:
        function = step.function
        if step.blocks * function.threads > _MOST_THREADS:
            raise DeviceError(
                f"{function.name} needs {step.blocks * function.threads:,} threads, and a launch on {self.name} "
                f"has at most {_MOST_THREADS:,}; pass fewer rows at a time"
            )
        shape = (function.handle, step.blocks, 1, 1, function.threads, 1, 1, function.shared_bytes)
        return lambda stream: _checked(hip.hipModuleLaunchKernel(*shape, stream, pointers, None))

    def is_capturing(self, stream: int) -> bool:
        return bool(stream and _checked(hip.hipStreamIsCapturing(stream)))

    def capture(self, launch: Launcher) -> Any:
        if self._retired_graphs:
            self.wait()
        _checked(hip.hipStreamBeginCapture(self._recorder, hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed))
        try:
            launch(int(self._recorder))
        finally:
            ended = hip.hipStreamEndCapture(self._recorder)
        graph = _checked(ended)
        try:
            return _checked(hip.hipGraphInstantiateWithFlags(graph, 0))
        finally:
            hip.hipGraphDestroy(graph)

    def launch_graph(self, graph: Any, stream: int) -> None:
        _checked(hip.hipGraphLaunch(graph, stream))

    def destroy_graph(self, graph: Any) -> None:
        """HIP does not promise that a running graph may be destroyed, so that waits until the device is idle."""
        self._retired_graphs.append(graph)

    def wait(self, stream: int | None = None) -> None:
        if stream is not None:
            _checked(hip.hipStreamSynchronize(stream))
            return
        with self.lock:
            retired, self._retired_graphs = self._retired_graphs, []
        _checked(hip.hipDeviceSynchronize())
        for graph in retired:
            hip.hipGraphExecDestroy(graph)

    def create_event(self, timed: bool) -> Any:
        return _checked(hip.hipEventCreateWithFlags(hip.hipEventDefault if timed else hip.hipEventDisableTiming))

    def record_event(self, event: Any, stream: int) -> None:
        _checked(hip.hipEventRecord(event, stream))

    def await_event(self, event: Any) -> None:
        _checked(hip.hipEventSynchronize(event))

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(_checked(hip.hipEventElapsedTime(start, end)))

    def destroy_event(self, event: Any) -> None:
        hip.hipEventDestroy(event)
