"""Lowering for every size at once: each stage keeps all the lists of launches that any size would give it."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from treadle.graph.cases import Case, Undecided
from treadle.graph.fusion import Group
from treadle.graph.lowering import Argument, Launch, Lowering, Prepared
from treadle.graph.nodes import Resident, Source
from treadle.graph.sizes import product, text
from treadle.graph.tensor import Tensor
from treadle.graph.views import Shape


def add_for_every_size(plan: Lowering, groups: Iterable[Group]) -> dict[str, str]:
    """Returns the name and the expression of each choice among alternatives. Like layers are lowered once."""
    lowered: dict[Hashable, Alternatives] = {}
    everything = Case.of_guards(plan.graph.symbols)
    for stage in _stages(groups):
        structure, things = _outline(plan, stage)
        if structure not in lowered:
            lowered[structure] = Alternatives(plan, stage, things, everything, f"c{len(lowered)}")
        plan.launches += lowered[structure].launches_on(things)
    return {each.name: each.choice for each in lowered.values()}


def _outline(plan: Lowering, stage: list[Group]) -> tuple[Hashable, list[Any]]:
    """All that the stage's launches depend on; and its sources and residents, which only their addresses do."""
    things: dict[Any, int] = {}

    def described(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return described(value.source), value.read_as, *map(text, (*value.shape, *value.strides, value.offset))
        if not isinstance(value, Source | Resident):
            return text(value)
        if value in things:
            return things[value]
        things[value] = len(things)
        if isinstance(value, Resident):
            return (value.form,)
        return value.dtype, value.aligned, value.counts, value in plan.free and value, *map(text, value.shape)

    parts: list[Hashable] = []
    for group in stage:
        for node in group.nodes:
            values = *node.inputs, *node.extras.values(), node.output, node.output.reduced
            parts += [node.operation, node.options, *node.extras, *map(described, values)]
            parts.append((node.output in group.stored,))
        finishes = [(text(f.width), *(things[node.output] for node in f.nodes)) for f in group.finishes]
        parts.append((tuple(group.widths), *finishes))
    return tuple(parts), list(things)


def _stages(groups: Iterable[Group]) -> Iterator[list[Group]]:
    """Neighbouring groups of hooks alone stay together if they are independent, since they may share a launch."""
    stage: list[Group] = []
    for group in groups:
        if stage and (group.finishes or stage[0].finishes or not group.follows.isdisjoint(stage)):
            yield stage
            stage = []
        stage.append(group)
    yield stage


class Alternatives:
    """The different lists of launches that a stage takes, over all sizes.

    It is lowered until it asks something of a size that the case leaves open, and then again for each answer.
    `choice` is those questions as an expression, which gives the number of a call's alternative. The others get no
    blocks and no scratch.
    """

    def __init__(self, plan: Lowering, stage: list[Group], things: list[Any], case: Case, name: str) -> None:
        self.plan, self.stage, self.things, self.name = plan, stage, things, name
        self._found: dict[Hashable, tuple[int, list[Launch]]] = {}
        self.choice = self._explore(case)
        self._launches: list[Launch] = []
        self._scratch: dict[Source, Shape] = {}
        for number, launches in self._found.values():
            taken = plan.graph.symbols.atom(f"(1 if {name} == {number} else 0)", 1)
            self._launches += [replace(launch, blocks=taken * launch.blocks) for launch in launches]
            self._scratch |= {source: (taken * product(source.shape),) for source in self._scratch_of(launches)}

    def _explore(self, case: Case) -> str:
        trial = copy.copy(self.plan)
        trial.launches, trial.routes = [], []
        try:
            with trial.graph.symbols.within(case):
                trial.add(self.stage)
        except Undecided as split:
            test, parts = split.test, (split.holding, split.failing)
        else:
            number, launches = self._found.setdefault(self._key(trial.launches), (len(self._found), trial.launches))
            self.plan.routes += trial.routes if launches is trial.launches else []
            return str(number)
        holding, failing = map(self._explore, parts)
        return holding if holding == failing else f"({holding} if {test} else {failing})"

    def _scratch_of(self, launches: list[Launch]) -> list[Source]:
        used = dict.fromkeys(thing for launch in launches for thing in launch.things)
        return [thing for thing in used if isinstance(thing, Source) and thing not in self.things]

    def _key(self, launches: list[Launch]) -> tuple[Any, ...]:
        scratch = {s: (n, s.dtype, *map(text, s.shape)) for n, s in enumerate(self._scratch_of(launches))}

        def described(value: Argument) -> Hashable:
            if not isinstance(value, tuple):
                return text(value)
            thing: Any = value[0]
            return scratch.get(thing, thing), text(value[1])

        return tuple((x.schedule, text(x.blocks), *map(described, x.arguments.values())) for x in launches)

    def launches_on(self, things: list[Any]) -> list[Launch]:
        """Every alternative's launches, for a stage of the same outline."""
        swaps: dict[Any, Any] = dict(zip(self.things, things))
        swaps |= {s: Source(shape, s.dtype) for s, shape in self._scratch.items()}

        def swapped(thing: Any) -> Any:
            if isinstance(thing, Prepared):
                return Prepared(thing.preparation, tuple(swaps[resident] for resident in thing.residents))
            return swaps.get(thing, thing)

        def arguments(launch: Launch) -> dict[str, Argument]:
            return {n: (swapped(v[0]), v[1]) if isinstance(v, tuple) else v for n, v in launch.arguments.items()}

        return [replace(launch, arguments=arguments(launch)) for launch in self._launches]
