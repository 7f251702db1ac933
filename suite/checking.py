"""`treadle build --check`: every kernel of a build, judged and timed in a small call that launches it."""

import math
from collections.abc import Callable

import numpy as np

from treadle.manifest import Call
from treadle.manifest.building import Built
from treadle.runtime import Array, Device
from treadle.runtime.timing import interleaved_seconds
from treadle.suite.inputs import random_inputs
from treadle.suite.judge import WrongResult, judge

_SEED, _MOST_ELEMENTS = 0, 1 << 28


def check_build(built: Built, device: Device, report: Callable[[str], None]) -> int:
    """Reports a line for each call, and returns how many were wrong."""
    seen: set[str] = set()
    failures = 0
    report(f"{f'on {device}':<72}{'L2 error':>9}{'limit':>9}{'time':>13}  kernels")
    for plan, call in built.plans.items():
        keys = {built.modules[schedule].key for schedule in plan.schedules}
        if keys <= seen or not all(call.sizes.values()):
            continue
        seen |= keys
        if max(math.prod(call.shape(argument)) for argument in call.arguments.values()) > _MOST_ELEMENTS:
            report(f"{call!s:<72}not run: only calls too large for the reference launch its kernels")
            continue
        try:
            verdict = judge(call, device, _SEED)
        except WrongResult as wrong:
            failures += 1
            report(f"{call!s:<72}FAILED: {wrong}")
            continue
        kernels = ", ".join(launch.schedule.name for launch in plan.launches)
        report(
            f"{call!s:<72}{verdict.error:9.1e}{verdict.limit:9.1e}{_seconds(call, device) * 1e6:10.1f} us  {kernels}"
        )
    return failures


def _seconds(call: Call, device: Device) -> float:
    """The mean over repeats of a bound call, whose data may stay in the device's cache."""
    inputs = {
        name: Array.of(value, device) if isinstance(value, np.ndarray) else value
        for name, value in random_inputs(call, _SEED).items()
    }
    run = call.entry.op.bind(device=device, **call.keywords(lambda name, _: inputs[name]))
    return interleaved_seconds(device, [run], rounds=1)[0]
