"""Timing one call of a manifest's op."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from treadle.bench.checking import check_call
from treadle.bench.costs import cost_of_call
from treadle.bench.limits import is_simulated, rotation_bytes
from treadle.bench.peers import Rotation, copies_for, peers_of
from treadle.bench.profiles import Profile, profile
from treadle.bench.report import MICROSECONDS, Row
from treadle.errors import InputError
from treadle.graph import BoundCall
from treadle.manifest import Call
from treadle.motifs.formats import Weight
from treadle.runtime import Array, Device
from treadle.runtime.arrays import dtype_of
from treadle.runtime.timing import interleaved_seconds
from treadle.suite.inputs import random_inputs

#: A GPU replays this many launches or more as a graph.
_FEWEST_ON_GPU = 4


@lru_cache(maxsize=4)
def _twins(weight: Weight) -> dict[int, Weight]:
    """Copies that are packed apart. Calls that differ only in their tokens share them."""
    return {}


def _placed(value: Any, copy: int, device: Device) -> Any:
    if isinstance(value, np.ndarray):
        return Array.of(value, device)
    return _twins(value).setdefault(copy, Weight(value.format, value.shape, value.blocks()))


class CallBench:
    """Making one compiles, runs and checks the call, and prepares its peers. `measure` then only times."""

    def __init__(self, call: Call, device: Device, with_peers: bool = True) -> None:
        if call.is_empty:
            raise InputError(f"{call} has nothing to time: a size is 0")
        call.plan(device.target)  # Bad sizes are refused before any data is made.
        self.name, self.device, self.notes = str(call), device, list[str]()
        if (held := _bytes_held(call)) > device.memory_bytes // 4:
            raise InputError(f"{call} takes {held / 1e9:.1f} GB, too much to keep copies of on {device}")
        inputs = random_inputs(call, 0)
        self.cost = cost_of_call(call, inputs, device.target)
        copies = max(copies_for(device, self.cost.bytes), _FEWEST_ON_GPU * (not device.is_host))
        copies = 1 if is_simulated(device) else min(copies, max(min(device.memory_bytes // 8, 2 << 30) // held, 2))
        if copies * self.cost.bytes < rotation_bytes(device) / 2:
            self.notes.append("small enough to stay in cache")
        sets = [{name: _placed(value, copy, device) for name, value in inputs.items()} for copy in range(copies)]
        keywords = [call.keywords(lambda name, _: own[name]) | {"device": device} for own in sets]
        calls = [call.entry.op.bind(**own) for own in keywords]
        self._op, self._keywords = call.entry.op, keywords[0]
        self.ours = Rotation(BoundCall.chain(calls), copies)
        returned = self.ours.run()
        device.synchronize()
        check_call(call, inputs, sets[-1], returned)
        self.peers: dict[str, Rotation] = {}
        for name, prepare in peers_of(call, inputs, device) if with_peers else ():
            try:
                self.peers[name] = prepare()
            except Exception as error:  # Each library has its own errors for a shape that it lacks.
                self.notes.append(f"{name} failed: {error!r:.120}")

    def profile(self) -> Profile:
        return replace(profile(self._op, **self._keywords), name=self.name)

    def measure(self, rounds: int = 5) -> Row:
        contenders = [self.ours, *self.peers.values()]
        times = interleaved_seconds(
            self.device, [c.run for c in contenders], 1 if is_simulated(self.device) else rounds
        )
        ours, *others = (1e6 * seconds / contender.calls for seconds, contender in zip(times, contenders))
        peers = dict(zip(self.peers, others))
        return Row(self.name, ours, MICROSECONDS, peers, ours / 1e6, self.cost, notes=list(self.notes))


def _bytes_held(call: Call) -> int:
    specs = map(call.spec, call.arguments.values())
    return sum(s.nbytes if isinstance(s, Weight) else math.prod(s.shape) * dtype_of(s.dtype).size for s in specs)
