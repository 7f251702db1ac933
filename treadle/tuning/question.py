"""One problem to tune, as plain data that a worker can turn back into a call."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from treadle.errors import InputError, unknown
from treadle.manifest import Call, Entry, describe_call, read_manifest
from treadle.manifest.schema import PLAIN
from treadle.routing.tuned import Word

_NAMED = ("weight", "dtype", "variant", "precision", "layout")


@dataclass(frozen=True)
class Question:
    op: str
    manifest: Path | None
    #: Sizes, the op's keywords, and those in `_NAMED`.
    values: Mapping[str, Word]

    def call(self, **resized: int) -> Call:
        """Its op has no plans yet, and takes these keywords and this layout."""
        values: dict[str, Any] = {**self.values, **resized}
        weight, dtype, variant, precision, layout = (values.pop(name, None) for name in _NAMED)
        entry = copy.copy(read_manifest(self.manifest).entry(self.op))
        keywords = [name for name in entry.signature.parameters if name not in entry.arguments]
        for name in values.keys() - {*entry.dimensions, *keywords}:
            raise unknown(f"part of a {self.op} problem:", name, [*entry.dimensions, *_NAMED, *keywords])
        sizes = {name: values.pop(name) for name in entry.dimensions if name in values}
        call = describe_call(self.op, sizes, weight, dtype, variant or PLAIN, None, precision, self.manifest)
        options = entry.variants[call.variant] | values
        if layout is not None:
            options |= _lay_out(entry, options, str(layout))
        entry.op, entry.variants = entry.op.fresh(), {call.variant: options}
        return replace(call, entry=entry)


def _lay_out(entry: Entry, options: Mapping[str, Any], layout: str) -> dict[str, bool]:
    """A column-major operand is passed as its transpose, so its last two extents change places, as do its scales'."""
    if len(layout) not in (2, 3, 4) or set(layout[:2]) - set("rc") or set(layout[2:]) - {"r"}:
        raise InputError(
            f"layout {layout!r} takes r or c for A and B, then r for E and D, whose layouts change no route"
        )
    flags = {}
    for name, letter in zip("ab", layout):
        flag, wanted = f"transpose_{name}", letter == "c"
        if wanted != bool(options.get(flag)):
            if flag not in entry.signature.parameters:
                raise InputError(f"{entry.name} has no {flag}, so it cannot take the layout {layout!r}")
            for own in entry.arguments.keys() & {name, f"{name}_scale"}:
                *outer, rows, columns = (argument := entry.arguments[own]).shape
                turned = msgspec.structs.replace(argument, shape=[*outer, columns, rows])
                entry.arguments = entry.arguments | {own: turned}
            flags[flag] = wanted
    return flags
