"""Row publish: writing rows to the places that a list of indices names, in the form that the cache keeps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import InputError
from treadle.graph import (
    Cursor,
    Hook,
    IndexCheck,
    Node,
    Operand,
    Size,
    Tensor,
    Term,
    apply,
    as_tensor,
    current_graph,
    product,
)
from treadle.lang import Value, f16, f32, fold, i8, i32, i64, larger, pointer, round_even, select, u8, when
from treadle.motifs.formats.legacy import Q8_0


def index_tensor(value: Any, name: str) -> Tensor:
    indices = as_tensor(value, name)
    if not indices.dtype.is_integer:
        raise InputError(f"{name} must be integers, not {indices.dtype}")
    return indices


def report_fault(condition: Value) -> None:
    """Tells the host of a bad index. It raises at the next synchronisation."""
    with when(condition):
        pointer("fault", i32).store(1)


@dataclass(frozen=True)
class Publish(Hook):
    #: How many of the core's rows make one published row: a per-head norm, for one, works head by head.
    pieces: int = 1
    writes, outer_axes = True, 1

    def in_rows_of(self, width: Size, node: Node) -> Hook:
        return replace(self, pieces=int(product(node.output.shape[1:]) // width))

    @contextmanager
    def destination(self, at: Cursor, indices: Term, limit: Term) -> Iterator[Cursor]:
        index = at[indices][0].to(i64)
        report_fault(index >= at[limit])
        with when((index >= 0) & (index < at[limit])):
            yield at.moved(row=index * self.pieces + at.row % self.pieces)

    def value(self, at: Cursor, cache: Operand, rows: Term, indices: Term, limit: Term) -> Value:
        values = at[rows]
        with self.destination(at, indices, limit) as there:
            cache.store(there, values)
        return values


@dataclass(frozen=True)
class PublishQ8(Publish):
    """Each piece of a block works out the block's scale for itself, so no thread waits for another."""

    local, grain = False, 8

    def input_width(self, place: int, width: Any) -> Size:
        return width // Q8_0.block * Q8_0.size if place == 0 else width

    def value(self, at: Cursor, cache: Operand, rows: Term, indices: Term, limit: Term) -> Value:
        block, place = at.column // Q8_0.block, at.column % Q8_0.block
        largest = abs(at[rows].to(f32)).view(i32)
        for start in range(0, Q8_0.block, at.lanes):  # Comparing the bits lets a NaN win.
            largest = larger(largest, abs(at.moved(column=block * Q8_0.block + start)[rows].to(f32)).view(i32))
        scale = (fold(largest, larger).view(f32) / 127).to(f16)
        steps = round_even(at[rows] * select(scale.to(f32) > 0, 1 / scale.to(f32), 0.0))
        codes = larger(-127, -larger(-127, -steps.to(i32))).to(i8)
        with self.destination(at, indices, limit) as there:
            first = cache.address(there.row, block * Q8_0.size).aligned(1)
            (first + 2 + place).store(codes.view(u8))
            with when(place == 0):
                first.cast(f16).store(scale)
        return at[rows]


def q8_width(cache: Tensor, name: str) -> int:
    """The number of values in each row of a cache of Q8_0 blocks."""
    if cache.shape[-1] % Q8_0.size or cache.strides[-1] != 1:
        raise InputError(f"{name} is {cache}: as uint8 it must be contiguous Q8_0 blocks, of 34 bytes for 32 values")
    return int(cache.shape[-1]) // Q8_0.size * Q8_0.block


def publish(cache: Any, rows: Any, indices: Any) -> Tensor:
    """cache[indices[i]] = rows[i], in place. A negative index is padding. A uint8 cache of floats holds Q8_0."""
    cache, rows, indices = as_tensor(cache, "cache"), as_tensor(rows, "rows"), index_tensor(indices, "indices")
    quantised = cache.dtype is u8 and rows.dtype.is_float and cache.ndim > 1
    row_shape = (*cache.shape[1:-1], q8_width(cache, "cache")) if quantised else cache.shape[1:]
    if indices.ndim != 1 or not cache.ndim or rows.shape != (indices.shape[0], *row_shape):
        raise InputError(f"rows is {rows}, but cache {cache} and indices {indices} need {[*indices.shape, *row_shape]}")
    if not quantised and rows.dtype is not cache.dtype and not (rows.dtype.is_float and cache.dtype.is_float):
        raise InputError(f"rows of {rows.dtype} cannot be written to a cache of {cache.dtype}")
    [int(extent) for extent in row_shape]  # These become constants of the plan.
    current_graph().checks.append(IndexCheck("indices", indices, None, cache.shape[0], distinct=True))
    places = indices.reshape(rows.shape[0], *[1] * len(row_shape)).broadcast_to(rows.shape)
    apply(PublishQ8() if quantised else Publish(), [cache, rows, places], rows.shape, rows.dtype, limit=cache.shape[0])
    return cache
