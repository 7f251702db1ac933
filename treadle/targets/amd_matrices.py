"""AMD's matrix instructions: MFMA on waves of 64, and three generations of WMMA on waves of 32.

Each gives 16 x 16 sums in f32. A lane holds one row of A, and the same depths of one column of B and of C.
"""

from __future__ import annotations

from typing import Any

from treadle.lang import DType, Matrix, bf16, f16
from treadle.lang.chip import Fragment, Intrinsic, matrix_record


def _dealt(run: int, wave: int) -> Fragment:
    """The groups of 16 lanes take turns down a matrix's rows, `run` rows at a time."""

    def layout(lane: Any, slot: Any) -> tuple[Any, Any]:
        return lane // 16 * run + slot // run * (run * wave // 16) + slot % run, lane % 16

    return layout


def _whole_column(lane: Any, slot: Any) -> tuple[Any, Any]:
    """RDNA 3 needs the same operand in both halves of the wave."""
    return slot, lane % 16


def _matrix(name: str, operands: str, dtype: DType, wave: int, depth: int, b: Fragment, c: Fragment) -> Matrix:
    slots = depth if b is _whole_column else 16 * depth // wave
    spelling, layouts = Intrinsic(f"llvm.amdgcn.{name}({operands})"), (lambda lane, slot: b(lane, slot)[::-1], b, c)
    return matrix_record(name, spelling, dtype, (16, 16, depth), (slots, slots, 256 // wave), layouts)


def _mfma(dtype: DType, depth: int, suffix: str) -> Matrix:
    name, operands = f"mfma.f32.16x16x{depth}{suffix}", "{1}, {2}, {0}, i32 0, i32 0, i32 0"
    return _matrix(name, operands, dtype, 64, depth, _dealt(depth // 4, 64), _dealt(4, 64))


def _wmma(dtype: DType, depth: int, b: Fragment, c: Fragment, operands: str = "{1}, {2}, {0}") -> Matrix:
    return _matrix(f"wmma.f32.16x16x{depth}.{dtype}", operands, dtype, 32, depth, b, c)


#: No operand is negated, and none is marked for reuse by the next instruction.
_UNMODIFIED = "i1 false, {1}, i1 false, {2}, i16 0, {0}, i1 false, i1 false"
_TYPES = (f16, bf16)

CDNA2 = {f16: _mfma(f16, 16, "f16"), bf16: _mfma(bf16, 16, "bf16.1k")}
CDNA4 = {dtype: _mfma(dtype, 32, f".{dtype}") for dtype in _TYPES}
RDNA3 = {dtype: _wmma(dtype, 16, _whole_column, _dealt(1, 32)) for dtype in _TYPES}
RDNA4 = {dtype: _wmma(dtype, 16, _dealt(4, 32), _dealt(8, 32)) for dtype in _TYPES}
GFX125 = {dtype: _wmma(dtype, 32, _dealt(8, 32), _dealt(8, 32), _UNMODIFIED) for dtype in _TYPES}
