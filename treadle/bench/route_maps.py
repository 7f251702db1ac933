"""Which family of routes an op takes at each token count, and what the cost model expects of the others."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from pathlib import Path

from treadle.errors import InputError
from treadle.manifest import Call, describe_call
from treadle.manifest.questions import route_of
from treadle.manifest.schema import PLAIN, TOKENS

#: A route is chosen once for each power of two, and serves the counts above the one before.
_CLASSES = [1 << bits for bits in range(13)]


class RouteMap:
    def __init__(self, call: Call, target: str) -> None:
        call.entry.check_dimensions([TOKENS])
        self.title = f"{call.describe(leaving=[TOKENS])} on {target}"
        #: By the largest token count of each class: the family taken, and each family's estimate in seconds.
        self.chosen: dict[int, str] = {}
        self.estimates: dict[str, dict[int, float]] = {}
        for tokens in _CLASSES:
            sized = replace(call, sizes={**call.sizes, TOKENS: tokens})
            route = route_of(sized, target)
            self.chosen[tokens] = route.family
            for family in route.families:
                try:
                    own = route if family == route.family else route_of(replace(sized, route=family), target)
                except InputError:  # The family does not serve this count.
                    continue
                self.estimates.setdefault(family, {})[tokens] = own.seconds

    @property
    def ranges(self) -> list[tuple[str, int, int]]:
        """Each family that is taken, with its first and last token count."""
        runs = [(family, list(counts)) for family, counts in groupby(self.chosen, self.chosen.__getitem__)]
        return [(family, counts[0] // 2 + 1, counts[-1]) for family, counts in runs]

    def __str__(self) -> str:
        spans = (f"  M = {first}{f' to {last}' * (last > first)}: {family}" for family, first, last in self.ranges)
        return "\n".join([self.title, *spans])

    def plot(self, path: str | Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes, colours = figure.subplots(), {family: f"C{place}" for place, family in enumerate(self.estimates)}
        for family, own in self.estimates.items():
            axes.plot(list(own), [1e6 * seconds for seconds in own.values()], ".-", color=colours[family], label=family)
        for family, first, last in self.ranges:
            axes.axvspan(max(first - 1, 0.5), last, color=colours[family], alpha=0.15, linewidth=0)
        axes.set(xscale="log", yscale="log", xlim=(0.5, _CLASSES[-1]), ylabel="estimated microseconds")
        axes.set_xticks(_CLASSES, list(map(str, _CLASSES)))
        axes.set_xticks([], minor=True)
        axes.set_xlabel("M (tokens); the shading is the family that is taken")
        axes.set_title(self.title, parse_math=False)
        axes.legend()
        figure.savefig(path)


def route_map(
    op: str,
    *,
    weight: str | None = None,
    target: str = "host",
    dtype: str | None = None,
    variant: str = PLAIN,
    precision: str | None = None,
    manifest: str | Path | None = None,
    **sizes: int,
) -> RouteMap:
    """As `treadle.route`, for every token count up to 4096."""
    if TOKENS in sizes:
        raise InputError(f"a route map covers every {TOKENS}: leave it out")
    return RouteMap(describe_call(op, sizes, weight, dtype, variant, None, precision, manifest), target)
