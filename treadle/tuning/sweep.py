"""Sweeps: which problems to tune, and which settings to try on each."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import tomli

from treadle.errors import InputError, unknown
from treadle.files import read_utf8
from treadle.lang import Target
from treadle.routing.tuned import Word

VERSION = 1
_MOST_MEBIBYTES, _MOST_KEYS, _MOST_VALUES, _MOST_COMBINATIONS = 1, 64, 10_000, 2_000_000
_KEYS = ("version", "problem", "settings")
_RANGE_KEYS = ("values", "min", "max", "step")
Axes = dict[str, list[Word]]


@dataclass
class Sweep:
    #: The op's dimensions, `weight`, `dtype`, `variant`, `precision`, `layout`, and any of its own keywords.
    problems: Axes = field(default_factory=dict)
    settings: Axes = field(default_factory=dict)
    #: What the file asks for that has no effect here.
    notes: list[str] = field(default_factory=list)
    #: Whether every setting that matches a combination is a candidate, or only each route's likeliest.
    keeps_all = True

    def override(self, name: str, values: list[Word]) -> None:
        self.settings[name] = values

    def combinations(self, target: Target, dtype: str) -> Iterator[tuple[Mapping[str, Word] | str, int]]:
        """The traits that each asks for, or why the chip cannot have it; and how many it stands for."""
        return ((wanted, 1) for wanted in crossed(self.settings))

    def substitutes(self, wanted: Mapping[str, Word]) -> Iterator[tuple[Mapping[str, Word], str]]:
        """What may be tried, in order, if nothing has the traits; each with a note that says so."""
        return iter(())


def crossed(axes: Axes, limit: int = _MOST_COMBINATIONS, of: str = "combinations") -> Iterator[dict[str, Any]]:
    if empty := [name for name, values in axes.items() if not values]:
        raise InputError(f"the sweep expands to nothing: {empty[0]} has no values")
    if (count := math.prod(map(len, axes.values()))) > limit:
        raise InputError(f"the sweep has {count:,} {of}, and the limit is {limit:,}; narrow it")
    return (dict(zip(axes, values)) for values in product(*axes.values()))


def values_of(name: str, written: Any) -> list[Word]:
    """A value, a list, `{values}`, or `{min, max, step}` with `max` included."""
    if isinstance(written, dict) and written.keys() == {"values"}:
        written = written["values"]
    elif isinstance(written, dict):
        low, high, step = bounds = written.get("min"), written.get("max"), written.get("step", 1)
        for key in written:
            if key not in _RANGE_KEYS:
                raise unknown(f"key of {name}:", key, _RANGE_KEYS)
        if "values" in written or not all(type(bound) is int for bound in bounds) or step < 1:
            raise InputError(f"{name} needs `values`, or whole numbers `min`, `max` and a positive `step`")
        assert low is not None and high is not None
        if (high - low) // step >= _MOST_VALUES:
            raise InputError(f"{name} has more than {_MOST_VALUES:,} values; narrow it")
        written = list(range(low, high + 1, step))
    listed = written if isinstance(written, list) else [written]
    if not all(isinstance(value, Word) and value != "" for value in listed):
        raise InputError(f"{name} takes numbers, names and booleans, not {written!r}")
    return list(dict.fromkeys(listed))


def section(written: Mapping[str, Any], name: str) -> Axes:
    if not isinstance(table := written.get(name, {}), dict):
        raise InputError(f"{name} must be a table")
    if len(table) > _MOST_KEYS:
        raise InputError(f"{name} has {len(table)} keys, and the limit is {_MOST_KEYS}")
    return {key: values_of(f"{name}.{key}", value) for key, value in table.items() if not key.startswith("_")}


def parse_override(text: str) -> tuple[str, list[Word]]:
    name, equals, listed = text.partition("=")
    if not (name and equals and listed):
        raise InputError(f"--set {text} must give a name its values, as in --set tile_m=64,128")
    flags = {"true": True, "false": False}
    return name, [int(word) if word.isdecimal() else flags.get(word, word) for word in listed.split(",")]


def read_file(path: Path) -> dict[str, Any]:
    text = read_utf8(path, "sweep", _MOST_MEBIBYTES)
    try:
        written = json.loads(text) if path.suffix.lower() == ".json" else tomli.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is neither TOML nor CK Tile's JSON (*.json): {error}") from None
    if not isinstance(written, dict):
        raise InputError(f"{path} must hold an object with a tile_config")
    return written


def own_sweep(written: Mapping[str, Any]) -> Sweep:
    for key in written.keys() - _KEYS:
        raise unknown("key of a sweep:", key, _KEYS)
    if written.get("version") != VERSION:
        raise InputError(f"a sweep needs version = {VERSION}, not {written.get('version')!r}")
    return Sweep(section(written, "problem"), section(written, "settings"))
