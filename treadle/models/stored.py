"""Tensors as they lie in a model file: mapped into memory, and not decoded."""

import math
import mmap
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError

DOWNLOAD_AGAIN = "Download the file again."


class Block(NamedTuple):
    """A format's number in a GGUF header, and the values and bytes in one of its blocks."""

    number: int
    values: int
    size: int


# The gguf package has the same table, but importing it would add 60 ms to every start.
BLOCKS = {
    "f32": Block(0, 1, 4),
    "f16": Block(1, 1, 2),
    "q4_0": Block(2, 32, 18),
    "q4_1": Block(3, 32, 20),
    "q5_0": Block(6, 32, 22),
    "q5_1": Block(7, 32, 24),
    "q8_0": Block(8, 32, 34),
    "q2_k": Block(10, 256, 84),
    "q3_k": Block(11, 256, 110),
    "q4_k": Block(12, 256, 144),
    "q5_k": Block(13, 256, 176),
    "q6_k": Block(14, 256, 210),
    "q8_k": Block(15, 256, 292),
    "iq2_xxs": Block(16, 256, 66),
    "iq2_xs": Block(17, 256, 74),
    "iq3_xxs": Block(18, 256, 98),
    "iq1_s": Block(19, 256, 50),
    "iq4_nl": Block(20, 32, 18),
    "iq3_s": Block(21, 256, 110),
    "iq2_s": Block(22, 256, 82),
    "iq4_xs": Block(23, 256, 136),
    "i8": Block(24, 1, 1),
    "i16": Block(25, 1, 2),
    "i32": Block(26, 1, 4),
    "i64": Block(27, 1, 8),
    "f64": Block(28, 1, 8),
    "iq1_m": Block(29, 256, 56),
    "bf16": Block(30, 1, 2),
    "tq1_0": Block(34, 256, 54),
    "tq2_0": Block(35, 256, 66),
    "mxfp4": Block(39, 32, 17),
    "nvfp4": Block(40, 64, 36),
    "q1_0": Block(41, 128, 18),
}


class Span(NamedTuple):
    """A run of bytes in a mapped file."""

    mapping: mmap.mmap
    start: int
    size: int


@dataclass(eq=False)
class StoredTensor:
    """One tensor's bytes, with its shape in NumPy's order. `format` is a key of BLOCKS."""

    name: str
    format: str
    shape: tuple[int, ...]
    spans: tuple[Span, ...] = field(repr=False)

    @cached_property
    def data(self) -> NDArray[np.uint8]:
        """The bytes, flat and read-only, at whatever alignment the file gave them.

        This is a view of the file, unless the tensor is a stack of experts that were stored apart.
        Those are copied together on first use, so that a loader holds only one stack at a time.
        """
        views = [np.frombuffer(mapping, np.uint8, size, start) for mapping, start, size in self.spans]
        data = views[0] if len(views) == 1 else np.concatenate(views)
        data.flags.writeable = False
        return data

    def release(self) -> None:
        """Drop the tensor from resident memory. It stays valid: the next use reads it from the file again."""
        vars(self).pop("data", None)
        for mapping, start, size in self.spans:
            lead = start % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_DONTNEED, start - lead, size + lead)


def map_file(path: Path) -> mmap.mmap:
    """Map a file of weights for reading."""
    if not path.is_file():
        raise InputError(f"{path} is missing. {DOWNLOAD_AGAIN}")
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if mapping[:23] == b"version https://git-lfs":
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    return mapping


def locate(path: Path, mapping: mmap.mmap, name: str, format: str, shape: tuple[int, ...], start: int) -> StoredTensor:
    """The tensor that a header describes, once it is known to lie inside the file."""
    block = BLOCKS[format]
    if 0 in shape or math.prod(shape[-1:]) % block.values:
        raise InputError(f"{path}: tensor {name!r} has shape {shape}, which {format} cannot hold. {DOWNLOAD_AGAIN}")
    size = math.prod(shape) // block.values * block.size
    if start + size > len(mapping):
        raise InputError(
            f"{path} is cut short: it has {len(mapping)} bytes, and tensor {name!r} ends at {start + size}. "
            + DOWNLOAD_AGAIN
        )
    return StoredTensor(name, format, shape, (Span(mapping, start, size),))


def by_name(path: Path, tensors: list[StoredTensor]) -> dict[str, StoredTensor]:
    """Index freshly located tensors, refusing two that have the same name or share bytes."""
    named: dict[str, StoredTensor] = {}
    ends: dict[mmap.mmap, int] = {}
    for tensor in sorted(tensors, key=lambda tensor: tensor.spans[0].start):
        ((mapping, start, size),) = tensor.spans
        if tensor.name in named or start < ends.get(mapping, 0):
            raise InputError(f"{path}: tensor {tensor.name!r} repeats or overlaps another. {DOWNLOAD_AGAIN}")
        named[tensor.name], ends[mapping] = tensor, start + size
    return named
