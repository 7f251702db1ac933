"""Arithmetic on the four bytes of each 32-bit word, with whichever instructions the target has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.lang.chip import Target
from treadle.lang.tracing import target
from treadle.lang.types import i8, i16, i32, u8, u32
from treadle.lang.value import Index, Value, as_value, choose, constant, in_order, run, zeros


def byte_bias(bits: int, chip: Target | None = None) -> int:
    """What `ByteSum` takes off each code: 128 for 8-bit codes where the hardware needs them signed, else 0."""
    return 128 if bits == 8 and not (chip or target()).has("dot_unsigned") else 0


class SplitBytes(NamedTuple):
    """Full bytes made ready for many products on x86 without VNNI: their sizes, and a mask of those that are negative.

    Inverting a factor's bits is cheaper than negating it, and leaves each such product short by its code's size.
    """

    sizes: Value
    negative: Value

    @staticmethod
    def suits(bits: int, chip: Target) -> bool:
        return bits == 8 and chip.has("multiply_byte_pairs")

    @classmethod
    def of(cls, codes: Value) -> SplitBytes:
        signed = (codes ^ 0x80808080).view(i8)
        return cls(abs(signed).view(u32), (signed >> 7).view(u32))

    def shortfall(self) -> Value:
        pairs = run("multiply_byte_pairs", self.sizes, self.negative & 0x01010101)
        total: Value = run("multiply_half_pairs", pairs, constant(1, i16))
        return total


class ByteSum:
    """A running sum of unsigned `bits`-bit codes times signed bytes (-127 to 127), four to a word."""

    def __init__(self, bits: int, lanes: int, start: Index = 0) -> None:
        self.bits, self.sum = bits, as_value(start, i32).spread(lanes)
        self.pairs: Value | None = None
        self.room = 0

    def add(self, codes: Value | SplitBytes, factors: Value) -> None:
        if isinstance(codes, SplitBytes):
            return self._add_pairs(codes.sizes, factors ^ codes.negative)
        chip, factors = target(), factors.spread(codes.lanes)
        if byte_bias(self.bits):
            codes = codes ^ 0x80808080
        if chip.has("dot_unsigned") or chip.has("dot_signed"):
            dot = "dot_unsigned" if chip.has("dot_unsigned") else "dot_signed"
            self.sum = in_order(run(dot, self.sum, codes, factors))
        elif chip.has("multiply_byte_pairs"):
            if self.bits == 8:
                signs, factors = codes.view(i8), factors.view(i8)
                codes = abs(signs)
                factors = (
                    run("apply_sign", factors, signs)
                    if chip.has("apply_sign")
                    else choose(signs < 0, -factors, factors)
                )
            self._add_pairs(codes, factors)
        else:
            for shift in (24, 16, 8, 0):
                self.sum = self.sum + (codes.view(i32) << shift >> 24) * (factors.view(i32) << shift >> 24)

    def _add_pairs(self, codes: Value, factors: Value) -> None:
        """x86 sums byte pairs into 16 bits and saturates there, so widen before the sum can overflow."""
        pairs = run("multiply_byte_pairs", codes, factors)
        if self.pairs is None:
            self.pairs, self.room = pairs, 32767 // (2 * 127 * min(128, (1 << self.bits) - 1))
        else:
            self.pairs = self.pairs + pairs
        self.room -= 1
        if self.room:
            self.pairs = in_order(self.pairs)
        else:
            self.total()

    def total(self) -> Value:
        if self.pairs is not None:
            self.sum = in_order(self.sum + run("multiply_half_pairs", self.pairs, constant(1, i16)))
            self.pairs = None
        return self.sum


def look_up(table: Sequence[int], codes: Value) -> Value:
    """Replaces each byte of `codes`, which is below 16, by that entry of a table of 16 unsigned bytes."""
    chip = target()
    if chip.has("look_up"):
        entries = run("look_up", constant(list(table) * (chip.lanes // 4), u8), codes.spread(chip.lanes))
        return entries.view(u32)[: codes.lanes]
    words = _words(table)
    if chip.has("permute_bytes"):  # The selector is four bytes.
        low, high = (run("permute_bytes", *words[half : half + 2], codes & 0x07070707) for half in (0, 2))
        return run("permute_bytes", low, high, codes >> 1 & 0x04040404 | 0x03020100)
    indices, entries = codes.view(u8), zeros(u8, 4 * codes.lanes)
    for index, entry in enumerate(table):
        entries = choose(indices == index, entry, entries)
    return entries.view(u32)


def look_up_nibbles(table: Sequence[int], codes: Value, half: int) -> Value:
    """The same for the four nibbles in one half of a word, which is the form that NVIDIA's selector has."""
    if not target().has("permute_nibbles"):
        apart = codes >> 16 * half & 0xFFFF
        apart = (apart | apart << 8) & 0x00FF00FF
        return look_up(table, (apart | apart << 4) & 0x0F0F0F0F)
    if is_signed_alike(table, 3):
        # A selector with its top bit set gives a byte's sign, eight times. The upper table is made to cancel that.
        words = _words([*table[:8], *(high ^ 255 * (high >> 7) for high in table[8:])])
        low, high = (
            run("permute_nibbles", run("in_register", words[i]), words[i + 1], (codes ^ i * 0x44444444) >> 16 * half)
            for i in (0, 2)
        )
        entries: Value = low ^ high
        return entries
    words, within, side = _words(table), codes & 0x77777777, codes >> 1 & 0x44444444 | 0x32103210
    low, high = (run("permute_nibbles", *words[first : first + 2], within >> 16 * half) for first in (0, 2))
    entries = run("permute_nibbles", low, high, side >> 16 * half)
    return entries


def is_signed_alike(table: Sequence[int], bit: int) -> bool:
    """Whether an entry's top bit does not depend on this bit of its code. For bit 3, a look-up is then cheaper."""
    return all(entry >> 7 == table[code ^ 1 << bit] >> 7 for code, entry in enumerate(table))


def _words(table: Sequence[int]) -> list[int]:
    return [int.from_bytes(bytes(table[start : start + 4]), "little") for start in range(0, 16, 4)]
