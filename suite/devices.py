"""Facts about the run's devices, learnt in a child: a GPU driver that starts before a fork is useless after it."""

from dataclasses import dataclass
from functools import partial

import pytest

from treadle.errors import DeviceError, TreadleError
from treadle.suite.process import call_forked

DEFAULT_DEVICES = ["cpu"]
GPU_KINDS = ("cuda", "hip")
WORKER_RANK = "treadle_rank"
_OPEN_SECONDS = 120
_KNOWN = pytest.StashKey[dict[str, "DeviceFacts"]]()


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    target: str
    features: frozenset[str]
    memory_bytes: int


def requested_devices(config: pytest.Config) -> list[str]:
    """The names as the user wrote them. They are the same on every worker, which `cuda:1` for `cuda` is not."""
    return list(dict.fromkeys(config.getoption("--device"))) or DEFAULT_DEVICES


def device_facts(config: pytest.Config, requested: str) -> DeviceFacts:
    """The device that this worker uses for a requested name. A machine's workers take its GPUs in turn."""
    known = config.stash.setdefault(_KNOWN, {})
    if requested not in known:
        rank = getattr(config, "workerinput", {}).get(WORKER_RANK, 0)
        ending = call_forked(partial(_inspect, requested, rank), _OPEN_SECONDS)
        if ending.result is None:
            raise DeviceError(f"cannot open device {requested!r}: {ending.fault}\n{ending.output}".rstrip())
        if isinstance(ending.result, TreadleError):
            raise ending.result
        known[requested] = ending.result
    return known[requested]


def _inspect(requested: str, rank: int) -> DeviceFacts | TreadleError:
    from treadle.runtime import device_names, open_device

    try:
        names = device_names(requested) if requested in GPU_KINDS else []
        device = open_device(names[rank % len(names)] if names else requested)
        return DeviceFacts(device.name, device.target.name, device.target.features, device.memory_bytes)
    except TreadleError as error:
        return error
