"""A checked and simplified network, which adds its nodes to whichever function is being traced."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph import Tensor
from treadle.onnx import operators  # noqa: F401 (importing them fills the table)
from treadle.onnx.call import Call, Store
from treadle.onnx.network import Network, Node
from treadle.onnx.operators.casts import rounded_to
from treadle.onnx.patterns import join_attention, split_packed_projections
from treadle.onnx.registry import OPERATORS, operator_for
from treadle.onnx.ryzenai import Unusable, expand
from treadle.onnx.values import CARRIERS, FP8, Value, is_known, is_supported, settled
from treadle.runtime import Device

_READ_ONLY_SHAPES = ("Shape", "Size")


class Refusals:
    """Collects everything that a model needs and Treadle lacks, to report it all at once."""

    def __init__(self) -> None:
        self.names: dict[str, dict[str, None]] = {}

    def add(self, node: Node, faults: Iterable[str]) -> None:
        for fault in faults:
            self.names.setdefault(f"{node.origin}: {fault}", {})[node.name] = None

    def report(self) -> None:
        lines = [f"  {fault} ({', '.join(names)})" for fault, names in self.names.items()]
        if lines:
            raise InputError("\n".join(["this model cannot run. docs/onnx.md lists what is supported.", *lines]))


class Program:
    def __init__(self, network: Network, device: Device, shared_cache: bool = False) -> None:
        self.network, self.store, self.shared_cache = network, Store(device), shared_cache
        self._simplify()
        split_packed_projections(network)
        join_attention(network)
        network.nodes = network.needed_for(port.name for port in network.outputs)
        for name in (name for node in network.nodes for name in node.inputs if name in network.constants):
            if not is_supported(dtype := network.constants[name].dtype):
                raise InputError(f"tensor {name!r} is {dtype}, which is not supported")

    def _simplify(self) -> None:
        """Checks every node, and computes those that depend only on constants."""
        network, refusals, nodes = self.network, Refusals(), []
        defined = {"", *(port.name for port in network.inputs), *network.producers()}
        for port in network.inputs:
            if not is_supported(port.dtype):
                refusals.names.setdefault(f"an input of type {port.type} is not supported", {})[port.name] = None
        for stored in network.nodes:
            try:
                for node in expand(stored, network.constants):
                    defined.update(node.outputs)
                    refusals.add(node, faults := self._faults(node, defined))
                    if faults or not self._fold(node):
                        nodes.append(node)
            except Unusable as reason:
                refusals.add(stored, [str(reason)])
        for port in network.outputs:
            if port.name not in defined and port.name not in network.constants:
                refusals.names.setdefault("nothing computes an output", {})[port.name] = None
        refusals.report()
        network.nodes = nodes

    def _faults(self, node: Node, defined: set[str]) -> list[str]:
        if (node.domain, node.operator) not in OPERATORS:
            return ["the operator is not supported"]
        operator, constants = operator_for(node), self.network.constants
        weights = {slot: node.input(slot) for slot in operator.weights if node.input(slot)}
        return [
            *operator.faults(node),
            *(f"input {slot} must be a constant" for slot, name in weights.items() if name not in constants),
            *(f"nothing computes {name!r}" for name in node.inputs if name not in defined and name not in constants),
        ]

    def _fold(self, node: Node) -> bool:
        constants = self.network.constants
        if not operator_for(node).folds or not all(name in constants for name in node.inputs if name):
            return False
        results = self._run(Call(node, self.store), [constants[name] if name else None for name in node.inputs])
        for name, result in zip(node.outputs, results):
            constants[name] = result
        return True

    def deciding_shapes(self) -> set[str]:
        """The values on which some shape depends. An input among them is read on the host."""
        deciding: set[str] = set()
        for node in reversed(self.network.nodes):
            operator = operator_for(node)
            deciding.update(node.input(slot) for slot in operator.known)
            if operator.folds and not node.is_a(*_READ_ONLY_SHAPES) and deciding.intersection(node.outputs):
                deciding.update(node.inputs)
        return deciding

    def evaluate(self, names: Sequence[str], given: Mapping[str, Value], seen: dict[str, Value] | None = None) -> Any:
        """The named values as tensors. Any value may be given, not only inputs. `seen` receives every one."""
        values, constants = {} if seen is None else seen, self.network.constants
        values.update(given)
        held: dict[str, Any] = {port.name: port.dtype for port in self.network.inputs if port.dtype in CARRIERS}
        held |= {p.name: p.dtype for p in self.network.inputs if p.name in given and given[p.name].dtype == object}

        def read(name: str) -> Value:
            if name in values:
                return values[name]
            if name not in constants:
                raise InputError(f"the model needs its input {name!r}")
            return constants[name]

        for node in self.network.needed_for(names, given):
            call = Call(node, self.store, self.shared_cache, next((held[n] for n in node.inputs if n in held), None))
            for name, result in zip(node.outputs, self._run(call, [read(n) if n else None for n in node.inputs])):
                if name and name not in given:
                    values[name] = _held_as(result, call.held_type, name, held)
        return [Call(Node("", (), ()), self.store, held_type=held.get(name)).tensor(read(name)) for name in names]

    def _run(self, call: Call, inputs: list[Any]) -> list[Any]:
        node, operator = call.node, operator_for(call.node)
        try:
            while inputs and inputs[-1] is None:
                inputs.pop()
            for slot, value in enumerate(inputs):
                if slot in operator.known and not is_known(value):
                    raise InputError(f"input {slot} decides a shape, so it cannot be computed from tensors' values")
                as_it_is = operator.folds or slot in (*operator.known, *operator.weights, *operator.either)
                inputs[slot] = value if as_it_is or value is None else call.tensor(value)
            result = operator.function(call, *inputs, **operator.settings(node))
        except (ValueError, IndexError) as error:  # NumPy raises both for constants that do not fit together.
            raise InputError(f"{node}: {error}") from error
        results = result if isinstance(result, tuple | list) else [result]
        return [each if each is None or isinstance(each, Tensor) else settled(each) for each in results]


def _held_as(result: Value, dtype: np.dtype | None, name: str, held: dict[str, Any]) -> Value:
    """Notes the true type of a result that is held in another, and rounds it to that type."""
    if dtype is None:
        return result
    if isinstance(result, Tensor):
        if CARRIERS.get(dtype) != result.dtype.numpy:
            return result
        held[name] = dtype
        return rounded_to(result, dtype, saturate=False) if dtype in FP8 else result
    if result.dtype == object:
        held[name] = dtype
    return result.astype(dtype) if result.dtype == np.int64 and dtype == np.int32 else result
