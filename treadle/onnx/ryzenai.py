"""Ryzen AI's hybrid operators, as the Microsoft operators that they are made of. The NPU's inputs are dropped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.onnx.network import MICROSOFT, RYZEN_AI, Constants, Node

_PROJECTIONS = ("gate_", "up_", "down_")


class Unusable(Exception):
    """A node that cannot be computed, and why."""


def expand(node: Node, constants: Constants) -> list[Node]:
    if node.domain != RYZEN_AI:
        return [node]
    if node.operator in ("SLRN", "CastAvx"):
        raise Unusable("the meaning of its inputs is unconfirmed")
    rules = {"MatMulNBits": _matmul, "GQO": _attention_and_output, "SSMLP": _feed_forward}
    return rules[node.operator](node, constants) if node.operator in rules else [node]


def _made(node: Node, operator: str, inputs: Sequence[str], outputs: Sequence[str], attributes: dict[str, Any]) -> Node:
    domain = "" if operator in ("Sigmoid", "Mul") else MICROSOFT
    return replace(
        node, operator=operator, domain=domain, inputs=tuple(inputs), outputs=tuple(outputs), attributes=attributes
    )


def _product(node: Node, constants: Constants, x: str, slots: range, output: str, prefix: str = "") -> Node:
    """The slots hold a weight, its scales and its zero points, and then perhaps a bias."""
    names = [node.input(slot) for slot in slots]
    weight, scales, zeros, *bias = ["" if name in constants and not constants[name].size else name for name in names]
    if not weight or not scales:
        raise Unusable("it has only the NPU's packed weights. Export the hybrid model, which keeps the plain ones")
    attributes = {
        name.removeprefix(prefix): value for name, value in node.attributes.items() if name.startswith(prefix)
    }
    return _made(node, "MatMulNBits", [x, weight, scales, zeros, "", *bias], [output], attributes)


def _without(node: Node, *prefixes: str) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if not name.startswith(prefixes)}


def _check_counts(node: Node, inputs: range, outputs: range) -> None:
    if len(node.inputs) not in inputs or len(node.outputs) not in outputs:
        raise Unusable(f"the layout with {len(node.inputs)} inputs and {len(node.outputs)} outputs is unconfirmed")


def _matmul(node: Node, constants: Constants) -> list[Node]:
    _check_counts(node, range(3, 7), range(1, 2))
    return [_product(node, constants, node.inputs[0], range(1, 5), node.outputs[0])]


def _attention_and_output(node: Node, constants: Constants) -> list[Node]:
    _check_counts(node, range(14, 18), range(3, 4))
    (keys, values, projected), mixed = node.outputs, f"{node.outputs[2]}[attention]"
    inputs = ["" if name in constants and not constants[name].size else name for name in node.inputs[:12]]
    return [
        _made(node, "GroupQueryAttention", inputs, [mixed, keys, values], _without(node, "o_proj_")),
        _product(node, constants, mixed, range(12, 16), projected, "o_proj_"),
    ]


def _slots_each(node: Node, constants: Constants) -> int:
    """Three for a projection, or four with a bias. Both forms may have 16 inputs, so the types tell them apart."""

    def is_bytes(slot: int) -> bool:
        return node.input(slot) in constants and constants[node.input(slot)].dtype == np.uint8

    for each in (3, 4):
        weights = range(3, 3 + 3 * each, each)
        if len(node.inputs) - weights.stop in range(1, 5) and all(is_bytes(s) and not is_bytes(s + 1) for s in weights):
            return each
    if not node.input(3) or (node.input(3) in constants and not constants[node.input(3)].size):
        return 3  # It has no plain weights, which the first projection reports.
    raise Unusable(f"the layout of its {len(node.inputs)} inputs is unconfirmed")


def _feed_forward(node: Node, constants: Constants) -> list[Node]:
    _check_counts(node, range(13, 20), range(1, 3))
    each, norm, epsilon = (
        _slots_each(node, constants),
        "SkipSimplifiedLayerNormalization",
        _without(node, *_PROJECTIONS),
    )
    steps = ("sum", "norm", "gate", "up", "sigmoid", "silu", "gated", "down")
    total, normed, gate, up, sigmoid, silu, gated, down = (f"{''.join(node.outputs)}[{step}]" for step in steps)

    def product(number: int, x: str, output: str) -> Node:
        slots = range(3 + number * each, 3 + (number + 1) * each)
        return _product(node, constants, x, slots, output, _PROJECTIONS[number])

    return [
        _made(node, norm, node.inputs[:3], [normed, "", "", total], epsilon),
        product(0, normed, gate),
        product(1, normed, up),
        _made(node, "Sigmoid", [gate], [sigmoid], {}),
        _made(node, "Mul", [gate, sigmoid], [silu], {}),
        _made(node, "Mul", [silu, up], [gated], {}),
        product(2, gated, down),
        _made(
            node, norm, [total, down, node.inputs[3 + 3 * each]], [node.outputs[0], "", "", *node.outputs[1:]], epsilon
        ),
    ]
