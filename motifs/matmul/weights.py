"""Where a schedule's strips come from: a packed weight, or a plain array that is read where it lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from treadle.graph import Cursor, Operand
from treadle.lang import Index, Pointer, Value, as_value, f32, i64, join, lane_index, select, smaller, target, u32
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

    def piece(self, row: Index, column: Index) -> Pointer:
        """Where eight neighbouring 16-bit weights of a dense format lie."""
        tile, span = self.tile(row // TILE_ROWS, column // self.layout.span), self.layout.span
        return tile + 2 * (row % TILE_ROWS * span + column % span)


@dataclass(frozen=True, eq=False)
class PlainStrips:
    """Rows past the last repeat it, and columns past the last are zero."""

    operand: Operand
    rows: int
    columns: int
    first_row: Index
    magnitudes = None

    @property
    def layout(self) -> Layout:
        return layout_of(DENSE[self.operand.dtype if target().is_gpu else f32], target().is_gpu)

    @property
    def steps(self) -> int:
        return -(-self.columns // self.layout.span)

    def piece(self, row: Index, column: Index) -> Pointer:
        row = as_value(smaller(row, self.rows - 1)).to(i64) + self.first_row
        return self.operand.address(row) + column

    def prefetch(self, band: Index, step: Index) -> None:
        if isinstance(self.operand, Operand) and self.operand.step == 1:
            column = step * self.layout.span + lane_index() // TILE_ROWS % 2 * (self.layout.span // 2)
            self.piece(band * TILE_ROWS + lane_index() % TILE_ROWS, smaller(column, self.columns - 1)).prefetch()

    def _run(self, row: Index, column: Index, count: int) -> Value:
        lanes = math.gcd(count, self.columns, self.operand.grain)
        row = as_value(smaller(row, self.rows - 1)).to(i64) + self.first_row

        def piece(start: Index) -> Value:
            if self.columns % self.layout.span == 0:
                return self.operand.stored(Cursor(row, start, lanes))
            values = self.operand.stored(Cursor(row, smaller(start, self.columns - lanes), lanes))
            return select(start < self.columns, values, 0.0)

        return join(piece(column + offset) for offset in range(0, count, lanes))

    def strip(self, band: Index, step: Index, index: Index) -> Strip:
        layout, lanes = self.layout, strips_at_once()
        row, column = band * TILE_ROWS + index // layout.parts, step * layout.span + index % layout.parts * layout.strip
        units = layout.sections[0].units

        @cache
        def square(first: int) -> list[Value]:
            return transposed([self._run(row + lane, column + first, lanes).to(f32) for lane in range(lanes)])

        def load(section: Section, unit: Unit) -> Value:
            place, count = units.index(unit), unit.size // layout.format.size
            if target().is_gpu:
                return self._run(row, column + place * count, count).view(u32)
            return square(place - place % lanes)[place % lanes].view(u32)

        return Strip(layout, load)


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
