"""What this machine can do at best: bytes read per second, and operations per second of each kind."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from treadle.bench.probes import Multiply, Probe, Read, WarpgroupMatrix, WaveMatrix
from treadle.graph import BoundCall
from treadle.runtime import Buffer, Device, Step
from treadle.runtime.gpu import Gpu
from treadle.runtime.timing import Work, interleaved_seconds, wall_seconds

READ, F32, INT8, MATRIX = "read", "f32", "int8", "matrix"
_PATTERN_BYTES = 1 << 24
#: Streams, bytes of prefetch and steps. Odd numbers of steps keep a core's streams in different sets of its cache.
_CPU_READS = [(1, 4096, 16385), (2, 2048, 8225), (4, 1024, 4113), (8, 512, 2065), (8, 0, 2065)]
_GPU_READS = [(2, 0, 16), (4, 0, 16), (8, 0, 4), (8, 0, 8)]


def is_simulated(device: Device) -> bool:
    return not (device.is_host or isinstance(device, Gpu))


def rotation_bytes(device: Device) -> int:
    """Data of this size has left the last-level cache by the time it is used again."""
    if not device.is_host:
        return 0 if is_simulated(device) else {"nvidia": 200 << 20, "amd": 768 << 20}[device.target.kind]
    caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(size.read_text().strip().removesuffix("K")) << 10 for size in caches), default=0)
    return min(max(4 * largest, 128 << 20), 1 << 30)


def kinds_of(device: Device) -> list[str]:
    return [READ, F32, INT8] + [MATRIX] * device.target.is_gpu


def _random_buffer(device: Device, size: int, dtype: type) -> Buffer:
    """Random values make a chip draw the power, and so run at the clock, that real work does."""
    count = min(size, _PATTERN_BYTES) // np.dtype(dtype).itemsize
    pattern: np.ndarray = np.random.default_rng(0).standard_normal(count, np.float32).astype(dtype)
    buffer = device.allocate(size)
    for start in range(0, size, pattern.nbytes):
        device.write(buffer.address + start, pattern.view(np.uint8)[: size - start])
    return buffer


def launch(device: Device, probe: Probe, data: Buffer, blocks: int, steps: int) -> BoundCall:
    """Its result is the buffer with a word from each thread."""
    (function,), results = device.functions([probe]), device.allocate(4 * blocks * probe.threads)
    words = {"data": data.address, "results": results.address, "steps": steps}
    step = Step(function, blocks, [(None, words[name]) for name in function.parameters])
    return BoundCall(device, [step], results, 0, [data])


@cache
def _trials(device: Device, kind: str) -> list[tuple[BoundCall, int]]:
    """Each way to try for a limit, with the bytes or operations in it."""
    chip, simulated = device.target, is_simulated(device)
    shapes: list[tuple[Probe, int, int]]
    if kind == READ:
        size = max(rotation_bytes(device) * (8 if chip.is_gpu else 2), 1 << 18)
        data = _random_buffer(device, size := min(size, device.memory_bytes // 8 >> 18 << 18), np.float32)
        reads = [
            (Read(chip, streams, ahead), steps) for streams, ahead, steps in (_GPU_READS if chip.is_gpu else _CPU_READS)
        ]
        shapes = [(probe, size // (probe.per_step * steps), steps) for probe, steps in reads]
    else:
        data = _random_buffer(device, 1 << 16, np.float16 if kind == MATRIX else np.float32)
        matrix = WarpgroupMatrix if chip.has("warpgroup_multiply") else WaveMatrix
        probe = matrix(chip) if kind == MATRIX else Multiply(chip, kind == INT8)
        blocks, steps = (4, 512) if chip.is_gpu else (8, 8192)
        shapes = [(probe, 1, 2) if simulated else (probe, blocks * chip.processors, steps)]
    device.functions([probe for probe, _, _ in shapes])
    return [(launch(device, p, data, blocks, steps), p.per_step * blocks * steps) for p, blocks, steps in shapes]


def measure_limits(device: Device, kinds: Iterable[str] | None = None) -> dict[str, float]:
    """Measured afresh on each call, since a shared machine's limits move."""
    rounds = 1 if is_simulated(device) else 3
    return {
        kind: max(amount / interleaved_seconds(device, [run], rounds)[0] for run, amount in _trials(device, kind))
        for kind in kinds or kinds_of(device)
    }


def read_beside(device: Device, works: Iterable[Work]) -> tuple[float, float]:
    """The median seconds of some short works, and the median read rate of the best probe, which follows each.

    A shared machine's bandwidth halves and doubles within seconds, so only samples in turns can be compared.
    """
    trials = _trials(device, READ)
    seconds = np.median([[wall_seconds(work), *(wall_seconds(run) for run, _ in trials)] for work in works], 0)
    return float(seconds[0]), max(amount / float(own) for (_, amount), own in zip(trials, seconds[1:]))


def flush_caches(device: Device) -> None:
    """Reads more than the last-level cache holds. On a GPU it returns while the device is still busy with that."""
    _trials(device, READ)[0][0]()


def prepare_limits(device: Device) -> None:
    for kind in kinds_of(device):
        _trials(device, kind)


def describe_limits(limits: dict[str, float]) -> str:
    units = {READ: "GB/s", INT8: "GOP/s"}
    return ", ".join(f"{kind} {rate / 1e9:,.1f} {units.get(kind, 'GFLOP/s')}" for kind, rate in limits.items())
