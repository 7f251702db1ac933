"""One way to call an op of a manifest: its sizes, format, type and options, with no data."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from treadle.graph import Plan, Spec
from treadle.lang import Target
from treadle.manifest.entry import Entry, factors
from treadle.manifest.schema import ARRAY, PLAIN, TOKENS, Argument, Extent
from treadle.manifest.sources import weight_formats


@dataclass(frozen=True, eq=False)
class Call:
    entry: Entry
    sizes: Mapping[str, int]
    format: str | None
    dtype: str
    variant: str = PLAIN
    route: str | None = None
    precision: str | None = None

    def __str__(self) -> str:
        return self.describe()

    def describe(self, leaving: Collection[str] = ()) -> str:
        """One word, which is also the name of its case. The dimensions in `leaving` are left out."""
        sizes = [f"{name}{self.sizes[name]}" for name in self.entry.dimensions if name not in leaving]
        variant = self.variant * (self.variant != PLAIN)
        words = [self.entry.name, self.format, self.dtype, self.route, self.precision, *sizes, variant]
        return "-".join(filter(None, words))

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        """Those that this variant passes."""
        chosen = self.entry.variants[self.variant]
        return {name: a for name, a in self.entry.arguments.items() if not a.optional or chosen.get(name)}

    @property
    def is_empty(self) -> bool:
        """Whether a size is 0, other than the count of one argument's matrices, which may be none."""
        shapes = [argument.shape for argument in self.arguments.values()]
        counts = [
            s[0] for s in shapes if len(s) == 3 and s[0] != TOKENS and sum(s[0] in other for other in shapes) == 1
        ]
        return any(not size and name not in counts for name, size in self.sizes.items())

    def format_of(self, argument: Argument) -> Any:
        """The format that a weight or a cache is stored in. Anything else has none."""
        name = argument.dtype or self.format
        return weight_formats().find_format(name) if argument.kind in ("weight", "cache") and name != ARRAY else None

    def extent(self, extent: Extent) -> int:
        return math.prod(self.sizes[factor] if isinstance(factor, str) else factor for factor in factors(extent))

    def shape(self, argument: Argument) -> tuple[int, ...]:
        return tuple(map(self.extent, argument.shape))

    def in_whole_blocks(self) -> Call:
        """With each width rounded up to a multiple of its format's block."""
        sizes = dict(self.sizes)
        for argument in self.arguments.values():
            if (format := self.format_of(argument)) and isinstance(width := factors(argument.shape[-1])[-1], str):
                sizes[width] += -sizes[width] % format.block
        return replace(self, sizes=sizes)

    def spec(self, argument: Argument) -> Any:
        """A `Spec`, or a `Weight` with no data."""
        shape, format = self.shape(argument), self.format_of(argument)
        if format is None:
            return Spec(shape, (argument.dtype or (self.dtype if argument.below is None else "i32")).lower())
        if argument.kind == "weight":
            return weight_formats().Weight(format, shape)
        if format.block == 1:
            return Spec(shape, format.name)
        return Spec((*shape[:-1], shape[-1] // format.block * format.size), "u8")

    def keywords(self, make: Callable[[str, Argument], Any] | None = None) -> dict[str, Any]:
        """Every argument by its name, as `make` gives it or else as a spec, and the options."""
        values = {name: make(name, a) if make else self.spec(a) for name, a in self.arguments.items()}
        options = {name: v for name, v in self.entry.variants[self.variant].items() if name not in self.entry.arguments}
        forced = {"route": self.route, "precision": self.precision}
        return canonical(values | options | forced, self.entry.defaults)

    def plan(self, target: str | Target) -> Plan:
        return self.entry.op.plan(target=target, **self.keywords())


def canonical(keywords: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The one spelling of a call: names in order, and nothing that is left at its default."""
    defaults = {"precision": "default", **defaults}

    def is_default(name: str, value: Any) -> bool:
        default = defaults.get(name)
        return (type(value) is type(default) and value == default) or (name == "precision" and value is None)

    return {name: keywords[name] for name in sorted(keywords) if not is_default(name, keywords[name])}
