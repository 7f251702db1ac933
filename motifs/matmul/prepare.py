"""Preparing activations: the input's fused hooks, then the form that the multiply wants."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from treadle.graph import Cursor, Term
from treadle.lang import (
    Index,
    Pointer,
    as_value,
    await_predecessor,
    block_index,
    i32,
    i64,
    loop,
    parameter,
    pointer,
    smaller,
    target,
    u8,
    when,
)
from treadle.motifs.matmul.forms import FloatRows
from treadle.motifs.matmul.tokens import Tokens
from treadle.motifs.rows.sweep import Sweep, prefetch_row


@dataclass(frozen=True)
class Input:
    """A matmul's input, as the term that computes it."""

    x: Term
    width: int

    def sweep(self, row: Index, team: int, run: int) -> Sweep:
        sweep = Sweep(Cursor(row, 0, 1), [self.x], self.width, team, run)
        sweep.finish_reductions()
        return sweep

    def write(self, form: FloatRows, row: Index, destination: Pointer, team: int) -> None:
        form.write(self.sweep(row, team, form.run), self.x, destination)


class Destination(Protocol):
    def fill(self, source: Input, row: Index, slot: Index, team: int) -> None: ...


@dataclass(frozen=True)
class PreparedRows:
    """One row for each slot, in a lane-by-lane form."""

    form: FloatRows
    memory: str

    def row(self, slot: Index) -> Pointer:
        return pointer(self.memory, u8) + as_value(slot).to(i64) * self.form.row_bytes

    def fill(self, source: Input, row: Index, slot: Index, team: int) -> None:
        source.write(self.form, row, self.row(slot), team)


@dataclass(frozen=True)
class Prepare:
    """A block prepares `height` slots, one after another. On a GPU, a tile's unused slots repeat its last row."""

    source: Input
    tokens: Tokens
    destination: Destination
    tile: int
    height: str
    threads: int
    name, residency = "prepare", 1

    def body(self) -> None:
        if target().has("await_predecessor"):
            with when(block_index() == 0):
                prefetch_row([self.source.x], 0, self.source.width, self.threads)
        await_predecessor()
        height = parameter(self.height).to(i32)
        for slot in loop(block_index() * height, (block_index() + 1) * height):
            place, (_, used) = slot % self.tile, self.tokens.tile(slot // self.tile, self.tile)
            with when(used > 0 if target().is_gpu else place < used):
                row = self.tokens.row(slot - place + smaller(place, used - 1))
                self.destination.fill(self.source, row, slot, self.threads)
