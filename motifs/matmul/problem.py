"""A class of matmuls, as the route table sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle.lang import DType, Target, byte_bias, f16, f32
from treadle.motifs.formats import Dense, Quantised
from treadle.motifs.formats.layout import TILE_ROWS, Layout
from treadle.motifs.formats.packing import Packed
from treadle.motifs.matmul.forms import ByteRows, FloatRows
from treadle.motifs.matmul.origins import Origin


@dataclass(frozen=True)
class MatmulProblem:
    target: Target
    #: The power of two at or above the number of input rows.
    tokens: int
    shapes: tuple[Packed, ...]
    input_type: DType
    exact: bool
    #: The weight is a plain array, and each row chooses its own matrix of a stack.
    plain: bool
    chosen: bool
    #: Whether the input, and the weights, are in memory as aligned rows or columns that can be copied as boxes.
    input_copies: bool = False
    weights_copy: bool = True
    #: Where the input and the weights come from, if the route has a say in how they are read.
    origins: tuple[Origin, Origin] = (Origin(), Origin())
    #: Each matrix of the stack has an equal share of the tokens.
    even: bool = False

    def __str__(self) -> str:
        weights = ", ".join(f"{s.format}[{s.arrangement.rows * s.arrangement.weights}]" for s in self.shapes)
        low, stack = self.tokens // 2 + 1, f" of {self.matrices} matrices" * self.chosen
        tokens = (
            f"M={self.tokens}"
            if low >= self.tokens
            else f"M>={low}"
            if self.tokens >= MOST_TOKENS
            else f"M={low}..{self.tokens}"
        )
        tokens = f"M<={self.tokens // self.matrices} each" if self.even else tokens
        notes = ", exact" * self.exact + "".join(f", {name} {o}" for name, o in zip("AB", self.origins) if str(o))
        return f"{tokens} K={self.columns} N={weights}{stack}{notes} on {self.target.name}"

    @property
    def columns(self) -> int:
        return self.shapes[0].columns

    @property
    def matrices(self) -> int:
        return self.shapes[0].matrices

    @property
    def layouts(self) -> list[Layout]:
        return [shape.layout for shape in self.shapes]

    @property
    def span(self) -> int:
        return max(layout.span for layout in self.layouts)

    @property
    def steps(self) -> int:
        return -(-self.columns // self.span)

    @property
    def tile_bytes(self) -> int:
        return max(layout.tile_bytes for layout in self.layouts)

    @property
    def bands(self) -> int:
        return sum(shape.arrangement.tiles for shape in self.shapes)

    @property
    def weights(self) -> int:
        return self.bands * TILE_ROWS * self.columns

    @property
    def weight_bytes(self) -> int:
        """Of one matrix of each segment."""
        return sum(shape.tiles_bytes for shape in self.shapes) // self.matrices

    @property
    def is_quantised(self) -> bool:
        return isinstance(self.shapes[0].format, Quantised)

    @property
    def is_integer(self) -> bool:
        """Whether lane-by-lane schedules round the activations to bytes."""
        return self.is_quantised and not self.exact

    @property
    def operand_type(self) -> DType:
        """What a GPU's matrix schedule multiplies."""
        format = self.shapes[0].format
        narrow = format.dtype if isinstance(format, Dense) else f16
        return f32 if self.exact and (self.is_quantised or self.input_type is not narrow) else narrow

    def row_form(self, columns: int) -> FloatRows:
        columns = -(-columns // 32) * 32
        if not self.is_integer:
            return FloatRows(columns)
        formats = [shape.format for shape in self.shapes if isinstance(shape.format, Quantised)]
        zeros = {None if f.offset else f.byte_zero - byte_bias(f.byte_bits, self.target) for f in formats}
        return ByteRows(columns, self.layouts[0].byte_order, zeros.pop() if len(zeros) == 1 else None)

    def mean(self, seconds: Callable[[MatmulProblem], float]) -> float:
        """An estimate for the whole class: a tiling that suits its largest size may waste a round on others."""
        if self.tokens < 1024 or self.chosen:
            return seconds(self)
        return (2 * seconds(self) + seconds(replace(self, tokens=self.tokens * 3 // 4))) / 3

    def blocks(self, bands_each: int) -> int:
        return sum(-(-shape.arrangement.tiles // bands_each) for shape in self.shapes)

    def matrices_read(self, tiles: int) -> int:
        """How often a matrix comes from memory. A batch's neighbouring tiles share theirs through the cache."""
        return self.matrices if self.even else tiles if self.chosen else 1

    def tiles(self, slots: int) -> int:
        """About how many tiles of slots are used. Rows that choose among matrices spread over more of them."""
        if self.even:
            return self.matrices * -(-self.tokens // self.matrices // slots)
        if not self.chosen or slots == 1:
            return -(-self.tokens // slots)
        met = self.matrices * (1 - (1 - 1 / self.matrices) ** self.tokens)
        return round(met * -(-1.2 * self.tokens // (met * slots)))


MOST_TOKENS = 4096
