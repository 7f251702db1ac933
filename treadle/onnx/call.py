"""What an operator's function is given beside its inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.graph import Tensor, as_tensor, constant
from treadle.lang import DType, i64
from treadle.motifs.formats import Weight
from treadle.motifs.windows import concatenate, size_tensor
from treadle.onnx.network import Node
from treadle.onnx.values import Value, carried, settled
from treadle.runtime import Array, Device
from treadle.runtime.arrays import dtype_of

#: A table of up to this many elements is copied into each plan. All plans share a larger one.
_SMALL = 1024


def _identity(part: Any) -> Hashable:
    """Dense views of the same bytes are equal whatever their shapes, so tied weights are packed once."""
    if not isinstance(part, np.ndarray):
        return part
    return part.ctypes.data, part.dtype, part.size if part.flags.c_contiguous else (part.shape, part.strides)


class Store:
    """A model's weights and tables on one device."""

    def __init__(self, device: Device) -> None:
        self.device, self._kept = device, dict[Hashable, tuple[Any, Any]]()

    def once[Kept](self, make: Callable[[], Kept], *parts: Any) -> Kept:
        """What `make` gives for these constants and settings."""
        key = tuple(map(_identity, parts))
        if key not in self._kept:
            self._kept[key] = make(), parts
        kept: Kept = self._kept[key][0]
        return kept

    @property
    def weights(self) -> list[Weight]:
        """Those that have been traced so far. Tied ones are one."""
        return [kept for kept, _ in self._kept.values() if isinstance(kept, Weight)]

    def tensor(self, value: Value, size_type: DType = i64) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if value.dtype == object:
            if (fixed := settled(value)).dtype != object:
                return constant(fixed.astype(size_type.numpy))
            return concatenate([size_tensor(size, size_type)[None] for size in value.flat], 0).reshape(value.shape)
        if value.size <= _SMALL:
            return constant(carried(value))

        def upload() -> Array:
            values = np.ascontiguousarray(carried(value))
            return Array(self.device, value.shape, dtype_of(values.dtype), self.device.borrow(values))

        return as_tensor(self.once(upload, value, value.shape))


@dataclass(eq=False)
class Call:
    node: Node
    store: Store
    #: Attention writes new keys and values into the caches that it is given.
    shared_cache: bool = False
    #: The type of the first input that is held in another (fp8, 4 bits, or sizes), and so of the result.
    #: An operator whose result has another type changes it.
    held_type: np.dtype | None = None

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    def tensor(self, value: Value) -> Tensor:
        narrowed = isinstance(value, np.ndarray) and value.dtype == object and self.held_type == np.int32
        return self.store.tensor(value, dtype_of(np.int32) if narrowed else i64)
