"""The least that a call or a model's step must move and compute."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from treadle.bench.limits import F32, INT8, MATRIX
from treadle.bench.report import Cost
from treadle.graph import example
from treadle.lang import Target
from treadle.manifest import Call
from treadle.models.model import Model
from treadle.motifs.attention.core import Attention
from treadle.motifs.matmul.core import Matmul
from treadle.suite.reference import flatten


def _arithmetic(chip: Target, formats: Iterable[Any], precision: str | None) -> str:
    narrow = [format for format in formats if format and format.name != "f32" and precision != "exact"]
    if chip.is_gpu:
        return MATRIX if narrow else F32
    return INT8 if any(format.block > 1 for format in narrow) else F32


def _elements(tensor: Any) -> int:
    return math.prod(map(example, tensor.shape))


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


def cost_of_call(call: Call, inputs: Mapping[str, Any], chip: Target) -> Cost:
    keywords = call.keywords()
    graph, returned = call.entry.op.graph(target=chip, **keywords)
    results = [tensor for tensor in flatten(returned) if tensor is not None and tensor.source.argument is None]
    moved = sum(value.nbytes * _share_used(call, name, inputs) for name, value in inputs.items())
    operations, formats = 0.0, [call.format_of(a) for a in call.arguments.values() if a.kind == "weight"]
    for node in graph.nodes:
        if isinstance(node.operation, Matmul):
            operations += 2 * _elements(node.output) * example(node.inputs[0].shape[-1])
            formats.append(node.operation.format)
        elif isinstance(node.operation, Attention):
            tokens, length = example(node.inputs[0].shape[1]), example(node.inputs[1].shape[1])
            length = int(np.max(inputs.get("length", length)))
            seen = length - np.arange(tokens) * node.operation.causal
            operations += 4 * _elements(node.output) * float(seen.clip(0, keywords.get("window", length)).mean())
            formats += [call.format_of(a) for a in call.arguments.values() if a.kind == "cache" and chip.is_gpu]
    written = sum(_elements(tensor) * tensor.dtype.size for tensor in results)
    return Cost(moved + written, operations, _arithmetic(chip, formats, call.precision))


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
