"""The statements that only compute, as NumPy functions.

A value is an array of [threads, lanes], with a single row if all threads agree. Nothing changes one in place.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from treadle.lang import DType, Instruction, boolean
from treadle.lang.ir import Statement

Function = Callable[..., np.ndarray]


def storage(dtype: DType) -> np.dtype:
    """Addresses are signed here, since NumPy turns the sum of a u64 and a signed offset into a float."""
    return np.dtype(np.int64) if dtype.kind == "address" else dtype.numpy


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    kind = a.dtype.kind
    return a // b if kind == "u" else (a - np.fmod(a, b)) // b if kind == "i" else a / b


def _fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return (a.astype(np.float64) * b + c).astype(a.dtype)


#: These work lane by lane, so one lane can stand for a constant whose lanes are equal.
LANEWISE: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "trunc": np.trunc,
    "fma": _fused,
    "select": np.where,
    "offset": np.add,
}


def _convert(statement: Statement, goal: DType) -> Function:
    kind = storage(goal)
    return lambda a: a.astype(kind)


def _bitcast(statement: Statement, goal: DType) -> Function:
    kind = storage(goal)
    if statement.operands[0].dtype is boolean:
        return lambda a: np.packbits(a, 1, bitorder="little").view(kind)
    if goal is boolean:
        return lambda a: np.unpackbits(np.ascontiguousarray(a).view(np.uint8), 1, bitorder="little").view(kind)
    if goal.bits == statement.operands[0].dtype.bits:
        return lambda a: a.view(kind)
    return lambda a: np.ascontiguousarray(a).view(kind)


def _pick(statement: Statement, goal: DType) -> Function:
    lanes, first = statement.detail, statement.detail[0]
    if lanes == tuple(range(first, first + len(lanes))):
        run = (slice(None), slice(first, first + len(lanes)))
        return lambda a: a[run]
    places = np.array(lanes)
    return lambda a: a.take(places, 1)


def _joined(*parts: np.ndarray) -> np.ndarray:
    rows = max(map(len, parts))
    return np.concatenate([part if len(part) == rows else part.repeat(rows, 0) for part in parts], 1)


RESHAPING: dict[str, Callable[[Statement, DType], Function]] = {
    "convert": _convert,
    "bitcast": _bitcast,
    "pick": _pick,
    "join": lambda statement, goal: _joined,
}


def _apply(record: Instruction, size: int, wave: int, *operands: np.ndarray) -> np.ndarray:
    assert record.result is not None
    rows = size if record.collective else max(map(len, operands), default=1)
    shape = (-1, wave) if record.collective else (rows,)
    shaped = [(a if len(a) == rows else a.repeat(rows, 0)).reshape(*shape, a.shape[1]) for a in operands]
    return np.asarray(record.meaning(*shaped), storage(record.result[0])).reshape(rows, -1)


def function_of(statement: Statement, size: int, wave: int) -> Function | None:
    """What a statement computes for a block of `size` threads, or None if it does more than compute."""
    if statement.op in LANEWISE:
        return LANEWISE[statement.op]
    if statement.op in RESHAPING:
        assert statement.result is not None
        return RESHAPING[statement.op](statement, statement.result.dtype)
    if statement.op == "instruction" and not statement.detail.effects:
        return partial(_apply, statement.detail, size, wave)
    return None
