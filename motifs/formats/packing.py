"""Repacking a weight for a device, with kernels that are generated from its layout."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from treadle.lang import (
    Index,
    Pointer,
    Value,
    across_lanes,
    as_value,
    await_predecessor,
    block_index,
    choose_pointer,
    exponent_of,
    f32,
    i64,
    join,
    larger,
    loop,
    parameter,
    pointer,
    power_of_two,
    select,
    smaller,
    target,
    thread_index,
    u8,
    u32,
    variable,
    when,
)
from treadle.lang.types import UNSIGNED
from treadle.motifs.formats.arrangement import InOrder
from treadle.motifs.formats.description import Format, Quantised
from treadle.motifs.formats.layout import TILE_ROWS, Bit, Layout, layout_of
from treadle.motifs.formats.strips import Strip, unit_address


@dataclass(frozen=True)
class Packed:
    """The shape of a packed weight. Tiles run along each band of 16 rows in turn, and then to the next matrix.

    On a GPU, a quantised weight's tiles are followed by a power of two for each row, at or below its largest
    scale. Matrix units divide by it, so that widened weights fit f16 whatever their size.
    """

    format: Format
    arrangement: InOrder
    columns: int
    on_gpu: bool
    matrices: int = 1

    @property
    def layout(self) -> Layout:
        return layout_of(self.format, self.on_gpu)

    @property
    def steps(self) -> int:
        """Tiles along a band."""
        return -(-self.columns // self.layout.span)

    @property
    def bands(self) -> int:
        return self.matrices * self.arrangement.tiles

    @property
    def tiles_bytes(self) -> int:
        return self.bands * self.steps * self.layout.tile_bytes

    @property
    def has_magnitudes(self) -> bool:
        return self.on_gpu and isinstance(self.format, Quantised)

    @property
    def size(self) -> int:
        return self.tiles_bytes + self.has_magnitudes * 4 * TILE_ROWS * self.bands


def tile_at(memory: Pointer, layout: Layout, steps: Index, band: Index, step: Index) -> Pointer:
    return memory.cast(u8) + (as_value(band).to(i64) * steps + step) * layout.tile_bytes


@dataclass(frozen=True)
class Pack:
    """A thread moves the bits of one row of one tile. Sizes are parameters, so one kernel serves many shapes."""

    format: Format
    #: Its number of rows is not used.
    arrangement: InOrder
    on_gpu: bool
    #: The last tile of each band is only partly filled.
    ragged: bool
    name, residency = "pack", 1

    @property
    def threads(self) -> int:
        return 8 * TILE_ROWS if self.on_gpu else 1

    def body(self) -> None:
        await_predecessor()
        layout, format = layout_of(self.format, self.on_gpu), self.format
        rows, bands, steps, row_bytes = map(parameter, ("rows", "bands", "steps", "row_bytes"))
        band, span_bytes = block_index(), layout.span // format.block * format.size
        for item in loop(thread_index(), steps * TILE_ROWS, self.threads):
            step, tile_row = item // TILE_ROWS, item % TILE_ROWS
            weight, row = self.arrangement.original(band % bands * TILE_ROWS + tile_row)
            source = choose_pointer(as_value(weight) == 0, pointer("first", u8, 1), pointer("second", u8, 1))
            source += (band // bands * rows + smaller(row, rows - 1)) * row_bytes + step * span_bytes
            read = self._reader(source, span_bytes, row_bytes - step * span_bytes)
            tile = tile_at(pointer("packed", u8), layout, steps, band, step)
            for section, unit in layout.units:
                for part, bits in enumerate(unit.bits):
                    words = join(_assemble(read, bits[start : start + 32]) for start in range(0, len(bits), 32))
                    unit_address(layout, tile, tile_row * layout.parts + part, section, unit).store(words)

    def _reader(self, source: Pointer, span_bytes: int, left: Value) -> _Reader:
        return _Reader(source, self.format.size if self.ragged else span_bytes, left if self.ragged else None)


class _Reader:
    """Loads windows of up to four bytes that stay inside one piece of the source. Pieces past its end are zero."""

    def __init__(self, source: Pointer, piece: int, left: Value | None) -> None:
        self.source, self.piece, self.left = source, piece, left
        self.size = 4 if piece >= 4 else 2
        self.load = cache(self._load)

    def window(self, bit: int) -> int:
        piece, byte = divmod(bit // 8, self.piece)
        return piece * self.piece + min(byte - byte % 2, self.piece - self.size)

    def _load(self, start: int) -> Value:
        exists = True if self.left is None else start < self.left
        address = self.source + (start if self.left is None else select(exists, start, 0))
        word = address.cast(UNSIGNED[8 * self.size]).load().to(u32)
        return word if self.left is None else select(exists, word, 0)


def _assemble(read: _Reader, bits: list[Bit]) -> Value:
    """A word from its bits' sources. Bits that move the same distance from one window move together."""
    masks: dict[tuple[int, int], int] = {}
    inverted = 0
    for place, bit in enumerate(bits):
        if bit is not None:
            near = [start for start, _ in masks if 0 <= bit[0] - 8 * start < 8 * read.size]
            start = near[0] if near else read.window(bit[0])
            move = (start, bit[0] - 8 * start - place)
            masks[move] = masks.get(move, 0) | 1 << place
            inverted |= bit[1] << place
    word = as_value(0, u32)
    for (start, distance), mask in masks.items():
        word = word | (read.load(start) >> distance if distance >= 0 else read.load(start) << -distance) & mask
    return word ^ inverted


@dataclass(frozen=True)
class Measure:
    """Finds each row's magnitude, for a GPU."""

    format: Quantised
    name, threads, residency = "measure", 64, 1

    def body(self) -> None:
        await_predecessor()
        layout, steps, largest = layout_of(self.format, True), parameter("steps"), variable(2.0**-100)
        for step in loop(steps):
            strip = Strip.at(layout, tile_at(pointer("packed", u8), layout, steps, block_index(), step), thread_index())
            for group in range(max(layout.strip // self.format.group, 1)):
                scale, offset = strip.affine(group)
                largest.set(larger(largest, abs(scale) if offset is None else larger(abs(scale), abs(offset) / 256)))
        assert target().wave % layout.parts == 0
        exponent = smaller(exponent_of(across_lanes(largest.get(), larger, layout.parts)), 126)
        with when(thread_index() % layout.parts == 0):
            pointer("magnitudes", f32)[block_index() * TILE_ROWS + thread_index() // layout.parts] = power_of_two(
                exponent
            )
