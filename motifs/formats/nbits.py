"""The weights of ONNX's MatMulNBits. A format is described on demand for each width, block and type of scale."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from treadle.lang import bf16
from treadle.motifs.formats.description import Field, Quantised, bits
from treadle.motifs.formats.weight import Weight
from treadle.runtime.arrays import dtype_of

#: A CPU's kernel is unrolled over a block, so a longer one is stored as several that repeat its scale.
LONGEST_BLOCK = 128


@cache
def nbits_format(width: int, block: int, scale_type: np.dtype, zero_type: np.dtype | None) -> Quantised:
    """A block holds its codes, low bits first, then its scale, then its zero point if it has one of its own."""
    middle, size, fields = 1 << width - 1, block * width // 8, {}
    for name, dtype in (("scale", scale_type), ("zero", zero_type)):
        if dtype is not None:
            whole = dtype == np.uint8
            places = bits(size, 0, width if whole else 8 * dtype.itemsize)
            fields[name] = Field(block, [places].__getitem__, "unsigned" if whole else dtype_of(dtype).name)
            size += dtype.itemsize
    return Quantised(
        "_".join([f"nbits{width}x{block}", *(field.kind for field in fields.values())]), block, size,
        codes=Field(1, lambda i: bits(0, i * width, width)),
        fields=fields,
        scale=lambda f: f.scale, zero=middle,
        offset=None if zero_type is None else lambda f: f.scale * (middle - f.zero),
        listed=False, short_last_block=True,
    )  # fmt: skip


def unpack_bits(packed: np.ndarray, width: int) -> np.ndarray:
    """The numbers in each row of bytes, low bits first."""
    numbers = packed[..., None] >> np.arange(0, 8, width, dtype=np.uint8) & (1 << width) - 1
    return numbers.reshape(*packed.shape[:-1], -1)


def pack_bits(numbers: np.ndarray, width: int) -> np.ndarray:
    """The inverse of `unpack_bits` for a matrix. Each row is padded to a whole byte."""
    padded = np.pad(numbers.astype(np.uint8), [(0, 0), (0, -numbers.shape[1] % (8 // width))])
    shifted = padded.reshape(len(numbers), -1, 8 // width) << np.arange(0, 8, width, dtype=np.uint8)
    return np.ascontiguousarray(shifted.sum(-1, dtype=np.uint8))


@dataclass(frozen=True)
class Blocks:
    """(code - zero) * scale. `codes` has a row of bytes for each output; scales and zeros are [N, blocks]."""

    width: int
    block: int
    columns: int
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None

    def compact(self) -> Blocks:
        """Scales that came from bf16 weights are held exactly by bf16, which saves a tenth of the reading."""
        if self.scales.dtype != np.float32 or (halves := self.scales.view(np.uint16))[:, ::2].any():
            return self
        return replace(self, scales=halves[:, 1::2].view(bf16.numpy))


class NBitsWeight(Weight):
    """It puts codes, scales and zero points together only while it is being packed."""

    def __init__(self, parts: Blocks) -> None:
        self.parts = parts = parts.compact()
        zero_type = None if parts.zeros is None else parts.zeros.dtype
        format = nbits_format(parts.width, min(parts.block, LONGEST_BLOCK), parts.scales.dtype, zero_type)
        super().__init__(format, (len(parts.codes), parts.columns))

    def blocks(self) -> np.ndarray:
        parts, block = self.parts, self.format.block
        count, code_bytes = -(-parts.columns // block), block * parts.width // 8
        codes = parts.codes[:, : count * code_bytes]
        if missing := count * code_bytes - codes.shape[1]:
            codes = np.pad(codes, [(0, 0), (0, missing)])
        numbers = [field for field in (parts.scales, parts.zeros) if field is not None]
        columns = [codes.view(f"V{code_bytes}"), *(n.repeat(parts.block // block, 1)[:, :count] for n in numbers)]
        return np.rec.fromarrays(columns).view(np.ndarray).ravel().view(np.uint8)
