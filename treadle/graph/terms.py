"""Terms: the fused expressions that a core evaluates at the places where it works.

A core sees every tensor of its group as rows of one width, and names a place with a `Cursor`. Terms hold no
addresses or run-time sizes, only the names of kernel parameters, so like layers share one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.lang import DType, Index, Pointer, Value, as_value, bf16, f16, f32, i64, join, parameter, pointer, u32

if TYPE_CHECKING:
    from treadle.graph.operations import Hook

#: A number, or the name of the kernel parameter that holds it.
Dimension = int | str


def dimension(size: Dimension) -> Any:
    return size if isinstance(size, int) else parameter(size)


def working_type(dtype: DType) -> DType:
    """Terms compute on 16-bit floats in f32."""
    return f32 if dtype in (f16, bf16) else dtype


@dataclass
class Cursor:
    """`lanes` neighbouring columns of one row. `column` is a multiple of `lanes`."""

    row: Index
    column: Index
    lanes: int
    #: Gives the core's own results, by their number.
    results: Callable[[int, Cursor], Value] | None = None
    #: This row's finished reductions, by the identity of their terms.
    totals: dict[int, Value] = field(default_factory=dict)
    seen: dict[int, Value] = field(default_factory=dict)

    def moved(self, **changes: Any) -> Cursor:
        return replace(self, **{"seen": {}, **changes})

    def __getitem__(self, term: Term) -> Value:
        """The term's value here."""
        if id(term) in self.totals:
            return self.totals[id(term)]
        if id(term) not in self.seen:
            self.seen[id(term)] = term.evaluate(self)
        return self.seen[id(term)]

    def load_operands(self, terms: Iterable[Term]) -> None:
        """Loads what the terms read at this very place, so that evaluating them later waits for nothing."""
        for term in terms:
            if isinstance(term, Operand):
                self[term]
            elif isinstance(term, Apply):
                self.load_operands(x for place, x in enumerate(term.inputs) if not term.hook.in_memory(place))

    def read_for(self, sinks: Iterable[Term]) -> None:
        """Computes what the sinks will write."""
        for sink in sinks:
            for source in sink.inputs[1:]:
                self[source]

    def run(self, sinks: Sequence[Term]) -> None:
        """Evaluates terms that write. All reads come first, so that none waits behind a store."""
        self.read_for(sinks)
        for sink in sinks:
            sink.evaluate(self)


class Term:
    inputs: tuple[Term, ...]
    #: The most lanes that may be read at once.
    grain: int

    def evaluate(self, at: Cursor) -> Value:
        raise NotImplementedError


def walk(terms: Iterable[Term], seen: set[int] | None = None) -> Iterator[Term]:
    """Every term once, each after its inputs."""
    seen = set() if seen is None else seen
    for term in terms:
        if id(term) not in seen:
            seen.add(id(term))
            yield from walk(term.inputs, seen)
            yield term


def grain_of(terms: Iterable[Term], lanes: int) -> int:
    return min([lanes, *(term.grain for term in walk(terms))])


Axes = tuple[tuple[Dimension, Dimension], ...]


def _offset(index: Index, axes: Axes) -> Any:
    """Axes are (extent, stride), outermost first."""
    offset: Any = 0
    for depth, (extent, stride) in reversed(list(enumerate(axes))):
        here = index
        if depth:
            whole = index if isinstance(index, int) or index.dtype is i64 else index.to(u32)
            index = as_value(whole) // dimension(extent)
            here = whole - index * dimension(extent)
        if stride != 0:
            offset = as_value(here).to(i64) * dimension(stride) + offset
    return offset


def _load_run(start: Pointer, step: Dimension, lanes: int) -> Value:
    if step in (0, 1):
        return start.load(lanes if step else 1).spread(lanes)
    return join(start[lane * dimension(step)] for lane in range(lanes))


@dataclass(frozen=True)
class Operand(Term):
    """A strided tensor in memory."""

    name: str
    dtype: DType
    rows: Axes
    columns: Axes
    alignment: int
    grain: int
    inputs = ()

    @property
    def step(self) -> Dimension:
        """The stride from one column to the next."""
        return self.columns[-1][1] if self.columns else 0

    def address(self, row: Index, column: Index = 0) -> Pointer:
        return pointer(self.name, self.dtype, self.alignment) + _offset(row, self.rows) + _offset(column, self.columns)

    def stored(self, at: Cursor) -> Value:
        """The elements at the cursor, in their own type."""
        return _load_run(self.address(at.row, at.column), self.step, at.lanes)

    def evaluate(self, at: Cursor) -> Value:
        return self.stored(at).to(working_type(self.dtype))

    def store(self, at: Cursor, value: Value) -> None:
        start, value = self.address(at.row, at.column), value.spread(at.lanes)
        if self.step == 1 or at.lanes == 1:
            start.store(value)
        else:
            for lane, element in enumerate(value):
                start[lane * dimension(self.step)] = element


@dataclass(frozen=True)
class Strided:
    """A tensor in memory, for a core that addresses it by its own axes."""

    name: str
    dtype: DType
    strides: tuple[Dimension, ...]
    alignment: int

    def address(self, *indices: Index) -> Pointer:
        terms = (
            as_value(index).to(i64) * dimension(stride) for index, stride in zip(indices, self.strides) if stride != 0
        )
        return pointer(self.name, self.dtype, self.alignment) + sum(terms)

    def load(self, *indices: Index, lanes: int = 1) -> Value:
        """`lanes` elements along the last axis."""
        return _load_run(self.address(*indices), self.strides[-1], lanes)


@dataclass(frozen=True)
class Result(Term):
    """What the core itself computed."""

    number: int
    inputs, grain = (), 64

    def evaluate(self, at: Cursor) -> Value:
        assert at.results is not None
        return at.results(self.number, at)


@dataclass(frozen=True)
class Scalar(Term):
    """A run-time size."""

    name: str
    inputs, grain = (), 64

    def evaluate(self, at: Cursor) -> Value:
        return parameter(self.name)


@dataclass(frozen=True)
class Spread(Term):
    """One value for the whole row."""

    inputs: tuple[Term, ...]
    grain = 64

    def evaluate(self, at: Cursor) -> Value:
        return at.moved(column=0, lanes=1)[self.inputs[0]].spread(at.lanes)


@dataclass(frozen=True, eq=False)
class Apply(Term):
    """A hook on other terms. Its result is rounded to `dtype`, so fusing never changes what is computed."""

    hook: Hook
    inputs: tuple[Term, ...]
    dtype: DType

    @cached_property
    def _structure(self) -> tuple[Any, ...]:
        """The expression as a flat list, so that comparing one with shared parts takes linear time."""
        terms = list(walk([self]))
        numbers = {id(term): number for number, term in enumerate(terms)}
        return tuple(
            (term.hook, term.dtype, *(numbers[id(source)] for source in term.inputs))
            if isinstance(term, Apply)
            else term
            for term in terms
        )

    def __hash__(self) -> int:
        return hash(self._structure)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Apply) and self._structure == other._structure

    @property
    def grain(self) -> int:  # type: ignore[override]
        return self.hook.grain

    def evaluate(self, at: Cursor) -> Value:
        value = as_value(self.hook.value(at, *self.inputs), working_type(self.dtype))
        return value.to(self.dtype).to(working_type(self.dtype)).spread(at.lanes)
