"""Independent launches as one. Those with the same kernel share its code, and pick their own arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from treadle.graph import Arguments, Group, Lowering
from treadle.graph.lowering import Launch
from treadle.lang import BoxMap, Value, as_if_launched, block_index, box_map, i32, parameter, pointer, u8, when
from treadle.lang.value import choose
from treadle.motifs.maps import name_map
from treadle.runtime import Schedule

#: CUDA passes 4 KiB of arguments, or on Hopper 32 KiB. Each distinct kernel keeps a little shared memory for signals.
_MOST_WORDS, _MOST_WORDS_WITH_MAPS, MOST_KERNELS = 480, 2400, 8
_READERS = {"size": parameter, "address": lambda name: pointer(name, u8).address, "map": box_map}


@dataclass(frozen=True)
class Part:
    """A kernel, and the launches of it that follow one another."""

    schedule: Schedule
    #: Its own names for its arguments, and the kind of each.
    names: tuple[tuple[str, str], ...]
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
            own = [_READERS[kind](name) for name, (_, kind) in zip(parameters, part.names)]
            reached, own = block >= start, [start, *own]
            chosen = [choose(reached, new, old) for new, old in zip(own, chosen)] if chosen else own
            start = parameter(end).to(i32)
        return chosen[0], {name: value for (name, _), value in zip(part.names, chosen[1:])}


def _loads(launches: Sequence[Launch], most: int) -> Iterator[dict[Schedule, list[Launch]]]:
    """As many as one launch can hold at a time, by their kernels."""
    ranks = {schedule: rank for rank, schedule in enumerate(dict.fromkeys(launch.schedule for launch in launches))}
    load: dict[Schedule, list[Launch]] = {}
    count = 0
    for launch in sorted(launches, key=lambda launch: (launch.schedule.threads, ranks[launch.schedule])):
        is_full = count + len(launch.arguments) > most or len({*load, launch.schedule}) > MOST_KERNELS
        if load and (is_full or next(iter(load)).threads != launch.schedule.threads):
            yield load
            load, count = {}, 0
        load.setdefault(launch.schedule, []).append(launch)
        count += len(launch.arguments)
    yield load


def _part(arguments: Arguments, launches: Sequence[Launch], ends: Iterator[str]) -> Part:
    kinds = {name: "address" if isinstance(v, tuple) else "size" for name, v in launches[0].arguments.items()}
    names = tuple({name.split(".")[0]: "map" if "." in name else kinds[name] for name in list(kinds)[1:]}.items())

    def named(launch: Launch, name: str, kind: str) -> str:
        if kind == "map":
            return name_map(arguments, [launch.arguments[word] for word in BoxMap.names(name)])
        return arguments.named(launch.arguments[name])

    members = ((tuple(named(launch, *pair) for pair in names), next(ends)) for launch in launches)
    return Part(launches[0].schedule, names, tuple(members))


def launch_together(group: Group, plan: Lowering, launches: Sequence[Launch]) -> None:
    for load in _loads(launches, _MOST_WORDS_WITH_MAPS if plan.target.has("copy_box") else _MOST_WORDS):
        arguments, first = plan.arguments(group), next(iter(load.values()))[0]
        ends = list(accumulate(launch.blocks for members in load.values() for launch in members))
        named = iter([arguments.variable(end) for end in ends])
        parts, model = tuple(_part(arguments, members, named) for members in load.values()), first.schedule
        arguments.launch(Together(parts, model.name, model.threads, model.residency), ends[-1], first.label)
