"""The packed order of a format on a device. One packed copy serves every route.

Weights lie in *tiles* of 16 rows. Each row of a tile is cut into *strips* (one on a CPU, four on a GPU), and a
lane owns whole strips: it alone holds their codes and scales, so decoding needs no exchange between lanes.
A strip's bits are cut into *units*, and the same unit of all the strips lies together, so that neighbouring
lanes load neighbouring memory. No bit is added or lost.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import NamedTuple

from treadle.lang.bytewise import is_signed_alike
from treadle.motifs.formats.description import Dense, Format, Quantised

TILE_ROWS = 16
#: A packed bit is a bit of the row's own bytes, counted from the tile's first column, and whether it is inverted.
Bit = tuple[int, bool] | None


class Piece(NamedTuple):
    """`width` bits of a quad's four codes, from their bit `low`. They lie at bit `place` of each byte of a word."""

    width: int
    low: int
    word: int
    place: int


@dataclass(eq=False)
class Unit:
    size: int
    bits: list[list[Bit]]  # For each strip of a row; or just one list, if the row's strips share the unit.
    start: int = 0


@dataclass(eq=False)
class Section:
    """A string of bits for each strip, or for each row, cut into units."""

    units: list[Unit]
    per_row: bool

    def find(self, bit: int) -> tuple[Unit, int]:
        """The unit that holds a bit, and the bit's place in it."""
        for unit in self.units:
            if bit < 8 * unit.size:
                return unit, bit
            bit -= 8 * unit.size
        raise IndexError(bit)


@dataclass(eq=False)
class Layout:
    format: Format
    #: Strips in a row of a tile, and weights in a strip.
    parts: int
    strip: int
    #: Which of four neighbouring weights each byte of a word holds.
    byte_order: tuple[int, ...]
    sections: list[Section] = field(default_factory=list)
    #: For each quad of a strip, where its codes are.
    pieces: list[list[Piece]] = field(default_factory=list)
    #: Each field's section, and its first bit there.
    fields: dict[str, tuple[Section, int]] = field(default_factory=dict)
    tile_bytes: int = 0

    @property
    def span(self) -> int:
        """The columns of a tile."""
        return self.parts * self.strip

    @property
    def has_nibble_runs(self) -> bool:
        """On a GPU, each half of a word holds one quad of a codebook's codes, ready to select from its table."""
        return self.parts > 1 and isinstance(self.format, Quantised) and bool(self.format.codebook)

    @property
    def rotation(self) -> int:
        """How far each code's bits are rotated down, which brings a bit that suits `look_up_nibbles` to the top."""
        if not self.has_nibble_runs or not isinstance(self.format, Quantised):
            return 0
        return next((turn for turn in range(4) if is_signed_alike(self.format.byte_table, (turn + 3) % 4)), 0)

    @property
    def table(self) -> list[int]:
        """The codebook as bytes, for the packed codes."""
        table = self.format.byte_table if isinstance(self.format, Quantised) else []
        return [table[(code << self.rotation | code >> 4 - self.rotation) & 15] for code in range(len(table))]

    @property
    def units(self) -> Iterator[tuple[Section, Unit]]:
        return ((section, unit) for section in self.sections for unit in section.units)

    def add(self, strings: list[list[Bit]], largest: int, per_row: bool = False) -> Section:
        units, start = [], 0
        while (left := -(-(len(strings[0]) - start) // 8)) > 0:
            size = min(largest, 1 << left.bit_length() - 1)
            units.append(Unit(size, [(string[start:] + [None] * 7)[: 8 * size] for string in strings]))
            start += 8 * size
        self.sections.append(Section(units, per_row))
        return self.sections[-1]


def _source_bits(format: Quantised, name: str | None, column: int) -> list[Bit]:
    """The bits of the code (None) or the field that belongs to a column. Signed codes are stored biased."""
    field = format.fields[name] if name else format.codes
    block, index = divmod(column, format.block)
    places = list(field.locate(index // field.every))
    flip = field.kind == "signed" and name is None
    return [(8 * block * format.size + place, flip and place == places[-1]) for place in places]


def _in_planes(bits: int, quads: int) -> list[list[Piece]]:
    """For a GPU: planes of 8, 4, 2 or 1 bits. Neighbouring quads are four bits apart, so one shift serves both."""
    pieces: list[list[Piece]] = [[] for _ in range(quads)]
    low = 0
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        for quad, own in enumerate(pieces):
            place = 0 if width == 8 else quad % 2 * 4 + quad % (8 // width) // 2 * width
            own.append(Piece(width, low, (low * quads + quad * width) // 8, place))
        low += width
    return pieces


def _whole_first(bits: int, quads: int) -> list[list[Piece]]:
    """For a CPU: a byte holds as many whole codes as fit, and only the codes in the spare bits need joining."""
    pieces: list[list[Piece]] = []
    joined: list[Piece] = []
    for word in range(bits * quads // 8):
        place = 8 - 8 % bits
        pieces += ([Piece(bits, 0, word, start)] for start in range(0, place, bits))
        while place < 8:
            low = sum(piece.width for piece in joined)
            joined.append(Piece(width := min(bits - low, 8 - place), low, word, place))
            place += width
            if low + width == bits:
                pieces, joined = [*pieces, joined], []
    return pieces


def _add_codes(layout: Layout, format: Quantised, largest: int) -> None:
    bits, rotation = format.codes.width, layout.rotation
    layout.pieces = (_in_planes if layout.parts > 1 else _whole_first)(bits, layout.strip // 4)
    strings: list[list[Bit]] = [[None] * (layout.strip * bits) for _ in range(layout.parts)]
    for (part, string), (quad, pieces) in product(enumerate(strings), enumerate(layout.pieces)):
        for byte, neighbour in enumerate(layout.byte_order):
            code = _source_bits(format, None, part * layout.strip + 4 * quad + neighbour)
            for width, low, word, place in pieces:
                start = 16 * quad + 4 * byte if layout.has_nibble_runs else 32 * word + 8 * byte + place
                string[start : start + width] = (code[rotation:] + code[:rotation])[low : low + width]
    layout.add(strings, largest)


def _add_fields(layout: Layout, format: Quantised, float_size: int, per_row: bool, largest: int) -> None:
    """Adds the float fields of `float_size` bytes, or with 0, the integer ones."""
    strings: list[list[Bit]] = [[] for _ in range(1 if per_row else layout.parts)]
    firsts = {}
    for name, described in format.fields.items():
        size = described.float_type.size if described.float_type else 0
        if size == float_size and (described.every >= layout.span) == per_row:
            firsts[name] = len(strings[0])
            for part, string in enumerate(strings):
                for column in range(0, layout.strip, described.every):
                    string += _source_bits(format, name, part * layout.strip + column)
    if firsts:
        section = layout.add(strings, largest, per_row)
        layout.fields |= {name: (section, first) for name, first in firsts.items()}


@cache
def layout_of(format: Format, on_gpu: bool) -> Layout:
    """A GPU lane loads 16 bytes at a time. A CPU lane is 32 bits of a vector, or one element that is widened."""
    if isinstance(format, Dense):
        layout, size = Layout(format, 4 if on_gpu else 1, 16, ()), 16 * 8 * format.size
        strings: list[list[Bit]] = [[(part * size + bit, False) for bit in range(size)] for part in range(layout.parts)]
        # On a GPU, a tile of 16-bit weights is plainly row after row, as the matrix units also read it.
        layout.add(strings, (32 if format.size == 2 else 16) if on_gpu else format.size)
    else:
        assert isinstance(format, Quantised)
        # Masking alternate bytes of a word then gives a GPU two neighbouring weights as a pair of halves.
        layout = (
            Layout(format, 4, 64, (0, 2, 1, 3)) if on_gpu else Layout(format, 1, max(64, format.block), (0, 1, 2, 3))
        )
        _add_codes(layout, format, 16 if on_gpu else 4)
        for float_size in (4, 2, 0):
            for per_row in (False, True):
                _add_fields(layout, format, float_size, per_row, 16 if on_gpu else float_size or 4)
    for _, unit in sorted(layout.units, key=lambda pair: -pair[1].size):
        unit.start = layout.tile_bytes
        layout.tile_bytes += TILE_ROWS * len(unit.bits) * unit.size
    return layout
