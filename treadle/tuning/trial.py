"""What a worker does with one candidate. It makes its own data, and runs in a process that is then thrown away."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec

from treadle.bench.calls import CallBench
from treadle.bench.limits import is_simulated
from treadle.errors import DeviceError, TreadleError
from treadle.lang import Target
from treadle.manifest import Call
from treadle.manifest.building import device_for, tuned_target
from treadle.manifest.questions import route_of
from treadle.manifest.schema import TOKENS
from treadle.routing import TABLES
from treadle.routing.tuned import problem_key, use_routes, words_of
from treadle.runtime import open_device, trace_schedule
from treadle.suite.judge import WrongResult, judge
from treadle.targets import Module
from treadle.tuning.candidates import Candidate

#: The reference for every element is too slow beyond this many tokens. It still leaves a tail in every tile.
_JUDGED_TOKENS = 259


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    target: str
    device: str | None
    timeout: float
    #: Whether to run it, or only to compile it.
    measures: bool


class Outcome(msgspec.Struct, frozen=True):
    name: str
    #: built, verified (on the simulator), timed, wrong or failed.
    status: str
    microseconds: float | None = None
    error: float | None = None
    detail: str = ""


def _pin(candidate: Candidate, calls: list[Call], target: Target) -> None:
    """Makes every one of the calls take the candidate's kernels."""
    route = route_of(calls[0], target)
    table = TABLES[route.table]
    offered = (
        c for c in table.choices(route.problem) if (c.edge, words_of(c.setting)) == (candidate.edge, candidate.setting)
    )
    if problem_key(route.table, route.problem) != candidate.route_key or (choice := next(offered, None)) is None:
        raise DeviceError(f"this worker's {target.name} is not like the one that the sweep was expanded for")
    for call in calls:
        table.measured[route_of(call, target).problem] = choice.edge, choice.setting


def _build(trial: Trial) -> Outcome:
    call, target = (
        trial.candidate.question.call(),
        open_device(trial.device).target if trial.device else tuned_target(trial.target),
    )
    _pin(trial.candidate, [call], target)
    for schedule in call.plan(target).schedules:
        Module.of(trace_schedule(schedule, target), target).binary()
    return Outcome(trial.candidate.name, "built")


def _measure(trial: Trial) -> Outcome:
    candidate, device = trial.candidate, open_device(trial.device) if trial.device else device_for(trial.target)
    call = candidate.question.call()
    judged = candidate.question.call(m=_JUDGED_TOKENS) if call.sizes.get(TOKENS, 0) > _JUDGED_TOKENS else call
    _pin(candidate, [call, judged], device.target)
    error = judge(judged, device, 0).error
    if is_simulated(device):
        return Outcome(candidate.name, "verified", error=error)
    return Outcome(candidate.name, "timed", CallBench(call, device, with_peers=False).measure(3).value, error)


def attempt(trial: Trial) -> Outcome:
    try:
        with use_routes(None):
            return _measure(trial) if trial.measures else _build(trial)
    except TreadleError as error:
        return Outcome(trial.candidate.name, "wrong" if isinstance(error, WrongResult) else "failed", detail=str(error))
