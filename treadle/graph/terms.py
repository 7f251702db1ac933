"""Terms: the fused expressions that a core evaluates at the places where it works.

A core sees every tensor of its group as rows of one width, and names a place with a `Cursor`. Terms hold no
addresses or run-time sizes, only the names of kernel parameters, so like layers share one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.lang import (
    DType,
    Index,
    Pointer,
    Value,
    as_value,
    bf16,
    constant,
    f16,
    f32,
    i64,
    join,
    parameter,
    pointer,
    select,
    smaller,
    u32,
    u64,
)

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
        for step in inputs_first([term], self._needed_here):
            if id(step) not in self.seen:
                self.seen[id(step)] = self.totals[id(step)] if id(step) in self.totals else step.evaluate(self)
        return self.seen[id(term)]

    def _needed_here(self, term: Term) -> Sequence[Term]:
        return term.inputs if isinstance(term, Apply) and term.hook.elementwise and id(term) not in self.seen else ()

    def load_operands(self, terms: Iterable[Term]) -> None:
        """Loads what the terms read at this very place, so that evaluating them later waits for nothing."""

        def read(term: Term) -> list[Term]:
            return (
                [x for place, x in enumerate(term.inputs) if not term.hook.in_memory(place)]
                if isinstance(term, Apply)
                else []
            )

        for term in inputs_first(terms, read):
            if isinstance(term, Operand):
                self[term]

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


def inputs_first[Step](roots: Iterable[Step], inputs: Callable[[Step], Iterable[Step]]) -> Iterator[Step]:
    """Every step once, each after its inputs. It does not recurse, so a chain may be of any length."""
    seen, pending = set(), [(root, False) for root in roots][::-1]
    while pending:
        step, is_ready = pending.pop()
        if is_ready:
            yield step
        elif id(step) not in seen:
            seen.add(id(step))
            pending += [(step, True), *[(source, False) for source in inputs(step)][::-1]]


def walk(terms: Iterable[Term]) -> Iterator[Term]:
    return inputs_first(terms, lambda term: term.inputs)


def grain_of(terms: Iterable[Term], lanes: int) -> int:
    return min([lanes, *(term.grain for term in walk(terms))])


Axes = tuple[tuple[Dimension, Dimension], ...]


def _extent(size: Dimension, index: Value) -> Any:
    """An extent in the index's own type: a GPU divides 32 bits several times faster than 64."""
    if isinstance(size, int):
        return size
    return (parameter(size) if index.dtype is u64 else smaller(parameter(size), 1 << 31)).to(index.dtype)


def _coordinates(index: Index, axes: Axes) -> list[Any]:
    """Axes are (extent, stride), outermost first."""
    inner: list[Any] = []
    for extent, _ in reversed(axes[1:]):
        whole = as_value(index)
        whole = whole.to(u64 if whole.dtype.bits == 64 else u32)
        index = whole // _extent(extent, whole)
        inner.append(whole - index * _extent(extent, whole))
    return [index, *reversed(inner)]


def _reach(coordinates: Sequence[Index], axes: Axes) -> Any:
    return sum(as_value(at).to(i64) * dimension(stride) for at, (_, stride) in zip(coordinates, axes) if stride != 0)


def _offset(index: Index, axes: Axes) -> Any:
    return _reach(_coordinates(index, axes), axes)


@dataclass(frozen=True)
class Laid(Term):
    """A term with strides. Lanes past its `grain` cross its innermost axis, and are reached a grain at a time."""

    rows: Axes
    columns: Axes
    grain: int
    inputs = ()

    @property
    def step(self) -> Dimension:
        """The stride from one column to the next."""
        return self.columns[-1][1] if self.columns else 0

    def runs(self, at: Cursor) -> Iterator[tuple[Any, int]]:
        """The offset within the row, and the lanes, of each run. Those after the first carry, and do not divide."""
        coordinates, lanes = _coordinates(at.column, self.columns), min(at.lanes, self.grain)
        yield _reach(coordinates, self.columns), lanes
        for _ in range(lanes, at.lanes, lanes):
            carry: Any = lanes
            for depth in range(len(coordinates) - 1, 0, -1):
                moved = coordinates[depth] + carry
                wraps = moved == _extent(self.columns[depth][0], moved)
                coordinates[depth], carry = select(wraps, 0, moved), wraps.to(moved.dtype)
            coordinates[0] = coordinates[0] + carry
            yield _reach(coordinates, self.columns), lanes


def _load_run(start: Pointer, step: Dimension, lanes: int) -> Value:
    if step in (0, 1):
        return start.load(lanes if step else 1).spread(lanes)
    return join(start[lane * dimension(step)] for lane in range(lanes))


@dataclass(frozen=True)
class Operand(Laid):
    """A strided tensor in memory."""

    name: str
    dtype: DType
    alignment: int
    #: It is written from end to end, and is too large for the caches.
    streams: bool = False

    def _row(self, row: Index) -> Pointer:
        return pointer(self.name, self.dtype, self.alignment) + _offset(row, self.rows)

    def address(self, row: Index, column: Index = 0) -> Pointer:
        return self._row(row) + _offset(column, self.columns)

    def stored(self, at: Cursor) -> Value:
        """The elements at the cursor, in their own type."""
        row = self._row(at.row)
        return join(_load_run(row + offset, self.step, lanes) for offset, lanes in self.runs(at))

    def evaluate(self, at: Cursor) -> Value:
        return self.stored(at).to(working_type(self.dtype))

    def store(self, at: Cursor, value: Value) -> None:
        row, pieces = self._row(at.row), value.spread(at.lanes).split(min(at.lanes, self.grain))
        for (offset, lanes), piece in zip(self.runs(at), pieces):
            if self.streams and self.step == 1:
                (row + offset).store_past_cache(piece)
            elif self.step == 1 or lanes == 1:
                row[offset] = piece
            else:
                for lane, element in enumerate(piece):
                    row[offset + lane * dimension(self.step)] = element


@dataclass(frozen=True)
class Counting(Laid):
    """A strided view of 0, 1, 2..., which is in no memory: each element is its own offset."""

    first: Dimension

    def evaluate(self, at: Cursor) -> Value:
        row, step = _offset(at.row, self.rows) + dimension(self.first), dimension(self.step)
        return join(constant(range(lanes), i64) * step + (row + offset) for offset, lanes in self.runs(at))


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

    def copies_as(self, dtype: DType) -> bool:
        """Whether its last axis is aligned runs of 16 bytes of that type."""
        return self.dtype is dtype and self.strides[-1] == 1 and self.alignment == 16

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
