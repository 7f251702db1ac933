"""Expanding a sweep into the candidates that a chip can run. Nothing is compiled here."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from treadle.errors import InputError, unknown
from treadle.lang import Target
from treadle.manifest.questions import route_of
from treadle.motifs.matmul.gpu_dense import DenseTiling
from treadle.motifs.matmul.gpu_matrix import MatrixTiling
from treadle.routing import TABLES, Choice
from treadle.routing.tuned import Word, chip_of, problem_key, words_of
from treadle.targets.store import key_of
from treadle.tuning.question import Question
from treadle.tuning.sweep import Sweep, crossed

#: Each is planned before anything is printed.
_MOST_PROBLEMS = 4096


@dataclass(frozen=True)
class Candidate:
    #: It is for people and for files. Nothing is ever read out of it.
    name: str
    question: Question
    #: The same for all the candidates of one question.
    key: str
    #: The class of problems whose route it would become, as the routes file knows it and in words.
    route_key: str
    problem: str
    edge: str
    setting: Mapping[str, Word]
    description: str


@dataclass
class Expansion:
    candidates: list[Candidate] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)


def traits_of(choice: Choice) -> dict[str, Word]:
    """What a sweep can ask for."""
    traits: dict[str, Word] = {"family": choice.family, "kernel": choice.edge, "stream_k": False}
    traits |= words_of(choice.setting)
    if isinstance(tiling := choice.setting, MatrixTiling | DenseTiling):
        traits |= {"tile_m": tiling.tokens, "tile_n": tiling.rows, "persistent": isinstance(tiling, DenseTiling)}
    return traits


def _matching(wanted: Mapping[str, Word], traits: Sequence[Mapping[str, Word]]) -> list[int] | str:
    """The places of the choices that have the traits, or why none has."""
    places, earlier = list(range(len(traits))), list[str]()
    for name, value in wanted.items():
        if not (places := [place for place in places if traits[place].get(name) == value]):
            given = f" with that {' and '.join(earlier)}" * any(own.get(name) == value for own in traits)
            return f"no schedule offers {name} = {str(value).lower()}{given}"
        earlier.append(name)
    return places


def _nearest(sweep: Sweep, wanted: Mapping[str, Word], traits: Sequence[Mapping[str, Word]]) -> list[int] | str:
    exact = _matching(wanted, traits)
    for other, note in sweep.substitutes(wanted) if isinstance(exact, str) else ():
        if not isinstance(found := _matching(other, traits), str):
            sweep.notes += [note] * (note not in sweep.notes)
            return found
    return exact


def _chosen(
    sweep: Sweep, choices: Sequence[Choice], target: Target, dtype: str, rejected: Counter[str]
) -> list[Choice]:
    traits, taken = [traits_of(choice) for choice in choices], set[int]()
    known = dict.fromkeys(name for own in traits for name in own)
    for name in sweep.settings.keys() - known if sweep.keeps_all else ():
        raise unknown(f"setting on {target.name}:", name, known)
    matches: dict[tuple[Word, ...], list[int] | str] = {}
    for wanted, count in sweep.combinations(target, dtype):
        if not isinstance(wanted, str) and (key := tuple(wanted.values())) not in matches:
            matches[key] = _nearest(sweep, wanted, traits)
        if isinstance(found := wanted if isinstance(wanted, str) else matches[key], str):
            rejected[found] += count
            continue
        new = set(found if sweep.keeps_all else {choices[place].edge: place for place in found[::-1]}.values()) - taken
        rejected["it gives the same kernels as another"] += count - bool(new)
        taken |= new
    return [choices[place] for place in sorted(taken)]


def _spread(choices: Sequence[Choice]) -> list[Choice]:
    """Each route's likeliest setting comes before any route's second, since the estimates may be wrong."""
    firsts = {choice.edge: choice for choice in choices[::-1] if choice.seconds < 3 * choices[0].seconds}
    return sorted(choices, key=lambda choice: firsts.get(choice.edge) is not choice)


def expand(
    op: str, manifest: Path | None, sweep: Sweep, target: Target, family: str | None, limit: int | None
) -> Expansion:
    """`limit` is the most candidates for each problem."""
    expansion, seen = Expansion(), set[str]()
    for values in crossed(sweep.problems, _MOST_PROBLEMS, "problems"):
        question = Question(op, manifest, values)
        call = question.call()
        route = route_of(call, target)
        table, route_key = TABLES[route.table], problem_key(route.table, route.problem)
        key = key_of(str(call), json.dumps([chip_of(target), route_key, call.entry.variants], sort_keys=True))
        if family not in (None, *table.families):
            raise unknown("route", family, table.families)
        choices = [choice for choice in table.choices(route.problem) if family in (None, choice.family)]
        if not any(choice.setting for choice in table.choices(route.problem)):
            raise InputError(f"{op} has one schedule with no settings, so there is nothing to tune")
        if key in seen:
            expansion.rejected["its problem repeats an earlier one"] += 1
            continue
        seen.add(key)
        chosen = _spread(_chosen(sweep, choices, target, call.dtype, expansion.rejected))
        expansion.rejected["beyond --limit"] += len(chosen) - len(chosen[:limit])
        for choice in chosen[:limit]:
            words = words_of(choice.setting)
            name = f"{call}-{choice.edge}-{key_of(key, json.dumps([choice.edge, words], sort_keys=True))[:10]}"
            expansion.candidates.append(
                Candidate(name, question, key, route_key, str(route.problem), choice.edge, words, str(choice.setting))
            )
    expansion.rejected = +expansion.rejected
    if not expansion.candidates:
        reasons = "; ".join(f"{reason} ({count})" for reason, count in expansion.rejected.most_common(4))
        raise InputError(f"the sweep expands to nothing on {target.name}: {reasons or 'no route is of that family'}")
    return expansion
