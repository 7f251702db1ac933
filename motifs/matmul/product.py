"""What every matmul schedule is given: one input, and the segments of weights that it meets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from treadle.graph import Cursor, Operand, Term, grain_of
from treadle.lang import (
    Index,
    Value,
    as_value,
    block_threads,
    choose_pointer,
    f32,
    i64,
    loop,
    pointer,
    select,
    smaller,
    target,
    thread_index,
    u8,
    when,
)
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.formats.packing import Packed
from treadle.motifs.matmul.tokens import Tokens
from treadle.motifs.matmul.weights import PackedStrips, PlainStrips, Strips

#: (slot in the tile, row from the first band, lanes) -> finished sums.
ReadSums = Callable[[Index, Index, int], Value]


@dataclass(frozen=True)
class Segment:
    """A weight, or an interleaved pair of them, with its epilogue."""

    shape: Packed
    #: The parameter that points at the packed weight, or a plain array.
    memory: str | Operand
    #: The numbers by which the sinks know the product of each weight.
    results: tuple[int, ...]
    sinks: tuple[Term, ...]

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
                    own = Share(_strips(segment, matrix), block - start, segment.bands)
                    share, mine = _either(inside, own, share) if share else own, mine is True or inside | mine
            assert share is not None
            with when(mine):
                yield share

    def finish(
        self, segment: Segment, band: Index, bands: int, slot: Index, used: Index, read: ReadSums, batch: int = 1
    ) -> None:
        """The block runs the epilogue over `bands` bands and `used` slots. Each thread has `batch` places in flight."""
        order, threads = segment.shape.arrangement, block_threads()
        lanes = grain_of(segment.sinks, math.gcd(target().lanes, order.run, order.rows))
        across, base = bands * TILE_ROWS // order.weights // lanes, band * TILE_ROWS

        def place(item: Value) -> tuple[Cursor, Value]:
            token = smaller(item // across, used - 1) if batch > 1 else item // across
            packed = item % across * lanes
            column = order.original(base + (order.packed(0, packed) if order.weights > 1 else packed))[1]
            exists = (item < used * across) & (column < order.rows)
            column = select(column < order.rows, column, order.original(as_value(base))[1]) if batch > 1 else column

            def results(number: int, at: Cursor) -> Value:
                return read(token, order.packed(segment.results.index(number), at.column) - base, at.lanes)

            return Cursor(self.tokens.row(slot + token), column, lanes, results), exists

        for first in loop(thread_index(), used * across, threads * batch):
            places = [place(first + index * threads) for index in range(batch)]
            for at, _ in places if batch > 1 else ():
                at.read_for(segment.sinks)
            for at, exists in places:
                with when(exists):
                    at.run(segment.sinks)


def _strips(segment: Segment, matrix: Index) -> Strips:
    shape = segment.shape
    if isinstance(segment.memory, Operand):
        rows = shape.arrangement.rows
        return PlainStrips(segment.memory, rows, shape.columns, as_value(matrix).to(i64) * rows)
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
