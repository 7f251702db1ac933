"""Rewrites that show the fuser what a group of nodes means. They add no rule about what may fuse."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np

from treadle.onnx.network import MICROSOFT, Constants, Network, Node

#: The domain of nodes that only a rewrite makes.
OWN = "treadle"


def split_packed_projections(network: Network) -> None:
    """One product for Q, K and V becomes three, by rows. They share a launch, and each has its own epilogue."""
    private, nodes = network.private_producers(), []
    for node in network.nodes:
        if node.is_a("GroupQueryAttention", domain=MICROSOFT) and not node.input(1) and not node.input(2):
            heads, kv_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
            edges = [0, heads, heads + kv_heads, heads + 2 * kv_heads]
            parts = [_columns(node.inputs[0], *pair, edges[-1], private, network.constants) for pair in pairwise(edges)]
            if all(parts):
                nodes += [each for part in parts for each in part]
                node = replace(node, inputs=(*(part[-1].outputs[0] for part in parts), *node.inputs[3:]))
        nodes.append(node)
    network.nodes = nodes


def _columns(
    name: str, start: int, stop: int, heads: int, private: dict[str, Node], constants: Constants
) -> list[Node]:
    """Nodes that compute only some of a value's heads, or none if it is not a product with a weight."""
    node, suffix = private.get(name), f"[heads {start}:{stop}]"

    def part(stored: str, rows: np.ndarray, axis: int = 0) -> str:
        size = rows.shape[axis] // heads
        constants[stored + suffix] = rows[(slice(None),) * axis + (slice(start * size, stop * size),)]
        return stored + suffix

    def splits(stored: str, rank: int) -> bool:
        return stored in constants and constants[stored].ndim == rank and constants[stored].shape[-1] % heads == 0

    if node is None or heads < 1:
        return []
    made = replace(node, outputs=(name + suffix,))
    if node.is_a("MatMul") and splits(node.inputs[1], 2):
        return [replace(made, inputs=(node.inputs[0], part(node.inputs[1], constants[node.inputs[1]], 1)))]
    if node.is_a("Add"):
        product, bias = sorted(node.inputs, key=constants.__contains__)
        before = _columns(product, start, stop, heads, private, constants) if splits(bias, 1) else []
        return before and [*before, replace(made, inputs=(product + suffix, part(bias, constants[bias])))]
    if not node.is_a("MatMulNBits", domain=MICROSOFT):
        return []
    rows, by_row = node.attributes["N"], {node.input(slot) for slot in (1, 2, 3, 5)} - {""}
    if rows < 1 or rows % heads or not all(each in constants and constants[each].size % rows == 0 for each in by_row):
        return []
    inputs = [part(each, constants[each].reshape(rows, -1)) if each in by_row else each for each in node.inputs]
    return [replace(made, inputs=tuple(inputs), attributes=node.attributes | {"N": rows // heads * (stop - start)})]


def join_attention(network: Network) -> None:
    """MatMul, an optional scale and mask, Softmax and MatMul become one node, if nothing else reads their steps."""
    private = network.private_producers()
    network.nodes = [_attention(node, private, network.constants) or node for node in network.nodes]


def _attention(node: Node, private: dict[str, Node], constants: Constants) -> Node | None:
    softmax = private.get(node.inputs[0]) if node.is_a("MatMul") else None
    if softmax is None or not softmax.is_a("Softmax"):
        return None
    last = private.get(softmax.inputs[0])
    readings = [last.inputs, last.inputs[::-1]] if last and last.is_a("Add") else [(softmax.inputs[0], "")]
    for scores, mask in readings:
        product, scale = _unscaled(private.get(scores), private, constants)
        if product is not None and product.is_a("MatMul"):
            inputs, attributes = (*product.inputs, node.inputs[1], mask), softmax.attributes | {"scale": scale}
            return replace(node, operator="SoftmaxProduct", domain=OWN, inputs=inputs, attributes=attributes)
    return None


def _unscaled(node: Node | None, private: dict[str, Node], constants: Constants) -> tuple[Node | None, float]:
    if node is not None and node.is_a("Mul", "Div"):
        scaled, factor = node.inputs if node.is_a("Div") else sorted(node.inputs, key=constants.__contains__)
        if factor in constants and constants[factor].shape in ((), (1,)) and 0 < float(constants[factor].item()) < 1e30:
            return private.get(scaled), float(constants[factor].item()) ** (-1 if node.is_a("Div") else 1)
    return node, 1.0
