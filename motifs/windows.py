"""Tensors placed inside larger ones, and views that slide over them: padding, concatenation and windows."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import InputError
from treadle.graph import Cursor, Extent, Hook, Operand, Tensor, Term, apply, current_graph, elementwise, full, same
from treadle.graph.nodes import Source
from treadle.graph.sizes import product, simplify
from treadle.graph.tensor import identity
from treadle.graph.views import Shape
from treadle.lang import DType, Value, i64, variable, when


def counting(shape: Shape, steps: Shape, first: Extent = 0, dtype: DType = i64) -> Tensor:
    """`first`, plus each element's index along every axis times that axis's step. Sizes may be run-time ones."""
    numbers = current_graph().outside.setdefault(counting, Tensor.of(Source((1,), i64, counts=True)))
    return elementwise(identity, replace(numbers, shape=shape, strides=steps, offset=first), result_type=dtype)


def places_along(shape: Shape, axis: int, first: Extent = 0) -> Tensor:
    return counting(shape, tuple(int(other == axis % len(shape)) for other in range(len(shape))), first)


def size_tensor(size: Extent, dtype: DType = i64) -> Tensor:
    """A size as a scalar that kernels compute with. It stays a run-time value."""
    return counting((), (), size, dtype)


@dataclass(frozen=True)
class Overlay(Hook):
    """Reads input 0 where input 1 is true, and input 2 elsewhere. Within a grain, input 1 does not change."""

    grain: int

    def in_memory(self, place: int) -> bool:
        return place == 0

    def value(self, at: Cursor, part: Operand, inside: Term, background: Term) -> Value:
        values = variable(at[background])
        with when(at[inside][0]):
            values.set(part.evaluate(at))
        return values.get()


def within(from_start: Any, from_end: Any) -> Any:
    return (from_start >= 0) & (from_end < 0)


def _known_factor(size: Extent) -> int:
    size = simplify(size)
    return size if isinstance(size, int) else size.coefficient


def overlay(background: Tensor, part: Tensor, starts: Sequence[Extent]) -> Tensor:
    """The background, with `part` in the place that begins at `starts`."""
    shape, inside, grain = background.shape, None, 16
    if same(part.size, 0):
        return background
    for axis, (start, extent) in enumerate(zip(starts, part.shape)):
        if not same(extent, shape[axis]):
            here = elementwise(within, places_along(shape, axis, -start), places_along(shape, axis, -(start + extent)))
            inside, inner = here if inside is None else inside & here, product(shape[axis + 1 :])
            grain = math.gcd(grain, *(_known_factor(edge * inner) for edge in (start, extent, shape[axis])))
    if inside is None:
        return part
    offset = part.offset - sum(start * stride for start, stride in zip(starts, part.strides))
    return apply(Overlay(grain), [replace(part, shape=shape, offset=offset), inside, background], shape, part.dtype)


def pad(x: Tensor, shape: Shape, starts: Sequence[Extent] | None = None, fill: float = 0) -> Tensor:
    """A tensor of the larger shape that holds x from `starts` on, by default from its first element."""
    return overlay(full(shape, fill, x.dtype), x, starts or [0] * x.ndim)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        fits = part.ndim == first.ndim and (part.shape[:axis], part.shape[axis + 1 :]) == (before, after)
        if not fits or part.dtype is not first.dtype:
            raise InputError(f"{first} and {part} cannot be joined along axis {axis}")
    joined, start = full((*before, sum(part.shape[axis] for part in parts), *after), 0, first.dtype), 0
    for part in parts:
        joined = overlay(joined, part, [start if other == axis else 0 for other in range(first.ndim)])
        start = start + part.shape[axis]
    return joined


def windows(
    x: Tensor, sizes: Sequence[int], steps: Sequence[int], dilations: Sequence[int], margins: Sequence[Shape]
) -> Tensor:
    """Every window over the last axes, as [..., *places, *sizes]. A margin counts the zeros before and after."""
    outer, extents = x.shape[: -len(sizes)], x.shape[-len(sizes) :]
    added = [before + after for before, after in margins]
    room = [extent + (more - (size - 1) * gap) for extent, more, size, gap in zip(extents, added, sizes, dilations)]
    if any(extent < 1 for extent in room):
        raise InputError(f"a window of {list(sizes)} with dilations {list(dilations)} does not fit in {x}")
    x = pad(x, (*outer, *map(operator.add, extents, added)), [0] * len(outer) + [before for before, _ in margins])
    places = [(extent + (step - 1)) // step for extent, step in zip(room, steps)]
    strides = [
        each * factor for factors in (steps, dilations) for each, factor in zip(x.strides[len(outer) :], factors)
    ]
    return replace(x, shape=(*outer, *places, *sizes), strides=(*x.strides[: len(outer)], *strides))
