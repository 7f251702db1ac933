"""What a sweep leaves on disk: its progress while it runs, then a table, a plot and the routes."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

import msgspec
import tomli_w

from treadle.errors import InputError
from treadle.files import write_whole
from treadle.routing.tuned import VERSION, Routes, Winner, read_routes
from treadle.tuning.candidates import Candidate
from treadle.tuning.trial import Outcome

_MOST_BARS, _MOST_PANELS = 24, 12


class _Line(msgspec.Struct):
    version: int
    outcome: Outcome


def _replace(path: Path, content: bytes) -> None:
    """A link is followed, and stays a link."""
    try:
        write_whole(path.resolve(), content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@dataclass(frozen=True)
class Files:
    routes: Path
    table: Path
    plot: Path
    progress: Path

    @classmethod
    def beside(cls, routes: Path, inputs: Iterable[Path]) -> Files:
        """Refuses, before any work is done, what could not be written or would destroy something."""
        if routes.suffix != ".toml" or not routes.parent.is_dir():
            raise InputError(f"--out {routes} must name a .toml file in a folder that exists")
        outputs = [routes, *map(routes.with_suffix, (".csv", ".png", ".progress"))]
        for given in inputs:
            if any(path.exists() and path.samefile(given) for path in outputs):
                raise InputError(f"--out {routes} would overwrite the input {given}; choose another name")
        if routes.exists():
            read_routes(routes)
        files, header = cls(*outputs), ",".join(Outcome.__struct_fields__).encode()
        if not (files.table.is_file() and files.table.read_bytes().startswith(header)):
            for path in filter(Path.exists, (files.table, files.plot)):
                raise InputError(f"--out {routes} would overwrite {path}, which no sweep wrote; choose another name")
        return files

    def resumed(self) -> dict[str, Outcome]:
        """A line that an interruption cut short is tried again."""
        outcomes = {}
        for text in self.progress.read_bytes().splitlines() if self.progress.exists() else ():
            with suppress(msgspec.DecodeError):
                if (line := msgspec.json.decode(text, type=_Line)).version == VERSION:
                    outcomes[line.outcome.name] = line.outcome
        return outcomes

    def note(self, outcome: Outcome) -> None:
        try:
            with self.progress.open("ab") as progress:
                progress.write(b"\n" + msgspec.json.encode(_Line(VERSION, outcome)))
        except OSError as error:
            raise InputError(f"cannot write {self.progress}: {error.strerror}") from None

    def write_table(self, candidates: Sequence[Candidate], outcomes: Mapping[str, Outcome]) -> None:
        text, words = io.StringIO(), dict.fromkeys(word for candidate in candidates for word in candidate.setting)
        writer = csv.DictWriter(text, [*Outcome.__struct_fields__, "asked", "problem", "kernel", *words])
        writer.writeheader()
        for c in candidates:
            asked = " ".join(f"{name}={value}" for name, value in c.question.values.items())
            outcome = msgspec.structs.asdict(outcomes[c.name])
            writer.writerow({**c.setting, "asked": asked, "problem": c.problem, "kernel": c.edge, **outcome})
        _replace(self.table, text.getvalue().encode())

    def write_plot(self, rankings: Sequence[Sequence[tuple[float, Candidate]]]) -> bool:
        """False if matplotlib is not installed."""
        if not find_spec("matplotlib"):
            return False
        shown, image = [ranking[:_MOST_BARS] for ranking in rankings[:_MOST_PANELS]], io.BytesIO()
        heights = [1.2 + 0.25 * len(ranking) for ranking in shown]
        figure = import_module("matplotlib.figure").Figure((13, sum(heights)), layout="constrained")
        for axes, ranking in zip(figure.subplots(len(shown), squeeze=False, height_ratios=heights)[:, 0], shown):
            labels = [f"{candidate.edge}: {candidate.description}" for _, candidate in ranking]
            axes.barh(range(len(ranking)), [time for time, _ in ranking], tick_label=labels)
            axes.set_title(ranking[0][1].problem, loc="right", size=9)
            axes.set_xlabel("microseconds")
            axes.invert_yaxis()
        figure.savefig(image, format="png")
        _replace(self.plot, image.getvalue())
        return True

    def write_routes(self, winners: Iterable[Winner]) -> None:
        """The file keeps its routes for other problems and chips."""
        merged = (read_routes(self.routes) if self.routes.exists() else {}) | {w.key: w for w in winners}
        ordered = sorted(merged.values(), key=lambda winner: (winner.chip, winner.problem, winner.key))
        _replace(self.routes, tomli_w.dumps(msgspec.to_builtins(Routes(VERSION, ordered))).encode())


def ranked(
    candidates: Sequence[Candidate], outcomes: Mapping[str, Outcome]
) -> dict[str, list[tuple[float, Candidate]]]:
    """Each route's settings, the fastest first. A setting's first candidate stands for it.

    Problems that share a route get one setting, so it must have passed on them all. Its time is the geometric mean of
    theirs, which gives a small problem as much say as a large one.
    """
    rankings: dict[str, list[tuple[float, Candidate]]] = {}
    for key, rivals in _grouped(candidates, lambda c: c.route_key).items():
        problems = len({c.key for c in rivals})
        for alike in _grouped(rivals, lambda c: (c.edge, *c.setting.items())).values():
            times = [time for c in alike if (time := outcomes[c.name].microseconds) is not None]
            if len(times) == problems:
                rankings.setdefault(key, []).append((geometric_mean(times), alike[0]))
    return {key: sorted(ranking, key=lambda pair: pair[0]) for key, ranking in rankings.items()}


def _grouped[Key](candidates: Iterable[Candidate], by: Callable[[Candidate], Key]) -> dict[Key, list[Candidate]]:
    groups: dict[Key, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(by(candidate), []).append(candidate)
    return groups
