"""A function of ops that traces, plans and compiles itself on first use, and is cheap to call from then on."""

from __future__ import annotations

import gc
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, update_wrapper
from typing import Any

from treadle.errors import InputError
from treadle.graph.binding import Binding, BoundCall, library_for
from treadle.graph.lowering import RowLowering
from treadle.graph.nodes import Aliasing, Graph, Resident, active_graph
from treadle.graph.operations import Store
from treadle.graph.plan import Plan, Planner
from treadle.graph.signature import Layout, Listed, Signature, constant_key, leaves, nesting
from treadle.graph.tensor import Tensor, apply, as_tensor
from treadle.lang import Target
from treadle.runtime import Device, open_device
from treadle.runtime.arrays import dense_strides
from treadle.runtime.libraries import library_of
from treadle.targets import find_target

_BINDINGS_KEPT = 256
_PLAIN = frozenset([int, float, str, bool, type(None)])


class Compiled:
    """Besides the function's own arguments, a call takes `out=`, `device=`, `route=` and `precision=`.

    Called inside another such function, it adds its motifs to that one's graph.

    With `every_size`, its first plan holds the routes of all sizes, so the first call is slow and no later one is.
    """

    __name__: str

    def __init__(self, function: Callable[..., Any], lower_rows: RowLowering, every_size: bool = False) -> None:
        self.function, self._lower_rows, self._every_size = function, lower_rows, every_size
        self.__name__ = "function"
        update_wrapper(self, function, updated=())
        self._plans: dict[Hashable, list[Plan]] = {}
        self._bindings: dict[Hashable, Binding] = {}
        self._planning = threading.RLock()

    def __repr__(self) -> str:
        return f"<op {self.__name__}>"

    def fresh(self) -> Compiled:
        """The same op with no plans yet, so that it takes the routes that hold now."""
        return type(self)(self.function, self._lower_rows, self._every_size)

    def for_every_size(self) -> Compiled:
        return type(self)(self.function, self._lower_rows, every_size=True)

    def __call__(self, *arguments: Any, device: str | Device | None = None, **options: Any) -> Any:
        if active_graph() is not None:
            if device is not None:
                raise InputError(f"{self.__name__}: device= belongs on the outermost call")
            return self._inline(*arguments, **options)
        return self._call(arguments, options, device, True)

    def bind(self, *arguments: Any, device: str | Device | None = None, **options: Any) -> BoundCall:
        """Prepares a call without running it, to be run many times with no work in Python.

        Its arrays must be on the device. Indices in them are checked as it runs, and no longer beforehand.
        """
        bound: BoundCall = self._call(arguments, options, device, False)
        return bound

    def _call(self, arguments: tuple[Any, ...], options: dict[str, Any], device: str | Device | None, now: bool) -> Any:
        values = (*arguments, *options.values()) if options else arguments
        key: list[Any] = [device, *options]
        arrays: list[Any] = []
        addresses: list[int] = []
        residents: list[Resident] = []
        kept: list[Any] = []
        try:
            self._gather(values, key, arrays, addresses, residents, kept)
            binding = self._bindings.get(tuple(key)) or self._bind(tuple(key), values, tuple(options), device, ())
            if binding.loose:
                binding.add_captured(arrays, addresses, kept)
                for array in binding.loose:
                    check_unrecorded(array)
            if binding.written and (aliasing := binding.aliasing(addresses)) != ():
                aliased = (*key, aliasing)
                binding = self._bindings.get(aliased) or self._bind(aliased, values, tuple(options), device, aliasing)
            if now:
                if binding.written or binding.checks:
                    binding.check(arrays)
                return binding.run(arrays, addresses, residents, kept)
            # A copy would go stale, unless it is of an empty list.
            if any(type(arrays[slot]) is not Listed or arrays[slot].size for slot in binding.moved):
                raise InputError(f"bind needs its arrays to be on {binding.device} already")
            result = binding.run(arrays, addresses, residents, kept, now=False)
            steps = binding.program.placed(addresses) if binding.program else []
            stream = 0 if binding.like is None else binding.library.stream(arrays[binding.like])
            return BoundCall(binding.device, steps, result, stream, [binding, arrays, residents, kept])
        except InputError as error:
            raise self._named(error) from None

    def _named(self, error: InputError) -> InputError:
        return error if hasattr(error, "op") else _with_op(error, self.__name__)

    def _gather(
        self,
        values: Sequence[Any],
        key: list[Any],
        arrays: list[Any],
        addresses: list[int],
        residents: list[Any],
        kept: list[Any],
    ) -> None:
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                key += (kind, value or repr(value))
            elif (library := library_of(kind)) is not None:
                check_unrecorded(value)
                address, form = library.look(value, kept)
                key += (kind, form, address & 15)
                arrays.append(value)
                addresses.append(address)
            elif isinstance(value, Resident):
                key.append(value.form)
                residents.append(value)
            elif (flat := list(leaves([value]))) and flat[0] is value:
                key.append(constant_key(value))
            else:
                key.append(nesting([value]))
                self._gather(flat, key, arrays, addresses, residents, kept)

    def _bind(
        self,
        key: Hashable,
        values: Sequence[Any],
        keywords: tuple[str, ...],
        asked: str | Device | None,
        aliasing: Aliasing,
    ) -> Binding:
        items, arrays = list(leaves(values)), {}
        for place, item in enumerate(items):
            if (library := library_of(type(item))) is not None:
                address, form = library.look(item, [])
                arrays[place], items[place] = item, Layout(*library.explain(form), address % 16 == 0)
        layouts = [items[place] for place in arrays]
        device = _choose_device({items[place].home for place in arrays if type(arrays[place]) is not Listed}, asked)
        for place, layout in zip(arrays, layouts):
            if device.is_host:
                items[place] = layout._replace(aligned=True)
            elif layout.home == "cpu":  # It goes to the device as a dense copy.
                items[place] = layout._replace(strides=dense_strides(layout.shape), aligned=True)
        any_order = any(items[place].is_transposed for place in arrays)
        any_order = any_order and all(library_for(array).makes_views for array in arrays.values())
        signature = Signature(nesting(values), keywords, items, any_order)
        with self._planning, _collector_paused():
            plan = self._plan_on(device, signature, aliasing)
            binding = Binding(plan, signature.numbers, device, list(arrays.values()), layouts)
            if len(self._bindings) >= _BINDINGS_KEPT:
                del self._bindings[next(iter(self._bindings))]
            self._bindings[key] = binding
        return binding

    def _plan_on(self, device: Device, signature: Signature, aliasing: Aliasing) -> Plan:
        return self._find_plan(signature, device.target, aliasing)

    def _find_plan(self, signature: Signature, target: Target, aliasing: Aliasing = ()) -> Plan:
        plans = self._plans.setdefault((target, aliasing, signature.key), [])
        plan = next((plan for plan in plans if plan.serves(*signature.numbers)), None)
        if plan is None:
            with Graph(target, aliasing, signature.any_order).recording() as graph:
                plan = Planner(graph, self._lower_rows, self._every_size).build(*signature.call(self._inline, graph))
            plans.append(plan)
        return plan

    def plan(self, *arguments: Any, target: str | Target = "host", **options: Any) -> Plan:
        """The plan for a call, on any target, with nothing compiled. A `Spec` may stand for any array."""
        if isinstance(target, str):
            target = open_device("cpu").target if target == "host" else find_target(target)
        if not isinstance(target, Target):
            raise InputError(f'target must be a name such as "host" or "sm_90", not {target!r}')
        try:
            return self._find_plan(Signature.of_specs(arguments, options), target)
        except InputError as error:
            raise self._named(error) from None

    def graph(self, *arguments: Any, target: Target, **options: Any) -> tuple[Graph, Any]:
        """The unfused graph of a call, and what the function returned."""
        with Graph(target).recording() as graph:
            return graph, Signature.of_specs(arguments, options).call(self._inline, graph)[0]

    @cached_property
    def _parameters(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def _inline(
        self, *arguments: Any, out: Any = None, route: str | None = None, precision: str | None = None, **options: Any
    ) -> Any:
        graph = active_graph()
        assert graph is not None
        try:
            _check_arguments(self._parameters, arguments, options)
            with graph.using(route, precision):
                result = self.function(*arguments, **options)
                return result if out is None else _deliver(result, out)
        except InputError as error:
            raise self._named(error) from None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing makes many small objects that all stay alive, and searching them for cycles takes a third of its time."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _with_op(error: InputError, name: str) -> InputError:
    named = InputError(f"{name}: {error}")
    named.op = name  # type: ignore[attr-defined]
    return named.with_traceback(error.__traceback__)


def _check_arguments(parameters: inspect.Signature, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
    try:
        parameters.bind(*arguments, **options)
    except TypeError as error:
        raise InputError(str(error)) from None


def check_unrecorded(array: Any) -> None:
    """A result is detached, so a backward pass would leave this op's share out of the array's gradient."""
    if getattr(array, "requires_grad", False) and library_for(array).records_gradients():
        raise InputError(
            f"a tensor of shape {list(array.shape)} requires grad, and Treadle computes no gradients; "
            "call the op under torch.no_grad(), or use the tensor's .detach()"
        )


def _choose_device(homes: set[str], asked: str | Device | None) -> Device:
    if asked is None and len(homes) > 1:
        raise InputError(f"the arrays are on {' and '.join(sorted(homes))}; move them, or pass device= for host arrays")
    device = open_device(next(iter(homes), "cpu") if asked is None else asked)
    if strays := homes - {"cpu", device.home}:
        raise InputError(f"an array on {strays.pop()} cannot be used on {device}")
    return device


def _deliver(result: Any, out: Any) -> Any:
    if isinstance(result, tuple | list):
        if not isinstance(out, tuple | list) or len(out) != len(result):
            raise InputError(f"out= must hold {len(result)} arrays, one for each result")
        return tuple(_deliver(*pair) for pair in zip(result, out))
    out = as_tensor(out, "out")
    if not isinstance(result, Tensor) or out.dtype is not result.dtype or out.shape != result.shape:
        raise InputError(f"out is {out}, but the result is {result}")
    apply(Store(), [out, result], out.shape, out.dtype)
    return out
