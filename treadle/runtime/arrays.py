"""Treadle's own arrays, and the names of element types."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.lang import DType
from treadle.lang.types import BY_NUMPY_NAME, DTYPES, from_numpy
from treadle.runtime import dlpack
from treadle.runtime.device import Buffer, Device
from treadle.runtime.registry import open_device


def dtype_of(name: Any) -> DType:
    """Treadle's type for its own name for one, or for anything that NumPy takes as a dtype."""
    if isinstance(name, DType):
        return name
    found = DTYPES.get(name) or BY_NUMPY_NAME.get(name) if isinstance(name, str) else None
    with contextlib.suppress(TypeError):
        found = found or from_numpy(np.dtype(name))
    if found is None:
        raise InputError(f"dtype {name} is not supported; use one of {', '.join(DTYPES)}")
    return found


def dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(accumulate(reversed(shape[1:]), operator.mul, initial=1))[::-1] if shape else ()


@dataclass(eq=False)
class Array:
    """A dense array on a device. Other libraries take it through DLPack, and `numpy()` copies it to the host."""

    device: Device
    shape: tuple[int, ...]
    dtype: DType
    buffer: Buffer

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: Any, device: str | Device) -> Array:
        device, shape, dtype = open_device(device), tuple(map(operator.index, shape)), dtype_of(dtype)
        return cls(device, shape, dtype, device.allocate(math.prod(shape) * dtype.size))

    @classmethod
    def of(cls, values: Any, device: str | Device) -> Array:
        """A copy of a host array."""
        device, values = open_device(device), np.asarray(values)
        return cls(device, values.shape, dtype_of(values.dtype), device.upload(values))

    def numpy(self) -> np.ndarray:
        values = np.empty(self.shape, self.dtype.numpy)
        self.device.read(self.buffer.address, values)
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack

    def __dlpack__(self, **options: Any) -> Any:
        self.device.synchronize()
        return dlpack.lend(self.buffer.address, self.dtype, self.shape, self.device.dlpack, self)

    def __repr__(self) -> str:
        return f"Array({list(self.shape)}, {self.dtype}, {self.device})"
