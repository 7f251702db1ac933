"""Planning and compiling everything that a manifest asks to have built."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product

from treadle.errors import DeviceError, InputError
from treadle.graph import Plan
from treadle.lang import Target
from treadle.manifest.calls import Call
from treadle.manifest.entry import Entry
from treadle.manifest.schema import TOKENS, Build
from treadle.runtime import Device, Schedule, open_device, pool, trace_schedule
from treadle.targets import Module, find_target

#: Most plans change at powers of two. Beyond `_ORDINARY`, a size may be more than an op accepts.
_EVERY_CLASS = sorted({0} | {(1 << bits) + more for bits in range(30) for more in (0, 1)})
_NEXT_CLASS = dict(pairwise(_EVERY_CLASS))
_ORDINARY = 4096


@dataclass
class Built:
    """One target's plans, each with a small call that it serves, and its kernels."""

    target: Target
    plans: dict[Plan, Call] = field(default_factory=dict)
    modules: dict[Schedule, Module] = field(default_factory=dict)
    #: Each combination that was asked for, without its free sizes. Several may share a plan.
    forms: dict[str, Entry] = field(default_factory=dict)

    def trace(self, finished: Callable[[], None] = lambda: None) -> None:
        for schedule in self.schedules:
            self.modules[schedule] = Module.of(trace_schedule(schedule, self.target), self.target)
            finished()

    @property
    def schedules(self) -> list[Schedule]:
        threads = () if self.target.is_gpu else pool.SCHEDULES
        return list(dict.fromkeys([*threads, *(schedule for plan in self.plans for schedule in plan.schedules)]))


def device_for(target: str) -> Device:
    """This machine's device that runs a target's code."""
    kind = find_target(target).kind
    device = open_device({"cpu": f"cpu:{target}", "nvidia": "cuda", "amd": "hip"}[kind])
    if kind != "cpu" and device.target.name != target:
        raise DeviceError(f"{device} is {device.target.name}, not {target}")
    return device


def tuned_target(name: str) -> Target:
    """A device that is here knows its own number of processors, which plans take into account."""
    try:
        return device_for(name).target
    except DeviceError:
        return find_target(name)


def plan_all(entries: Sequence[Entry], target: Target) -> Built:
    built = Built(target)
    for entry in entries:
        for build in entry.table.build or [Build(entry.shapes[0], formats=entry.formats[:1] or None)]:
            free = [name for name in build.any if name in entry.dimensions and name not in build.sizes]
            for call in _calls(entry, build):
                built.forms[call.describe(leaving=free)] = entry
                _plan_every_size(built, call, free)
    return built


def _plan_every_size(built: Built, call: Call, free: list[str]) -> None:
    def plan_at(sizes: dict[str, int]) -> Plan | None:
        sized = replace(call, sizes={**call.sizes, **sizes})
        sized = sized if call.entry.table.build else sized.in_whole_blocks()
        try:
            built.plans.setdefault(plan := sized.plan(built.target), sized)
        except InputError:
            if max(sizes.values(), default=0) <= _ORDINARY:
                raise
            return None
        return plan

    def search(sizes: dict[str, int], name: str, low: int, high: int, ends: tuple[Plan | None, Plan | None]) -> None:
        """Where the plans at two sizes differ, a third may lie between them, as when two maps outgrow a cache."""
        if ends[0] is ends[1] or high - low < 2:
            return
        middle, known = (low + high) // 2, len(built.plans)
        plan = plan_at(sizes | {name: middle})
        # Plans that take turns, by a size's remainder, would otherwise have every size tried.
        if plan in ends or len(built.plans) > known:
            search(sizes, name, low, middle, (ends[0], plan))
            search(sizes, name, middle, high, (plan, ends[1]))

    grid = sorted((dict(zip(free, sizes)) for sizes in product(_EVERY_CLASS, repeat=len(free))), key=_awkwardness)
    plans = {tuple(sizes.values()): plan_at(sizes) for sizes in grid}
    for sizes, name in product(grid, free):
        if (low := sizes[name]) in _NEXT_CLASS:
            above = sizes | {name: _NEXT_CLASS[low]}
            search(sizes, name, low, above[name], (plans[*sizes.values()], plans[*above.values()]))


def _awkwardness(sizes: dict[str, int]) -> float:
    """A plan's example has few tokens, so that it is quick to check, and enough of anything else to be a test."""
    if not all(sizes.values()):
        return math.inf
    return math.prod(size if name == TOKENS else max(size / 300, 300 / size) for name, size in sizes.items())


def _calls(entry: Entry, build: Build) -> Iterator[Call]:
    """Each has only the sizes that are fixed."""
    formats: list[str | None] = [entry.format(name) for name in build.formats or entry.formats]
    for format, dtype, variant in product(formats or [None], build.dtypes or entry.dtypes[:1], build.variants):
        yield Call(entry, {TOKENS: 1, **build.sizes}, format, dtype.lower(), variant)
