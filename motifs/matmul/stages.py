"""Activations as stages for the matrix schedule. A tile of slots is contiguous, so one plain copy fetches a step."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.lang import (
    BoxRing,
    Index,
    Pointer,
    Value,
    as_value,
    clamp,
    exponent_of,
    f16,
    f32,
    i32,
    i64,
    join,
    larger,
    loop,
    pointer,
    power_of_two,
    prefetch_map,
    ring,
    run,
    select,
    target,
    thread_index,
    u8,
    u32,
    when,
)
from treadle.lang.boxes import Boxes
from treadle.lang.rings import Ring
from treadle.lang.tiles import PANEL
from treadle.motifs.matmul.multipliers import DEPTH, MULTIPLIERS, PARTS, STAGE_COLUMNS, StageOrder, StripOrder
from treadle.motifs.matmul.prepare import Input


@dataclass(frozen=True)
class PreparedStages:
    order: StageOrder
    #: Slots in a tile, the weights' strip, and the padded number of columns.
    tokens: int
    strip: int
    columns: int
    memory: str
    #: Before it is narrowed to f16, each row is divided by a power of two, which is kept here.
    factors: str | None
    #: With split columns: counters that the multiply needs zeroed, and how many each tile has.
    counters: tuple[str, int] | None

    #: The stages of a step lie one after another.
    is_apart = True

    @property
    def stage_bytes(self) -> int:
        return self.tokens * self.order.row_bytes

    def stage(self, tile: Index, index: Index) -> Pointer:
        stages = self.columns // STAGE_COLUMNS
        return pointer(self.memory, u8) + (as_value(tile).to(i64) * stages + index) * self.stage_bytes

    def ring(self, tile: Value, first: Value, steps: int, stages: int, slots: int, tokens: int) -> Ring:
        """Of `steps` steps of so many `stages`, from step `first`."""
        return ring(lambda step: self.stage(tile, (first + step) * stages), steps, stages * self.stage_bytes, slots)

    def fill(self, source: Input, row: Index, slot: Index, team: int) -> None:
        sweep, order, span = source.sweep(row, team, 8), self.order, PARTS * self.strip
        inverse: Value | float = 1.0
        if self.factors:
            largest = sweep.reduce(lambda at: abs(at[source.x].to(f32)), larger, 0.0)
            exponent = clamp(exponent_of(largest) - 14, -126, 126)
            inverse = power_of_two(-exponent)
            with when(thread_index() == 0):
                pointer(self.factors, f32)[slot] = power_of_two(exponent)
        for own in sweep.runs(self.columns):
            values, column = (own.gather(lambda at: at[source.x]) * inverse).to(order.dtype), own.column
            stage = self.stage(
                slot // self.tokens, column // span * (self.strip // DEPTH) + column % self.strip // DEPTH
            )
            part, place = column % span // self.strip, column % DEPTH
            if order.run == 2:  # The four parts' lanes trade pairs, so that each has 16 bytes to store.
                values, part, place = _traded(values, part, self.strip // 8), as_value(0), place + 2 * part
            with when(column < self.columns):
                for index, piece in enumerate(values.split(16 // order.dtype.size)):
                    order.address(stage, slot % self.tokens, order.place(part, place + index * piece.lanes)).store(
                        piece
                    )
        if self.counters:
            name, count = self.counters
            with when(slot % self.tokens == 0):
                for counter in loop(thread_index(), count, team):
                    pointer(name, i32)[slot // self.tokens * count + counter] = 0


@dataclass(frozen=True)
class BoxedStages:
    """An f16 input that the copy engine reads where it lies, for strips as wide as its panels."""

    name: str
    columns: int
    order, strip, factors, counters, is_apart = StripOrder(f16, *MULTIPLIERS["wave"][1:]), PANEL, None, None, False

    def ring(self, tile: Value, first: Value, steps: int, stages: int, slots: int, tokens: int) -> Ring:
        size = tokens * self.order.row_bytes

        def boxes(step: Value) -> Boxes:
            return (([0, (first + step) * stages + at, tile * tokens, 0], at * size) for at in range(0, stages, PARTS))

        with when(thread_index() == 0):
            prefetch_map(self.name)
        return BoxRing(self.name, boxes, steps, stages * size, slots)


def _traded(values: Value, member: Index, apart: int) -> Value:
    """Four lanes, `apart` from each other, turn their 4 x 4 words about the diagonal."""
    words = list(values.view(u32))
    for bit in (1, 2):
        upper = as_value(member & bit) != 0
        for low in (index for index in range(4) if not index & bit):
            given = run(target().records["shuffle_xor"](apart * bit), select(upper, words[low], words[low + bit]))
            words[low], words[low + bit] = select(upper, given, words[low]), select(upper, words[low + bit], given)
    return join(words).view(values.dtype)
