"""CK Tile's elementwise ops, which collapse a group of tensors into one."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any


def pass_through(first: Any, *_: Any) -> Any:
    return first


def multi_d_add(*values: Any) -> Any:
    return reduce(operator.add, values)


def multi_d_multiply(*values: Any) -> Any:
    return reduce(operator.mul, values)


def add_scale(*values: Any, scale: float) -> Any:
    return scale * multi_d_add(*values)


GROUP_OPS: dict[str, Callable[..., Any]] = {
    "PassThrough": pass_through,
    "MultiDAdd": multi_d_add,
    "MultiDMultiply": multi_d_multiply,
    "AddScale": add_scale,
}
