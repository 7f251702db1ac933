"""Independent launches as one. Those with the same kernel share its code, and pick their own arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from treadle.graph import Arguments, Group, Lowering
from treadle.graph.lowering import Launch
from treadle.lang import Value, as_if_launched, block_index, i32, parameter, pointer, u8, when
from treadle.lang.value import choose
from treadle.runtime import Schedule

#: CUDA passes at most 512 arguments, and each distinct kernel keeps a little shared memory for its signals.
_MOST_ARGUMENTS, MOST_KERNELS = 480, 8


@dataclass(frozen=True)
class Part:
    """A kernel, and the launches of it that follow one another."""

    schedule: Schedule
    #: Its own names for its arguments, and whether each is an address.
    names: tuple[tuple[str, bool], ...]
    #: For each launch, the parameters that hold those arguments, and the one that holds the block after its last.
    members: tuple[tuple[tuple[str, ...], str], ...]


@dataclass(frozen=True)
class Together:
    parts: tuple[Part, ...]
    name: str
    threads: int
    residency: int

    def body(self) -> None:
        block, start = block_index(), block_index() * 0
        for part in self.parts:
            end = parameter(part.members[-1][1]).to(i32)
            with when((block >= start) & (block < end)):
                first, values = self.choose(part, block, start)
                with as_if_launched(block - first, values):
                    part.schedule.body()
            start = end

    def choose(self, part: Part, block: Value, start: Value) -> tuple[Value, dict[str, Value]]:
        """The first block, and the arguments, of the last member that starts at or before this block."""
        chosen: list[Value] = []
        for parameters, end in part.members:
            own = [
                pointer(p, u8).address if address else parameter(p) for p, (_, address) in zip(parameters, part.names)
            ]
            reached, own = block >= start, [start, *own]
            chosen = [choose(reached, new, old) for new, old in zip(own, chosen)] if chosen else own
            start = parameter(end).to(i32)
        return chosen[0], {name: value for (name, _), value in zip(part.names, chosen[1:])}


def _loads(launches: Sequence[Launch]) -> Iterator[dict[Schedule, list[Launch]]]:
    """As many as one launch can hold at a time, by their kernels."""
    ranks = {schedule: rank for rank, schedule in enumerate(dict.fromkeys(launch.schedule for launch in launches))}
    load: dict[Schedule, list[Launch]] = {}
    count = 0
    for launch in sorted(launches, key=lambda launch: (launch.schedule.threads, ranks[launch.schedule])):
        is_full = count + len(launch.arguments) > _MOST_ARGUMENTS or len({*load, launch.schedule}) > MOST_KERNELS
        if load and (is_full or next(iter(load)).threads != launch.schedule.threads):
            yield load
            load, count = {}, 0
        load.setdefault(launch.schedule, []).append(launch)
        count += len(launch.arguments)
    yield load


def _part(arguments: Arguments, launches: Sequence[Launch], ends: Iterator[str]) -> Part:
    names = tuple((name, isinstance(v, tuple)) for name, v in launches[0].arguments.items() if name != "fault")
    members = ((tuple(arguments.named(one.arguments[name]) for name, _ in names), next(ends)) for one in launches)
    return Part(launches[0].schedule, names, tuple(members))


def launch_together(group: Group, plan: Lowering, launches: Sequence[Launch]) -> None:
    for load in _loads(launches):
        arguments, first = plan.arguments(group), next(iter(load.values()))[0]
        ends = list(accumulate(launch.blocks for members in load.values() for launch in members))
        named = iter([arguments.variable(end) for end in ends])
        parts, model = tuple(_part(arguments, members, named) for members in load.values()), first.schedule
        arguments.launch(Together(parts, model.name, model.threads, model.residency), ends[-1], first.label)
