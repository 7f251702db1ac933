"""A call's arguments in the forms that a plan is found by and traced with."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import InputError
from treadle.graph.nodes import Graph, Resident, Source
from treadle.graph.tensor import Tensor, numbers_as_array, python_scalar
from treadle.lang import DType
from treadle.runtime.arrays import dense_strides, dtype_of
from treadle.runtime.libraries import library_of


@dataclass(frozen=True)
class Spec:
    """An array without its data, for planning and building ahead of time."""

    shape: tuple[int, ...]
    dtype: Any


class Layout(NamedTuple):
    """An array argument. Strides count elements."""

    home: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool

    @property
    def is_transposed(self) -> bool:
        steps = [abs(stride) for extent, stride in zip(self.shape, self.strides) if stride and extent > 1]
        return steps != sorted(steps, reverse=True)

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that it covers, from its address."""
        if not all(self.shape):
            return 0, 0
        reaches = [stride * (extent - 1) * self.dtype.size for extent, stride in zip(self.shape, self.strides)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.dtype.size


class Listed(np.ndarray):
    """An array made from a Python list. It goes to whichever device the other arguments are on."""


def constant_key(value: Any) -> tuple[Any, ...]:
    """It tells 1 from 1.0 and 0.0 from -0.0, inside tuples too. A lone NaN has the same key as any other."""
    if isinstance(value, tuple):
        kinds = tuple(map(type, value))
        if {int, float}.issuperset(kinds) and all(value):  # A warm call may pass dozens of numbers.
            return type(value), kinds, value
        return type(value), *map(constant_key, value)
    if isinstance(value, float | np.floating) and (value == 0 or value != value):
        return type(value), repr(value)
    try:
        hash(value)
    except TypeError:
        raise InputError(f"an op takes arrays, weights, numbers and strings, not this {type(value).__name__}") from None
    return type(value), value


def is_nested(value: Any) -> bool:
    """Whether a list or tuple holds arrays, and so is several arguments."""
    return any(isinstance(item, Resident | Spec) or library_of(type(item)) for item in value)


def leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple) and is_nested(value):
            yield from leaves(value)
        elif isinstance(value, list):
            yield numbers_as_array(value).view(Listed)
        else:
            yield python_scalar(value)


def nesting(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(nesting(value) if isinstance(value, list | tuple) and is_nested(value) else None for value in values)


def _nest(shape: tuple[Any, ...], items: Iterator[Any]) -> list[Any]:
    return [next(items) if inner is None else _nest(inner, items) for inner in shape]


@dataclass
class Signature:
    """Calls with equal `kinds` share their plans, and `numbers` are the values of those plans' symbols."""

    nesting: tuple[Any, ...]
    keywords: tuple[str, ...]
    items: list[Any]
    #: New results may follow the order in which the arguments' axes lie in memory.
    any_order: bool = False
    kinds: list[Hashable] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        for item in self.items:
            if isinstance(item, Layout):
                self.kinds.append((item.dtype, item.aligned, self._stride_kinds(item)))
            elif type(item) is int:
                self.kinds.append(int)
                self.numbers.append(item)
            elif isinstance(item, Resident):
                self.kinds.append(item.form)
            else:
                self.kinds.append((constant_key(item), repr(item)))

    def _stride_kinds(self, layout: Layout) -> str:
        """From the last axis: d follows on from the axis after it, 0 is a broadcast, and s is a symbol."""
        kinds, dense = "", 1
        for extent, stride in zip(reversed(layout.shape), reversed(layout.strides)):
            stride = dense if extent == 1 or not all(layout.shape) else stride
            kinds += "d" if stride == dense else "s" if stride else "0"
            self.numbers += [extent, stride] if kinds[-1] == "s" else [extent]
            dense = stride * extent
        return kinds

    @classmethod
    def of_specs(cls, arguments: Sequence[Any], options: Mapping[str, Any]) -> Signature:
        """Takes each `Spec` or array as dense and aligned."""
        values = [*arguments, *options.values()]

        def abstract(item: Any) -> Any:
            if isinstance(item, Spec):
                shape = tuple(map(python_scalar, item.shape))
                return Layout("cpu", dtype_of(item.dtype), shape, dense_strides(shape), True)
            if library := library_of(type(item)):
                _, dtype, shape, _ = library.explain(library.look(item, [])[1])
                return abstract(Spec(shape, dtype))
            return item

        return cls(nesting(values), tuple(options), [abstract(item) for item in leaves(values)])

    @property
    def key(self) -> Hashable:
        return self.nesting, self.keywords, *self.kinds, *["any order"] * self.any_order

    def call(self, function: Callable[..., Any], graph: Graph) -> tuple[Any, list[Tensor]]:
        """Calls the function on tensors and symbols. Returns its result, and the tensors."""
        symbols = iter([graph.symbols.new(number) for number in self.numbers])
        tensors: list[Tensor] = []
        traced = []
        for item, kind in zip(self.items, self.kinds):
            if isinstance(item, Layout):
                shape: tuple[Any, ...] = ()
                strides: tuple[Any, ...] = ()
                for stride_kind in kind[2]:  # type: ignore[index]
                    dense = strides[0] * shape[0] if shape else 1
                    shape = (next(symbols), *shape)
                    strides = (dense if stride_kind == "d" else next(symbols) if stride_kind == "s" else 0, *strides)
                item = Tensor(Source(shape, item.dtype, argument=len(tensors), aligned=item.aligned), shape, strides)
                item = tensors[graph.twins[len(tensors)]] if len(tensors) in graph.twins else item
                tensors.append(item)
            elif isinstance(item, Resident):
                item = item.stand_in()
                graph.residents[id(item)] = len(graph.residents)
                graph.alive.append(item)
            traced.append(next(symbols) if kind is int else item)
        values = _nest(self.nesting, iter(traced))
        positional = len(values) - len(self.keywords)
        return function(*values[:positional], **dict(zip(self.keywords, values[positional:]))), tensors
