"""Asking what an op of a manifest would run, for any target, with nothing compiled."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from treadle.errors import InputError
from treadle.lang import Target
from treadle.lang.types import DTYPES
from treadle.manifest.calls import Call
from treadle.manifest.entry import one_of
from treadle.manifest.reading import read_manifest
from treadle.manifest.schema import PLAIN, SIZE_LIMIT
from treadle.routing import Route


def describe_call(
    op: str,
    sizes: Mapping[str, int],
    weight: str | None = None,
    dtype: str | None = None,
    variant: str = PLAIN,
    route: str | None = None,
    precision: str | None = None,
    manifest: str | Path | None = None,
) -> Call:
    """What is not given comes from the op's first build table, or else its first shape. There is one token."""
    entry = read_manifest(manifest).entry(op)
    entry.check_dimensions(sizes)
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or not 0 <= size < SIZE_LIMIT:
            raise InputError(f"{name} must be a whole number of at least 0 and below 2^30, not {size!r}")
    build = next(iter(entry.table.build), None)
    usual = dict.fromkeys(entry.dimensions, 1) | entry.shapes[0] | (build.sizes if build else {})
    formats = (build and build.formats) or entry.formats
    format = weight or next(iter(formats), None)
    dtype = one_of("dtype", dtype or entry.dtypes[0], DTYPES)
    return Call(
        entry,
        usual | {name: int(size) for name, size in sizes.items()},
        format and entry.format(format),
        dtype,
        entry.variant(variant),
        route,
        precision,
    )


def route(
    op: str,
    *,
    weight: str | None = None,
    target: str = "host",
    dtype: str | None = None,
    variant: str = PLAIN,
    route: str | None = None,
    precision: str | None = None,
    manifest: str | Path | None = None,
    **sizes: int,
) -> Route:
    """The route that an op takes, and why each other lost. `sizes` are its dimensions, such as m, n and k."""
    return route_of(describe_call(op, sizes, weight, dtype, variant, route, precision, manifest), target)


def route_of(call: Call, target: str | Target) -> Route:
    """Of an op with several fused groups, the one with the most families to choose from."""
    plan = call.entry.op.fresh().plan(target=target, **call.keywords())
    if not plan.routes or call.is_empty:
        reason = "a size is 0" if call.is_empty else "it has just one schedule"
        raise InputError(f"{call} has no route: {reason}")
    chosen: Route = max(plan.routes, key=lambda route: len(route.families))
    return chosen
