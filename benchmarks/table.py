"""What the tables of bars share: how a row is described, how its bar is set, and how it is reported."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.bench.limits import READ
from treadle.bench.report import HEADING, Row, as_json
from treadle.manifest import Call
from treadle.manifest.questions import describe_call

#: Given a row and the one that it is compared with, if any: the figure to reach, or None if a peer is missing.
Bar = Callable[[Row, Row], float | None]
#: A sweep has a cliff where the rate falls below this share of its rate at the M before.
SMOOTH = 0.85


@dataclass(frozen=True)
class OpCall:
    op: str
    sizes: Mapping[str, int]
    weight: str | None = None
    dtype: str = "f32"
    variant: str = "plain"
    with_peers: bool = True

    def __str__(self) -> str:
        sizes = (f"{name}{size}" for name, size in self.sizes.items() if name not in ("kv_heads", "group", "d"))
        return " ".join(filter(None, [self.op, self.weight, *sizes]))

    def call(self) -> Call:
        manifest = Path(__file__).with_name("manifest.toml")
        return describe_call(self.op, self.sizes, self.weight, self.dtype, self.variant, manifest=manifest)


@dataclass(frozen=True)
class Line:
    """A row before it is measured."""

    name: str
    work: Any
    bar: Bar | None = None
    #: The name of an earlier line that its bar depends on.
    versus: str | None = None
    #: Peers' figures from an earlier run, shown if none is measured.
    recorded: Mapping[str, float] = field(default_factory=dict)


def fixed(figure: float) -> Bar:
    return lambda row, _: figure


def times_peer(times: float, peer: str = "") -> Bar:
    """Against the fastest peer whose name starts so."""

    def bar(row: Row, _: Row) -> float | None:
        figures = [figure for name, figure in row.peers.items() if name.startswith(peer)]
        return row.faster_than(min(figures, key=row.ahead_of), times) if figures else None

    return bar


def share_of(limit: str, share: float) -> Bar:
    return lambda row, _: row.faster_than(row.value, share / row.shares[limit]) if row.value and row.shares else None


def decode_bar(row: Row, other: Row) -> float | None:
    """On a CPU: 85% of the bandwidth, and ahead of every peer."""
    return max(filter(None, [share_of(READ, 0.85)(row, other), *row.peers.values()]))


def rate_of_other(share: float, bandwidth: bool) -> Bar:
    """A share of the other row's bytes or operations per second."""

    def bar(row: Row, other: Row) -> float | None:
        assert row.cost and other.cost and other.value
        return other.value * row.cost.times(other.cost, bandwidth) / share

    return bar


def options_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--filter", default="", type=_pattern, metavar="REGEX", help="measure the rows that match")
    parser.add_argument("--list", action="store_true", help="print the rows' names")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows as they finish")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="the bin folder of a native llama.cpp build")
    parser.add_argument("--models", type=Path, metavar="DIR", help="where model files are kept")
    return parser


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def select(lines: Sequence[Line], options: argparse.Namespace) -> list[Line]:
    """Those that match, and those that their bars depend on. With --list it prints them and exits."""
    names = {name for line in lines if options.filter.search(line.name) for name in (line.name, line.versus)}
    chosen = [line for line in lines if line.name in names]
    if not chosen:
        raise SystemExit("--filter matches no row: --list prints their names")
    if options.list:
        print(*(line.name for line in chosen), sep="\n")
        raise SystemExit(0)
    return chosen


class Table:
    """Prints and saves each row as it comes."""

    def __init__(self, machine: str, limits: Mapping[str, float], path: Path | None) -> None:
        self.machine, self.limits, self.path, self.rows = machine, limits, path, dict[str, Row]()
        print(HEADING, flush=True)

    def add(self, line: Line, row: Row) -> None:
        row.name, self.rows[line.name] = line.name, row
        other = self.rows.get(line.versus or line.name)
        if row.value is not None:
            row.peers = row.peers or dict(line.recorded)
            if line.bar:
                row.bar = line.bar(row, other) if other and other.value is not None else None
                row.notes += ["no bar: what it is set against was not measured"] * (row.bar is None)
        print(row, flush=True)
        if self.path:
            self.path.write_text(as_json(self.machine, self.limits, list(self.rows.values())))

    def run(self, lines: Sequence[Line]) -> int:
        """Calls each line's work in turn, and finishes."""
        for line in lines:
            try:
                row = line.work()
            except Exception as error:
                row = failure(error)
            self.add(line, row)
        return self.finish()

    def finish(self) -> int:
        """The exit status is 1 if a row failed to run or was wrong. A missed bar is only reported."""
        met, failed = [row.met for row in self.rows.values()], sum(row.value is None for row in self.rows.values())
        print(f"{met.count(True)} bars met, {met.count(False)} missed, {failed} rows failed")
        return int(failed > 0)


def failure(error: BaseException) -> Row:
    return Row("", error=f"{type(error).__name__}: {error}"[:400])
