"""An op of a manifest, checked, with its defaults filled in."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle.errors import InputError, unknown
from treadle.lang.types import DTYPES
from treadle.manifest.schema import ARRAY, KINDS, OUT, PLAIN, TOKENS, Argument, Extent, OpTable, Option
from treadle.manifest.sources import load_op, load_reference, weight_formats

CACHE_FORMATS = ("f16", "f32", "bf16", "q8_0")
_ROUTES = ["vector", "skinny", "tiled"]
#: Both sides of each boundary between routes, and fewer for an op that has no routes to choose from.
_ROUTED_TOKENS, _TOKENS = [0, 1, 2, 8, 9, 16, 17, 64, 65, 257], [0, 1, 17, 65]
_SHAPES = [{"n": 17, "k": 160}, {"n": 80, "k": 33}, {"n": 130, "k": 777}]


def factors(extent: Extent) -> list[int | str]:
    return extent if isinstance(extent, list) else [extent]


def one_of(kind: str, name: str, known: Iterable[str]) -> str:
    """The name in lower case, as in `q4_k` for `Q4_K`."""
    if str(name).lower() not in (known := list(known)):
        raise unknown(kind, name, known)
    return name.lower()


class Entry:
    def __init__(self, name: str, table: OpTable, folder: Path) -> None:
        self.name, self.table, self.arguments, self._folder = name, table, table.arguments, folder
        self.op = load_op(table.source, name, folder)
        self.signature = inspect.signature(self.op.function)
        parameters = self.signature.parameters.values()
        self.positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.defaults = {p.name: p.default for p in parameters if isinstance(p.default, Option)}
        self.variants = {PLAIN: {}, **table.variants}
        extents = [extent for argument in self.arguments.values() for extent in argument.shape]
        self.dimensions = list(dict.fromkeys(f for extent in extents for f in factors(extent) if isinstance(f, str)))
        formatted = {argument.kind for argument in self.arguments.values() if not argument.dtype}
        self.has_weight, self._has_cache = "weight" in formatted, "cache" in formatted
        self.dtypes = [one_of("dtype", dtype, DTYPES) for dtype in table.dtypes]
        self.routes = (_ROUTES if self.has_weight else []) if table.routes is None else table.routes
        self.tokens = (_ROUTED_TOKENS if self.routes else _TOKENS) if table.tokens is None else table.tokens
        defaults = [{name: size for name, size in shape.items() if name in self.dimensions} for shape in _SHAPES]
        self.shapes = defaults if table.shapes is None else table.shapes
        self._check()

    @property
    def reference(self) -> Callable[..., Any] | None:
        """It is imported only when something is judged."""
        return load_reference(self.table.reference, self._folder) if self.table.reference else None

    @property
    def known_formats(self) -> list[str]:
        return [*weight_formats().FORMATS, ARRAY] if self.has_weight else list(CACHE_FORMATS) * self._has_cache

    @property
    def formats(self) -> list[str]:
        """By default every one that is registered, so that a new format is tested without being listed."""
        return [self.format(name) for name in self.table.formats or self.known_formats]

    def format(self, name: str) -> str:
        if not self.known_formats:
            raise InputError(f"{self.name} has no weight or cache to take the format {name!r}")
        return one_of("format", name, self.known_formats)

    def variant(self, name: str) -> str:
        if name not in self.variants:
            raise unknown("variant", name, self.variants)
        return name

    def check_dimensions(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.dimensions:
                raise unknown(f"dimension of {self.name}:", name, self.dimensions)

    def _check(self) -> None:
        for key in ("arguments", "formats", "dtypes", "tokens", "shapes"):
            if getattr(self.table, key) in ([], (), {}):
                raise InputError(f"{key} is empty, so nothing would be tested. List something, or leave it out.")
        for name, argument in self.arguments.items():
            self._check_argument(name, argument)
        for variant in self.variants.values():
            self._check_call(variant)
        for shape in self.shapes:
            self._check_sizes("shapes", shape, [TOKENS])
        for build in self.table.build:
            self._check_sizes("build", build.sizes, build.any)
            self.check_dimensions(name for name in build.any if name != TOKENS)
            if len(build.any) > 2:
                raise InputError("`any` may name two dimensions at most, since each multiplies the plans by 20")
            for name in build.variants:
                self.variant(name)
            for name in build.dtypes or ():
                one_of("dtype", name, DTYPES)
        for name in [*(self.table.formats or ()), *(f for build in self.table.build for f in build.formats or ())]:
            self.format(name)

    def _check_argument(self, name: str, argument: Argument) -> None:
        if argument.kind not in KINDS:
            raise unknown("kind", argument.kind, KINDS)
        if argument.dtype and argument.kind == "weight":
            one_of("format", argument.dtype, weight_formats().FORMATS)
        elif argument.dtype:
            one_of("dtype", argument.dtype, CACHE_FORMATS if argument.kind == "cache" else DTYPES)
        if (argument.kind in ("indices", "destinations")) != (argument.below is not None):
            raise InputError(f"{name}: indices and destinations need `below`, their limit, and no other kind takes it")
        if isinstance(argument.below, str):
            self.check_dimensions([argument.below])
        if argument.used is not None and argument.kind != "cache":
            raise InputError(f"{name}: only a cache takes `used`")
        if isinstance(argument.used, str) and argument.used not in self.arguments:
            raise unknown(f"argument in {name}.used:", argument.used, self.arguments)
        if argument.kind in ("weight", "cache") and len(argument.shape) < 2:
            raise InputError(f"{name}: the shape of a {argument.kind} needs two axes or more")

    def _check_call(self, variant: Mapping[str, object]) -> None:
        signature = self.signature
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        for name in [*self.arguments, *variant]:
            if name not in signature.parameters and not takes_any and not (name == OUT and OUT in self.arguments):
                raise unknown(f"parameter of {self.name}:", name, signature.parameters)
        for name, value in variant.items():
            if name in self.arguments and not (self.arguments[name].optional and isinstance(value, bool)):
                raise InputError(f"a variant can only switch on an optional argument, as in {name} = true")
        passed = [*(name for name, argument in self.arguments.items() if not argument.optional), *variant]
        try:
            signature.bind(**{name: None for name in passed if name != OUT})
        except TypeError as error:
            raise InputError(f"arguments: {error}") from None

    def _check_sizes(self, key: str, sizes: Mapping[str, int], free: Iterable[str]) -> None:
        self.check_dimensions(sizes)
        if missing := [name for name in self.dimensions if name not in (*sizes, *free)]:
            raise InputError(f"each table of {key} needs a size for {' and '.join(missing)}")
