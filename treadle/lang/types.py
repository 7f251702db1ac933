"""The element types of values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Literal

import numpy as np

Kind = Literal["bool", "int", "uint", "float", "address"]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Kind
    bits: int
    #: NumPy's name for it.
    numpy_name: str

    @cached_property
    def numpy(self) -> np.dtype:
        if self.numpy_name == "bfloat16":  # It takes longer to import than NumPy itself.
            import_module("ml_dtypes")
        return np.dtype(self.numpy_name)

    @cached_property
    def size(self) -> int:
        """Bytes per element in memory."""
        return -(-self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Pickles as a reference to the one instance, since types compare by identity."""
        return "boolean" if self is boolean else self.name


boolean = DType("bool", "bool", 1, "bool")
i8, i16, i32, i64 = (DType(f"i{bits}", "int", bits, f"int{bits}") for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"u{bits}", "uint", bits, f"uint{bits}") for bits in (8, 16, 32, 64))
f16, f32, f64 = (DType(f"f{bits}", "float", bits, f"float{bits}") for bits in (16, 32, 64))
bf16 = DType("bf16", "float", 16, "bfloat16")

global_address = DType("global_address", "address", 64, "uint64")
shared_address = DType("shared_address", "address", 64, "uint64")
map_address = DType("map_address", "address", 64, "uint64")

DTYPES = {dtype.name: dtype for dtype in (f32, f16, bf16, f64, i8, i16, i32, i64, u8, u16, u32, u64, boolean)}
BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in DTYPES.values()}
UNSIGNED = {8: u8, 16: u16, 32: u32, 64: u64}


def from_numpy(dtype: np.dtype) -> DType | None:
    return BY_NUMPY_NAME.get(dtype.name) if dtype.isnative else None


def promote(a: DType, b: DType) -> DType:
    """The type in which `a` and `b` are combined: a float if either is one, then the wider, then the unsigned."""
    if {a, b} == {f16, bf16}:
        return f32
    return max(a, b, key=lambda dtype: (dtype.is_float, dtype.bits, dtype.kind == "uint"))
