"""Running an ONNX model, with the calls that onnxruntime's InferenceSession has."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from treadle.errors import InputError, unknown
from treadle.graph import Compiled, Plan, Spec, Tensor
from treadle.graph.sizes import Symbolic, text
from treadle.motifs.rows import op
from treadle.onnx.dimensions import Bounds, Dimensions, Overrides
from treadle.onnx.files import ModelSource, read_network
from treadle.onnx.network import Port
from treadle.onnx.operators.grouped_query import WrongExample
from treadle.onnx.program import Program
from treadle.onnx.values import CARRIERS, Value, carried, sizes_array
from treadle.runtime import best_device, open_device
from treadle.runtime.libraries import host_view, library_of


class Session:
    """A model on a device, by default the first GPU or else the CPU.

    `shapes` replaces the dimensions of inputs, and `bounds` gives symbols their least and greatest sizes. The
    first run compiles the routes of every size within the bounds. With `shared_cache`, GroupQueryAttention writes
    into the past keys and values, and returns them as the present ones.
    """

    def __init__(
        self,
        path: ModelSource,
        device: str | None = None,
        *,
        shapes: Overrides | None = None,
        bounds: Bounds | None = None,
        shared_cache: bool = False,
    ) -> None:
        self.device, network = best_device() if device is None else open_device(device), read_network(path)
        self._dimensions = Dimensions(network.inputs, shapes or {}, bounds or {})
        self._inputs = network.inputs = self._dimensions.ports
        self._outputs = {port.name: port for port in network.outputs}
        self._program = Program(network, self.device, shared_cache)
        self._on_host = self._program.deciding_shapes()
        #: The first lowers only the routes of the sizes that it is asked about. The second runs.
        self._by_class: Compiled = op(self._trace)
        self._compiled = self._by_class.for_every_size()
        self._by_class.__name__ = self._compiled.__name__ = "run"
        self._checked: Hashable = None

    def get_inputs(self) -> list[Port]:
        return list(self._inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._outputs.values())

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or with None all of them. They are the same kind of array as the feeds."""
        names = (output_names,) if isinstance(output_names, str) else tuple(output_names or self._outputs)
        for name in names:
            if name not in self._outputs:
                raise unknown("output", name, self._outputs)
        results = self._compiled(names, *self._arguments(self._arrays(feeds)), device=self.device)
        if self._on_host.issuperset(feeds):  # With no array to take after, results stay on the device.
            results = list(map(np.asarray, results))
        types = (self._outputs[name].dtype for name in names)
        return [host_view(each).astype(dtype) if dtype in CARRIERS else each for each, dtype in zip(results, types)]

    def _arrays(self, feeds: Mapping[str, Any]) -> list[Any]:
        names = [port.name for port in self._inputs]
        if not isinstance(feeds, Mapping):
            raise InputError(f"the feeds are a dictionary of {', '.join(names)}, not a {type(feeds).__name__}")
        if strays := feeds.keys() - names:
            if (stray := strays.pop()) in self._program.network.initialised:
                raise InputError(
                    f"input {stray!r} has an initializer, so it is a constant that is folded and packed once. "
                    "To feed it, remove the initializer from the model"
                )
            raise unknown("input", stray, names)
        if missing := [name for name in names if name not in feeds]:
            raise InputError(f"the feeds lack {', '.join(map(repr, missing))}")
        arrays = [_fed(port, feeds[port.name]) for port in self._inputs]
        if (shapes := [tuple(array.shape) for array in arrays]) != self._checked:
            self._dimensions.bind(shapes)
            self._checked = shapes  # type: ignore[assignment]
        return arrays

    def _arguments(self, arrays: Sequence[Any]) -> list[Any]:
        """An input that decides a shape goes in as its own shape and then its numbers, which become symbols."""
        arguments = []
        for port, array in zip(self._inputs, arrays):
            if port.name not in self._on_host:
                arguments.append(array)
            elif isinstance(array, Spec):
                raise InputError(f"shapes depend on the values of input {port.name!r}, so this needs the feeds")
            else:
                arguments += [tuple(array.shape), *host_view(array).ravel().tolist()]
        return arguments

    def _given(self, arguments: Sequence[Any]) -> dict[str, Value]:
        given, remaining = dict[str, Value](), iter(arguments)
        for port in self._inputs:
            given[port.name] = first = next(remaining)
            if port.name in self._on_host:
                numbers = list(islice(remaining, math.prod(first)))
                symbolic = any(isinstance(number, Symbolic) for number in numbers)
                given[port.name] = (sizes_array(numbers) if symbolic else np.array(numbers, port.dtype)).reshape(first)
        return given

    def _trace(self, names: tuple[str, ...], *arguments: Any) -> list[Tensor]:
        given = self._given(arguments)
        self._dimensions.bind([value.shape for value in given.values()])
        results, shared = self._program.evaluate(names, given), self._program.shared_cache
        is_given = [x.source.node is None and not (shared and x.source.argument is not None) for x in results]
        return [result.copy() if copied else result for result, copied in zip(results, is_given)]

    def _examples(self, feeds: Mapping[str, Any] | None, sizes: Mapping[str, int]) -> list[Any]:
        if feeds is not None:
            return self._arguments(self._arrays(feeds))
        shapes, types = self._dimensions.examples(sizes), (port.dtype for port in self._inputs)
        return self._arguments([Spec(shape, CARRIERS.get(dtype, dtype)) for shape, dtype in zip(shapes, types)])  # type: ignore[arg-type]

    def _shapes(self, feeds: Mapping[str, Any] | None, sizes: dict[str, int]) -> dict[str, list[int | str]]:
        """It adds to `sizes` any that an operator turns out to fix."""
        seen: dict[str, Value] = {}
        names: dict[str, str] = {}

        def shapes(*arguments: Any) -> None:
            given = self._given(arguments)
            bound = self._dimensions.bind([value.shape for value in given.values()])
            names.update({text(size): name for name, size in bound.items() if isinstance(size, Symbolic)})
            self._program.evaluate(list(self._outputs), given, seen)

        try:
            op(shapes).graph(*self._examples(feeds, sizes), target=self.device.target)
        except InputError as error:
            wrong = WrongExample.behind(error)
            if feeds is not None or wrong is None or wrong.symbol not in names or names[wrong.symbol] in sizes:
                raise
            sizes[names[wrong.symbol]] = wrong.size
            return self._shapes(feeds, sizes)

        def spelt(size: Any) -> int | str:
            spelling = re.sub(r"\bs\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), text(size))
            return int(spelling) if spelling.isdigit() else spelling

        return {name: [spelt(size) for size in value.shape] for name, value in seen.items()}

    def shapes(self, feeds: Mapping[str, Any] | None = None, /, **sizes: int) -> dict[str, list[int | str]]:
        """The shape of every input and computed value, in the symbols of the inputs."""
        return self._shapes(feeds, sizes)

    def plan(self, feeds: Mapping[str, Any] | None = None, /, **sizes: int) -> Plan:
        """The launches and routes for these feeds, or for these sizes of the symbols. Nothing is compiled."""
        self._shapes(feeds, sizes)
        return self._by_class.plan(tuple(self._outputs), *self._examples(feeds, sizes), target=self.device.target)

    def explain(self, feeds: Mapping[str, Any] | None = None, /, **sizes: int) -> str:
        """Each value's shape, each fused group's route, and the launches."""
        shapes, plan = self.shapes(feeds, **sizes), self.plan(feeds, **sizes)
        sections = {
            "values": [f"{name}: [{', '.join(map(str, shape))}]" for name, shape in shapes.items()],
            "routes": [f"{r.table} {r.problem}: {r.family} ({' > '.join(r.kernels)})" for r in plan.routes],
            "launches": str(plan).splitlines(),
        }
        return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items())


def _fed(port: Port, value: Any) -> Any:
    """A list or a number takes the input's type. An array must have it."""
    if isinstance(value, np.ndarray | np.generic):
        dtype, value = value.dtype, carried(np.asarray(value))
    elif (library := library_of(type(value))) is not None:
        dtype = library.explain(library.look(value, [])[1])[1].numpy
    else:
        try:
            array = np.array(value, port.dtype)
            if array.dtype.kind in "iub" and not np.array_equal(array, value):
                raise ValueError("it holds other numbers")
            return carried(array)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"input {port.name!r} must be an array of {port.dtype}: {error}") from None
    if dtype != port.dtype:
        raise InputError(f"input {port.name!r} is {dtype}, but the model takes {port.dtype}")
    return value
