"""Where a schedule's strips come from: a packed weight, or a plain array that is read where it lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from treadle.graph import Cursor, Operand, Term, grain_of
from treadle.lang import (
    DType,
    Index,
    Pointer,
    Value,
    as_value,
    f32,
    i64,
    join,
    lane_index,
    loop,
    otherwise,
    select,
    shared,
    smaller,
    target,
    u32,
    when,
)
from treadle.motifs.formats import DENSE
from treadle.motifs.formats.layout import TILE_ROWS, Layout, Section, Unit, layout_of
from treadle.motifs.formats.packing import tile_at
from treadle.motifs.formats.strips import Strip, strips_at_once


@dataclass(frozen=True, eq=False)
class PackedStrips:
    layout: Layout
    steps: int
    #: The matrix's first tile, and its first magnitude if it has those.
    memory: Pointer
    magnitudes: Pointer | None

    def tile(self, band: Index, step: Index) -> Pointer:
        return tile_at(self.memory, self.layout, self.steps, band, step)

    def strip(self, band: Index, step: Index, index: Index) -> Strip:
        return Strip.at(self.layout, self.tile(band, step), index)

    def prefetch(self, band: Index, step: Index) -> None:
        """A wave asks for a tile."""
        (self.tile(band, step) + smaller(lane_index() * 128, self.layout.tile_bytes - 1)).prefetch()


@dataclass(frozen=True, eq=False)
class PlainStrips:
    """Rows past the last repeat it, and columns past the last are zero."""

    #: An array, or the maps that compute the weights from arrays.
    operand: Term
    dtype: DType
    rows: int
    columns: int
    first_row: Index
    magnitudes = None

    @property
    def layout(self) -> Layout:
        return layout_of(DENSE[self.dtype if target().is_gpu else f32], target().is_gpu)

    @property
    def steps(self) -> int:
        return -(-self.columns // self.layout.span)

    def piece(self, row: Index, column: Index) -> Pointer:
        assert isinstance(self.operand, Operand)
        return self.operand.address(self._row(row)) + column

    def _row(self, row: Index) -> Value:
        return as_value(smaller(row, self.rows - 1)).to(i64) + self.first_row

    def _read(self, at: Cursor) -> Value:
        return self.operand.stored(at) if isinstance(self.operand, Operand) else at[self.operand].to(self.dtype)

    def prefetch(self, band: Index, step: Index) -> None:
        if isinstance(self.operand, Operand) and self.operand.step == 1:
            column = step * self.layout.span + lane_index() // TILE_ROWS % 2 * (self.layout.span // 2)
            self.piece(band * TILE_ROWS + lane_index() % TILE_ROWS, smaller(column, self.columns - 1)).prefetch()

    def run(self, row: Index, column: Index, count: int, is_inside: bool = False) -> Value:
        """Some of a row's weights. Unless they are known to be inside it, they are read in pieces that divide it."""
        lanes, row = grain_of([self.operand], count if is_inside else math.gcd(count, self.columns)), self._row(row)

        def piece(start: Index) -> Value:
            if is_inside or self.columns % self.layout.span == 0:
                return self._read(Cursor(row, start, lanes))
            values = self._read(Cursor(row, smaller(start, self.columns - lanes), lanes))
            return select(start < self.columns, values, 0.0)

        return join(piece(column + offset) for offset in range(0, count, lanes))

    def strip(self, band: Index, step: Index, index: Index) -> Strip:
        layout, lanes = self.layout, strips_at_once()
        row, column = band * TILE_ROWS + index // layout.parts, step * layout.span + index % layout.parts * layout.strip
        units = layout.sections[0].units

        @cache
        def square(first: int) -> list[Value]:
            return transposed([self.run(row + lane, column + first, lanes).to(f32) for lane in range(lanes)])

        def load(section: Section, unit: Unit) -> Value:
            place, count = units.index(unit), unit.size // layout.format.size
            if target().is_gpu:
                return self.run(row, column + place * count, count).view(u32)
            return square(place - place % lanes)[place % lanes].view(u32)

        return Strip(layout, load)


@dataclass(frozen=True, eq=False)
class TurnedStrips(PlainStrips):
    """Column-major weights on a CPU, whose lanes run down a column as its memory does. `operand` is the transpose."""

    def strip(self, band: Index, step: Index, index: Index) -> Strip:
        layout, lanes, row = self.layout, strips_at_once(), band * TILE_ROWS + index

        def column(place: Index, row: Index, count: int) -> Value:
            column, is_whole = step * layout.span + place, self.columns % layout.span == 0
            at = Cursor(column if is_whole else smaller(column, self.columns - 1), self._row(row), count)
            return at[self.operand] if is_whole else select(column < self.columns, at[self.operand], 0.0)

        if self.rows % TILE_ROWS == 0:
            return Strip(layout, lambda _, unit: column(layout.sections[0].units.index(unit), row, lanes).view(u32))
        square = shared(f32, layout.span * lanes)
        with when(row + lanes <= self.rows):
            for place in range(layout.span):
                (square + place * lanes).store(column(place, row, lanes))
        with otherwise():
            for item in loop(layout.span * lanes):
                square[item] = column(item // lanes, row + item % lanes, 1)
        return Strip(
            layout, lambda _, unit: (square + layout.sections[0].units.index(unit) * lanes).load(lanes).view(u32)
        )


Strips = PackedStrips | PlainStrips


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A square of vectors, turned by swapping ever larger blocks across its diagonal."""
    size, turned = len(rows), list(rows)
    for block in (1 << bit for bit in range(size.bit_length() - 1)):
        for first in (index for index in range(size) if not index & block):
            both = join([turned[first], turned[first + block]])
            turned[first] = both[[size + lane - block if lane & block else lane for lane in range(size)]]
            turned[first + block] = both[[size + lane if lane & block else lane + block for lane in range(size)]]
    return turned
