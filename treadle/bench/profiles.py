"""Timing each launch of a plan. They run in their own order, since each needs what the earlier ones leave."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from treadle.bench.launch_costs import cost_of_launch
from treadle.bench.limits import describe_limits, flush_caches, is_simulated, measure_limits
from treadle.bench.report import MICROSECONDS, VERSION, Row, described, figure_text
from treadle.errors import InputError
from treadle.graph import BoundCall, Compiled, Plan, Tensor, example
from treadle.graph.copies import Snapshot, arrays_in, device_of, locate, map_arrays, view_of
from treadle.graph.lowering import Launch
from treadle.graph.nodes import Aliasing, Graph
from treadle.graph.plan import Planner
from treadle.graph.signature import Signature
from treadle.lang import Target
from treadle.motifs.rows.core import lower_rows
from treadle.runtime import Array, Device
from treadle.runtime.libraries import host_view
from treadle.runtime.timing import seconds_of_each, typical

_ROUNDS = 7
#: Python queues about this many launches while a GPU flushes its caches once.
_QUEUED_PER_FLUSH = 16


@dataclass(frozen=True)
class Profile:
    name: str
    machine: str
    limits: dict[str, float]
    #: In the plan's order. Each is named `kernel: motifs`.
    launches: list[Row]
    #: The whole plan as one program, with no timer between its launches.
    seconds: float

    @property
    def kernels(self) -> list[tuple[Row, int]]:
        """Launches of one name and cost as their mean and their number, from the most time in all to the least."""
        alike: dict[Any, list[Row]] = {}
        for row in self.launches:
            alike.setdefault((row.name, row.cost), []).append(row)
        means = [(rows[0], np.mean([row.value or 0 for row in rows]).item(), len(rows)) for rows in alike.values()]
        return [
            (replace(row, value=mean, seconds=mean / 1e6).against(self.limits), count)
            for row, mean, count in sorted(means, key=lambda each: -each[1] * each[2])
        ]

    def __str__(self) -> str:
        total = sum(row.value or 0 for row in self.launches)
        lines = [
            f"{self.name} on {self.machine}",
            f"limits: {describe_limits(self.limits)}",
            f"{'of time':>7}{'launches':>10}{'us each':>10}{'MB each':>10}  {'of limit':<13}kernel: motifs",
        ]
        for row, count in self.kernels:
            assert row.value is not None and row.cost
            figures = f"{count:>10}{figure_text(row.value):>10}{row.cost.bytes / 1e6:>10.3f}"
            lines.append(f"{count * row.value / total:>7.0%}{figures}  {row.share_text:<13}{row.name}")
        whole = f"{figure_text(total)} us one by one, and {figure_text(1e6 * self.seconds)} us as one program"
        return "\n".join([*lines, f"{len(self.launches)} launch{'es' * (len(self.launches) != 1)}: {whole}"])


def as_json(profiles: Sequence[Profile]) -> str:
    listed = [
        {"name": p.name, "limits": p.limits, "seconds": p.seconds, "launches": list(map(described, p.launches))}
        for p in profiles
    ]
    return json.dumps({"version": VERSION, "device": profiles[0].machine, "profiles": listed}, indent=2)


class _KeepingPlanner(Planner):
    def lay_out(self, launches: list[Launch]) -> None:
        self.launches = launches
        super().lay_out(launches)


class _Inspected(Compiled):
    """A plan forgets the graph that it came from. This keeps the graph and the launches of the last one made."""

    def _find_plan(self, signature: Signature, target: Target, aliasing: Aliasing = ()) -> Plan:
        with Graph(target, aliasing, signature.any_order).recording() as graph:
            self.planner = _KeepingPlanner(graph, lower_rows)
            return self.planner.build(*signature.call(self._inline, graph))


def _placed(device: Device, array: Any) -> Any:
    return Array.of(host_view(array), device) if locate(array)[1].home == "cpu" and not device.is_host else array


def _largest(arrays: Sequence[Any], tensor: Tensor) -> int | None:
    place = tensor.source.argument
    return None if place is None else int(view_of(Snapshot(arrays[place]).flat, tensor).max(initial=0))


def _time(bound: BoundCall, indices: Sequence[Snapshot]) -> tuple[list[float], float]:
    device, idle = bound.device, bound.device.program([])
    apart, whole = [replace(bound, steps=[step], stream=0) for step in bound.steps], [replace(bound, stream=0)]

    def sample(works: Sequence[BoundCall]) -> list[float]:
        for snapshot in indices:
            snapshot.restore()
        for _ in range(0 if is_simulated(device) else 1 if device.is_host else len(works) // _QUEUED_PER_FLUSH + 2):
            flush_caches(device)
        # The flush evicts Python's own code too, and the first launch would pay for that.
        return seconds_of_each(device, [partial(idle.run, ()), *works])[1:]

    # The first round makes the programs.
    rounds = [sample(apart) + sample(whole) for _ in range(1 if is_simulated(device) else 1 + _ROUNDS)][-_ROUNDS:]
    *each, together = (typical(device, own) for own in zip(*rounds))
    return each, together


def profile(op: Compiled, /, *arguments: Any, device: str | Device | None = None, **options: Any) -> Profile:
    """Times each launch of a call, from cold caches. Arrays that the op changes are left as they were."""
    if not isinstance(op, Compiled):
        raise InputError(f"profile takes a function made by treadle.op, not a {type(op).__name__}")
    chosen = device_of([*arguments, *options.values()], device)
    place = partial(map_arrays, partial(_placed, chosen))
    given, options = list(map(place, arguments)), {name: place(value) for name, value in options.items()}
    arrays = arrays_in([*given, *options.values()])
    inspected = _Inspected(op.function, lower_rows)
    bound, planner = inspected.bind(*given, device=chosen, **options), inspected.planner
    changed = dict.fromkeys(node.inputs[0].source for node in planner.graph.nodes if node.operation.writes)
    saved = [Snapshot(s.captured if s.argument is None else arrays[s.argument]) for s in changed]
    launches = [launch for launch in planner.launches if example(launch.blocks)]
    costs = [cost_of_launch(launch, chosen.target, partial(_largest, arrays)) for launch in launches]
    chosen.synchronize()
    limits = measure_limits(chosen)
    # A step may advance its own indices, which would soon leave their range.
    indices = [snapshot for snapshot in saved if snapshot.flat.dtype.kind == "i"]
    try:
        times, whole = _time(bound, indices)
    finally:
        for snapshot in saved:
            snapshot.restore()
        chosen.synchronize()
    names = [f"{launch.schedule.name}: {launch.label}".removesuffix(": ") for launch in launches]
    rows = [Row(n, 1e6 * t, MICROSECONDS, {}, t, cost).against(limits) for n, t, cost in zip(names, times, costs)]
    return Profile(op.__name__, chosen.description, limits, rows, whole)
