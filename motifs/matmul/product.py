"""What every matmul schedule is given: one input, and the segments of weights that it meets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from treadle.graph import Cursor, Term, grain_of
from treadle.lang import (
    Index,
    Value,
    as_value,
    block_threads,
    choose_pointer,
    f32,
    i64,
    lane_index,
    loop,
    pointer,
    select,
    smaller,
    target,
    thread_index,
    u8,
    when,
)
from treadle.motifs.formats import Dense
from treadle.motifs.formats.arrangement import InOrder
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.formats.packing import Packed
from treadle.motifs.matmul.tokens import Tokens
from treadle.motifs.matmul.weights import PackedStrips, PlainStrips, Strips, TurnedStrips
from treadle.motifs.rows.sweep import read_along_rows

#: (slot in the tile, row from the first band, lanes) -> finished sums.
ReadSums = Callable[[Index, Index, int], Value]


@dataclass(frozen=True)
class Segment:
    """A weight, or an interleaved pair of them, with its epilogue."""

    shape: Packed
    #: The parameter that points at the packed weight, or the term that reads a plain one.
    memory: str | Term
    #: The numbers by which the sinks know the product of each weight.
    results: tuple[int, ...]
    sinks: tuple[Term, ...]
    #: The term reads the weight's transpose.
    turned: bool = False

    @property
    def bands(self) -> int:
        return self.shape.arrangement.tiles


@dataclass(frozen=True, eq=False)
class Share:
    """A block's share of a segment: it is block `index` of those that cover the segment's `bands`."""

    strips: Strips
    index: Value
    bands: Index


@dataclass(frozen=True)
class Product:
    segments: tuple[Segment, ...]
    tokens: Tokens

    @property
    def is_early(self) -> bool:
        """Whether weights may be read before the previous launch ends."""
        return self.tokens.known_early and all(isinstance(segment.memory, str) for segment in self.segments)

    def starts(self, bands_each: int) -> list[int]:
        """The first block of each segment, and then the number of blocks."""
        return list(accumulate((-(-segment.bands // bands_each) for segment in self.segments), initial=0))

    def each_segment(self, block: Value, bands_each: int) -> Iterator[tuple[Segment, Value]]:
        """Branches to the block's segment, and gives the block's place in it."""
        starts = self.starts(bands_each)
        for segment, start, end in zip(self.segments, starts, starts[1:]):
            with when(len(self.segments) == 1 or (block >= start) & (block < end)):
                yield segment, block - start

    def each_format(self, block: Value, bands_each: int, matrix: Index) -> Iterator[Share]:
        """Branches to the block's format. Segments of one format share the code that follows."""
        starts = self.starts(bands_each)
        formats = dict.fromkeys(segment.shape.format for segment in self.segments)
        for format in formats:
            share: Share | None = None
            mine: Value | bool = len(formats) == 1
            for segment, start, end in zip(self.segments, starts, starts[1:]):
                if segment.shape.format is format:
                    inside = (block >= start) & (block < end)
                    own = self.share(segment, block - start, matrix)
                    share, mine = _either(inside, own, share) if share else own, mine is True or inside | mine
            assert share is not None
            with when(mine):
                yield share

    def share(self, segment: Segment, index: Value, matrix: Index) -> Share:
        return Share(_strips(segment, matrix), index, segment.bands)


@dataclass(frozen=True, eq=False)
class Epilogue:
    """A segment's epilogue over a block's `bands` bands from `band`, and `used` slots from `slot`."""

    segment: Segment
    tokens: Tokens
    band: Index
    bands: int
    slot: Index
    used: Index
    read: ReadSums
    most_lanes: int
    #: One wave runs it, and not the whole block.
    by_wave: bool = False

    @property
    def lanes(self) -> int:
        order = self.segment.shape.arrangement
        return grain_of(self.segment.sinks, math.gcd(self.most_lanes, order.run, order.rows))

    @property
    def across(self) -> int:
        """The places in one slot."""
        return self.bands * TILE_ROWS // self.segment.shape.arrangement.weights // self.lanes

    def place(self, item: Value, harmless: bool = True) -> tuple[Cursor, Value]:
        """A place, and whether it exists. If `harmless`, one that does not exist may still be read."""
        segment, order, base = self.segment, self.segment.shape.arrangement, self.band * TILE_ROWS
        token, packed = item // self.across, item % self.across * self.lanes
        column = order.original(base + (order.packed(0, packed) if order.weights > 1 else packed))[1]
        exists = (token < self.used) & (column < order.rows)
        if harmless:
            token, column = select(exists, token, 0), select(exists, column, order.original(as_value(base))[1])

        def results(number: int, at: Cursor) -> Value:
            return self.read(token, order.packed(segment.results.index(number), at.column) - base, at.lanes)

        return Cursor(self.tokens.row(self.slot + token), column, self.lanes, results), exists

    def write(self, places: Sequence[tuple[Cursor, Value]]) -> None:
        for at, exists in places:
            with when(exists):
                at.run(self.segment.sinks)

    @property
    def team(self) -> tuple[Value, int]:
        return (lane_index(), target().wave) if self.by_wave else (thread_index(), block_threads())

    def prefetch(self) -> None:
        """Asks the cache for the matrices that it reads, such as a residual."""
        (me, threads), order = self.team, self.segment.shape.arrangement
        for term in read_along_rows(self.segment.sinks) if type(order) is InOrder else ():
            lines = -(-self.bands * TILE_ROWS * term.dtype.size // 128)
            for item in loop(me, self.used * lines, threads):
                column = self.band * TILE_ROWS + item % lines * (128 // term.dtype.size)
                term.address(self.tokens.row(self.slot + item // lines), column).prefetch()

    def run(self, batch: int = 1) -> None:
        """Each thread keeps `batch` places in flight."""
        me, threads = self.team
        for first in loop(me, self.used * self.across, threads * batch):
            places = [self.place(first + index * threads, batch > 1) for index in range(batch)]
            for at, _ in places if batch > 1 else ():
                at.read_for(self.segment.sinks)
            self.write(places)


def _strips(segment: Segment, matrix: Index) -> Strips:
    shape = segment.shape
    if isinstance(segment.memory, Term):
        assert isinstance(shape.format, Dense)
        rows, kind = shape.arrangement.rows, TurnedStrips if segment.turned else PlainStrips
        return kind(segment.memory, shape.format.dtype, rows, shape.columns, as_value(matrix).to(i64) * rows)
    memory, bands = pointer(segment.memory, u8).constant(), as_value(matrix).to(i64) * segment.bands
    magnitudes = (memory + shape.tiles_bytes).cast(f32) + bands * TILE_ROWS if shape.has_magnitudes else None
    return PackedStrips(shape.layout, shape.steps, memory + bands * (shape.steps * shape.layout.tile_bytes), magnitudes)


def _either(condition: Value, a: Share, b: Share) -> Share:
    first, second = a.strips, b.strips
    assert isinstance(first, PackedStrips) and isinstance(second, PackedStrips)
    magnitudes = (
        first.magnitudes and second.magnitudes and choose_pointer(condition, first.magnitudes, second.magnitudes)
    )
    strips = PackedStrips(first.layout, first.steps, choose_pointer(condition, first.memory, second.memory), magnitudes)
    return Share(strips, select(condition, a.index, b.index), select(condition, a.bands, b.bands))


def in_neighbourhoods(work: Value, tiles: Value, blocks: int, neighbours: int = 8) -> tuple[Value, Value]:
    """The tile of slots and the block of rows that a work item is. Neighbours share weights, through the cache."""
    group, within = work // (neighbours * blocks), work % (neighbours * blocks)
    width = smaller(tiles - group * neighbours, neighbours)
    return group * neighbours + within % width, within // width
