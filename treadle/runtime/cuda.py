"""NVIDIA GPUs, through the driver API of cuda-bindings."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from treadle.errors import DeviceError
from treadle.runtime.cuda_maps import EncodedMaps, count_maps
from treadle.runtime.device import Step
from treadle.runtime.gpu import Gpu, Launcher
from treadle.targets import Module, find_target, target_names


def _checked(answer: tuple[Any, ...]) -> Any:
    status = answer[0]
    if status:
        raise DeviceError(f"CUDA reports {status.name}: {driver.cuGetErrorString(status)[1].decode()}")
    return answer[1] if len(answer) > 1 else None


@cache
def device_count() -> int:
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        raise DeviceError("no NVIDIA driver is installed (libcuda was not found)") from None
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError("the NVIDIA driver found no GPU")
    _checked((status,))
    return int(_checked(driver.cuDeviceGetCount()))


class Cuda(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.name, self.dlpack = f"cuda:{index}", (2, index)
        self._device = _checked(driver.cuDeviceGet(index))
        chip = f"sm_{self._attribute('COMPUTE_CAPABILITY_MAJOR')}{self._attribute('COMPUTE_CAPABILITY_MINOR')}"
        if chip not in target_names():
            raise DeviceError(f"{self.name} is an unsupported chip, {chip}: Treadle needs sm_80 or later")
        self.target = replace(find_target(chip), processors=self._attribute("MULTIPROCESSOR_COUNT"))
        self.memory_bytes = _checked(driver.cuDeviceTotalMem(self._device))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(self._device))
        self.make_current()
        self._recorder = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.open_fault_word()

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_" + name)
        return int(_checked(driver.cuDeviceGetAttribute(attribute, self._device)))

    @property
    def description(self) -> str:
        card = _checked(driver.cuDeviceGetName(100, self._device)).split(b"\0")[0].decode()
        return f"{card}, {self.target.name}, {self.target.processors} multiprocessors"

    def make_current(self) -> None:
        driver.cuCtxSetCurrent(self._context)

    def reserve(self, size: int) -> int:
        return int(_checked(driver.cuMemAlloc(size)))

    def release(self, address: int) -> None:
        driver.cuMemFree(address)

    def mapped_memory(self, size: int) -> tuple[int, int]:
        host = _checked(driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        return int(host), int(_checked(driver.cuMemHostGetDevicePointer(host, 0)))

    def write(self, address: int, source: np.ndarray, stream: int = 0) -> None:
        self.enter()
        if source.nbytes:  # The driver stages pageable memory before it returns.
            _checked(driver.cuMemcpyHtoDAsync(address, source.ctypes.data, source.nbytes, stream))

    def read(self, address: int, destination: np.ndarray, stream: int = 0) -> None:
        self.enter()
        if destination.nbytes:
            _checked(driver.cuMemcpyDtoHAsync(destination.ctypes.data, address, destination.nbytes, stream))
        self.wait(stream)
        self.raise_fault()

    def start_read(self, address: int, host: int, size: int) -> None:
        _checked(driver.cuMemcpyDtoHAsync(host, address, size, 0))

    def link(self, module: Module, binary: bytes) -> Any:
        self.enter()
        log, option = bytearray(2000), driver.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            loaded = _checked(driver.cuModuleLoadDataEx(binary + b"\0", 2, options, [log, len(log)]))
        except DeviceError as error:
            raise DeviceError(f"{module.name}: {error}. {log.rstrip(bytes(1)).decode()}") from None
        function = _checked(driver.cuModuleGetFunction(loaded, module.name.encode()))
        attributes = driver.CUfunction_attribute
        _checked(
            driver.cuFuncSetAttribute(
                function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, module.shared_bytes
            )
        )
        # Kernels can overlap on a multiprocessor only if they agree on how its memory is divided.
        _checked(
            driver.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
        )
        if self.target.has("cluster_barrier"):
            _checked(
                driver.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            )
        return function

    def launcher(self, step: Step, pointers: int) -> Launcher:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = step.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = step.function.threads, 1, 1
        config.sharedMemBytes = step.function.shared_bytes
        if self.target.has("await_predecessor"):
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        function, last_stream = step.function.handle, 0
        maps = (
            EncodedMaps(step.function.parameters, pointers, _checked) if count_maps(step.function.parameters) else None
        )
        pointers = maps.table if maps else pointers

        def launch(stream: int) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.hStream = last_stream = stream
            if maps:
                maps.refresh()
            _checked(driver.cuLaunchKernelEx(config, function, pointers, 0))

        return launch

    def is_capturing(self, stream: int) -> bool:
        return bool(stream and _checked(driver.cuStreamIsCapturing(stream)))

    def capture(self, launch: Launcher) -> Any:
        _checked(driver.cuStreamBeginCapture(self._recorder, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            launch(int(self._recorder))
        finally:
            ended = driver.cuStreamEndCapture(self._recorder)
        graph = _checked(ended)
        try:
            return _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)

    def launch_graph(self, graph: Any, stream: int) -> None:
        _checked(driver.cuGraphLaunch(graph, stream))

    def destroy_graph(self, graph: Any) -> None:
        driver.cuGraphExecDestroy(graph)

    def wait(self, stream: int | None = None) -> None:
        _checked(driver.cuCtxSynchronize() if stream is None else driver.cuStreamSynchronize(stream))

    def create_event(self, timed: bool) -> Any:
        return _checked(driver.cuEventCreate(0 if timed else driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def record_event(self, event: Any, stream: int) -> None:
        _checked(driver.cuEventRecord(event, stream))

    def await_event(self, event: Any) -> None:
        _checked(driver.cuEventSynchronize(event))

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(_checked(driver.cuEventElapsedTime(start, end)))

    def destroy_event(self, event: Any) -> None:
        driver.cuEventDestroy(event)
