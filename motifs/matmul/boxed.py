"""A product's operands as Hopper's copy engine reads them: a panel of 128 bytes from each row at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from treadle.graph import Arguments, Extent, Tensor, same
from treadle.graph.views import merged_axes
from treadle.lang import Index, Pointer, Tile, Value, f16
from treadle.lang.tiles import PANEL
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.formats.packing import Packed
from treadle.motifs.maps import Axis, map_of

PANEL_BYTES = 128


@dataclass(frozen=True)
class Boxed:
    """In shared memory, a panel is the operand's rows one after another; or if turned, squares of 64 of them."""

    name: str
    #: The operand's type, as the matrix unit names it.
    kind: str
    order: Literal["rows", "turned", "packed", "stages"]
    #: The rows of a block's tile.
    rows: int
    #: The extents of the two axes that a matrix's number is spread over, inner first; and whether each is a broadcast.
    matrices: tuple[tuple[int, bool], ...] = ((1, False), (1, False))

    def boxes(self, first: Index, panel: Index, matrix: Index) -> Iterator[tuple[list[Index], int]]:
        """The corners of a panel's boxes, and the bytes from its start to each. For stages, a tile is a matrix."""
        inner, column = self.matrices[0][0], panel * (PANEL if self.kind.endswith("16") else PANEL_BYTES)
        stack = [0 if n == 1 or flat else at for at, (n, flat) in zip((matrix % inner, matrix // inner), self.matrices)]
        if self.order == "turned":
            yield from (([first + row, column, *stack], row * PANEL_BYTES) for row in range(0, self.rows, PANEL))
        elif self.order == "packed":
            yield [0, panel * TILE_ROWS, first // TILE_ROWS, matrix], 0
        else:
            yield [column, first, *stack] if self.order == "rows" else [0, 0, panel, matrix], 0

    def descriptor(self, panel: Pointer, row: Index, depth: int) -> Value:
        """For the rows from `row`, and quarter `depth` of the panel."""
        tile = Tile(panel.cast(f16) + row * PANEL, PANEL)
        return tile.descriptor(16 * depth) if self.order == "turned" else tile.descriptor(0, 16 * depth)


def axes_of(tensor: Tensor, stacked: bool) -> list[Axis]:
    """The axes before the last, innermost first, as few as they can be. A stack's rows are an axis of their own."""
    rows = tensor.ndim - 2 if stacked else 0
    own, outer = (merged_axes(tensor.shape[part], tensor.strides[part]) for part in (slice(rows, -1), slice(rows)))
    return [*(own[::-1] or [(1, 0)]), *outer[::-1]]


def _lines(tensor: Tensor, stacked: bool, turned: bool) -> list[Axis]:
    """Every axis, from the one that must be contiguous."""
    (rows, *outer), columns = axes_of(tensor, stacked), (tensor.shape[-1], tensor.strides[-1])
    return [rows, columns, *outer] if turned else [columns, rows, *outer]


def can_box(probe: Arguments, tensor: Tensor, stacked: bool, turned: bool) -> bool:
    (_, step), (count, stride), *outer = _lines(tensor, stacked, turned)
    if len(outer) > 2 * stacked or not same(step, 1) or (turned and tensor.dtype.bits != 16):
        return False
    is_forward = (same(count, 1) or stride > 0) and all(stride >= 0 for _, stride in outer)
    lying = tensor.transpose(*range(tensor.ndim - 2), -1, -2) if turned else tensor
    return is_forward and probe.strided(lying).alignment == 16


def box_array(arguments: Arguments, tensor: Tensor, kind: str, stacked: bool, turned: bool, rows: int) -> Boxed:
    axes, size = _lines(tensor, stacked, turned), tensor.dtype.size
    box = PANEL if turned else rows, 1
    name = map_of(arguments, (tensor.source, tensor.offset * size), size, axes, box)
    matrices = [(int(n), same(stride, 0)) for n, stride in axes[2:]] + [(1, False)] * 2
    return Boxed(name, kind, "turned" if turned else "rows", rows, tuple(matrices[:2]))


def _dense_axes(*extents: Extent) -> list[Axis]:
    axes, stride = [], 1
    for extent in extents:
        axes.append((extent, stride))
        stride = stride * extent
    return axes


def box_packed(arguments: Arguments, memory: str, shape: Packed, rows: int) -> Boxed:
    axes = _dense_axes(PANEL, shape.steps * TILE_ROWS, shape.arrangement.tiles, shape.matrices)
    name = map_of(arguments, arguments.values[memory], 2, axes, (TILE_ROWS, rows // TILE_ROWS))
    return Boxed(name, str(shape.format), "packed", rows)


def box_stages(arguments: Arguments, memory: str, kind: str, shape: tuple[Extent, ...]) -> Boxed:
    """`shape` counts the slots of a tile, its stages, and the tiles."""
    name = map_of(arguments, arguments.values[memory], 2, _dense_axes(PANEL, *shape), (shape[0], 1))
    return Boxed(name, kind, "stages", shape[0])


def box_strips(arguments: Arguments, x: Tensor, parts: int, tokens: int) -> str:
    """A box is `parts` neighbouring panels of each of `tokens` rows."""
    axes = [(PANEL, 1), (x.shape[-1] // PANEL, PANEL), *axes_of(x, False)]
    return map_of(arguments, (x.source, x.offset * 2), 2, axes, (parts, tokens))
