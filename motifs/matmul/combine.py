"""The pass before a product that writes its computed or column-major operands as plain rows, in one launch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treadle.graph import Apply, Arguments, Cursor, Group, Lowering, Operand, Store, Tensor, Term, ceil_div, product
from treadle.lang import Index, Value, barrier, f32, i32, join, loop, parameter, shared, smaller, thread_index, when
from treadle.motifs.matmul.origins import Origin, turned_term
from treadle.motifs.matmul.weights import transposed
from treadle.motifs.rows.core import launch_map, share_launch
from treadle.motifs.rows.schedules import RowKernel

#: A block turns a square of this side. A GPU's has as many threads as a map's, so that the two can share a launch.
_SIDE, _THREADS = 64, 256


@dataclass(frozen=True)
class Turn(RowKernel):
    """Reads down the columns and writes along the rows, so that both sides touch whole cache lines."""

    source: Term
    destination: Operand
    rows: str
    columns: int
    #: The lanes of a read, which divide the rows, and of a write, which divide the columns.
    down: int
    along: int
    threads: int
    name = "turn"

    def work(self, block: Value) -> None:
        across = -(-self.columns // _SIDE)
        turn = self.in_registers if self.threads == 1 else self.through_shared
        turn(block // across * _SIDE, block % across * _SIDE, parameter(self.rows).to(i32))

    def in_registers(self, top: Value, left: Value, rows: Value) -> None:
        size = min(self.down, self.along)
        for column in loop(left, smaller(left + _SIDE, self.columns), size):
            for row in loop(top, smaller(top + _SIDE, rows), size):
                square = [Cursor(column + index, row, size)[self.source] for index in range(size)]
                for index, values in enumerate(transposed(square)):
                    self.destination.store(Cursor(row + index, column, size), values)

    def runs(self, lanes: int) -> Iterable[tuple[Index, Index]]:
        """This thread's runs of the square: the line of each, and where in that it starts."""
        count = _SIDE * _SIDE // (lanes * self.threads)
        for turn in range(count) if count <= 4 else loop(count):
            item = thread_index() + turn * self.threads
            yield item // (_SIDE // lanes), item % (_SIDE // lanes) * lanes

    def through_shared(self, top: Value, left: Value, rows: Value) -> None:
        pitch = _SIDE + 1  # An odd pitch spreads a column over the banks.
        square = shared(f32, _SIDE * pitch)
        for column, row in self.runs(self.down):
            at = Cursor(smaller(left + column, self.columns - 1), smaller(top + row, rows - self.down), self.down)
            for lane, value in enumerate(at[self.source]):
                square[column * pitch + row + lane] = value
        barrier()
        for row, column in self.runs(self.along):
            with when((top + row < rows) & (left + column < self.columns)):
                values = join(square[(column + lane) * pitch + row] for lane in range(self.along))
                self.destination.store(Cursor(top + row, left + column, self.along), values)


def _launch(arguments: Arguments, tensor: Tensor, origin: Origin, after: Origin) -> Tensor:
    target, rows, columns = arguments.plan.target, product(tensor.shape[:-1]), int(tensor.shape[-1])
    if after.turned:
        result = arguments.plan.scratch(tensor.dtype, columns, *tensor.shape[:-1])
        sink = Apply(Store(), (arguments.operand(result, rows), turned_term(arguments, tensor)), tensor.dtype)
        launch_map(arguments, (sink,), columns, rows, core="combine")
        return result.transpose(*range(1, tensor.ndim), 0)
    result = arguments.plan.scratch(tensor.dtype, *tensor.shape)
    destination = arguments.operand(result, columns)
    if not origin.turned:
        sink = Apply(Store(), (destination, arguments.term(tensor, columns)), tensor.dtype)
        launch_map(arguments, (sink,), rows, columns, core="combine")
        return result
    widest = 16 // tensor.dtype.size if target.is_gpu else target.lanes
    down = next(lanes for lanes in (16, 8, 4, 2, 1) if lanes <= widest and tensor.shape[-2] % lanes == 0)
    sizes = arguments.variable(rows), columns, down, math.gcd(widest, columns), _THREADS if target.is_gpu else 1
    schedule = Turn(turned_term(arguments, tensor), destination, *sizes)
    arguments.launch(schedule, ceil_div(rows, _SIDE) * ceil_div(columns, _SIDE), "combine")
    return result


def combine(group: Group, plan: Lowering, operands: Sequence[tuple[Tensor, Origin, Origin]]) -> list[Tensor]:
    """Dense copies of the operands. Each comes with its origin, and the one that its copy is to have."""
    results: list[Tensor] = []
    for operand in operands:
        arguments = plan.arguments(group)
        if results:
            arguments.values.update(plan.launches[-1].arguments)  # New names then differ from the other's.
        results.append(_launch(arguments, *operand))
        if len(results) > 1:
            share_launch(arguments)
    return results
