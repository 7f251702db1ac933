"""The symbols in a model's input shapes: the caller's overrides and bounds, and checking feeds against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from treadle.errors import InputError, unknown
from treadle.graph import Extent
from treadle.onnx.network import Port

_UNBOUNDED = 0, 1 << 62


def overridden(ports: Sequence[Port], shapes: Mapping[str, Sequence[int | str]]) -> list[Port]:
    known = {port.name: port for port in ports}
    for name, shape in shapes.items():
        if name not in known:
            raise unknown("input", name, known)
        declared = known[name].shape
        if declared is not None and len(declared) != len(shape):
            raise InputError(f"input {name!r} has shape {declared}, so {list(shape)} cannot replace it")
        known[name] = replace(known[name], shape=list(shape))
    return list(known.values())


class Dimensions:
    def __init__(self, ports: Sequence[Port], bounds: Mapping[str, tuple[int, int]]) -> None:
        self.ports, self.bounds = ports, bounds
        self.names = list(dict.fromkeys(size for port in ports for size in port.shape or () if isinstance(size, str)))
        for name, (low, high) in bounds.items():
            if name not in self.names:
                raise unknown("dimension", name, self.names)
            if not 0 <= low <= high:
                raise InputError(f"the bounds of {name} are {low} and {high}; give the least size, then the greatest")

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
        for name, size in sizes.items():
            low, high = self.bounds.get(name, _UNBOUNDED)
            if not low <= size <= high:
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
        sizes: dict[int | str, int] = {}
        for number, name in enumerate(self.names):
            low, high = self.bounds.get(name, _UNBOUNDED)
            sizes[name] = given.get(name, min(max(5 + 6 * number, low), high))
        return [tuple(size if isinstance(size, int) else sizes[size] for size in p.shape or ()) for p in self.ports]
