"""Tensors: what ops compute with while they are traced. A tensor is a strided view of a source."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph.nodes import Resident, Source, current_graph
from treadle.graph.operations import Map, Operation, Reduce, Slot
from treadle.graph.sizes import Extent, Size, Symbolic, least, most, product, quotient, same, simplify, text
from treadle.graph.terms import inputs_first, working_type
from treadle.graph.views import Shape, broadcast_shape, merged_axes, strides_after_reshape
from treadle.lang import DType, Value, as_value, f32, f64, i64, larger, pointer, select, trace
from treadle.lang.tracing import mistake
from treadle.lang.types import UNSIGNED, promote
from treadle.lang.value import agree
from treadle.runtime.arrays import dense_strides, dtype_of
from treadle.runtime.libraries import library_of
from treadle.targets import find_target


def _operator(function: Callable[..., Any], reflected: bool = False) -> Any:
    return lambda *operands: elementwise(function, *(operands[::-1] if reflected else operands))


def python_scalar(value: Any) -> Any:
    """A NumPy scalar as Python's own, and anything else as it is. `item` alone leaves a long double as NumPy's."""
    if isinstance(value, np.inexact):
        return float(value) if isinstance(value, np.floating) else complex(value)
    return value.item() if isinstance(value, np.generic) else value


def identity(x: Any) -> Any:
    return x


def floor_divide(a: Any, b: Any) -> Any:
    """A value's `//` needs a positive divisor, and a tensor may hold any. An integer over 0 gives 0, as in NumPy."""
    if not isinstance(a, Value) or (isinstance(b, int | float) and b > 0):
        return a // b
    a, b = agree(a, b)
    return a // b if a.dtype.is_float else divide_integers(a, b, toward_zero=False)


def divide_integers(a: Value, b: Value, toward_zero: bool) -> Value:
    """Magnitudes are divided, as unsigned numbers: the least integer's fits no signed type of its size."""
    if a.dtype.kind != "int":
        return select(b == 0, 0, a // select(b == 0, 1, b))
    top, bottom = (abs(x).view(UNSIGNED[x.dtype.bits]) for x in (a, b))
    is_negative = (a < 0) != (b < 0)
    size = divide_integers(top if toward_zero else select(is_negative, top + bottom - 1, top), bottom, True)
    return select(is_negative, -size.view(a.dtype), size.view(a.dtype))


def remainder(a: Any, b: Any) -> Any:
    return a - floor_divide(a, b) * b


@dataclass(frozen=True, eq=False)
class Tensor:
    source: Source
    shape: Shape
    strides: Shape
    offset: Extent = 0
    #: Another type of the same size, as which the source's bits are read.
    read_as: DType | None = None

    __array_ufunc__ = None
    __hash__ = object.__hash__

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __mod__, __pow__ = _operator(floor_divide), _operator(remainder), _operator(operator.pow)
    __and__, __or__, __invert__ = _operator(operator.and_), _operator(operator.or_), _operator(operator.invert)
    __lt__, __le__, __eq__ = _operator(operator.lt), _operator(operator.le), _operator(operator.eq)
    __gt__, __ge__, __ne__ = _operator(operator.gt), _operator(operator.ge), _operator(operator.ne)
    __xor__, __neg__, __abs__ = _operator(operator.xor), _operator(operator.neg), _operator(operator.abs)

    @classmethod
    def of(cls, source: Source) -> Tensor:
        return cls(source, tuple(map(simplify, source.shape)), dense_strides(source.shape))

    @property
    def dtype(self) -> DType:
        return self.read_as or self.source.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return product(self.shape)

    @property
    def key(self) -> Hashable:
        return self.source, self.read_as, *map(text, (*self.shape, *self.strides, self.offset))

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __bool__(self) -> bool:
        raise mistake("a tensor has no truth while its op is traced: use `select`")

    def covers(self) -> bool:
        """Whether the view is the whole of its source, in order."""
        return self._covered_at_first or self._covers(self.shape, self.strides)

    @cached_property
    def _covered_at_first(self) -> bool:
        """Learning more about the sizes can only make it true."""
        return self._covers(self.shape, self.strides)

    def _covers(self, shape: Shape, strides: Shape) -> bool:
        size: Extent = 1
        for extent, stride in zip(reversed(shape), reversed(strides)):
            if not same(stride, size) and not same(extent, 1):
                return False
            size = size * extent
        return not self.read_as and same(self.offset, 0) and same(size, product(self.source.shape))

    def spreads_rows(self) -> bool:
        """Whether it repeats each value of a reduction along that value's row."""
        reduced = self.source.reduced
        along = reduced is not None and self.ndim > 0 and same(self.shape[-1], reduced) and same(self.strides[-1], 0)
        return along and self._covers(self.shape[:-1], self.strides[:-1])

    def apply_motif(self, function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]) -> Tensor:
        return elementwise(function, *arguments, **options)

    def astype(self, dtype: Any) -> Tensor:
        return self if dtype_of(dtype) is self.dtype else elementwise(identity, self, result_type=dtype_of(dtype))

    def copy(self) -> Tensor:
        """A dense tensor that is never merged with an equal one."""
        return Tensor.of(
            current_graph().add(Map(identity, ((None, Slot, ""),)), [self], Source(self.shape, self.dtype))
        )

    def reshape(self, *shape: Any) -> Tensor:
        extents = list(
            map(python_scalar, shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape)
        )
        if free := [axis for axis, extent in enumerate(extents) if same(extent, -1)]:
            rest = product(extents[: free[0]] + extents[free[0] + 1 :])
            if quotient(self.size, rest) is None and self.ndim:
                [int(extent) for extent in self.shape[1:]]  # Fixing the inner extents makes the quotient exact.
            extents[free[0]] = self.size // rest if not same(rest, 0) else 0
        if product(extents) != self.size:
            raise InputError(f"{self} cannot be reshaped to {extents}")
        view = self.reshaped_view(tuple(extents))
        return replace(self.copy(), shape=tuple(extents), strides=dense_strides(extents)) if view is None else view

    def reshaped_view(self, shape: Shape) -> Tensor | None:
        """None if it takes a copy."""
        strides, axes = strides_after_reshape(self.shape, self.strides, shape), merged_axes(self.shape, self.strides)
        if strides is None and len(axes) <= 1 and all(same(stride, 1) for _, stride in axes):
            strides = dense_strides(shape)
        return None if strides is None else replace(self, shape=shape, strides=strides)

    def transpose(self, *axes: int) -> Tensor:
        order = [axis % self.ndim for axis in axes] or list(reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise InputError(f"{list(axes)} is not an order of the axes of {self}")
        return replace(self, shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def __getitem__(self, index: Any) -> Tensor:
        """Ints, slices with a positive step, None and an ellipsis, as in NumPy."""
        items = list(map(python_scalar, index if isinstance(index, tuple) else (index,)))
        gap = next((place for place, item in enumerate(items) if item is ...), len(items))
        named = sum(item is not None and item is not ... for item in items)
        if named > self.ndim or any(isinstance(item, Tensor | list) for item in items):
            raise InputError(f"{self} takes up to {self.ndim} ints or slices as its index; use get_rows for a list")
        items[gap : gap + 1] = [slice(None)] * (self.ndim - named)
        axes, kept, offset = zip(self.shape, self.strides), [], self.offset
        for item in items:
            extent, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                start, count, step = _slice(item or slice(None), extent)
                kept.append((count, stride * step))
            elif not -extent <= item < extent:
                raise InputError(f"index {item} is outside {self}")
            else:
                start = item + extent if item < 0 else item
            offset = offset + start * stride
        return replace(self, shape=tuple(e for e, _ in kept), strides=tuple(s for _, s in kept), offset=offset)

    def broadcast_to(self, shape: Shape) -> Tensor:
        """An elementwise result is recomputed at the larger shape, so that it still fuses."""
        shape, new = tuple(map(python_scalar, shape)), len(shape) - self.ndim
        if not new and all(map(same, shape, self.shape)):
            return self
        if new < 0 or not all(map(operator.eq, broadcast_shape([shape, self.shape]), shape)):
            raise InputError(f"{self} does not broadcast to {list(shape)}")
        strides = (0,) * new + tuple(
            s if same(old, e) else 0 for old, e, s in zip(self.shape, shape[new:], self.strides)
        )
        view = replace(self, shape=shape, strides=strides)
        if not view.covers() and self.covers() and _is_recomputable(self):
            return _recomputed(self, shape)
        return view


def _recomputed(tensor: Tensor, shape: Shape) -> Tensor:
    """Each step that leads to the tensor is redone once, however many paths reach it."""
    graph = current_graph()
    shapes = tuple(map(text, tensor.shape)), tuple(map(text, shape)), graph.options

    def steps_before(source: Source) -> list[Source]:
        inputs = source.node.inputs if source.node and (source, shapes) not in graph.known else ()
        return [x.source for x in inputs if x.covers() and _is_recomputable(x)]

    for source in inputs_first([tensor.source], steps_before):
        if source.node and (source, shapes) not in graph.known:
            inputs = [x.reshape(tensor.shape).broadcast_to(shape) for x in source.node.inputs]
            graph.known[source, shapes] = apply(source.node.operation, inputs, shape, source.dtype).source
    return Tensor.of(graph.known[tensor.source, shapes])


def _is_recomputable(tensor: Tensor) -> bool:
    source, node = tensor.source, tensor.source.node
    if node is None or type(node.operation) is not Map or source.reduced is not None or node.extras.get("kept"):
        return False
    viewable = all(each.reshaped_view(tensor.shape) is not None for each in node.inputs)
    return viewable and node.index > current_graph().last_write(node.inputs)


def _slice(item: slice, extent: Extent) -> tuple[Extent, Extent, int]:
    step = 1 if item.step is None else int(item.step)
    if step < 1:
        raise InputError("a tensor's slice needs a positive step")

    def bound(given: Extent, default: Extent) -> Extent:
        return (
            default if given is None else most(given + extent, 0) if given < 0 else given if given <= extent else extent
        )

    start, stop = bound(python_scalar(item.start), 0), bound(python_scalar(item.stop), extent)
    count = stop if same(start, 0) else stop - least(start, stop)
    return start, count if step == 1 else (count + step - 1) // step, step


def apply(operation: Operation, inputs: Sequence[Tensor], shape: Shape, dtype: DType, **extras: Any) -> Tensor:
    """Adds a motif to the graph, unless the same one has already been applied to the same tensors."""
    graph, output = current_graph(), Source(shape, dtype)
    if isinstance(operation, Reduce):
        output.reduced = inputs[0].shape[-1]
    elif isinstance(operation, Map) and shape and same(shape[-1], 1):
        output.reduced = next((t.source.reduced for t in inputs if t.source.reduced is not None and t.covers()), None)
    named = tuple((name, text(x) if isinstance(x, int | Symbolic) else id(x)) for name, x in extras.items())
    key = (
        operation,
        dtype,
        graph.options,
        graph.last_write(inputs),
        named,
        *map(text, shape),
        *(tensor.key for tensor in inputs),
    )
    if operation.writes:
        inputs = [
            inputs[0],
            *(tensor.copy() if graph.may_alias(tensor, inputs[0]) else tensor for tensor in inputs[1:]),
        ]
        return Tensor.of(graph.add(operation, inputs, output, **extras))
    if key not in graph.known:
        graph.known[key] = graph.add(operation, inputs, output, **extras)
    return Tensor.of(graph.known[key])


def kept(tensor: Tensor) -> Tensor:
    """Asks for a costly elementwise result to be computed once, however it is broadcast."""
    if tensor.source.node is not None:
        tensor.source.node.extras["kept"] = True
    return tensor


def constant(values: np.ndarray) -> Tensor:
    """A table that becomes part of the plan."""
    values = np.array(values, order="C")
    source = Source(values.shape, dtype_of(values.dtype), constant=values)
    return current_graph().outside.setdefault((values.dtype, values.shape, values.tobytes()), Tensor.of(source))


def numbers_as_array(numbers: Sequence[Any]) -> np.ndarray:
    """Python floats are f32 here, and an empty list serves as indices."""
    try:
        values = np.asarray(numbers)
    except ValueError as error:
        raise InputError(f"a list cannot be used as an array: {error}") from None
    return values.astype(np.int64 if not values.size else np.float32) if values.dtype == np.float64 else values


def as_tensor(value: Any, name: str = "an argument") -> Tensor:
    """An array that the traced function closed over is read afresh on every call."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, tuple | list):
        if any(isinstance(item, Tensor) for item in value):
            raise InputError(f"{name} must be one array or a list of numbers, not a list of arrays; stack them")
        return constant(numbers_as_array(value))
    if (library := library_of(type(value))) is None:
        raise InputError(
            f"{name} must be an array, not {'int' if isinstance(value, Symbolic) else type(value).__name__}"
        )
    outside = current_graph().outside
    if id(value) not in outside:
        address, form = library.look(value, [])
        home, dtype, shape, strides = library.explain(form)
        if home == "cpu" and current_graph().target.is_gpu:
            address, strides = 0, dense_strides(shape)  # It goes to the device as a dense copy.
        outside[id(value)] = Tensor(Source(shape, dtype, captured=value, aligned=address % 16 == 0), shape, strides)
    return outside[id(value)]


def bind_motif(
    function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Map, list[Tensor], Shape]:
    tensors, template = [], []
    for keyword, value in [*((None, argument) for argument in arguments), *options.items()]:
        if isinstance(value, Tensor | list) or library_of(type(value)):
            tensors.append(as_tensor(value))
            value = Slot
        elif isinstance(value, Symbolic | np.generic):
            value = int(value) if isinstance(value, Symbolic) else python_scalar(value)
        elif isinstance(value, Resident) or not isinstance(value, Hashable):
            raise InputError(f"{function.__name__} takes tensors and numbers, not a {type(value).__name__}")
        template.append((keyword, value, "" if value is Slot else repr(value)))
    shape = broadcast_shape([tensor.shape for tensor in tensors] or [()])
    return Map(function, tuple(template)), [tensor.broadcast_to(shape) for tensor in tensors], shape


@lru_cache(maxsize=1024)
def _result_type(motif: Map, dtypes: tuple[DType, ...]) -> DType:
    """Found by a dry run, which also shows a mistake in the motif before anything is compiled."""
    found = []

    def body() -> None:
        found.append(as_value(motif.call([pointer("x", working_type(dtype)).load() for dtype in dtypes])).dtype)

    trace("dry_run", body, find_target("portable"))
    floats = [dtype for dtype in dtypes if dtype.is_float]
    if found[0] is not f32 or not floats or f64 in floats:
        return found[0]
    return floats[0] if len(set(floats)) == 1 else promote(*sorted(set(floats), key=lambda dtype: dtype.bits)[-2:])


def elementwise(
    function: Callable[..., Any], *arguments: Any, result_type: DType | None = None, **options: Any
) -> Tensor:
    """Applies a function of values to tensors, which broadcast. 16-bit floats are widened, and the result rounded."""
    motif, tensors, shape = bind_motif(function, arguments, options)
    inferred = _result_type(motif, tuple(tensor.dtype for tensor in tensors))
    return apply(motif, tensors, shape, result_type or inferred)


def full(shape: Sequence[Size], value: float, dtype: DType) -> Tensor:
    return apply(Map(identity, ((None, value, repr(value)),)), [], tuple(shape), dtype)


def positions_along(shape: Shape, axis: int, dtype: DType) -> Tensor:
    """Each element's own index along an axis. No table is made."""
    strides = tuple(int(other == axis) for other in range(len(shape)))
    return elementwise(identity, Tensor(Source((shape[axis],), i64, counts=True), shape, strides), result_type=dtype)


def reduce_rows(
    combine: Callable[..., Any], start: float, part: Callable[..., Any], *arguments: Any,
    fixed: bool = False, shortcut: Callable[..., Any] | None = None,
) -> Tensor:  # fmt: skip
    """Combines `part(*arguments)` along the last axis, in a fixed order. The axis stays, with extent 1.

    Floats are combined in f32, and integers in i64. A `fixed` width is built into the kernel, which is faster.
    """
    motif, tensors, shape = bind_motif(part, arguments, {})
    if not shape:
        raise InputError("a reduction needs a tensor with at least one axis")
    dtype = f32 if _result_type(motif, tuple(tensor.dtype for tensor in tensors)).is_float else i64
    start = start if dtype is f32 else int(max(min(start, 2**63 - 1), -(2**63)))
    if same(int(shape[-1]) if fixed else shape[-1], 0):
        return full((*shape[:-1], 1), start, dtype)
    return apply(Reduce(motif, combine, start, shortcut), tensors, (*shape[:-1], 1), dtype)


def row_sum(*arguments: Any, of: Callable[..., Any] = identity) -> Tensor:
    return reduce_rows(operator.add, 0.0, of, *arguments, fixed=True)


def row_max(*arguments: Any, of: Callable[..., Any] = identity) -> Tensor:
    """A NaN is skipped."""
    return reduce_rows(larger, -math.inf, of, *arguments, fixed=True)
