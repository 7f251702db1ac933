"""Figures, as a table, as JSON and as a plot."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from treadle.bench.limits import READ

VERSION = 1
MICROSECONDS, TOKENS_PER_SECOND = "us", "tokens/s"
HEADING = f"{'':<50}{'Treadle':>10} {'':<9}{'of limit':<12}{'bar':>10}{'':<8}peers (how far Treadle is ahead)"


@dataclass(frozen=True)
class Cost:
    """What some work cannot do without: the bytes that it moves, and its operations of one kind."""

    bytes: float
    operations: float
    arithmetic: str

    @property
    def kinds(self) -> list[str]:
        return [READ] + [self.arithmetic] * bool(self.operations)

    def times(self, other: Cost, in_bytes: bool) -> float:
        return self.bytes / other.bytes if in_bytes else self.operations / other.operations


@dataclass
class Row:
    """One figure. Its peers and its bar are in the same unit. A row that failed has only an error."""

    name: str
    value: float | None = None
    unit: str = ""
    peers: dict[str, float] = field(default_factory=dict)
    seconds: float | None = None
    cost: Cost | None = None
    #: The share of each limit that it reached.
    shares: dict[str, float] = field(default_factory=dict)
    bar: float | None = None
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    def against(self, limits: Mapping[str, float]) -> Row:
        if self.cost and self.seconds:
            amounts = zip(self.cost.kinds, (self.cost.bytes, self.cost.operations))
            self.shares = {kind: amount / self.seconds / limits[kind] for kind, amount in amounts if kind in limits}
        return self

    @property
    def limit(self) -> str | None:
        """The one that it comes closest to."""
        return max(self.shares, key=self.shares.__getitem__, default=None)

    @property
    def share_text(self) -> str:
        return f"{self.shares[self.limit]:4.0%} {self.limit}" if self.limit else ""

    def ahead_of(self, other: float) -> float:
        assert self.value is not None
        return self.value / other if self.unit == TOKENS_PER_SECOND else other / max(self.value, 1e-9)

    def faster_than(self, other: float, times: float) -> float:
        """The figure that is `times` as good as another."""
        return other * times if self.unit == TOKENS_PER_SECOND else other / times

    @property
    def met(self) -> bool | None:
        return None if self.bar is None or self.value is None else bool(self.ahead_of(self.bar) >= 1)

    def __str__(self) -> str:
        if self.value is None:
            return f"{self.name:<49} FAILED: {self.error}"
        bar = "" if self.bar is None else f"{figure_text(self.bar):>10} {'met' if self.met else 'MISSED'}"
        peers = ", ".join(f"{name} {figure_text(own)} ({self.ahead_of(own):.2f}x)" for name, own in self.peers.items())
        remarks = "; ".join(filter(None, [peers, *self.notes]))
        figure = f"{figure_text(self.value):>10} {self.unit:<9}"
        return f"{self.name:<49} {figure}{self.share_text:<12}{bar:<18}{remarks}".rstrip()


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def described(row: Row) -> dict[str, object]:
    ratios = {name: row.ahead_of(own) for name, own in row.peers.items()}
    return asdict(row) | {"share": row.limit and row.shares[row.limit], "ratios": ratios, "met": row.met}


def as_json(machine: str, limits: Mapping[str, float], rows: Sequence[Row]) -> str:
    report = {"version": VERSION, "device": machine, "limits": limits, "rows": list(map(described, rows))}
    return json.dumps(report, indent=2)


def plot(machine: str, rows: Sequence[Row], path: Path) -> None:
    """Each contender's speed, on a scale where the machine's limit for our work is 100."""
    from matplotlib.figure import Figure

    shown = [(row, 100 * row.shares[row.limit]) for row in rows if row.limit]
    names = ["Treadle", *dict.fromkeys(name for row, _ in shown for name in row.peers)]
    figure = Figure(figsize=(10, 1.5 + 0.22 * len(shown) * (len(names) + 1)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(names) + 1)
    for place, name in enumerate(names):
        speeds = [
            share / row.ahead_of(row.peers[name]) if name in row.peers else share * (not place) for row, share in shown
        ]
        axes.barh([index + place * height for index in range(len(shown))], speeds, height, label=name)
    axes.set_yticks(range(len(shown)), [row.name for row, _ in shown], parse_math=False)
    axes.axvline(100, color="grey", linestyle=":")
    axes.invert_yaxis()
    axes.set(title=machine, xlabel="speed, in % of this machine's limit")
    axes.legend()
    figure.savefig(path)
