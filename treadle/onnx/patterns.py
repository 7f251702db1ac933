"""Rewrites that show the fuser what a group of nodes means. They add no rule about what may fuse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from treadle.onnx.network import MICROSOFT, Constants, Network, Node

#: The domain of nodes that only a rewrite makes.
OWN = "treadle"
#: ONNX's numbers for f32, f16 and bf16.
_FLOATS = 1, 10, 16


def split_packed_projections(network: Network) -> None:
    """One product for Q, K and V, or for a gate and its partner, becomes several, by rows.

    They share a launch, in which each has its own epilogue, or a pair has one.
    """
    private, nodes = network.private_producers(), list[Node]()

    def pieces(name: str, edges: Sequence[int]) -> list[str]:
        parts = [_columns(name, *pair, edges[-1], private, network.constants) for pair in pairwise(edges)]
        if not all(parts):
            return []
        nodes.extend(each for part in parts for each in part)
        return [part[-1].outputs[0] for part in parts]

    for node in network.nodes:
        if node.is_a("GroupQueryAttention", domain=MICROSOFT) and not node.input(1) and not node.input(2):
            heads, kv_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
            if qkv := pieces(node.inputs[0], [0, heads, heads + kv_heads, heads + 2 * kv_heads]):
                node = replace(node, inputs=(*qkv, *node.inputs[3:]))
        elif _halves_last_axis(node) and (halves := pieces(node.inputs[0], [0, 1, 2])):
            for half, output in zip(halves, node.outputs):
                nodes.append(replace(node, operator="Identity", inputs=(half,), outputs=(output,), attributes={}))
            continue
        nodes.append(node)
    network.nodes = nodes


def _halves_last_axis(node: Node) -> bool:
    is_even = node.attributes in ({"axis": -1}, {"axis": -1, "num_outputs": 2}) and not node.input(1)
    return node.is_a("Split") and len(node.outputs) == 2 and is_even


def _columns(
    name: str, start: int, stop: int, heads: int, private: dict[str, Node], constants: Constants
) -> list[Node]:
    """Nodes that compute only some of a value's heads, or none if it is not a product with a weight."""
    node, suffix = private.get(name), f"[{start}:{stop} of {heads}]"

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
    steps = _Steps(network)
    network.nodes = [steps.attention(node) or node for node in network.nodes]


class _Steps:
    """Follows values back through the nodes that compute them for one reader alone."""

    def __init__(self, network: Network) -> None:
        self.private, self.constants = network.private_producers(), network.constants
        self.read_twice = network.private_producers(readers=2)

    def made_by(self, name: str, *operators: str) -> Node | None:
        node = self.private.get(name)
        return node if node is not None and node.is_a(*operators) else None

    def scalar(self, name: str) -> float | None:
        is_scalar = name in self.constants and self.constants[name].shape in ((), (1,))
        return float(self.constants[name].item()) if is_scalar else None

    def attention(self, node: Node) -> Node | None:
        if not node.is_a("MatMul"):
            return None
        weights = self.uncast(node.inputs[0], *_FLOATS)
        softmax = self.made_by(weights, "Softmax") or self.softmax_without_nans(weights)
        if softmax is None:
            return None
        logits = self.uncast(softmax.inputs[0], _FLOATS[0])
        masking = self.made_by(logits, "Add")
        for scaled, mask in [masking.inputs, masking.inputs[::-1]] if masking else [(logits, "")]:
            scores, scale = self.unscaled(scaled)
            if product := self.made_by(scores, "MatMul"):
                (q, q_scale), (keys, key_scale) = map(self.unscaled, product.inputs)
                settings = {"scale": scale * q_scale * key_scale, "zero_nans": softmax.outputs[0] != weights}
                inputs, attributes = (q, keys, node.inputs[1], mask), softmax.attributes | settings
                return replace(node, operator="SoftmaxProduct", domain=OWN, inputs=inputs, attributes=attributes)
        return None

    def softmax_without_nans(self, name: str) -> Node | None:
        """PyTorch exports scaled_dot_product_attention with Where(IsNaN(weights), 0, weights)."""
        where = self.made_by(name, "Where")
        if where is None or (test := self.made_by(where.inputs[0], "IsNaN")) is None:
            return None
        softmax = self.read_twice.get(where.inputs[2])
        fits = test.inputs[0] == where.inputs[2] and self.scalar(where.inputs[1]) == 0
        return softmax if fits and softmax is not None and softmax.is_a("Softmax") else None

    def uncast(self, name: str, *types: int) -> str:
        while (cast := self.made_by(name, "Cast")) and cast.attributes["to"] in types:
            name = cast.inputs[0]
        return name

    def unscaled(self, name: str) -> tuple[str, float]:
        if node := self.made_by(name, "Mul", "Div"):
            scaled, factor = node.inputs if node.is_a("Div") else sorted(node.inputs, key=self.constants.__contains__)
            if (number := self.scalar(factor)) is not None and 0 < number < 1e30:
                return scaled, 1 / number if node.is_a("Div") else number
        return name, 1.0
