"""Weights decoded into a CPU's first cache, where they serve many tokens."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.lang import Index, Pointer, SplitBytes, Value, f32, i32, shared, target, u32
from treadle.motifs.formats import Format, Quantised
from treadle.motifs.formats.strips import Strip
from treadle.motifs.matmul.forms import ByteRows, FloatRows, zero_of


class Stage:
    """For f32 activations, f32 values. For bytes, codes as bytes and each group's f32 coefficients."""

    def __init__(self, form: FloatRows, format: Format, panels: int, depth: int) -> None:
        self.form, self.format, self.panels = form, format, panels
        counts = {"weight": form.step}
        if isinstance(form, ByteRows) and isinstance(format, Quantised):
            quads, groups = form.step // 4, max(form.step // format.group, 1)
            counts = {"codes": quads, "scale": groups}
            counts |= {"offset": groups} if form.zero is None and (format.offset or zero_of(format)) else {}
            counts |= {"negative": quads, "shortfall": groups} if SplitBytes.suits(format.byte_bits, target()) else {}
        #: The vectors of one part, by their names and numbers.
        self.vectors = [(name, number) for name, count in counts.items() for number in range(count)]
        self.memory = shared(f32, depth // form.step * panels * len(self.vectors) * target().lanes).aligned(64)

    def part(self, piece: Index, panel: int) -> StagedPart:
        size = len(self.vectors) * target().lanes
        return StagedPart(self, self.memory + piece * (self.panels * size) + panel * size)


@dataclass(frozen=True, eq=False)
class StagedPart:
    """One step of the form, for one vector of rows."""

    stage: Stage
    memory: Pointer

    @property
    def format(self) -> Quantised:
        assert isinstance(self.stage.format, Quantised)
        return self.stage.format

    def fill(self, strip: Strip, first: int) -> None:
        form = self.stage.form
        columns = range(first, first + form.step)
        if not isinstance(form, ByteRows):
            for place, column in enumerate(columns):
                self._put("weight", place, strip.weight(column))
            return
        for group, start in enumerate(columns[:: self.format.group]):
            shortfall: Index = 0
            for column in range(start, min(start + self.format.group, columns.stop), 4):
                codes, place = strip.quad(column // 4), (column - first) // 4
                if self._has("negative"):
                    split = SplitBytes.of(codes)
                    codes, shortfall = split.sizes, split.shortfall() + shortfall
                    self._put("negative", place, split.negative)
                self._put("codes", place, codes)
            for name, value in zip(("scale", "offset", "shortfall"), (*form.coefficients(strip, start), shortfall)):
                if isinstance(value, Value):
                    self._put(name, group, value)

    def _has(self, name: str) -> bool:
        return (name, 0) in self.stage.vectors

    def _at(self, name: str, number: int) -> Pointer:
        return self.memory + self.stage.vectors.index((name, number)) * target().lanes

    def _put(self, name: str, number: int, value: Value) -> None:
        self._at(name, number).store(value.view(f32))

    def _get(self, name: str, number: int) -> Value:
        return self._at(name, number).load(target().lanes)

    def weight(self, column: int) -> Value:
        return self._get("weight", column)

    def quad(self, index: int) -> Value | SplitBytes:
        codes = self._get("codes", index).view(u32)
        return SplitBytes(codes, self._get("negative", index).view(u32)) if self._has("negative") else codes

    def shortfall(self, group: int) -> Index:
        return self._get("shortfall", group).view(i32) if self._has("shortfall") else 0

    def affine(self, group: int) -> tuple[Value, Value | None]:
        """The form's coefficients, in which the zero point is already part of the offset."""
        return self._get("scale", group), self._get("offset", group) if self._has("offset") else None
