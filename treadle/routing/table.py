"""Route tables. Nodes are the forms that a value can take, edges are kernels, and the cheapest path is the route."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from treadle.errors import InputError
from treadle.routing.route import Rejection, Route
from treadle.routing.tuned import winner_for, words_of


class Refusal(Exception):
    """An edge's guard raises it, with the reason why the edge cannot serve the problem."""


@dataclass(frozen=True)
class Offer:
    """An edge's estimate, and the configuration of its kernel that the estimate is for."""

    seconds: float
    setting: Any = None


@dataclass(frozen=True)
class Edge[Problem]:
    name: str
    source: str
    goal: str
    #: Every configuration that can serve a problem. It raises `Refusal` if none can.
    offers: Callable[[Problem], Sequence[Offer]]
    #: The family of every route through this edge. Conversions have none.
    family: str | None = None


@dataclass(frozen=True)
class Choice:
    """One way to serve a problem: a path, with one setting of the edge that gives it its family."""

    edge: str
    setting: Any
    family: str
    kernels: tuple[str, ...]
    seconds: float


TABLES: dict[str, RouteTable[Any]] = {}


class RouteTable[Problem]:
    """A problem is hashable, and describes a whole class of shapes, so each is resolved once."""

    def __init__(self, name: str, start: str, goal: str, edges: Sequence[Edge[Problem]]) -> None:
        self.name, self.start, self.goal, self.edges = name, start, goal, tuple(edges)
        self.families = tuple(dict.fromkeys(edge.family for edge in edges if edge.family))
        #: Choices that go before the estimates and the tuned routes, unchecked: the family's edge, and its setting.
        self.measured: dict[Problem, tuple[str, Any]] = {}
        self._resolved = lru_cache(maxsize=4096)(self._resolve)
        TABLES[name] = self

    @cached_property
    def graph(self) -> Any:
        import networkx  # It takes as long to import as everything else together.

        graph = networkx.MultiDiGraph()
        for edge in self.edges:
            graph.add_edge(edge.source, edge.goal, key=edge)
        return graph

    @cached_property
    def paths(self) -> list[tuple[Edge[Problem], ...]]:
        import networkx

        return [
            tuple(edge for *_, edge in path)
            for path in networkx.all_simple_edge_paths(self.graph, self.start, self.goal)
        ]

    def route(self, problem: Problem, forced: str | None = None) -> Route:
        """The cheapest route; or the cheapest of a family, if this table has one called `forced`."""
        forced = forced if forced in self.families else None
        if problem in self.measured or (tuned := winner_for(self.name, problem)) is None:
            return self._resolved(problem, forced, self.measured.get(problem))
        path, winner = tuned
        saved = (c for c in self.choices(problem) if c.edge == winner.edge and words_of(c.setting) == winner.setting)
        if (choice := next(saved, None)) is None:
            return replace(
                self._resolved(problem, forced, None),
                note=f"{path} has a setting for this problem that is no longer offered; tune again",
            )
        if forced not in (None, choice.family):
            return self._resolved(problem, forced, None)
        note = f"tuned: {winner.name} took {winner.microseconds:.1f} us, from {path}"
        return replace(self._resolved(problem, forced, (choice.edge, choice.setting)), note=note, tuned=str(path))

    def _offers(self, problem: Problem) -> dict[Edge[Problem], Sequence[Offer] | Refusal]:
        offers: dict[Edge[Problem], Sequence[Offer] | Refusal] = {}
        for edge in self.edges:
            try:
                offers[edge] = sorted(edge.offers(problem), key=lambda offer: offer.seconds)
            except Refusal as refusal:
                offers[edge] = refusal
        return offers

    def choices(self, problem: Problem) -> list[Choice]:
        """Every valid one, from the lowest estimate up."""
        offers = {edge: own for edge, own in self._offers(problem).items() if not isinstance(own, Refusal)}
        found = []
        for path in (path for path in self.paths if all(edge in offers for edge in path)):
            main, family = next((edge, edge.family) for edge in path if edge.family)
            names, rest = tuple(e.name for e in path), sum(offers[e][0].seconds for e in path if e is not main)
            found += [Choice(main.name, o.setting, family, names, rest + o.seconds) for o in offers[main]]
        return sorted(found, key=lambda choice: choice.seconds)

    def _resolve(self, problem: Problem, forced: str | None, measured: tuple[str, Any] | None) -> Route:
        offers: dict[Edge[Problem], Offer | Refusal] = {}
        for edge, own in self._offers(problem).items():
            offers[edge] = own if isinstance(own, Refusal) else own[0]
            if measured and edge.name == measured[0]:
                offered = () if isinstance(own, Refusal) else own
                offers[edge] = next((o for o in offered if o.setting == measured[1]), Offer(0.0, measured[1]))
        priced, rejected = [], []
        for path in self.paths:
            family, names = next(edge.family for edge in path if edge.family), tuple(edge.name for edge in path)
            taken = [offer for edge in path if isinstance(offer := offers[edge], Offer)]
            if len(taken) < len(path):
                reason = next(f"{edge.name}: {offers[edge]}" for edge in path if isinstance(offers[edge], Refusal))
                rejected.append(Rejection(family, names, reason))
            elif forced not in (None, family):
                rejected.append(Rejection(family, names, f"route={forced!r} was asked for"))
            else:
                priced.append((sum(offer.seconds for offer in taken), family, names, taken))
        if not priced:
            reasons = "; ".join(dict.fromkeys(r.reason for r in rejected if forced in (None, r.family)))
            raise InputError(f"no {forced or self.name} route serves {problem}: {reasons}")
        winner = measured and measured[0]
        (seconds, family, names, taken), *slower = sorted(priced, key=lambda entry: (winner not in entry[2], entry[0]))
        against = "a measured route" if winner in names else f"{seconds * 1e6:.1f} us"
        lost = [
            Rejection(kind, steps, f"estimated at {cost * 1e6:.1f} us against {against}")
            for cost, kind, steps, _ in slower
        ]
        settings = tuple(offer.setting for offer in taken)
        return Route(self.name, problem, family, names, settings, seconds, (*lost, *rejected), self.families)
