"""Tiles in shared memory, in the form that matrix units read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from treadle.lang.chip import Fragment, fragment_places
from treadle.lang.memory import Pointer
from treadle.lang.threads import lane_index
from treadle.lang.tracing import target
from treadle.lang.types import u64
from treadle.lang.value import Index, Value, join

PANEL = 64


@dataclass(frozen=True, eq=False)
class Tile:
    """16-bit values in shared memory, as panels of 64 columns whose rows are swizzled to spread them over the banks."""

    memory: Pointer
    rows: int

    def at(self, row: Index, column: Index, rows_on: int = 0, panels_on: int = 0) -> Pointer:
        """The constant parts of a place go in `rows_on`, a multiple of 8, and `panels_on`."""
        place = (column // PANEL * self.rows + row) * PANEL + (column % PANEL ^ row % 8 * 8)
        return self.memory + place + (panels_on * self.rows + rows_on) * PANEL

    @staticmethod
    def place_of(element: Index, rows: int) -> tuple[Index, Index]:
        """The row and column that an element holds."""
        row = element // PANEL % rows
        return row, element // (PANEL * rows) * PANEL + (element % PANEL ^ row % 8 * 8)

    def fragment(self, layout: Fragment, slots: int, row: int, column: int, turned: bool = False) -> Value:
        """A matrix operand whose corner is at (row, column). If `turned`, the operand's rows are the tile's columns."""
        first = [layout(0, slot)[:: -1 if turned else 1] for slot in range(slots)]
        lanes = next(
            n
            for n in (8, 4, 2, 1)
            if slots % n == 0 and first[:n] == [(first[0][0], first[0][1] + i) for i in range(n)]
        )
        places = (layout(lane_index(), slot)[:: -1 if turned else 1] for slot in range(0, slots, lanes))
        return join(self.at(r, c + column % PANEL, row, column // PANEL).load(lanes) for r, c in places)

    def column_fragment(self, layout: Fragment, slots: int, row: int, column: int) -> Value:
        """The same for an operand of 16 columns, of which each lane has one.

        Where the swizzle is the same in all lanes, most of it is a constant offset, and two addresses serve every read.
        """
        if np.any(fragment_places(layout, target().wave, slots)[0][:, 0] % 8):
            return self.fragment(layout, slots, row, column)
        own_row, own_column = layout(lane_index(), 0)
        starts = [self.memory + (own_row * PANEL + (own_column ^ flip)) for flip in (0, 8)]
        first = column // PANEL * self.rows + row
        rows = (layout(0, slot)[0] for slot in range(slots))
        return join(starts[r % 2][(first + r) * PANEL + (column % PANEL ^ r % 8 // 2 * 16)] for r in rows)

    def from_row(self, row: Index) -> Tile:
        return Tile(self.memory + row * PANEL, self.rows)

    def descriptor(self, row: int = 0, column: int = 0) -> Value:
        """How Hopper names the part from (row, column) on: its address, the steps to the next panel and to the next
        eight rows, in units of 16 bytes, and the swizzle."""
        start = self.memory.address.view(u64) >> 4 & 0x3FFF
        within = ((column // PANEL * self.rows + row) * PANEL + column % PANEL) // 8
        return (start | (1 << 62 | 64 << 32 | self.rows * 8 << 16)) + within
