"""Threads, waves and blocks. On a CPU a block is one task on one thread, so barriers and exchanges vanish."""

from __future__ import annotations

import operator
from collections.abc import Callable

from treadle.lang.control import when
from treadle.lang.memory import parameter, shared
from treadle.lang.tracing import current, target
from treadle.lang.types import i32, u32
from treadle.lang.value import Index, Value, as_value, emit, join, run

Combine = Callable[[Value, Value], Value]


def block_index() -> Value:
    stand_in: Value | None = current().stand_ins.get("block")
    return emit("block", (i32, 1)) if stand_in is None else stand_in


def block_threads() -> int:
    return current().kernel.threads


def thread_index() -> Value:
    return emit("thread", (i32, 1)) if target().is_gpu else as_value(0)


def lane_index() -> Value:
    return thread_index() % target().wave


def wave_index() -> Value:
    """Comes through a shuffle, which shows the assembler that it is the same in every lane."""
    index = thread_index() // target().wave
    return run("first_lane", index).view(i32) if target().has("first_lane") else shuffle(index, 0)


def first_on_this_worker() -> Value | bool:
    """Whether shared memory is new. A CPU worker keeps it from one block of a launch to its next."""
    return True if target().is_gpu else parameter("fresh") != 0


def waiting_turn() -> Value:
    """On a CPU, it is negative when the block is to run. A kernel that asks for it is also called with 0, 1, 2...

    A worker does that for its first block while it waits for the launch before, and the kernel may then only prefetch.
    A kernel that runs inside another is never called so, since its neighbours may not expect it.
    """
    return as_value(-1) if current().stand_ins else -1 - parameter("waiting")


def barrier() -> None:
    """Waits for the whole block, and orders its memory accesses."""
    if target().is_gpu:
        emit("barrier", None, detail="block")


def wave_barrier() -> None:
    if target().is_gpu:
        emit("barrier", None, detail="wave")


def release_successor() -> None:
    """Lets the next launch start. `await_predecessor` does it too."""
    if target().has("release_successor"):
        run("release_successor")


def await_predecessor(releases: bool = True) -> None:
    """Waits for the launch before this one. Until then, touch only constant and shared memory.

    Every thread of every GPU kernel calls it, since a launch may start while its predecessor still runs. Unless it
    `releases`, the launch after this one starts only at `release_successor`, or when this one ends.
    """
    if releases:
        release_successor()
    if target().has("await_predecessor"):
        run("await_predecessor")


def shuffle(value: Value, lane: Index) -> Value:
    """The value that another lane of the wave holds."""
    if not target().is_gpu:
        return value
    return join(run("shuffle", word, lane) for word in value.view(u32)).view(value.dtype)


def fold(value: Value, combine: Combine = operator.add) -> Value:
    """Combines the lanes of a vector, pairwise."""
    while value.lanes > 1:
        half = value.lanes // 2
        folded = combine(value[:half], value[half : 2 * half])
        value = join([folded, value[2 * half]]) if value.lanes % 2 else folded
    return value


def across_lanes(value: Value, combine: Combine = operator.add, lanes: int | None = None, stride: int = 1) -> Value:
    """Combines a value over each team of `lanes` lanes, `stride` apart. Every member gets the same result."""
    for step in range((lanes or target().wave).bit_length() - 1):
        words = (run(target().records["shuffle_xor"](stride << step), word) for word in value.view(u32))
        value = combine(value, join(words).view(value.dtype))
    return value


def across_threads(value: Value, combine: Combine = operator.add, team: int | None = None) -> Value:
    """Combines a scalar over each `team` of neighbouring threads, by default the block, in a fixed order.

    The whole block must call it. A team is a power of two, or a whole number of waves.
    """
    wave, team = target().wave, team or block_threads()
    value = across_lanes(value, combine, min(team, wave))
    if team <= wave:
        return value
    waves = team // wave
    partials = shared(value.dtype, block_threads() // wave)
    with when(lane_index() == 0):
        partials[thread_index() // wave] = value
    barrier()
    total = fold((partials + thread_index() // team * waves).load(waves), combine)
    if current().is_looping:  # The next turn writes the same memory.
        barrier()
    return total
