"""Timing work on a device."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence

from treadle.runtime.device import Device
from treadle.runtime.gpu import Gpu

Work = Callable[[], object]

#: The least that one sample lasts. A GPU's is short, since its clock drops under a sustained load.
_GPU_SPAN, _CPU_SPAN = 2e-3, 0.02
#: Thread pools spin for about this long after their work, and would take cores from the next contender.
SPIN_SECONDS = 0.1


def wall_seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def typical(device: Device, seconds: Sequence[float]) -> float:
    """The median on a GPU, whose clock moves both ways. The least on a CPU, where other load only adds time."""
    return statistics.median(seconds) if isinstance(device, Gpu) else min(seconds)


def seconds_of_each(device: Device, works: Sequence[Work]) -> list[float]:
    """Runs the works once, in order."""
    return device.seconds_of_each(works) if isinstance(device, Gpu) else list(map(wall_seconds, works))


def _sample(device: Device, work: Work, repeats: int, by_wall: bool) -> float:
    def repeated() -> None:
        for _ in range(repeats):
            work()
        if by_wall:
            device.synchronize()

    work()  # It wakes a CPU's threads, and keeps a GPU busy while the timed launches are queued.
    if by_wall:
        device.synchronize()
    return (wall_seconds(repeated) if by_wall else seconds_of_each(device, [repeated])[0]) / repeats


def interleaved_seconds(device: Device, works: Sequence[Work], rounds: int = 5, by_wall: bool = False) -> list[float]:
    """The time of one call of each work. They take turns, so that a change in the machine's load meets them all.

    With `by_wall`, a GPU's time is the host's, from an idle device to an idle device.
    """
    span = _GPU_SPAN if isinstance(device, Gpu) else _CPU_SPAN
    repeats = [math.ceil(span / max(_sample(device, work, 1, by_wall), 1e-6)) for work in works]
    samples: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, count, own in zip(works, repeats, samples):
            if device.is_host and len(works) > 1:
                time.sleep(SPIN_SECONDS)
            own.append(_sample(device, work, count, by_wall))
    device.synchronize()
    return [typical(device, own) for own in samples]
