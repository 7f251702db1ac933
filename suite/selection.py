"""The kernel cases of an op: format x dtype x forced route x precision x tokens x shape x layout x variant."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from treadle.manifest import Call, Entry
from treadle.manifest.schema import TOKENS
from treadle.suite.covering import covering
from treadle.suite.guarded import LAYOUTS

#: A simulator takes about a thousand times longer than a chip.
_MOST_SIMULATED_TOKENS = 65


@dataclass(frozen=True)
class KernelCase:
    call: Call
    layout: str = "dense"

    def __str__(self) -> str:
        return f"{self.call}{f'-{self.layout}' * (self.layout != 'dense')}"


def kernel_cases(entry: Entry, simulated: bool = False, full: bool = False) -> dict[str, KernelCase]:
    """By name. Zero tokens launch nothing, so they get a case of their own and never stand in for a pair."""
    tokens = [m for m in entry.tokens if m and (m <= _MOST_SIMULATED_TOKENS or not simulated)] or [max(entry.tokens)]
    options: list[Sequence[Any]] = [
        entry.formats or [None],
        entry.routes or [None],
        entry.dtypes,
        [None, "exact"] if entry.routes else [None],
        tokens if TOKENS in entry.dimensions else [1],
        entry.shapes,
        LAYOUTS,
        list(entry.variants),
    ]
    counts = [len(values) for values in options]
    rows = _fewest(counts) if simulated and not full else covering(counts) + list(_everything(counts) if full else ())
    cases = [_case(entry, *(values[index] for values, index in zip(options, row))) for row in rows]
    if 0 in entry.tokens:
        cases.append(KernelCase(replace(cases[0].call, sizes={**cases[0].call.sizes, TOKENS: 0})))
    return {str(case): case for case in cases}


def _fewest(counts: list[int]) -> list[tuple[int, ...]]:
    """Each format on each route at the default precision, which uses the matrix units, and each route once exact."""
    rows = covering([*counts[:3], 1, *counts[4:]], [(0, 1)])
    by_route = {row[1]: row for row in rows if counts[3] > 1}
    return rows + [(*row[:3], 1, *row[4:]) for row in by_route.values()]


def _everything(counts: list[int]) -> Iterator[tuple[int, ...]]:
    """Layouts and variants take turns, since their full product would be a million cases."""
    *crossed, layouts, variants = counts
    for turn, row in enumerate(product(*map(range, crossed))):
        yield *row, sum(row) % layouts, (turn + turn // variants) % variants


def _case(
    entry: Entry, format: str | None, route: str | None, dtype: str, precision: str | None, tokens: int,
    shape: dict[str, int], layout: str, variant: str,
) -> KernelCase:  # fmt: skip
    call = Call(entry, {TOKENS: tokens, **shape}, format, dtype, variant, route, precision)
    return KernelCase(call.in_whole_blocks(), layout)
