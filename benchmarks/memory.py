"""Resident memory over 100,000 calls of each kind. The exit status is 1 if it keeps growing."""

from __future__ import annotations

import argparse
import gc
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

import treadle
from treadle import ops
from treadle.runtime import Device, open_device

#: The first calls fill bounded caches. After them, a leak of the smallest object on every call would come to more.
_WARMING, _MOST_GROWTH = 5000, 1 << 20


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def kinds_of_call(device: Device) -> dict[str, Callable[[int], object]]:
    floats = np.random.default_rng(0).standard_normal((1024, 64), np.float32)
    weight, x = treadle.quantize(floats[:16], "q4_0"), treadle.Array.of(floats[:1], device)
    cache = treadle.Array.of(floats.reshape(-1, 1, 64), device)
    query = treadle.Array.of(floats[:1].reshape(1, 1, 64), device)

    def refused(_: int) -> None:
        with suppress(treadle.InputError):
            ops.matmul(floats[:1, :32], weight, device=device)

    bound = ops.matmul.bind(x, weight)
    return {
        "the same call": lambda _: ops.matmul(x, weight),
        "a bound call": lambda _: bound(),
        "new host arrays": lambda _: ops.rms_norm(floats[:2].copy(), device=device),
        "1,000 token counts in turn": lambda turn: ops.matmul(floats[: 1 + turn % 1000], weight, device=device),
        "1,000 lengths in turn": lambda turn: ops.attention(query, cache, cache, length=1 + turn % 1000),
        "a new weight": lambda _: ops.matmul(x, treadle.Weight.from_blocks(weight.blocks(), "q4_0", weight.shape)),
        "a refused call": refused,
    }


def growth(call: Callable[[int], object], calls: int, device: Device) -> int:
    sizes = []
    for count in (_WARMING, calls):
        for turn in range(count):
            call(turn)
        device.synchronize()
        sizes.append(resident_bytes())
    return sizes[1] - sizes[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calls", type=int, default=100_000)
    options = parser.parse_args()
    device, leaks = open_device(options.device), False
    for name, call in kinds_of_call(device).items():
        grown = growth(call, options.calls, device)
        leaks |= grown > _MOST_GROWTH
        print(f"{name:<28}{grown / 1024:+8.0f} KiB over {options.calls:,} calls", flush=True)
    return int(leaks)


if __name__ == "__main__":
    raise SystemExit(main())
