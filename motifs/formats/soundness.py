"""What a format's description must keep to, since the packed layouts and the schedules rely on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.motifs.formats.description import Field, Quantised

#: A matrix instruction takes 16 columns under one scale, and a GPU's tile is 256 columns wide.
_SPANS = (16, 32, 64, 128, 256)
_INTEGERS = ("unsigned", "signed")
_WIDTHS = {**dict.fromkeys(_INTEGERS, range(1, 17)), "f16": [16], "bf16": [16], "f32": [32]}


def faults_of(format: Quantised) -> Iterator[str]:
    """Only the first is meant to be taken: each check relies on those before it."""
    codes, codebook = format.codes, format.codebook
    if format.block not in _SPANS:
        yield f"a block has 16, 32, 64, 128 or 256 weights, not {format.block!r}"
    if codes.every != 1 or codes.kind not in _INTEGERS or not 1 <= codes.width <= 8:
        yield "codes must be Field(1, ...), unsigned or signed, of 1 to 8 bits"
    if not format.fields:
        yield "it needs a field to take its scale from"
    for name, field in format.fields.items():
        if field.every not in _SPANS or field.every > format.block:
            yield f"{name} covers {field.every!r} weights, and must cover a power of two from 16 to {format.block}"
        if field.width not in _WIDTHS.get(field.kind, ()):
            yield f"{name} is {field.width} bits of {field.kind!r}: use f16, bf16, f32, or up to 16 signed or unsigned"
    if codebook is not None:
        if len(codebook) != 16 or not all(type(level) is int and -128 <= level < 128 for level in codebook):
            yield "a codebook is 16 Python ints from -128 to 127. Scale and round its levels, and repeat any to fill it"
        if (codes.width, codes.kind, format.zero) != (4, "unsigned", 0):
            yield "a codebook takes unsigned codes of 4 bits, and no zero"
    elif type(format.zero) is not int or not 0 <= format.byte_zero < 1 << codes.width:
        yield f"zero must be one of the codes, not {format.zero!r}. Use offset= for any other shift"
    owners: dict[int, str] = {}
    for name, field in [("codes", codes), *format.fields.items()]:
        yield from _misplaced(format, name, field, owners)


def _misplaced(format: Quantised, name: str, field: Field, owners: dict[int, str]) -> Iterator[str]:
    for index in range(format.block // field.every):
        number, places = f"{name}[{index}]", list(field.locate(index))
        if len(places) != field.width:
            yield f"{number} has {len(places)} bits, and {name}[0] has {field.width}"
        for place in places:
            if not 0 <= place < 8 * format.size:
                yield f"{number} lies in byte {place // 8}, outside the block's {format.size} bytes"
            if owners.setdefault(place, number) != number:
                yield f"{number} and {owners[place]} both use bit {place % 8} of byte {place // 8}"
