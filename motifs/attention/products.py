"""Attention's two products on a GPU's matrix units: 16 rows of queries by a tile of keys, and weights by values."""

from __future__ import annotations

import numpy as np

from treadle.lang import (
    DType,
    Value,
    block_threads,
    f32,
    join,
    lane_index,
    run,
    shared,
    target,
    warpgroup,
    wave_barrier,
    wave_index,
    zeros,
)
from treadle.lang.chip import fragment_places
from treadle.lang.tiles import PANEL, Tile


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
        warpgroup.wait(later)
        return warpgroup.held(product)

    def padded(self, size: int) -> int:
        return -(-size // PANEL) * PANEL

    def scores(self, keys: Tile) -> Value:
        steps = [(query, keys.descriptor(0, d)) for d, query in zip(range(0, self.size, 16), self.queries)]
        return warpgroup.multiply(warpgroup.held(zeros(f32, self.keys // 2)), steps)

    def add_values(self, sums: Value, weights: Value, values: Tile) -> Value:
        steps = [(own, values.descriptor(16 * step)) for step, own in enumerate(self.as_operands(weights))]
        return warpgroup.multiply(warpgroup.held(sums), steps, turned=True)
