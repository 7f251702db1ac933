"""Weights: a matrix in a format, packed once for each device that uses it."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph import Resident
from treadle.lang.types import from_numpy
from treadle.motifs.formats import codec
from treadle.motifs.formats.description import Format, Quantised, find_format
from treadle.motifs.formats.packing import Measure, Pack, Packed
from treadle.runtime import Buffer, Device, Schedule, Step
from treadle.runtime.libraries import host_view


class Weight(Resident):
    """A matrix [N, K], or a stack of them [E, N, K], in ggml's bytes. Its values never change."""

    def __init__(self, format: str | Format, shape: Sequence[int], data: np.ndarray | None = None) -> None:
        """With no data it serves only for planning. Otherwise `data` is flat bytes that nobody will change."""
        self.format = find_format(format)
        try:
            self.shape = tuple(map(operator.index, shape))
        except TypeError:
            raise InputError(f"a weight's shape is whole numbers, [N, K] or [E, N, K], not {shape!r}") from None
        if len(self.shape) not in (2, 3) or min(self.shape) < 0:
            raise InputError(f"a weight has shape [N, K] or [E, N, K], not {list(self.shape)}")
        if max(self.shape) >= 1 << 30:
            raise InputError(f"a weight of shape {list(self.shape)} is too large: each extent must be below 2^30")
        if self.shape[-1] % self.format.block and not self.format.short_last_block:
            raise InputError(f"{self.format} needs K to be a multiple of {self.format.block}, not {self.shape[-1]}")
        if data is not None and data.size != self.nbytes:
            raise InputError(
                f"a {self.format} weight of shape {list(self.shape)} takes {self.nbytes} bytes, not {data.size}"
            )
        self._data = data
        self._form = (self.format, self.shape)
        self.packed: dict[Hashable, Buffer] = {}

    @classmethod
    def from_blocks(cls, raw: Any, format: str | Format, shape: Sequence[int]) -> Weight:
        """From ggml's bytes, which are copied."""
        data = np.frombuffer(raw, np.uint8) if isinstance(raw, bytes | bytearray | memoryview) else host_view(raw)
        if data.dtype != np.uint8:
            raise InputError(f"a weight's blocks are given as uint8, not {data.dtype}; treadle.quantize takes floats")
        return cls(format, shape, data.flatten())

    @property
    def form(self) -> Hashable:
        return self._form

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.format.row_bytes(self.shape[-1])

    def __repr__(self) -> str:
        return f"Weight({self.format}{list(self.shape)})"

    def stand_in(self) -> Weight:
        return Weight(self.format, self.shape)

    def blocks(self) -> np.ndarray:
        """ggml's bytes, flat and read-only."""
        if self._data is None:
            raise InputError(f"{self} holds no data: it serves only for planning")
        view = self._data.view()
        view.flags.writeable = False
        return view

    def was_packed(self) -> None:
        """A subclass whose bytes can be read again may let go of them here."""

    def dequantize(self) -> np.ndarray:
        *rows, columns = self.shape
        stored = columns + -columns % self.format.block
        return codec.decode(self.format, self.blocks()).reshape(*rows, stored)[..., :columns]


def quantize(floats: Any, format: str | Format) -> Weight:
    """A weight in the format, from floats shaped [N, K] or [E, N, K]. Each rounds to its nearest code."""
    values = np.ascontiguousarray(host_view(floats))
    if (dtype := from_numpy(values.dtype)) is None or not dtype.is_float:
        raise InputError(f"quantize takes floats, not {values.dtype}")
    empty = Weight(format, values.shape)
    return Weight(empty.format, empty.shape, codec.encode(empty.format, values))


@dataclass(frozen=True)
class Packing:
    """The preparation of one weight, or a pair, for a device."""

    packed: Packed

    @cached_property
    def _key(self) -> str:
        """It tells one weight's packings apart, and is quick to hash."""
        return repr((self.packed.arrangement, self.packed.matrices))

    @property
    def schedules(self) -> list[Schedule]:
        packed = self.packed
        ragged = packed.columns % packed.layout.span != 0
        pack: Schedule = Pack(packed.format, replace(packed.arrangement, rows=0), packed.on_gpu, ragged)
        return [pack, Measure(packed.format)] if packed.on_gpu and isinstance(packed.format, Quantised) else [pack]

    def __call__(self, device: Device, first: Weight, second: Weight | None = None) -> Buffer:
        key = (device, self._key, second and id(second))
        if key not in first.packed:
            # If two threads pack at once, the first copy stays: a kernel may be reading it already.
            first.packed.setdefault(key, self._pack(device, [first, second] if second else [first]))
            if second is not None:
                weakref.finalize(second, _forget, weakref.ref(first), key)
        return first.packed[key]

    def _pack(self, device: Device, weights: list[Weight]) -> Buffer:
        packed = self.packed
        sources = [device.borrow(weight.blocks()) for weight in weights]
        buffer = device.allocate_for_streaming(packed.size)
        words = {
            "first": sources[0].address,
            "second": sources[-1].address,
            "packed": buffer.address,
            "magnitudes": buffer.address + packed.tiles_bytes,
            "rows": packed.arrangement.rows,
            "bands": packed.arrangement.tiles,
            "steps": packed.steps,
            "row_bytes": packed.format.row_bytes(packed.columns),
        }
        functions = device.functions(self.schedules)
        device.program([Step(f, packed.bands, [(None, words[name]) for name in f.parameters]) for f in functions]).run(
            []
        )
        device.synchronize()  # Kernels read weights before they wait for their predecessors.
        for weight in weights:
            weight.was_packed()
        return buffer


def _forget(reference: weakref.ref[Weight], key: Hashable) -> None:
    if (weight := reference()) is not None:
        weight.packed.pop(key, None)
