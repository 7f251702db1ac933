"""Running an op's unfused graph, node by node, in NumPy."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.errors import InputError
from treadle.graph import Compiled, Core, Node, Resident, Tensor, example
from treadle.graph.nodes import Source
from treadle.lang import DType
from treadle.motifs.formats import Weight
from treadle.runtime.libraries import host_view
from treadle.suite.reference.cores import CORES, by_trials, decoded
from treadle.suite.reference.estimate import F32_ROUNDING, Estimate, q8_as_floats, widened
from treadle.suite.reference.hooks import HOOKS, through
from treadle.targets import find_target


@dataclass(frozen=True)
class Expected:
    #: The results that are new arrays, in order, with their types; and the arguments that change, by name.
    results: list[tuple[Estimate, DType]]
    changed: dict[str, Estimate]
    #: Whether the op returns new arrays and nothing else, as `out=` needs.
    takes_out: bool
    returns_several: bool


class _Memory:
    """Each source as a flat array, which tensors view with their strides."""

    def __init__(self, arguments: list[np.ndarray]) -> None:
        self.arguments = arguments
        self.flat: dict[Source, Estimate] = {}

    def view(self, tensor: Tensor) -> Estimate:
        source = tensor.source
        if source not in self.flat:
            given = self.arguments[source.argument] if source.argument is not None else source.constant
            given = np.arange(example(source.shape[0])) if source.counts else given
            self.flat[source] = Estimate.exact(widened(host_view(source.captured) if given is None else given).ravel())
        shape, start = [example(extent) for extent in tensor.shape], example(tensor.offset)
        return self.flat[source].moved(
            lambda flat: as_strided(flat[start:], shape, [example(step) * flat.itemsize for step in tensor.strides])
        )

    def keep(self, source: Source, estimate: Estimate) -> None:
        shape = [example(extent) for extent in source.shape]
        kind = float if source.dtype.is_float else bool if source.dtype.kind == "bool" else np.int64
        estimate = replace(estimate, value=estimate.value.astype(kind, copy=False))
        self.flat[source] = estimate.moved(lambda values: np.broadcast_to(values, shape).flatten())


@np.errstate(all="ignore")
def interpret(op: Compiled, keywords: Mapping[str, Any], q8_caches: Collection[str] = ()) -> Expected:
    """`keywords` holds NumPy arrays, weights and options. The arrays named in `q8_caches` are Q8_0 blocks."""
    # Tracing for a GPU takes closed-over arrays as dense, which is how they are copied here.
    graph, returned = op.graph(target=find_target("sm_80"), **keywords)
    names = [name for name, value in keywords.items() if isinstance(value, np.ndarray)]
    memory = _Memory([q8_as_floats(keywords[name]) if name in q8_caches else keywords[name] for name in names])
    residents = [value for value in keywords.values() if isinstance(value, Resident)]
    changed: dict[str, Source] = {}
    for node in graph.nodes:
        extras = {
            name: residents[graph.residents[id(value)]] if id(value) in graph.residents else value
            for name, value in node.extras.items()
        }
        result = _meaning(node, [memory.view(tensor) for tensor in node.inputs], extras)
        if not node.operation.writes:
            memory.keep(node.output, result)
        elif (source := node.inputs[0].source).argument is not None:
            memory.flat[source] = replace(memory.flat[source], promise=max(memory.flat[source].promise, result.promise))
            changed[names[source.argument]] = source
    tensors = [tensor for tensor in flatten(returned) if tensor is not None]
    new = [tensor for tensor in tensors if tensor.source.argument is None or not tensor.covers()]
    return Expected(
        [(memory.view(tensor), tensor.dtype) for tensor in new],
        {name: memory.view(Tensor.of(source)) for name, source in changed.items()},
        bool(new) and len(new) == len(tensors),
        isinstance(returned, tuple | list),
    )


def from_function(reference: Callable[..., Any], op: Compiled, keywords: Mapping[str, Any]) -> Expected:
    """For an op with a reference of its own. Its f32 arithmetic may cost a few units in the last place."""
    returned = op.graph(target=find_target("sm_80"), **keywords)[1]
    given = {name: _as_floats(value) for name, value in keywords.items() if name not in ("route", "precision", "out")}
    results = []
    for values, tensor in zip(map(widened, flatten(reference(**given))), flatten(returned), strict=True):
        noise = 8 * F32_ROUNDING * abs(values) * tensor.dtype.is_float
        results.append((Estimate(values, noise).rounded(tensor.dtype), tensor.dtype))
    if "out" in keywords:
        return Expected([], {"out": results[0][0]}, False, False)
    return Expected(results, {}, True, isinstance(returned, tuple | list))


def _as_floats(value: Any) -> Any:
    return widened(value) if isinstance(value, np.ndarray) else decoded(value) if isinstance(value, Weight) else value


def flatten(returned: Any) -> list[Any]:
    return [leaf for item in returned for leaf in flatten(item)] if isinstance(returned, tuple | list) else [returned]


def _meaning(node: Node, inputs: list[Estimate], extras: dict[str, Any]) -> Estimate:
    operation = node.operation
    if type(operation) in CORES:
        return CORES[type(operation)](operation, node, *inputs, **extras)
    if type(operation) in HOOKS:
        return HOOKS[type(operation)](operation, node, *inputs)
    if (reference := getattr(operation, "reference", None)) is None:
        raise InputError(f"{operation.name} cannot be judged: give its class a method reference(self, *arrays)")
    propagate = by_trials if isinstance(operation, Core) else through
    return propagate(lambda values: reference(*values), node, inputs).rounded(node.output.dtype)
