"""Plans: a fixed list of launches for one target, with its buffers laid out, that serves a class of sizes or all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from treadle.errors import unknown
from treadle.graph.alternatives import add_for_every_size
from treadle.graph.fusion import fuse
from treadle.graph.lowering import Fault, Launch, Lowering, Prepared, RowLowering
from treadle.graph.nodes import Graph, Source, check_indices
from treadle.graph.sizes import Size, evaluator, example, guard_test, product, text
from treadle.graph.tensor import Tensor
from treadle.lang import DType
from treadle.runtime import Device, Function, Schedule


class Place(NamedTuple):
    """Where a launch's address points: the `kind` of thing, and which of the plan's things of that kind."""

    kind: str
    number: int = 0


class PlannedLaunch(NamedTuple):
    """Its sizes are places in `Plan.sizes`."""

    schedule: Schedule
    blocks: int
    arguments: dict[str, tuple[Place | None, int]]
    label: str


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


class Check(NamedTuple):
    name: str
    argument: int
    low: int | None
    limit: int
    distinct: bool


@dataclass(eq=False)
class Plan:
    symbols: list[str]
    guards: list[str] = field(default_factory=list)
    #: Names for expressions in the symbols, each of which chooses among alternative launches.
    choices: dict[str, str] = field(default_factory=dict)
    #: Every size that depends on the call, as an expression in the symbols and the choices.
    sizes: list[str] = field(default_factory=list)
    launches: list[PlannedLaunch] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    #: The strides of the outputs whose axes are not in the usual order, by their places.
    strides: dict[int, tuple[int, ...]] = field(default_factory=dict)
    #: Scratch buffers. Each holds several intermediates in turn, and lists their sizes.
    bins: list[list[int]] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)
    captured: list[Any] = field(default_factory=list)
    #: A preparation and its residents; an int is the place of a resident argument.
    prepared: list[tuple[Any, tuple[Any, ...]]] = field(default_factory=list)
    written: set[Place] = field(default_factory=set)
    checks: list[Check] = field(default_factory=list)
    #: What the call returns: a place, None, or a tuple or list of such.
    returns: Any = None
    routes: list[Any] = field(default_factory=list)
    #: The constants' buffers, by device.
    uploaded: dict[Any, list[Any]] = field(default_factory=dict)
    _functions: dict[Device, list[Function]] = field(default_factory=dict, init=False)

    @cached_property
    def serves(self) -> Callable[..., bool]:
        return guard_test(self.symbols, self.guards)

    @cached_property
    def evaluate(self) -> Callable[..., list[int]]:
        choose = evaluator(self.symbols, f"[{', '.join(self.choices.values())}]")
        sizes = evaluator([*self.symbols, *self.choices], f"[{', '.join(self.sizes)}]")
        return lambda *numbers: sizes(*numbers, *choose(*numbers))

    @property
    def schedules(self) -> list[Schedule]:
        """Every kernel that running it needs, those that pack its weights included."""
        return list(dict.fromkeys(self._schedules().values()))

    def _schedules(self) -> dict[int, Schedule]:
        """By identity: like layers may share the very objects, and hashing one is slow."""
        preparations = {id(preparation): preparation for preparation, _ in self.prepared}.values()
        preparing = [schedule for preparation in preparations for schedule in preparation.schedules]
        return {id(schedule): schedule for schedule in [*(launch.schedule for launch in self.launches), *preparing]}

    def functions(self, device: Device) -> list[Function]:
        """Each launch's kernel. All that the plan needs are loaded at once, so that they compile in parallel."""
        if device not in self._functions:
            schedules = self._schedules()
            loaded = dict(zip(schedules, device.functions(list(schedules.values()))))
            self._functions[device] = [loaded[id(launch.schedule)] for launch in self.launches]
        return self._functions[device]

    def __str__(self) -> str:
        return "\n".join(f"{launch.schedule.name}: {launch.label}" for launch in self.launches)


class Planner:
    def __init__(self, graph: Graph, lower_rows: RowLowering, every_size: bool = False) -> None:
        self.graph, self.lower_rows, self.every_size = graph, lower_rows, every_size
        self.plan = Plan(graph.symbols.names)
        self.results: list[Tensor] = []
        self.places: dict[Any, Place] = {Fault: Place("fault")}
        self.numbers: dict[str, int] = {}

    def build(self, returned: Any, arguments: Sequence[Tensor]) -> Plan:
        """`returned` is what the traced function gave back, and `arguments` the tensors that it was given."""
        graph, plan = self.graph, self.plan
        plan.returns = self.returned(returned, [*arguments, *graph.outside.values()])
        groups = fuse(graph, self.results)
        whole = {t.source for t in self.results if graph.any_order and t.key == Tensor.of(t.source).key}
        lowering = Lowering(graph, groups, self.lower_rows, whole.difference(*(group.reads for group in groups)))
        if self.every_size:
            plan.choices = add_for_every_size(lowering, groups)
        else:
            lowering.add(groups)
        plan.routes = lowering.routes
        families = {family: None for route in plan.routes for family in route.families}
        for forced in {node.options.route for node in graph.nodes} - {None, *families} if families else ():
            raise unknown("route", forced, families)
        plan.outputs = [Output(tuple(map(self.number, tensor.shape)), tensor.dtype) for tensor in self.results]
        for source, strides in lowering.strides.items():
            plan.strides[self.places[source].number] = tuple(map(self.number, strides))
        self.lay_out(lowering.launches)
        plan.written = {self.place(node.inputs[0].source) for node in graph.nodes if node.operation.writes}
        for check in graph.checks:
            if (fixed := check.indices.source.constant) is not None and check.indices.covers():
                check_indices(check.name, fixed, check.low, check.limit, check.distinct)
            if (argument := check.indices.source.argument) is not None and check.indices.key == arguments[argument].key:
                plan.checks.append(Check(check.name, argument, check.low, self.number(check.limit), check.distinct))
        plan.guards, plan.sizes = list(graph.symbols.guards), list(self.numbers)
        return plan

    def returned(self, value: Any, given: list[Tensor]) -> Any:
        if value is None or isinstance(value, tuple | list):
            return value and (list if isinstance(value, list) else tuple)(self.returned(item, given) for item in value)
        if not isinstance(value, Tensor):
            raise unknown("kind of result", type(value).__name__, ["a tensor", "a tuple of tensors", "None"])
        if value.source.constant is None and any(value.key == tensor.key for tensor in given):
            return self.place(value.source)
        if value.source.node is None or value.source in self.places or not value.covers():
            value = value.copy()
        self.places[value.source] = Place("output", len(self.results))
        self.results.append(value)
        return self.places[value.source]

    def number(self, size: Size) -> int:
        return self.numbers.setdefault(text(size), len(self.numbers))

    def place(self, thing: Any) -> Place:
        if thing not in self.places:
            if isinstance(thing, Prepared):
                residents = tuple(self.graph.residents.get(id(resident), resident) for resident in thing.residents)
                kind, entry = "prepared", (thing.preparation, residents)
            elif thing.argument is not None:
                return Place("argument", thing.argument)
            else:
                kind, entry = ("captured", thing.captured) if thing.constant is None else ("constants", thing.constant)
            entries = getattr(self.plan, kind)
            self.places[thing] = Place(kind, len(entries))
            entries.append(entry)
        return self.places[thing]

    def is_scratch(self, thing: Any) -> bool:
        outside = not isinstance(thing, Source) or thing.argument is not None
        return not (outside or thing.captured is not None or thing.constant is not None or thing in self.places)

    def lay_out(self, launches: list[Launch]) -> None:
        """Gives each intermediate a bin that is free from its first launch to its last, of the nearest size."""
        touched = [launch.things for launch in launches]
        last_use = {thing: step for step, things in enumerate(touched) for thing in things}
        free_after: list[int] = []
        typical: list[int] = []
        for step, launch in enumerate(launches):
            for source in touched[step]:
                if self.is_scratch(source):
                    size = product(source.shape) * source.dtype.size
                    usual = example(size)
                    free = [index for index, last in enumerate(free_after) if last < step]
                    index = min(free, key=lambda index: abs(typical[index] - usual), default=len(typical))
                    if index == len(typical):
                        free_after, typical = [*free_after, 0], [*typical, 0]
                        self.plan.bins.append([])
                    free_after[index], typical[index] = last_use[source], max(typical[index], usual)
                    self.plan.bins[index].append(self.number(size))
                    self.places[source] = Place("scratch", index)
            arguments: dict[str, tuple[Place | None, int]] = {
                name: (self.place(value[0]), self.number(value[1]))
                if isinstance(value, tuple)
                else (None, self.number(value))
                for name, value in launch.arguments.items()
            }
            self.plan.launches.append(
                PlannedLaunch(launch.schedule, self.number(launch.blocks), arguments, launch.label)
            )
