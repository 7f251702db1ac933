"""The least that a call or a model's step must move and compute."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.bench.limits import F32, INT8, MATRIX
from treadle.bench.report import Cost
from treadle.graph import Node, example
from treadle.lang import Target
from treadle.manifest import Call
from treadle.models.model import Model
from treadle.motifs.attention.core import Attention
from treadle.motifs.formats import DENSE
from treadle.motifs.formats.legacy import Q8_0
from treadle.motifs.matmul.core import Matmul
from treadle.suite.reference import flatten


def _arithmetic(chip: Target, formats: Iterable[Any], precision: str | None) -> str:
    narrow = [format for format in formats if format and format.name != "f32" and precision != "exact"]
    if chip.is_gpu:
        return MATRIX if narrow else F32
    return INT8 if any(format.block > 1 for format in narrow) else F32


def elements(shape: Sequence[Any]) -> int:
    return math.prod(map(example, shape))


def _share_used(call: Call, name: str, inputs: Mapping[str, Any]) -> float:
    """Of an argument whose first axis is cut short by a length, or picked from by indices."""
    argument = call.arguments[name]
    if isinstance(argument.used, str) and argument.used in inputs:
        return float(np.max(inputs[argument.used])) / call.shape(argument)[0]
    lengths = {other.used for other in call.arguments.values()}
    for picker, other in call.arguments.items():
        if picker not in lengths and argument.shape[:1] == [other.below]:
            return int((np.unique(inputs[picker]) >= 0).sum()) / call.shape(argument)[0]
    return 1.0


def operations_of(node: Node, length: int | None = None) -> float:
    """Of a product or an attention. `length` is the keys in use, where an array gives that."""
    if isinstance(node.operation, Matmul):
        return 2 * elements(node.output.shape) * example(node.inputs[0].shape[-1])
    if not isinstance(node.operation, Attention) or not elements(node.output.shape):
        return 0
    length = example(node.extras["length"]) if length is None else length
    seen = length - np.arange(example(node.inputs[0].shape[1])) * node.operation.causal
    return 4 * elements(node.output.shape) * float(seen.clip(0, example(node.extras.get("window", length))).mean())


def arithmetic_of(chip: Target, nodes: Sequence[Node]) -> str:
    """The kind of operation that the nodes' products can be done in."""
    formats = [node.operation.format for node in nodes if isinstance(node.operation, Matmul)]
    caches = [node.inputs[1].dtype for node in nodes if isinstance(node.operation, Attention) and chip.is_gpu]
    exact = all(node.options.precision == "exact" for node in nodes)
    return _arithmetic(chip, formats + [DENSE.get(dtype, Q8_0) for dtype in caches], "exact" if exact else None)


def cost_of_call(call: Call, inputs: Mapping[str, Any], chip: Target) -> Cost:
    graph, returned = call.entry.op.graph(target=chip, **call.keywords())
    results = [tensor for tensor in flatten(returned) if tensor is not None and tensor.source.argument is None]
    moved = sum(value.nbytes * _share_used(call, name, inputs) for name, value in inputs.items())
    length = int(np.max(inputs["length"])) if "length" in inputs else None
    operations = float(sum(operations_of(node, length) for node in graph.nodes))
    written = sum(elements(tensor.shape) * tensor.dtype.size for tensor in results)
    return Cost(moved + written, operations, arithmetic_of(chip, graph.nodes))


def cost_of_step(model: Model, sequences: int, tokens: int, keys: float) -> Cost | None:
    """Each sequence reads `tokens` tokens, which see `keys` f16 keys on average, and chooses one more."""
    config, parameters = model.config, model.parameters
    if not parameters.weights:  # An ONNX graph holds its own.
        return None
    head = parameters.output or parameters.token_embd
    moved, operations = float(head.nbytes), 2.0 * sequences * math.prod(head.shape)
    for weight in parameters.weights:
        if weight is not head and weight is not parameters.token_embd:
            active = config.experts_used / config.experts if len(weight.shape) == 3 else 1
            moved += weight.nbytes * (1 - (1 - active) ** (sequences * tokens))
            operations += 2 * sequences * tokens * active * math.prod(weight.shape)
    seen = sequences * config.head_dim * sum(min(keys, window or keys) for window in config.windows)
    arithmetic = _arithmetic(model.device.target, (weight.format for weight in parameters.weights), model.precision)
    return Cost(moved + 4 * config.kv_heads * seen, operations + 4 * tokens * config.heads * seen, arithmetic)
