"""The order of a packed weight's rows. Rows that an epilogue combines are put in the same tile, eight by eight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from treadle.lang import select
from treadle.motifs.formats.layout import TILE_ROWS

_RUN = TILE_ROWS // 2


@dataclass(frozen=True)
class InOrder:
    """Also the base of the others. `rows` counts the rows of one weight, which are the columns of its product."""

    rows: int
    weights = 1
    #: The most neighbouring rows that stay neighbours.
    run = TILE_ROWS

    @property
    def tiles(self) -> int:
        return -(-self.rows * self.weights // TILE_ROWS)

    def packed(self, weight: int, row: Any) -> Any:
        return row

    def original(self, packed: Any) -> tuple[Any, Any]:
        """Which weight a packed row comes from, and which of its rows."""
        return 0, packed


@dataclass(frozen=True)
class Paired(InOrder):
    """Two weights whose products meet, such as gate and up."""

    weights, run = 2, _RUN

    def packed(self, weight: Any, row: Any) -> Any:
        return row // _RUN * TILE_ROWS + weight * _RUN + row % _RUN

    def original(self, packed: Any) -> tuple[Any, Any]:
        return packed // _RUN % 2, packed // TILE_ROWS * _RUN + packed % _RUN


@dataclass(frozen=True)
class Halves(InOrder):
    """In each head, row i meets row i + half, as in rope."""

    head: int
    half: int
    run = _RUN

    def packed(self, weight: int, row: Any) -> Any:
        place = row % self.head
        return select(place < 2 * self.half, row - place + Paired(0).packed(place // self.half, place % self.half), row)

    def original(self, packed: Any) -> tuple[Any, Any]:
        place = packed % self.head
        side, index = Paired(0).original(place)
        return 0, select(place < 2 * self.half, packed - place + side * self.half + index, packed)
