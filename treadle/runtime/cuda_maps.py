"""A launch's maps, as the driver encodes them for Hopper's copy engine."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from treadle.lang import BoxMap

_WORDS, _BYTES, _ALIGNMENT = len(BoxMap._fields), 128, 64


def count_maps(parameters: Sequence[str]) -> int:
    return sum(name.endswith(BoxMap.names("")[0]) for name in parameters)


class EncodedMaps:
    """`pointers` lists the address of each word of a launch. `table` is the same with each map as one argument."""

    def __init__(self, parameters: Sequence[str], pointers: int, checked: Callable[[Any], Any]) -> None:
        count, words = count_maps(parameters), list((ctypes.c_int64 * len(parameters)).from_address(pointers))
        self._checked, self._memory = checked, np.zeros(count * _BYTES + _ALIGNMENT, np.uint8)
        places = [self._memory.ctypes.data + -self._memory.ctypes.data % _ALIGNMENT + _BYTES * i for i in range(count)]
        self._table = np.array([*places, *words[count * _WORDS :]], np.int64)
        self.table: int = self._table.ctypes.data
        #: Each map's words, its encoding, and the address that is in that.
        self._maps: list[list[Any]] = [
            [(ctypes.c_int64 * _WORDS).from_address(words[i * _WORDS]), driver.CUtensorMap(place), None]
            for i, place in enumerate(places)
        ]

    def refresh(self) -> None:
        """Of a map's words, only the address changes from one run to the next."""
        for entry in self._maps:
            words, encoded, before = entry
            entry[2] = address = words[0] or self.table & -16  # An empty array, which is never read, may have none.
            if before is None:
                fresh = self._encode(BoxMap(address, *words[1:]))
                ctypes.memmove(encoded.getPtr(), fresh.getPtr(), _BYTES)
            elif address != before:
                self._checked(driver.cuTensorMapReplaceAddress(encoded, address))

    def _encode(self, box: BoxMap) -> Any:
        answer = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * box.element_bytes}"),
            4,
            box.address,
            [*map(driver.cuuint64_t, (box.columns, box.rows, box.layers, box.stacks))],
            [*map(driver.cuuint64_t, (box.row_stride, box.layer_stride, box.stack_stride))],
            [*map(driver.cuuint32_t, (128 // box.element_bytes, box.box_rows, box.box_layers, 1))],
            [driver.cuuint32_t(1)] * 4,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return self._checked(answer)
