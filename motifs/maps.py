"""Describing an array to Hopper's copy engine, among a launch's arguments."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.graph import Arguments, Extent, most, same
from treadle.graph.lowering import Argument
from treadle.lang import BoxMap

#: An extent, and its stride in elements.
Axis = tuple[Extent, Extent]


def name_map(arguments: Arguments, words: Iterable[Argument]) -> str:
    name = f"p{len(arguments.values)}"
    arguments.values.update(zip(BoxMap.names(name), words))
    return name


def map_of(arguments: Arguments, address: Argument, size: int, axes: list[Axis], box: tuple[int, int]) -> str:
    """The axes start with the contiguous one. A broadcast axis gets one element."""
    axes = [(1, 16) if same(n, 1) or same(stride, 0) else (n, stride) for n, stride in [*axes, (1, 0), (1, 0)][:4]]
    strides = (size * stride for _, stride in axes[1:])
    return name_map(arguments, [address, size, *(most(extent, 1) for extent, _ in axes), *strides, *box])
