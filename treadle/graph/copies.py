"""Reading a call's arrays back to the host, whichever library and device they belong to."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.graph.binding import library_for
from treadle.graph.signature import Layout, is_nested, leaves
from treadle.graph.sizes import example
from treadle.graph.tensor import Tensor
from treadle.runtime import Device, open_device
from treadle.runtime.libraries import library_of


def locate(array: Any) -> tuple[int, Layout]:
    library = library_for(array)
    address, form = library.look(array, [])
    return address, Layout(*library.explain(form), address % 16 == 0)


def arrays_in(values: Iterable[Any]) -> list[Any]:
    """In the order that a graph numbers its arguments."""
    return [value for value in leaves(list(values)) if library_of(type(value))]


def map_arrays(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple) and is_nested(value):
        return [map_arrays(change, item) for item in value]
    return change(found[0]) if (found := arrays_in([value])) else value


def device_of(values: Iterable[Any], asked: str | Device | None) -> Device:
    homes = (locate(array)[1].home for array in arrays_in(values))
    return open_device(asked or next((home for home in homes if home != "cpu"), "cpu"))


class Snapshot:
    """All the memory that an array spans, as it is now."""

    def __init__(self, array: Any) -> None:
        address, self._layout = locate(array)
        (low, high), dtype = self._layout.span, self._layout.dtype
        self._device, self._start = open_device(self._layout.home), address + low
        self._memory = np.empty((high - low) // dtype.size, dtype.numpy)
        self._device.synchronize()
        self._device.read(self._start, self._memory)
        #: From the array's first element on.
        self.flat = self._memory[-low // dtype.size :]

    def dense(self) -> np.ndarray:
        strides = [stride * self.flat.itemsize for stride in self._layout.strides]
        return strided(self.flat, self._layout.shape, strides).copy()

    def restore(self) -> None:
        self._device.write(self._start, self._memory)


def strided(flat: np.ndarray, shape: Iterable[int], strides: Iterable[int]) -> np.ndarray:
    """`as_strided` cannot describe bfloat16, so the view is made of integers."""
    return as_strided(flat.view(f"u{flat.itemsize}"), list(shape), list(strides)).view(flat.dtype)


def view_of(flat: np.ndarray, tensor: Tensor) -> np.ndarray:
    """A traced tensor's elements, given its source's."""
    strides = (example(stride) * flat.itemsize for stride in tensor.strides)
    return strided(flat[example(tensor.offset) :], map(example, tensor.shape), strides).view(tensor.dtype.numpy)
