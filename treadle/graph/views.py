"""Arithmetic on shapes and strides."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.errors import InputError
from treadle.graph.sizes import Extent, Size, product, quotient, same

Shape = tuple[Extent, ...]


def merged_axes(shape: Sequence[Size], strides: Sequence[Size]) -> list[tuple[Extent, Extent]]:
    """The fewest (extent, stride) axes that visit the same elements in the same order."""
    axes: list[tuple[Extent, Extent]] = []
    for extent, stride in zip(shape, strides):
        if same(extent, 1):
            continue
        if axes and same(axes[-1][1], product([extent, stride])):
            extent = axes.pop()[0] * extent
        axes.append((extent, stride))
    return axes


def strides_after_reshape(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """None if no strides can show the same elements in the new shape."""
    runs, found = merged_axes(shape, strides), []
    left: Extent = 1
    stride: Extent = 1
    for extent in reversed(new_shape):
        if same(left, 1) and runs and not same(extent, 1):
            left, stride = runs.pop()
        if (left := quotient(left, extent)) is None:
            return None
        found.append(stride)
        stride = stride * extent
    return tuple(reversed(found))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """Shapes align from the right, as in NumPy."""
    rank = max(map(len, shapes))
    result: list[Extent] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if same(result[axis], 1):
                result[axis] = extent
            elif same(extent, 1) or result[axis] == extent or extent == 1:
                continue
            elif result[axis] == 1:
                result[axis] = extent
            else:
                raise InputError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(result)


def split_point(shape: Shape, width: Size) -> int | None:
    """The axis from which the extents multiply to `width`."""
    return next((axis for axis in range(len(shape), -1, -1) if same(product(shape[axis:]), width)), None)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """True unless each axis steps over all the smaller ones, as in any sliced or transposed array."""
    reach = 0
    for stride, extent in sorted((abs(stride), extent) for stride, extent in zip(strides, shape) if extent != 1):
        if stride <= reach:
            return all(shape)
        reach += stride * (extent - 1)
    return False
