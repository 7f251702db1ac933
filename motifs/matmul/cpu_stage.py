"""Weights decoded into a CPU's first cache, where they serve many tokens."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.lang import Index, Pointer, Value, f32, shared, target, u32
from treadle.motifs.formats import Format, Quantised
from treadle.motifs.matmul.forms import ByteRows, FloatRows, Weights, zero_of


class Stage:
    """For f32 activations, f32 values. For bytes, codes as bytes and then each group's f32 coefficients."""

    def __init__(self, form: FloatRows, format: Format, panels: int, depth: int) -> None:
        self.form, self.format, self.panels, self.vectors = form, format, panels, form.step
        if isinstance(form, ByteRows) and isinstance(format, Quantised):
            self.groups = max(form.step // format.group, 1)
            self.has_offsets = form.zero is None and bool(format.offset or zero_of(format))
            self.vectors = form.step // 4 + self.groups * (1 + self.has_offsets)
        self.memory = shared(f32, depth // form.step * panels * self.vectors * target().lanes).aligned(64)

    def part(self, piece: Index, panel: int) -> StagedPart:
        size = self.vectors * target().lanes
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

    def fill(self, strip: Weights, first: int) -> None:
        form = self.stage.form
        columns = range(first, first + form.step)
        if not isinstance(form, ByteRows):
            for place, column in enumerate(columns):
                self._vector(place).store(strip.weight(column))
            return
        for place, column in enumerate(columns[::4]):
            self._vector(place).store(strip.quad(column // 4).view(f32))
        for place, column in enumerate(columns[:: self.format.group], form.step // 4):
            scale, offset = form.coefficients(strip, column)
            self._vector(place).store(scale)
            if offset is not None:
                self._vector(place + self.stage.groups).store(offset)

    def _vector(self, place: int) -> Pointer:
        return self.memory + place * target().lanes

    def weight(self, column: int) -> Value:
        return self._vector(column).load(target().lanes)

    def quad(self, index: int) -> Value:
        return self.weight(index).view(u32)

    def affine(self, group: int) -> tuple[Value, Value | None]:
        """The form's coefficients, in which the zero point is already part of the offset."""
        place = self.stage.form.step // 4 + group
        return self.weight(place), self.weight(place + self.stage.groups) if self.stage.has_offsets else None
