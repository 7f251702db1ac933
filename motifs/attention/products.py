"""Attention's two products on a GPU's matrix units: 16 rows of queries by a tile of keys, and weights by values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from treadle.lang import (
    DType,
    Index,
    Pointer,
    Value,
    block_threads,
    f32,
    join,
    lane_index,
    run,
    shared,
    target,
    u64,
    wave_barrier,
    wave_index,
    zeros,
)
from treadle.lang.chip import Fragment, fragment_places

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


class WaveProducts:
    """With a wave's own matrix instruction. Sums are vectors of the instruction's results, end to end."""

    #: Products run on while other work is done, and must be `finished` before they are used.
    asynchronous = False

    def __init__(self, dtype: DType, size: int, keys: int) -> None:
        self.dtype, self.keys, self.matrix = dtype, keys, target().matrices[dtype]
        self.size = self.padded(size)
        matrix, wave = self.matrix, target().wave
        rows, columns = fragment_places(matrix.c, wave, matrix.slots("c"))
        tiled = (
            np.tile(rows, matrix.depth // matrix.columns),
            np.hstack([columns + c for c in range(0, matrix.depth, matrix.columns)]),
        )
        #: Where a lane's results are not already its next operand, weights pass through shared memory.
        is_operand = all(map(np.array_equal, tiled, fragment_places(matrix.a, wave, matrix.slots("a"))))
        self.exchange = None if is_operand else shared(dtype, block_threads() // wave * matrix.rows * PANEL)

    def padded(self, size: int) -> int:
        return -(-size // 32) * 32

    def places(self, columns: int) -> list[tuple[int, int]]:
        """The row and column of each lane of a sum of so many columns, from where lane 0 of it lies."""
        own = [self.matrix.c(0, slot) for slot in range(self.matrix.slots("c"))]
        return [(row, first + column) for first in range(0, columns, self.matrix.columns) for row, column in own]

    def load_queries(self, tile: Tile) -> None:
        matrix = self.matrix
        self.queries = [tile.fragment(matrix.a, matrix.slots("a"), 0, d) for d in range(0, self.size, matrix.depth)]

    def scores(self, keys: Tile) -> Value:
        matrix, sums = self.matrix, []
        for key in range(0, self.keys, matrix.columns):
            total = zeros(f32, matrix.slots("c"))
            for d in range(0, self.size, 32):
                if target().has("load_matrices"):
                    piece = keys.at(lane_index() % 8, lane_index() // 8 * 8 + d % PANEL, key, d // PANEL)
                    operands = run(target().records["load_matrices"](False), piece.address).view(self.dtype).split(4)
                else:
                    operands = [
                        keys.fragment(matrix.b, matrix.slots("b"), key, d + i, True) for i in range(0, 32, matrix.depth)
                    ]
                for query, operand in zip(self.queries[d // matrix.depth :], operands):
                    total = run(matrix.instruction, total, query, operand)
            sums.append(total)
        return join(sums)

    def finished(self, product: Value, later: int = 0) -> Value:
        """Waits for a product, after which `later` more were started."""
        return product

    def as_operands(self, weights: Value) -> list[Value]:
        matrix, narrow = self.matrix, weights.to(self.dtype)
        if self.exchange is None:
            return narrow.split(matrix.slots("a"))
        own, (first_row, first_column) = (
            Tile(self.exchange + wave_index() * (matrix.rows * PANEL), matrix.rows),
            matrix.c(lane_index(), 0),
        )
        wave_barrier()
        for (row, column), weight in zip(self.places(self.keys), narrow):
            own.at(first_row + row, first_column + column).store(weight)
        wave_barrier()
        return [own.fragment(matrix.a, matrix.slots("a"), 0, key) for key in range(0, self.keys, matrix.depth)]

    def add_values(self, sums: Value, weights: Value, values: Tile) -> Value:
        matrix, totals = self.matrix, sums.split(self.matrix.slots("c"))
        for key, own in zip(range(0, self.keys, matrix.depth), self.as_operands(weights)):
            for d in range(0, self.size, 16):
                if target().has("load_matrices"):
                    piece = values.at(lane_index() % 16, lane_index() // 16 * 8 + d % PANEL, key, d // PANEL)
                    operands = run(target().records["load_matrices"](True), piece.address).view(self.dtype).split(4)
                else:
                    operands = [values.column_fragment(matrix.b, matrix.slots("b"), key, d)]
                for place, operand in enumerate(operands, d // matrix.columns):
                    totals[place] = run(matrix.instruction, totals[place], own, operand)
        return join(totals)


class WarpgroupProducts(WaveProducts):
    """With Hopper's instruction, which reads keys and values from shared memory itself."""

    asynchronous = True

    def finished(self, product: Value, later: int = 0) -> Value:
        run(target().records["warpgroup_await"](later))
        return run(target().records["hold"](f32, product.lanes), product)

    def padded(self, size: int) -> int:
        return -(-size // PANEL) * PANEL

    def scores(self, keys: Tile) -> Value:
        steps = [
            (query, keys.at(0, d % PANEL, 0, d // PANEL)) for d, query in zip(range(0, self.size, 16), self.queries)
        ]
        return self.multiply(zeros(f32, self.keys // 2), steps, 1, False)

    def add_values(self, sums: Value, weights: Value, values: Tile) -> Value:
        steps = [(own, values.at(0, 0, 16 * step)) for step, own in enumerate(self.as_operands(weights))]
        return self.multiply(sums, steps, values.rows * 8, True)

    def multiply(self, sums: Value, steps: list[tuple[Value, Pointer]], panel_stride: int, turned: bool) -> Value:
        records = target().records
        hold, instruction = (
            records["hold"](f32, sums.lanes),
            records["warpgroup_multiply"](self.dtype, 2 * sums.lanes, turned),
        )
        sums, operands = run(hold, sums), [run(records["hold"](self.dtype, 8), operand) for operand, _ in steps]
        run("warpgroup_fence")
        for operand, (_, start) in zip(operands, steps):
            descriptor = (start.address.view(u64) >> 4 & 0x3FFF) | (1 << 62 | 64 << 32 | panel_stride << 16)
            sums = run(instruction, sums, operand, descriptor)
        run("warpgroup_commit")
        return sums
