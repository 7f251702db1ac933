"""The symbols in a model's input shapes: the caller's overrides and bounds, and checking feeds against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from treadle.errors import InputError, unknown
from treadle.graph import Extent
from treadle.onnx.network import Port, named_dimensions

Overrides = Mapping[str, Sequence[int | str | None]]
Bounds = Mapping[str, tuple[int, int | None]]
_MOST = 1 << 62


def _is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def _overridden(port: Port, shape: Any) -> Port:
    if not isinstance(shape, list | tuple) or not all(d is None or isinstance(d, str) or _is_whole(d) for d in shape):
        raise InputError(f"the shape of {port.name!r} must be a list of sizes and names, not {shape!r}")
    if port.shape is not None and len(port.shape) != len(shape):
        raise InputError(f"input {port.name!r} has shape {port.shape}, so {list(shape)} cannot replace it")
    return replace(port, shape=named_dimensions(port.name, [int(d) if _is_whole(d) else d for d in shape]))


def _checked(name: str, pair: Any) -> tuple[int, int]:
    match pair:
        case (low, high) if _is_whole(low) and _is_whole(high := _MOST if high is None else high) and 0 <= low <= high:
            return int(low), int(high)
    raise InputError(f"the bounds of {name} are {pair!r}; give the least size, then the greatest or None")


class Dimensions:
    def __init__(self, declared: Sequence[Port], shapes: Overrides, bounds: Bounds) -> None:
        if strays := shapes.keys() - {port.name for port in declared}:
            raise unknown("input", strays.pop(), [port.name for port in declared])
        self.ports = [_overridden(port, shapes[port.name]) if port.name in shapes else port for port in declared]
        self.names = list(dict.fromkeys(d for port in self.ports for d in port.shape or () if isinstance(d, str)))
        if strays := bounds.keys() - set(self.names):
            raise unknown("dimension", strays.pop(), self.names)
        self.bounds = dict.fromkeys(self.names, (0, _MOST)) | {name: _checked(name, bounds[name]) for name in bounds}
        #: What an override put in the place of a symbol, which other inputs may still have.
        pairs = (pair for old, new in zip(declared, self.ports) for pair in zip(old.shape or (), new.shape or ()))
        self._replacements = {old: new for old, new in pairs if old != new and old in self.names}

    def bind(self, shapes: Sequence[Sequence[Extent]]) -> dict[str, Extent]:
        """Each symbol's size. While tracing, the comparisons also tell the plan which sizes are fixed or equal."""
        sizes: dict[str, Extent] = {}
        first_seen: dict[str, str] = {}
        for port, shape in zip(self.ports, shapes):
            if port.shape is None:
                continue
            pairs = list(zip(port.shape, shape))
            if len(shape) != len(port.shape) or not all(isinstance(d, str) or size == d for d, size in pairs):
                raise InputError(f"input {port.name!r} has shape {list(shape)}, but the model takes {port.shape}")
            for name, size in pairs:
                if isinstance(name, int):
                    continue
                if name not in sizes:
                    sizes[name], first_seen[name] = size, port.name
                elif not sizes[name] == size:  # noqa: SIM201 (only == joins two symbols)
                    raise InputError(
                        f"{name} is {sizes[name]} in input {first_seen[name]!r} but {size} in input {port.name!r}"
                    )
        for name, (low, high) in self.bounds.items():
            if not low <= (size := sizes[name]) <= high:
                raise InputError(
                    f"{name} is {size} in input {first_seen[name]!r}, outside its bounds of {low} to {high}"
                )
        return sizes

    def examples(self, given: Mapping[str, int]) -> list[tuple[int, ...]]:
        """A shape for each input. Symbols that are not given get different sizes, so that none seem equal."""
        if strays := given.keys() - set(self.names):
            raise unknown("dimension", strays.pop(), self.names)
        if unranked := [port.name for port in self.ports if port.shape is None]:
            raise InputError(f"the model gives no shape for input {unranked[0]!r}. Pass one in `shapes`.")
        if wrong := [name for name, size in given.items() if not _is_whole(size) or size < 0]:
            raise InputError(f"{wrong[0]} must be a size, not {given[wrong[0]]!r}")
        sizes: dict[int | str, int] = {}
        for number, (name, (low, high)) in enumerate(self.bounds.items()):
            sizes[name] = int(given.get(name, min(max(5 + 6 * number, low), high)))
        sizes |= {
            old: new if isinstance(new, int) else sizes[new]
            for old, new in self._replacements.items()
            if old not in given
        }
        return [tuple(size if isinstance(size, int) else sizes[size] for size in p.shape or ()) for p in self.ports]
