"""Route tables. Nodes are the forms that a value can take, edges are kernels, and the cheapest path is the route."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

from treadle.errors import InputError
from treadle.routing.route import Rejection, Route

Problem = TypeVar("Problem")


class Refusal(Exception):
    """An edge's guard raises it, with the reason why the edge cannot serve the problem."""


@dataclass(frozen=True)
class Offer:
    """An edge's estimate, and the configuration of its kernel that the estimate is for."""

    seconds: float
    setting: Any = None


@dataclass(frozen=True)
class Edge(Generic[Problem]):
    name: str
    source: str
    goal: str
    #: Every configuration that can serve a problem. It raises `Refusal` if none can.
    offers: Callable[[Problem], Sequence[Offer]]
    #: The family of every route through this edge. Conversions have none.
    family: str | None = None


class RouteTable(Generic[Problem]):
    """A problem is hashable, and describes a whole class of shapes, so each is resolved once."""

    def __init__(self, name: str, start: str, goal: str, edges: Sequence[Edge[Problem]]) -> None:
        self.name, self.start, self.goal, self.edges = name, start, goal, tuple(edges)
        self.families = tuple(dict.fromkeys(edge.family for edge in edges if edge.family))
        #: Measured winners, which take the place of the estimates: the edge that multiplies, and its setting.
        self.measured: dict[Problem, tuple[str, Any]] = {}
        self._resolved = lru_cache(maxsize=4096)(self._resolve)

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
        return self._resolved(problem, forced if forced in self.families else None, self.measured.get(problem))

    def _resolve(self, problem: Problem, forced: str | None, measured: tuple[str, Any] | None) -> Route:
        offers: dict[Edge[Problem], Offer | Refusal] = {}
        for edge in self.edges:
            try:
                offers[edge] = min(edge.offers(problem), key=lambda offer: offer.seconds)
            except Refusal as refusal:
                offers[edge] = refusal
            if measured and edge.name == measured[0]:
                offers[edge] = Offer(-1.0, measured[1])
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
        (seconds, family, names, taken), *slower = sorted(priced, key=lambda entry: entry[0])
        lost = [
            Rejection(kind, steps, f"estimated at {cost * 1e6:.1f} us against {seconds * 1e6:.1f} us")
            for cost, kind, steps, _ in slower
        ]
        settings = tuple(offer.setting for offer in taken)
        return Route(self.name, problem, family, names, settings, seconds, (*lost, *rejected), self.families)
