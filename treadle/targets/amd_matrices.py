"""AMD's matrix instructions: MFMA on waves of 64, and three generations of WMMA on waves of 32.

Each gives 16 x 16 sums in f32. The records differ from the manuals' tables in two ways that cost no instruction:

- A and B change places, which transposes the sums. A lane then holds one row of them, not a piece of every row.
- Depths are numbered as the sums' columns are. A product does not care, as long as A and B agree.

So one product's sums are the next one's A as they lie, except on RDNA 3.
"""

from __future__ import annotations

from typing import Any

from treadle.lang import DType, Matrix, bf16, f16
from treadle.lang.chip import Fragment, Intrinsic, matrix_record


def _dealt(run: int, wave: int) -> Fragment:
    """A lane has one row. The lanes that share it take turns along it, `run` columns at a time."""

    def layout(lane: Any, slot: Any) -> tuple[Any, Any]:
        return lane % 16, lane // 16 * run + slot // run * (run * wave // 16) + slot % run

    return layout


def _whole_row(lane: Any, slot: Any) -> tuple[Any, Any]:
    """RDNA 3 needs the same operand in both halves of the wave."""
    return lane % 16, slot


def _matrix(name: str, operands: str, dtype: DType, wave: int, depth: int, a: Fragment, c: Fragment) -> Matrix:
    slots = depth if a is _whole_row else 16 * depth // wave
    spelling, layouts = Intrinsic(f"llvm.amdgcn.{name}({operands})"), (a, lambda lane, slot: a(lane, slot)[::-1], c)
    return matrix_record(name, spelling, dtype, (16, 16, depth), (slots, slots, 256 // wave), layouts)


def _mfma(dtype: DType, depth: int, suffix: str) -> Matrix:
    name, operands = f"mfma.f32.16x16x{depth}{suffix}", "{2}, {1}, {0}, i32 0, i32 0, i32 0"
    return _matrix(name, operands, dtype, 64, depth, _dealt(4, 64), _dealt(4, 64))


def _wmma(dtype: DType, depth: int, a: Fragment, c: Fragment, operands: str = "{2}, {1}, {0}") -> Matrix:
    return _matrix(f"wmma.f32.16x16x{depth}.{dtype}", operands, dtype, 32, depth, a, c)


#: No operand is negated, and none is marked for reuse by the next instruction.
_UNMODIFIED = "i1 false, {2}, i1 false, {1}, i16 0, {0}, i1 false, i1 false"
_TYPES = (f16, bf16)

CDNA2 = {f16: _mfma(f16, 16, "f16"), bf16: _mfma(bf16, 16, "bf16.1k")}
CDNA4 = {dtype: _mfma(dtype, 32, f".{dtype}") for dtype in _TYPES}
RDNA3 = {dtype: _wmma(dtype, 16, _whole_row, _dealt(1, 32)) for dtype in _TYPES}
RDNA4 = {dtype: _wmma(dtype, 16, _dealt(8, 32), _dealt(8, 32)) for dtype in _TYPES}
GFX125 = {dtype: _wmma(dtype, 32, _dealt(8, 32), _dealt(8, 32), _UNMODIFIED) for dtype in _TYPES}
