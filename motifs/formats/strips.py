"""Reading a strip of packed weights. On a CPU each value is a vector, with one strip in each lane."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from treadle.lang import (
    Index,
    Pointer,
    Value,
    as_value,
    byte_bias,
    f32,
    fma,
    i32,
    look_up,
    look_up_nibbles,
    target,
    u8,
    u32,
)
from treadle.lang.types import UNSIGNED
from treadle.motifs.formats.description import Dense, Quantised
from treadle.motifs.formats.layout import Layout, Section, Unit


def strips_at_once() -> int:
    return 1 if target().is_gpu else target().lanes


def unit_address(layout: Layout, tile: Pointer, strip: Index, section: Section, unit: Unit) -> Pointer:
    start = tile.cast(u8) + (strip // layout.parts if section.per_row else strip) * unit.size + unit.start
    return start.cast(UNSIGNED[8 * min(unit.size, 4)]).aligned(16 if target().is_gpu else 1)


class Strip:
    """Units are loaded when they are first needed, which keeps few of them in registers."""

    def __init__(self, layout: Layout, load: Callable[[Section, Unit], Value]) -> None:
        self.layout, self._load = layout, cache(load)
        self.affine = cache(self._affine)
        self.quad = cache(self._quad)

    @classmethod
    def at(cls, layout: Layout, tile: Pointer, strip: Index, count: int | None = None) -> Strip:
        """Strip `parts * row + part` of a tile; on a CPU, `count` of them from there, by default a vector's worth."""

        def load(section: Section, unit: Unit) -> Value:
            return unit_address(layout, tile, strip, section, unit).load(
                (count or strips_at_once()) * max(unit.size // 4, 1)
            )

        return cls(layout, load)

    def between_loads(self, other_work: Iterator[object]) -> Strip:
        """The same strip, which advances `other_work` by a step whenever it loads a unit."""

        def load(section: Section, unit: Unit) -> Value:
            next(other_work, None)
            return self._load(section, unit)

        return Strip(self.layout, load)

    def contents(self) -> list[Value]:
        """Loads everything. `with_contents` makes the strip again from these values."""
        return [self._load(*pair) for pair in self.layout.units]

    def with_contents(self, contents: Sequence[Value]) -> Strip:
        values = dict(zip(self.layout.units, contents))
        return Strip(self.layout, lambda *pair: values[pair])

    @property
    def format(self) -> Quantised:
        assert isinstance(self.layout.format, Quantised)
        return self.layout.format

    def _word(self, section: Section, bit: int) -> tuple[Value, int]:
        """The loaded word, or smaller unit, that holds a bit, and the bit's place there."""
        unit, place = section.find(bit)
        loaded = self._load(section, unit)
        return (loaded[place // 32] if unit.size > 4 else loaded), place % 32

    def _bits(self, section: Section, first: int, count: int) -> Value:
        word, place = self._word(section, first)
        here = min(count, word.dtype.bits - place)
        low = word.to(u32) >> place & (1 << here) - 1
        return low if here == count else low | self._bits(section, first + here, count - here) << here

    def _element(self, section: Section, bit: int, size: int) -> Value:
        word, place = self._word(section, bit)
        return word if word.dtype.size == size else word.view(UNSIGNED[8 * size])[place // (8 * size)]

    def _field(self, name: str, column: int) -> Value:
        field, (section, first) = self.format.fields[name], self.layout.fields[name]
        first += column // field.every * field.width
        if dtype := field.float_type:
            return self._element(section, first, dtype.size).view(dtype).to(f32)
        number, spare = self._bits(section, first, field.width).view(i32), 32 - field.width
        return (number << spare >> spare if field.kind == "signed" else number).to(f32)

    def _affine(self, group: int) -> tuple[Value, Value | None]:
        """A group's scale and offset, for codes from which the format's `byte_zero` has been taken."""
        return self.format.affine({name: self._field(name, group * self.format.group) for name in self.format.fields})

    def spaced_codes(self, index: int, ones: int, shift: int = 0) -> Value:
        """Codes of a quad: those in the bytes that `ones` marks once the word has moved `shift` bits down.

        Marks may lie above a byte's lowest bit, which leaves the codes multiplied by that power of two.
        """
        codes, raised = as_value(0, u32), (ones & -ones).bit_length() - 1
        for width, low, word, place in self.layout.pieces[index]:
            bits, _ = self._word(self.layout.sections[0], 32 * word)
            down = place + shift - low - raised
            codes = codes | (bits >> down if down >= 0 else bits << -down) & ((1 << width) - 1 << low) * ones
        return codes

    def _quad(self, index: int) -> Value:
        """Codes 4 * index to 4 * index + 3, one in each byte, in the layout's byte order."""
        table = self.layout.table
        if self.layout.has_nibble_runs:
            return look_up_nibbles(table, self._word(self.layout.sections[0], 16 * index)[0], index % 2)
        quad, bias = self.spaced_codes(index, 0x01010101), byte_bias(self.format.byte_bits)
        # Flipping the table's entries, and then the result, cancels the flip with which `ByteSum` makes them signed.
        return look_up([entry ^ bias for entry in table], quad) ^ bias * 0x01010101 if table else quad

    def shortfall(self, group: int) -> int:
        """What the sum of its quads' products lacks."""
        return 0

    def weight(self, column: int) -> Value:
        """One weight, exactly, as f32."""
        format = self.layout.format
        if isinstance(format, Dense):
            return (
                self._element(self.layout.sections[0], 8 * column * format.size, format.size).view(format.dtype).to(f32)
            )
        byte = self.quad(column // 4) >> 8 * self.layout.byte_order.index(column % 4) & 255
        steps, (scale, offset) = (
            (byte.view(i32) - self.format.byte_zero).to(f32),
            self.affine(column // self.format.group),
        )
        return steps * scale if offset is None else fma(steps, scale, offset)
