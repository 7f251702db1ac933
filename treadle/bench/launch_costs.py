"""What one launch of a plan must move and compute."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle.bench.costs import arithmetic_of, elements, operations_of
from treadle.bench.report import Cost
from treadle.graph import Node, Tensor, example
from treadle.graph.lowering import Launch, Prepared
from treadle.graph.nodes import Source
from treadle.lang import Target
from treadle.motifs.attention.core import Attention
from treadle.motifs.matmul.core import Matmul
from treadle.motifs.rows.gather import Gather, GetRows
from treadle.motifs.rows.publish import Publish

#: The largest value in a tensor, or None if the plan computes the tensor.
Largest = Callable[[Tensor], int | None]


def _length(node: Node, largest: Largest) -> int | None:
    if not isinstance(node.operation, Attention):
        return None
    lengths = node.operation.named(node).get("length")
    known = example(node.extras["length"]) if lengths is None else largest(lengths)
    return example(node.inputs[1].shape[1]) if known is None else known


def _share_of_weight(node: Node) -> float:
    """For experts, the share that evenly spread choices touch."""
    operation, rows = node.operation, elements(node.output.shape[:-1])
    if isinstance(operation, GetRows):
        return min(rows / max(node.extras["table"].shape[0], 1), 1)
    if isinstance(operation, Matmul) and len(operation.shape) == 3 and not operation.batched:
        return float(1 - (1 - 1 / operation.shape[0]) ** rows)
    return 1


def _share_of_input(node: Node, place: int, largest: Largest) -> float:
    operation, shape = node.operation, node.inputs[place].shape
    if isinstance(operation, Publish | Gather) and place == 0:
        rows = node.output.shape[: operation.leading if isinstance(operation, Gather) else 1]
        return min(elements(rows) / max(example(shape[0]), 1), 1)
    if (length := _length(node, largest)) is not None and place in (1, 2):
        reach = example(node.extras.get("window", length)) + example(node.inputs[0].shape[1]) - 1
        return min(length, reach) / max(example(shape[1]), 1)
    return _share_of_weight(node) if isinstance(operation, Matmul) and operation.plain and place == 1 else 1


def _bytes_of(thing: Any, nodes: Sequence[Node], largest: Largest) -> float:
    if isinstance(thing, Prepared):
        return sum(
            weight.nbytes * _share_of_weight(node)  # type: ignore[attr-defined]
            for weight in thing.residents
            for node in [node for node in nodes if any(weight is extra for extra in node.extras.values())][:1]
        )
    if not isinstance(thing, Source):
        return 0
    views = {
        tensor.key: elements([extent for extent, stride in zip(tensor.shape, tensor.strides) if example(stride)])
        * _share_of_input(node, place, largest)
        for node in nodes
        for place, tensor in enumerate(node.inputs)
        if tensor.source is thing
    }
    return min(sum(views.values()) if views else math.inf, elements(thing.shape)) * thing.dtype.size


def cost_of_launch(launch: Launch, chip: Target, largest: Largest) -> Cost:
    """Each thing that it has the address of counts once. A core's operations go to the launch labelled with it."""
    nodes = [node for group in launch.groups for node in group.nodes]
    things = set(launch.things)
    kind = {"matmul": Matmul, "attention": Attention}.get(launch.label.partition(" ")[0])
    cores = [node for node in nodes if kind and isinstance(node.operation, kind)]
    return Cost(
        float(round(sum(_bytes_of(thing, nodes, largest) for thing in things))),
        float(sum(operations_of(node, _length(node, largest)) for node in cores)),
        arithmetic_of(chip, cores),
    )
