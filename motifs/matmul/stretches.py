"""How a persistent launch divides its tiles among its blocks.

Blocks take whole tiles in turn. With stream-K, the steps of the tiles that are left after the last whole round are
dealt out evenly instead. Each wave then leaves its sums in memory, and the last to arrive adds them in a fixed order.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treadle.lang import (
    Index,
    Pointer,
    Value,
    Variable,
    f32,
    i32,
    i64,
    join,
    lane_index,
    larger,
    loop,
    pointer,
    select,
    shuffle,
    smaller,
    variable,
    wave_barrier,
    when,
    zeros,
)

#: A shorter stretch costs more in sums than it saves in steps.
SHORTEST = 4


@dataclass(frozen=True, eq=False)
class Stretch:
    item: Value
    first: Index
    end: Index


class Rounds:
    def __init__(self, items: Value, steps: int, block: Value, blocks: Value) -> None:
        self.items, self.steps, self.block, self.blocks = items, steps, block, blocks

    def stretches(self, only_first: bool) -> Iterator[Stretch]:
        for item in [self.block] if only_first else loop(self.block, self.items, self.blocks):
            yield Stretch(item, 0, self.steps)

    @contextmanager
    def completed(self, stretch: Stretch, sums: Variable, wave: Value, waves: int) -> Iterator[None]:
        """Runs its body in the one wave that has a tile's whole sums. Each block has `waves`, and this is `wave`."""
        yield


class Streamed(Rounds):
    """`memory` has room for two tiles of sums for each block, and `counters` a zero for each wave of each block."""

    def __init__(self, items: Value, steps: int, block: Value, blocks: Value, memory: str, counters: str) -> None:
        super().__init__(items, steps, block, blocks)
        self.memory, self.counters, self.rounds = pointer(memory, f32), pointer(counters, i32), items // blocks
        self.whole = self.rounds * blocks
        self.share = larger(((items - self.whole) * steps + blocks - 1) // blocks, min(SHORTEST, steps))

    def stretches(self, only_first: bool) -> Iterator[Stretch]:
        """A share is at most a tile long, so it meets at most two."""
        start, steps = self.block * self.share, self.steps
        for turn in loop(1 if only_first else self.rounds + 2):
            is_whole, tile = turn < self.rounds, start // steps + turn - self.rounds
            item = select(is_whole, turn * self.blocks + self.block, self.whole + tile)
            first = select(is_whole, 0, larger(start - tile * steps, 0))
            end = select(is_whole, steps, smaller(start + self.share - tile * steps, steps))
            with when((item < self.items) & (first < end)):
                yield Stretch(item, first, end)

    @contextmanager
    def completed(self, stretch: Stretch, sums: Variable, wave: Value, waves: int) -> Iterator[None]:
        tile, is_last = stretch.item - self.whole, variable(1)

        def pieces(block: Value) -> list[Pointer]:
            place = 2 * block + tile - block * self.share // self.steps
            own = self.memory + (place * waves + wave).to(i64) * (32 * sums.lanes) + 4 * lane_index()
            return [own + 32 * first for first in range(0, sums.lanes, 4)]

        with when(stretch.end - stretch.first < self.steps):
            low, high = tile * self.steps // self.share, ((tile + 1) * self.steps - 1) // self.share + 1
            for piece, values in zip(pieces(self.block), sums.get().split(4)):
                piece.store(values)
            wave_barrier()
            with when(lane_index() == 0):
                is_last.set(((self.counters + tile * waves + wave).atomic_add(1) == high - low - 1).to(i32))
            wave_barrier()
            is_last.set(shuffle(is_last.get(), 0))
            with when(is_last != 0):
                sums.set(zeros(f32, sums.lanes))
                for block in loop(low, high):
                    sums += join(piece.load(4) for piece in pieces(block))
        with when(is_last != 0):
            yield
