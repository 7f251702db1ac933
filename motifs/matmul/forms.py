"""The forms that activations take for the schedules that multiply lane by lane, and the arithmetic of each."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from treadle.graph import Term
from treadle.lang import (
    ByteSum,
    Index,
    Pointer,
    SplitBytes,
    Value,
    across_lanes,
    byte_bias,
    f32,
    fma,
    fold,
    i8,
    i32,
    in_order,
    join,
    larger,
    target,
    u32,
    when,
)
from treadle.motifs.formats import Quantised
from treadle.motifs.formats.strips import Strip
from treadle.motifs.rows.sweep import Sweep

#: sums[strip][token]
Sums = list[list[Value]]


class Weights(Protocol):
    """A `Strip`, or a staged copy of a part of one."""

    @property
    def format(self) -> Quantised: ...
    def quad(self, index: int) -> Value | SplitBytes: ...
    def shortfall(self, group: int) -> Index: ...
    def affine(self, group: int) -> tuple[Value, Value | None]: ...
    def weight(self, column: int) -> Value: ...


@dataclass(frozen=True)
class FloatRows:
    """Plain f32, with zeros from the input's width up to `columns`."""

    columns: int
    name = "f32 rows"
    #: The fewest columns that `multiply` takes.
    step = 16

    @property
    def row_bytes(self) -> int:
        return self.offset(self.columns) + 64  # The padding keeps rows out of each other's cache sets.

    def offset(self, column: Index) -> Index:
        return column * 4

    @property
    def run(self) -> int:
        return 8 if target().is_gpu else 32

    def write(self, sweep: Sweep, x: Term, row: Pointer) -> None:
        for run in sweep.runs(self.columns):
            values = run.gather(lambda at: at[x])
            with when(run.column < self.columns):
                self.store(values, run.column, row)

    def store(self, values: Value, column: Index, row: Pointer) -> None:
        (row + self.offset(column)).cast(f32).store(values)

    def multiply(self, sums: Sums, strips: Sequence[Weights], rows: Sequence[Pointer], columns: int) -> Sums:
        """Adds the products of the strips' first `columns` weights with the activations at each of `rows`."""
        sums, together = [list(row) for row in sums], 4 if target().is_gpu else 1
        for first in range(0, columns, together):
            weights = [[strip.weight(first + i) for i in range(together)] for strip in strips]
            for token, row in enumerate(rows):
                for i, x in enumerate((row.cast(f32) + first).load(together)):
                    for place, own in enumerate(weights):
                        sums[place][token] = in_order(fma(own[i], x, sums[place][token]))
        return sums


@dataclass(frozen=True)
class ByteRows(FloatRows):
    """Records of 48 bytes: 32 int8 values, their f32 scale, and the sums of each 16 and of all 32.

    The sums carry a format's zero point and offset, so the codes are multiplied as they are stored.
    """

    byte_order: tuple[int, ...]
    #: If all the weights have one zero point and no offset, the sums are integers that are already multiplied by it,
    #: and each dot product starts from one. Otherwise they are floats.
    zero: int | None
    name, step = "int8 blocks", 32

    def offset(self, column: Index) -> Index:
        return column // 32 * 48

    def write(self, sweep: Sweep, x: Term, row: Pointer) -> None:
        team = 32 // self.run
        for run in sweep.runs(self.columns):
            values = run.gather(lambda at: at[x])
            # Comparing the bits lets a NaN win; the floor keeps 127 / largest finite.
            largest = larger(across_lanes(fold(abs(values).view(i32), larger), larger, team), 0x03800000).view(f32)
            codes = fma(values, 127 / largest, 1.5 * 2**23).view(i32) - 0x4B400000
            if team == 1:
                halves = [fold(half) for half in codes.split(16)]
            else:
                own = across_lanes(fold(codes), operator.add, team // 2)
                halves = [own, across_lanes(own, operator.add, 2, team // 2) - own]
            totals = join([*halves, halves[0] + halves[1]])
            totals = totals.to(f32) if self.zero is None else (totals * -self.zero).view(f32)
            ordered = codes[[quad + byte for quad in range(0, self.run, 4) for byte in self.byte_order]]
            record = row + self.offset(run.column)
            with when(run.column < self.columns):
                (record + run.column % 32).cast(u32).store(ordered.to(i8).view(u32))
                with when(run.column % 32 == 0):
                    (record + 32).cast(f32).store(join([largest * (1 / 127), totals]))

    def coefficients(self, strip: Weights, column: int) -> tuple[Value, Value | None]:
        """What multiplies the dot product of a column's group, and what multiplies the sum of its activations."""
        scale, offset = strip.affine(column // strip.format.group)
        if isinstance(strip, Strip) and self.zero is None and (zero := zero_of(strip.format)):
            offset = scale * -zero if offset is None else fma(scale, -zero, offset)
        return scale, offset

    def multiply(self, sums: Sums, strips: Sequence[Weights], rows: Sequence[Pointer], columns: int) -> Sums:
        format, sums = strips[0].format, [list(row) for row in sums]
        size = min(format.group, 32)
        for block in range(0, columns, 32):
            records, parts = [_Record(row + self.offset(block)) for row in rows], dict[tuple[int, int], Value]()
            for first in range(block, block + 32, size):
                which_sum = 11 if size == 32 else 9 + first % 32 // 16
                starts = [record[which_sum].view(i32) if self.zero else 0 for record in records]
                owed = [strip.shortfall(first // format.group) for strip in strips]
                dots = [[ByteSum(format.byte_bits, sums[0][0].lanes, own + start) for start in starts] for own in owed]
                for quad in range(first // 4, (first + size) // 4):
                    codes = [strip.quad(quad) for strip in strips]
                    for token, record in enumerate(records):
                        for place, own in enumerate(codes):
                            dots[place][token].add(own, record[quad % 8])
                for place, strip in enumerate(strips):
                    scale, offset = self.coefficients(strip, first)
                    for token, record in enumerate(records):
                        dot = dots[place][token].total().to(f32)
                        part = dot * scale if first == block else fma(dot, scale, parts[place, token])
                        part = part if offset is None else fma(offset, record[which_sum].view(f32), part)
                        if first + size < block + 32:
                            parts[place, token] = in_order(part)
                        else:
                            sums[place][token] = in_order(fma(part, record[8].view(f32), sums[place][token]))
        return sums


def zero_of(format: Quantised) -> int:
    """The zero point of a format's codes, as this target multiplies them."""
    return format.byte_zero - byte_bias(format.byte_bits)


class _Record:
    """A record's words. A GPU loads four at a time; a CPU broadcasts each straight from memory."""

    def __init__(self, start: Pointer) -> None:
        self.start, self.together = start.cast(u32), 4 if target().is_gpu else 1
        self.loaded: dict[int, Value] = {}

    def __getitem__(self, word: int) -> Value:
        first = word - word % self.together
        if first not in self.loaded:
            self.loaded[first] = (self.start + first).load(self.together)
        return self.loaded[first][word - first]
