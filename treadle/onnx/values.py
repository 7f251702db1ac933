"""What a node computes with: a tensor of the traced graph, or a NumPy array that is known while tracing.

A known array of objects holds sizes, some of them symbolic. That is how arithmetic on shapes folds away.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from treadle.errors import InputError
from treadle.graph import Extent, Tensor
from treadle.graph.sizes import is_fixed, simplify
from treadle.lang.types import DTYPES

FROM_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}
Value = Tensor | np.ndarray
#: An attribute that holds a list of integers, and may be left out.
Numbers = Sequence[int] | None

FP8 = tuple(np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"))
#: Kernels have no such types, so tensors hold their values, exactly, in wider ones.
CARRIERS: dict[np.dtype, np.dtype] = {
    **dict.fromkeys(FP8, np.dtype(np.float32)),
    **dict.fromkeys(map(np.dtype, (ml_dtypes.int4, ml_dtypes.int2)), np.dtype(np.int8)),
    **dict.fromkeys(map(np.dtype, (ml_dtypes.uint4, ml_dtypes.uint2)), np.dtype(np.uint8)),
}


def is_supported(dtype: np.dtype | None) -> bool:
    return dtype in FROM_NUMPY or dtype in CARRIERS


def carried(values: np.ndarray) -> np.ndarray:
    return values.astype(CARRIERS[values.dtype]) if values.dtype in CARRIERS else values


def is_known(*values: Any) -> bool:
    return not any(isinstance(value, Tensor) for value in values)


def are_fixed(sizes: Iterable[Extent]) -> bool:
    return all(map(is_fixed, sizes))


def settled(values: Any) -> np.ndarray:
    """Sizes become plain integers once none of them is symbolic."""
    array = np.asarray(values)
    if array.dtype != object or not are_fixed(array.flat):
        return array
    return np.array([simplify(size) for size in array.flat], np.int64).reshape(array.shape)


def sizes_array(sizes: Sequence[Extent]) -> np.ndarray:
    array = np.empty(len(sizes), object)
    array[:] = sizes
    return array


def sizes_in(values: np.ndarray | Sequence[Extent]) -> list[Extent]:
    """The numbers of an input or an attribute. Symbolic ones stay so."""
    return [simplify(size) for size in (values.ravel().tolist() if isinstance(values, np.ndarray) else values)]


def axis_of(axis: Extent, rank: int) -> int:
    if not -rank <= int(axis) < rank:
        raise InputError(f"axis {axis} is outside a shape of {rank} axes")
    return int(axis) % rank


def axes_of(given: np.ndarray | None, attribute: Sequence[int] | None, rank: int) -> list[int]:
    """Older opsets have an attribute where newer ones have an input."""
    axes = [axis_of(axis, rank) for axis in sizes_in((attribute or ()) if given is None else given)]
    if len(set(axes)) < len(axes):
        raise InputError(f"the axes {axes} name one twice")
    return axes
