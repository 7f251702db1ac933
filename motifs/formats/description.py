"""How a weight format is described: where its bits lie in a block, and what they mean.

A weight is `scale * (code - zero) + offset`, or with a codebook `scale * codebook[code]`. The repacking kernel,
every matmul route, `dequantize` and `quantize` are all derived from that one description.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.errors import InputError, unknown
from treadle.lang import DType, bf16, f16, f32
from treadle.motifs.formats.soundness import faults_of


def bits(byte: int, first: int = 0, count: int = 8) -> list[int]:
    """`count` bits of a block, from bit `first` of a byte, lowest first."""
    return list(range(8 * byte + first, 8 * byte + first + count))


@dataclass(frozen=True, eq=False)
class Field:
    """A number for every `every` weights. `locate(i)` lists the bits of a block's i-th one, lowest first."""

    every: int
    locate: Callable[[int], Iterable[int]]
    #: "unsigned", "signed" (two's complement), "f16", "bf16" or "f32".
    kind: str = "unsigned"

    @cached_property
    def width(self) -> int:
        return len(list(self.locate(0)))

    @property
    def float_type(self) -> DType | None:
        return next((dtype for dtype in DENSE if dtype.name == self.kind), None)


def half(byte: int, every: int) -> Field:
    return Field(every, lambda index: bits(byte + 2 * index, 0, 16), "f16")


@dataclass(frozen=True, eq=False)
class Format:
    """`block` weights in `size` bytes. Making one registers it under its name."""

    name: str
    block: int
    size: int
    #: A format that is made on demand, from a file's settings, is not registered.
    listed: bool = field(default=True, kw_only=True)
    #: Whether a row may end partway through its last block, which is still stored whole.
    short_last_block: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not self.listed:
            return
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name) or self.name == "array":
            raise InputError(f"a format's name is lower-case letters, digits and _, as in q4_0, and not {self.name!r}")
        if self.name in FORMATS and _is_built_in(FORMATS[self.name]):
            raise InputError(f"{self.name} is a built-in format. Choose another name.")
        FORMATS[self.name] = self

    def row_bytes(self, columns: int) -> int:
        return -(-columns // self.block) * self.size

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Dense(Format):
    dtype: DType


@dataclass(frozen=True, eq=False, repr=False)
class Quantised(Format):
    codes: Field
    fields: Mapping[str, Field]
    #: Functions of a namespace of the fields as floats, written so that they work on arrays and on traced values.
    scale: Callable[[Any], Any]
    offset: Callable[[Any], Any] | None = None
    zero: int = 0
    #: Sixteen signed bytes.
    codebook: tuple[int, ...] | None = None
    #: Chooses the fields for blocks of floats, shaped [blocks, block]. Without it, the format can only be read.
    fit: Callable[[np.ndarray], Mapping[str, np.ndarray]] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for fault in faults_of(self) if self.listed else ():
            raise InputError(f"the format {self.name}: {fault}")
        super().__post_init__()

    @cached_property
    def group(self) -> int:
        """How many weights share a scale and an offset."""
        return min(field.every for field in self.fields.values())

    @cached_property
    def byte_bits(self) -> int:
        """Kernels see each code as an unsigned byte of this many bits, from which `byte_zero` is taken."""
        return (max(self.codebook) - min(self.codebook)).bit_length() if self.codebook else self.codes.width

    @cached_property
    def byte_zero(self) -> int:
        if self.codebook:
            return 128 if self.byte_bits == 8 else -min(self.codebook)
        return self.zero + (self.codes.kind == "signed" and 1 << self.codes.width - 1)

    @property
    def byte_table(self) -> list[int]:
        return [entry + self.byte_zero for entry in self.codebook or ()]

    def affine(self, fields: Mapping[str, Any]) -> tuple[Any, Any]:
        """The scale, and the offset or None."""
        named = SimpleNamespace(**fields)
        return self.scale(named), self.offset and self.offset(named)


def _is_built_in(format: Format) -> bool:
    """A user's own may be defined again, as it is when a notebook's cell runs twice."""
    return not isinstance(format, Quantised) or getattr(format.scale, "__module__", "").startswith(f"{__package__}.")


FORMATS: dict[str, Format] = {}
DENSE = {dtype: Dense(dtype.name, 1, dtype.size, dtype) for dtype in (f32, f16, bf16)}


def find_format(name: str | Format) -> Format:
    if isinstance(name, Format):
        return name
    if str(name).lower() not in FORMATS:
        raise unknown("weight format", name, FORMATS)
    return FORMATS[name.lower()]
