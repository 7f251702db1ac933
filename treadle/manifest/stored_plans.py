"""Between a plan and its form in a bundle's index."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph import Plan
from treadle.graph.plan import Check, Output, Place, PlannedLaunch
from treadle.graph.signature import Signature
from treadle.manifest.calls import Call
from treadle.manifest.index import StoredLaunch, StoredPacking, StoredPlan, digest
from treadle.manifest.sources import weight_formats
from treadle.runtime import Schedule
from treadle.runtime.arrays import dtype_of

#: The only classes that an index can name, each with its module among the formats.
_CLASSES = {"Packed": "packing", "InOrder": "arrangement", "Paired": "arrangement", "Halves": "arrangement"}
_SYNTAX = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Load),
    *(ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.USub),
    *(ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


@dataclass(frozen=True)
class Prebuilt:
    """Stands for a kernel of a bundle, where a plan has a schedule."""

    key: str
    name, threads, residency = "prebuilt", 0, 0

    def body(self) -> None:
        raise InputError("a bundle's kernel cannot be traced")


def signature_text(signature: Signature) -> str:
    return repr(signature.key)


def checked(expression: str, symbols: Collection[str]) -> str:
    """Only whole numbers, the symbols, arithmetic, comparisons, min and max may be evaluated."""

    def is_allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in symbols or node.id in ("min", "max")
        return type(node.value) is int if isinstance(node, ast.Constant) else isinstance(node, _SYNTAX)

    try:
        if all(map(is_allowed, ast.walk(tree := ast.parse(expression, mode="eval")))):
            return ast.unparse(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise InputError(f"the bundle's index holds {expression[:60]!r}, which is not a size. Build it again.")


def store_plan(plan: Plan, call: Call, key_of: Callable[[Schedule], str]) -> StoredPlan:
    if plan.captured or any(type(weight) is not int for _, weights in plan.prepared for weight in weights):
        raise InputError(f"{call.entry.name} closes over an array or a weight, which a bundle cannot hold: pass it in")
    return StoredPlan(
        op=call.entry.name,
        signature=signature_text(Signature.of_specs((), call.keywords())),
        example=str(call),
        symbols=plan.symbols,
        guards=plan.guards,
        sizes=plan.sizes,
        launches=[StoredLaunch(key_of(x.schedule), x.blocks, dict(x.arguments), x.label) for x in plan.launches],
        outputs=[(shape, dtype.name) for shape, dtype in plan.outputs],
        bins=plan.bins,
        constants=[(dtype_of(table.dtype).name, list(table.shape), table.tobytes()) for table in plan.constants],
        packings=[
            StoredPacking(_as_data(x.packed), weights, list(map(key_of, x.schedules)), _fingerprint(x.packed.format))
            for x, weights in plan.prepared
        ],
        written=sorted(plan.written),
        checks=list(plan.checks),
        returns=_store_returns(plan.returns),
    )


def restore_plan(stored: StoredPlan) -> tuple[Plan, dict[Schedule, str]]:
    """The plan, and the key of the kernel that serves each of its schedules."""
    plan = Plan(
        stored.symbols,
        guards=[checked(guard, stored.symbols) for guard in stored.guards],
        sizes=[checked(size, stored.symbols) for size in stored.sizes],
        outputs=[Output(shape, dtype_of(dtype)) for shape, dtype in stored.outputs],
        bins=stored.bins,
        constants=[np.frombuffer(data, dtype_of(kind).numpy).reshape(shape) for kind, shape, data in stored.constants],
        written={Place(*place) for place in stored.written},
        checks=[Check(*check) for check in stored.checks],
        returns=_restore_returns(stored.returns),
    )
    keys: dict[Schedule, str] = {Prebuilt(launch.kernel): launch.kernel for launch in stored.launches}
    for launch in stored.launches:
        arguments = {name: (Place(*place) if place else None, size) for name, (place, size) in launch.arguments.items()}
        plan.launches.append(PlannedLaunch(Prebuilt(launch.kernel), launch.blocks, arguments, launch.label))
    for entry in stored.packings:
        packing = weight_formats().weight.Packing(_from_data(entry.packed))
        if _fingerprint(format := packing.packed.format) != entry.fingerprint:
            raise InputError(f"the format {format} has changed since the bundle was built. Build it again.")
        plan.prepared.append((packing, entry.weights))
        keys.update(zip(packing.schedules, entry.kernels))
    return plan, keys


@cache
def _fingerprint(format: Any) -> str:
    """A description holds functions, so a format is known by the values that it gives some arbitrary blocks."""
    blocks = hashlib.shake_128().digest(64 * format.size)
    values = weight_formats().Weight.from_blocks(blocks, format, (64, format.block)).dequantize()
    return digest(np.nan_to_num(values).tobytes())


def _as_data(value: Any) -> Any:
    if isinstance(value, int):
        return value
    if isinstance(value, weight_formats().Format):
        return value.name
    return {"class": type(value).__name__} | {part.name: _as_data(getattr(value, part.name)) for part in fields(value)}


def _from_data(data: Any) -> Any:
    if not isinstance(data, dict):
        return weight_formats().find_format(data) if isinstance(data, str) else data
    kind = getattr(import_module(f"treadle.motifs.formats.{_CLASSES[data['class']]}"), data["class"])
    return kind(**{name: _from_data(value) for name, value in data.items() if name != "class"})


def _store_returns(returns: Any) -> Any:
    if returns is None or isinstance(returns, Place):
        return returns and returns._asdict()
    return list(map(_store_returns, returns))


def _restore_returns(returns: Any) -> Any:
    if returns is None or isinstance(returns, dict):
        return returns and Place(**returns)
    return tuple(map(_restore_returns, returns))
