"""Reading the rows that a list of indices names, from an array or from a packed weight."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from treadle.errors import InputError
from treadle.graph import (
    Core,
    Cursor,
    Group,
    Hook,
    IndexCheck,
    Lowering,
    Node,
    Operand,
    Size,
    Tensor,
    Term,
    apply,
    as_tensor,
    current_graph,
    grain_of,
    product,
)
from treadle.lang import (
    Value,
    await_predecessor,
    barrier,
    block_index,
    f32,
    i64,
    join,
    loop,
    otherwise,
    pointer,
    select,
    shared,
    thread_index,
    u8,
    variable,
    when,
    zeros,
)
from treadle.motifs.formats import Weight
from treadle.motifs.formats.arrangement import InOrder
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.formats.packing import Packed, tile_at
from treadle.motifs.formats.strips import Strip
from treadle.motifs.formats.weight import Packing
from treadle.motifs.rows.publish import index_tensor, report_fault


@dataclass(frozen=True)
class Gather(Hook):
    #: The axes of the indices.
    leading: int

    def row_width(self, node: Node) -> Size:
        return product(node.output.shape[self.leading :])

    def in_memory(self, place: int) -> bool:
        return place == 0

    def value(self, at: Cursor, table: Operand, indices: Term, limit: Term) -> Value:
        index = at[indices][0].to(i64)
        values = variable(zeros(table.dtype, at.lanes))
        with when((index >= 0) & (index < at[limit])):
            values.set(table.stored(at.moved(row=index)))
        with otherwise():
            report_fault(index == index)
        return values.get()


@dataclass(frozen=True)
class Unpack:
    """A block decodes one row, a strip to a thread, and then writes it in order."""

    packed: Packed
    table: str
    indices: Operand
    sinks: tuple[Term, ...]
    name, residency = "unpack", 1

    @property
    def threads(self) -> int:
        return 128 if self.packed.on_gpu else 1

    def body(self) -> None:
        await_predecessor()
        packed, layout, token = self.packed, self.packed.layout, block_index()
        index = Cursor(token, 0, 1)[self.indices].to(i64)
        exists = (index >= 0) & (index < packed.arrangement.rows)
        report_fault(~exists)
        row, chunk = select(exists, index, 0), 4096
        values, lanes = shared(f32, chunk + layout.span), grain_of(self.sinks, math.gcd(packed.columns, 4))
        for first in loop(0, packed.columns, chunk):
            count = select(first + chunk < packed.columns, chunk, packed.columns - first)
            for start in loop(thread_index() * layout.strip, count, self.threads * layout.strip):
                tile = tile_at(
                    pointer(self.table, u8), layout, packed.steps, row // TILE_ROWS, (first + start) // layout.span
                )
                strip = Strip.at(layout, tile, row % TILE_ROWS * layout.parts + start // layout.strip % layout.parts, 1)
                for quad in range(0, layout.strip, 4):
                    (values + start + quad).store(select(exists, join(strip.weight(quad + i) for i in range(4)), 0.0))
            barrier()
            for column in loop(thread_index() * lanes, count, self.threads * lanes):
                Cursor(token, first + column, lanes, lambda _, at: (values + at.column % chunk).load(at.lanes)).run(
                    self.sinks
                )
            barrier()


@dataclass(frozen=True)
class GetRows(Core):
    def lower(self, group: Group, plan: Lowering) -> None:
        (node,), (finish,), arguments = group.cores, group.finishes, plan.arguments(group)
        table, indices = node.extras["table"], node.inputs[0]
        packed = Packed(table.format, InOrder(table.shape[0]), table.shape[1], plan.target.is_gpu)
        memory, sinks = arguments.prepared(Packing(packed), [table]), arguments.sinks(finish.nodes, finish.width)
        arguments.launch(Unpack(packed, memory, arguments.operand(indices, 1), sinks), indices.size, "get_rows")


def gather(table: Any, indices: Any, name: str = "indices") -> Tensor:
    """table[indices]. Rows of a `Weight` come out as f32."""
    indices = index_tensor(indices, name)
    table = table if isinstance(table, Weight) else as_tensor(table, "table")
    if not table.shape or (isinstance(table, Weight) and len(table.shape) != 2):
        raise InputError(f"table is {table}, which has no rows to get")
    current_graph().checks.append(IndexCheck(name, indices, 0, table.shape[0], distinct=False))
    shape = (*indices.shape, *map(int, table.shape[1:]))
    if isinstance(table, Weight):
        if not table.shape[0] and indices.size:
            raise InputError(f"table is {table}, which has no rows to get")
        return apply(GetRows(), [indices[..., None]], shape, f32, table=table)
    places = indices.reshape(*indices.shape, *[1] * (table.ndim - 1)).broadcast_to(shape)
    return apply(Gather(indices.ndim), [table, places], shape, table.dtype, limit=table.shape[0])
