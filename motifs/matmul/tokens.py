"""Which row of the input each *slot* of a schedule holds, and which matrix of a stack multiplies it.

Schedules work on tiles of slots. The used slots of a tile come first, and share one matrix.
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle.graph import Cursor, Operand
from treadle.lang import (
    Index,
    Value,
    as_value,
    await_predecessor,
    barrier,
    i32,
    i64,
    loop,
    parameter,
    pointer,
    select,
    shared,
    smaller,
    thread_index,
    u32,
    variable,
    when,
)
from treadle.motifs.rows.publish import report_fault


@dataclass(frozen=True)
class Tokens:
    """The plain case: slot i is row i, and there is one matrix."""

    #: The parameter that counts the rows.
    count: str
    #: Which weights a tile needs is known before the previous launch ends.
    known_early = True

    def tile(self, index: Value, size: int) -> tuple[Index, Value]:
        """A tile's matrix, and how many of its slots are used."""
        return 0, smaller(parameter(self.count).to(i32) - index * size, size)

    def row(self, slot: Index) -> Index:
        return slot

    def first_in_matrix(self, index: Value, size: int) -> Value:
        """A tile's first row, among the rows of its matrix. Rows that choose their matrices have no such order."""
        return index * size


@dataclass(frozen=True)
class BatchedTokens(Tokens):
    """Each matrix has the next `each` rows, in `tiles` tiles of its own."""

    each: str
    tiles: str
    size: int

    def _locate(self, tile: Index) -> tuple[Value, Value]:
        """A tile's matrix, and its first row among that matrix's."""
        tiles = parameter(self.tiles).to(u32)
        matrix = as_value(tile).to(u32) // tiles
        return matrix.to(i32), (tile - matrix * tiles).to(i32) * self.size

    def tile(self, index: Value, size: int) -> tuple[Index, Value]:
        (matrix, first), each = self._locate(index), parameter(self.each).to(i32)
        return matrix, select(matrix * each < parameter(self.count), smaller(each - first, size), 0)

    def first_in_matrix(self, index: Value, size: int) -> Value:
        return self._locate(index)[1]

    def row(self, slot: Index) -> Index:
        matrix, first = self._locate(slot // self.size)
        return matrix * parameter(self.each).to(i32) + first + slot % self.size


def _expert(ids: Operand, row: Index, experts: int) -> tuple[Value, Value]:
    """A row's matrix and whether it exists; one that does not is reported."""
    chosen = Cursor(row, 0, 1)[ids].to(i64)
    exists = (chosen >= 0) & (chosen < experts)
    report_fault(~exists)
    return select(exists, chosen, 0).to(i32), exists


@dataclass(frozen=True)
class ChosenTokens(Tokens):
    """Tiles of one slot, each with the matrix that its row chose."""

    ids: Operand
    experts: int
    known_early = False

    def tile(self, index: Value, size: int) -> tuple[Index, Value]:
        matrix, exists = _expert(self.ids, index, self.experts)
        return matrix, exists.to(i32)


@dataclass(frozen=True)
class SortedTokens(Tokens):
    """Rows gathered by matrix, from the tables that `Sort` writes."""

    rows: str
    tiles: str
    known_early = False

    def tile(self, index: Value, size: int) -> tuple[Index, Value]:
        matrix, used = (pointer(self.tiles, i32) + 2 * index).load(2)
        return matrix, used

    def row(self, slot: Index) -> Index:
        return pointer(self.rows, i32)[slot]


@dataclass(frozen=True)
class Sort:
    """One block counts the rows of each matrix, and deals them into tiles. No result depends on a row's slot."""

    tokens: SortedTokens
    ids: Operand
    experts: int
    tile_size: int
    tile_count: str
    threads: int
    name, residency = "sort", 1

    def body(self) -> None:
        await_predecessor()
        me, count, size = thread_index(), parameter(self.tokens.count).to(i32), self.tile_size
        counts, cursors, tiles = shared(i32, self.experts), shared(i32, self.experts), pointer(self.tokens.tiles, i32)
        for expert in loop(me, self.experts, self.threads):
            counts[expert] = 0
        for word in loop(me, 2 * parameter(self.tile_count), self.threads):
            tiles[word] = 0
        barrier()
        for row in loop(me, count, self.threads):
            expert, exists = _expert(self.ids, row, self.experts)
            (counts + expert).atomic_add(exists.to(i32))
        barrier()
        for expert in loop(me, self.experts, self.threads):
            first = variable(0)
            for earlier in loop(expert):
                first += (counts[earlier] + size - 1) // size
            cursors[expert] = first * size
            for start in loop(0, counts[expert], size):
                tiles[2 * (first + start // size)] = expert
                tiles[2 * (first + start // size) + 1] = smaller(counts[expert] - start, size)
        barrier()
        for row in loop(me, count, self.threads):
            expert, exists = _expert(self.ids, row, self.experts)
            with when(as_value(exists)):
                pointer(self.tokens.rows, i32)[(cursors + expert).atomic_add(1)] = row
