"""The DLPack protocol's structures: reading another library's array, and lending ours."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import InputError
from treadle.lang import DType, bf16
from treadle.lang.types import DTYPES

_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_TYPE_CODES = {dtype: (4 if dtype is bf16 else _CODES[dtype.kind], 8 * dtype.size) for dtype in DTYPES.values()}
_TYPES = {code: dtype for dtype, code in _TYPE_CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_pointer_in(capsule, b"dltensor"))


class Borrowed(NamedTuple):
    """Another library's memory, valid while `capsule` lives. Strides count elements; None means dense."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    capsule: Any


def borrow(capsule: Any) -> Borrowed:
    tensor = _tensor_in(capsule)
    dtype = _TYPES.get((tensor.code, tensor.bits * tensor.lanes))
    if dtype is None:
        raise InputError(f"DLPack type code {tensor.code} with {tensor.bits} bits is not supported")
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else None
    return Borrowed(
        (tensor.data or 0) + tensor.byte_offset, dtype, tuple(tensor.shape[: tensor.rank]), strides, capsule
    )


class _Described:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def as_numpy(
    address: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None, owner: object
) -> np.ndarray:
    """Memory as a NumPy array of unsigned integers of the type's size, which keeps `owner` alive."""
    if not address:
        return np.empty(shape, f"<u{dtype.size}")
    steps = strides and tuple(stride * dtype.size for stride in strides)
    interface = {"version": 3, "data": (address, False), "shape": shape, "strides": steps, "typestr": f"<u{dtype.size}"}
    return np.asarray(_Described(interface, owner))


def lend(address: int, dtype: DType, shape: tuple[int, ...], device: tuple[int, int], owner: object) -> Any:
    """A capsule for dense memory. NumPy makes it and keeps `owner` alive; only the type and device are ours."""
    capsule = as_numpy(address, dtype, shape, None, owner).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.code, tensor.device[:] = _TYPE_CODES[dtype][0], device
    return capsule
