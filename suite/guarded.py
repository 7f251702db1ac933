"""Arrays on any device that lie between guards, in awkward layouts.

They are an array library of their own, so an op called on them also takes its results and its scratch from here.
Every byte that holds no element is 0xFF, which is a NaN in each float type.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.lang import DType, u8
from treadle.runtime import Device
from treadle.runtime.arrays import dense_strides, dtype_of
from treadle.runtime.libraries import Library

LAYOUTS = ("dense", "padded", "spaced", "unaligned")
POISON = 0xFF
_GUARD_BYTES = 4096


def _strides(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    if not shape or layout in ("dense", "unaligned"):
        return dense_strides(shape)
    *outer, width = shape
    step = 2 if layout == "spaced" else 1
    return *dense_strides((*outer, width * step + 3))[:-1], step


class _Guarding(Library):
    def look(self, array: Guarded, kept: list[Any]) -> tuple[int, Any]:
        return array.address, (array.device.home, array.dtype, array.shape, array.strides)

    def is_writable(self, array: Any) -> bool:
        return True

    def empty(self, like: Guarded, shape: tuple[int, ...], dtype: DType, device: Device) -> tuple[Any, int]:
        array = Guarded(device, "the result", shape, dtype)
        like.made.append(array)
        return array, array.address

    def scratch(self, like: Guarded, size: int, device: Device, stream: int) -> tuple[Any, int]:
        array, address = self.empty(like, (size,), u8, device)
        array.name = "the scratch"
        return array, address

    def finish(self, like: Any, made: Any) -> Any:
        return made


class Guarded:
    """The simulator checks every access itself, so there an array has no guards and starts out unwritten."""

    treadle_library = _Guarding()

    def __init__(self, device: Device, name: str, shape: tuple[int, ...], dtype: DType, layout: str = "dense") -> None:
        self.device, self.name, self.shape, self.dtype = device, name, shape, dtype
        self.strides = _strides(shape, layout)
        #: The results and scratch of calls that this array led.
        self.made: list[Guarded] = []
        guard = 0 if device.name.startswith("sim:") else _GUARD_BYTES
        self._start = guard + dtype.size * (layout == "unaligned")
        span = all(shape) * (1 + sum((extent - 1) * stride for extent, stride in zip(shape, self.strides)))
        self._buffer = device.allocate(self._start + span * dtype.size + guard)
        self.address = self._buffer.address + self._start
        if guard:
            device.write(self._buffer.address, self._poison())

    @classmethod
    def of(cls, device: Device, name: str, values: np.ndarray, layout: str) -> Guarded:
        array = cls(device, name, values.shape, dtype_of(values.dtype), layout)
        memory = array._poison()
        array._elements(memory)[...] = values
        device.write(array._buffer.address, memory)
        return array

    def _poison(self) -> np.ndarray:
        return np.full(self._buffer.size, POISON, np.uint8)

    def _elements(self, memory: np.ndarray) -> np.ndarray:
        if not all(self.shape):
            return np.empty(self.shape, self.dtype.numpy)
        strides = [stride * self.dtype.size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype.numpy, memory, self._start, strides)

    def read(self) -> tuple[np.ndarray, bool]:
        """The elements, and whether every other byte is as it was."""
        memory = self._poison()
        self.device.read(self._buffer.address, memory)
        elements = self._elements(memory)
        values = elements.copy()
        elements.view(f"u{self.dtype.size}")[...] = (1 << 8 * self.dtype.size) - 1
        return values, bool((memory == POISON).all())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.read()[0]
