"""CK Tile's sweep files. A combination must pass CK's own rules, and then name a tile that a schedule here has."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from treadle.errors import InputError, unknown
from treadle.lang import Target
from treadle.lang.types import DTYPES
from treadle.routing.tuned import Word
from treadle.tuning.sweep import Sweep, crossed, section

_GEOMETRY = [f"{level}_{axis}" for level in ("tile", "warp", "warp_tile") for axis in "mnk"]
_PROBLEM = {
    **{f"num_{group}_tensors": f"{group}_count" for group in "abd"},
    **{f"{group}_elementwise_op": f"{group}_op" for group in ("a", "b", "cde")},
}
_SECTIONS = ("tile_config", "trait_config", "multi_abd_config")
_INSTEAD = {
    "tile_k": "each schedule sets its own step along K",
    "warp_m": "only the number of waves counts, since they all divide N",
    **dict.fromkeys(_GEOMETRY[6:], "each chip has one matrix instruction in use"),
    **dict.fromkeys(("pipeline", "scheduler"), "each schedule has one pipeline"),
    "epilogue": "sums always pass through shared memory",
    **dict.fromkeys(("pad_m", "pad_n", "pad_k"), "every kernel takes any size"),
}
#: The second is our own key.
_FLAGS = ("persistent", "stream_k")
_KNOWN = [*_SECTIONS, *_GEOMETRY, *_PROBLEM, *_INSTEAD, *_FLAGS]
_CDNA_WAVES = ((1, 4, 1), (2, 2, 1), (4, 1, 1))
_CDNA_WAVE_TILES = ((32, 32, 8), (16, 16, 16), (32, 32, 16), (16, 16, 32), (4, 64, 16), (64, 4, 16))


def _objection(sizes: Mapping[str, int], target: Target, dtype: str) -> str | None:
    tile, waves, wave_tile = (tuple(sizes[name] for name in _GEOMETRY[first : first + 3]) for first in (0, 3, 6))
    is_cdna, size = target.wave == 64, DTYPES[dtype].size
    known = _CDNA_WAVE_TILES if is_cdna else ((16, 16, 32 if target.name.startswith("gfx125") else 16),)
    if is_cdna and waves not in _CDNA_WAVES:
        return "CDNA takes waves of 1x4x1, 2x2x1 or 4x1x1"
    if target.kind == "amd" and size == 2 and wave_tile not in known:
        return f"{target.name} has no such {dtype} wave tile"
    if any(whole % (count * part) for whole, count, part in zip(tile, waves, wave_tile)):
        return "the tile does not divide by waves x wave tile"
    if (tile[0] + tile[1]) * tile[2] * size > target.shared_bytes:
        return "the tiles do not fit shared memory"
    return None


@dataclass
class CkSweep(Sweep):
    keeps_all = False

    def override(self, name: str, values: list[Word]) -> None:
        if name not in (known := dict.fromkeys([*self.settings, *_PROBLEM, *_INSTEAD, *_FLAGS])):
            raise unknown("CK setting", name, known)
        (self.problems if name in _PROBLEM else self.settings)[_PROBLEM.get(name, name)] = values
        self.report(name)

    def report(self, name: str) -> None:
        note = f"{name} has no counterpart here: {_INSTEAD.get(name, 'it is not used')}"
        if name not in _INSTEAD and (nearest := get_close_matches(name, _KNOWN, n=1, cutoff=0.8)):
            note += f". Did you mean {nearest[0]!r}?"
        if name not in (*_PROBLEM, "tile_m", "tile_n", "warp_n", "warp_k", *_FLAGS) and note not in self.notes:
            self.notes.append(note)

    def combinations(self, target: Target, dtype: str) -> Iterator[tuple[Mapping[str, Word] | str, int]]:
        for name in _GEOMETRY:
            if not all(type(size) is int and size > 0 for size in self.settings.get(name, [0])):
                hints = [f"\n{note}" for note in self.notes if note.endswith((f"{name!r}?", "'tile_config'?"))]
                raise InputError(f"tile_config needs {name}, as whole numbers above 0{''.join(hints[:1])}")
        for name in _FLAGS:
            if not all(type(flag) is bool for flag in self.settings.get(name, [])):
                raise InputError(f"{name} takes true and false")
        used = {name: values for name, values in self.settings.items() if name in (*_GEOMETRY, *_FLAGS) or not values}
        count = math.prod(len(values) for name, values in self.settings.items() if name not in used)
        for sizes in crossed(used):
            wanted: dict[str, Word] = {name: sizes[name] for name in (*_FLAGS, "tile_m", "tile_n") if name in sizes}
            if sizes.get("stream_k"):  # It is persistent, whatever the file says.
                wanted.pop("persistent", None)
            elif not sizes.get("persistent"):  # The persistent schedule's waves follow from its tile.
                wanted |= {"waves_n": sizes["warp_m"] * sizes["warp_n"], "waves_k": sizes["warp_k"]}
            yield _objection(sizes, target, dtype) or {"family": "tiled", **wanted}, count

    def substitutes(self, wanted: Mapping[str, Word]) -> Iterator[tuple[Mapping[str, Word], str]]:
        """Sums pass through shared memory here, so CK's largest tiles have no equal. Their parts may."""
        m, n = int(wanted["tile_m"]), int(wanted["tile_n"])
        parts = [(m // rows, n // columns) for rows in (1, 2, 4) for columns in (1, 2, 4) if not m % rows + n % columns]
        for rows, columns in sorted(parts[1:], key=math.prod, reverse=True):
            note = f"no schedule here has a {m}x{n} tile with those waves, so {rows}x{columns} is tried in its place"
            yield {**wanted, "tile_m": rows, "tile_n": columns}, note


def ck_sweep(written: Mapping[str, Any]) -> CkSweep:
    sweep = CkSweep({"dtype": ["f16"]})
    for name, values in (pair for title in _SECTIONS for pair in section(written, title).items()):
        (sweep.problems if name in _PROBLEM else sweep.settings)[_PROBLEM.get(name, name)] = values
        sweep.report(name)
    for name in written:
        if name not in _SECTIONS and not name.startswith("_"):
            sweep.report(name)
    return sweep
