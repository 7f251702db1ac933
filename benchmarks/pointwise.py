"""Pointwise kernels against the device's copy rate, and against NumPy on the CPU or PyTorch on a GPU.

    python benchmarks/pointwise.py [--device cuda] [--filter REGEX] [--no-peer]

Each call has its own random arrays, and together they are larger than the last-level cache.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import treadle
from treadle import Array, ops
from treadle.graph import BoundCall
from treadle.runtime import Device, open_device
from treadle.runtime.libraries import host_view
from treadle.runtime.timing import interleaved_seconds

IMAGES, CHANNELS = (64, 256, 56, 56), (1, 256, 1, 1)
#: Four launches are the fewest that a GPU replays as a graph.
COPIES = 4


@dataclass(frozen=True)
class Case:
    name: str
    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    function: Callable[..., Any]
    #: The same in NumPy or PyTorch, given that module first.
    peer: Callable[..., Any]
    bar: str = "90% of copy"
    #: The operands are [N, H, W, C] in memory and [N, C, H, W] to the function.
    channels_last: bool = False


def chain(x: Any, scale: Any, shift: Any, skip: Any) -> Any:
    scaled = ops.pointwise("add", ops.pointwise("mul", x, scale), shift)
    return ops.pointwise("mul", ops.pointwise("add", ops.pointwise("relu_fwd", scaled), skip), x)


def peer_chain(library: Any, x: Any, scale: Any, shift: Any, skip: Any) -> Any:
    return (library.clip(x * scale + shift, 0, None) + skip) * x


def binary(name: str, mode: str, peer: str, dtype: str, *shapes: tuple[int, ...], **options: Any) -> Case:
    run = partial(ops.pointwise, mode)
    return Case(name, dtype, shapes, run, lambda library, a, b: getattr(library, peer)(a, b), **options)


CASES = [
    binary("add, per channel", "add", "add", "float16", IMAGES, CHANNELS, bar="75 us on an H100"),
    binary("add, per channel", "add", "add", "float32", IMAGES, CHANNELS),
    binary("add, same shape", "add", "add", "float16", IMAGES, IMAGES),
    binary("add, channels last", "add", "add", "float16", (64, 56, 56, 256), (1, 1, 1, 256), channels_last=True),
    binary("mul, 7x7 planes", "mul", "multiply", "float16", (512, 2048, 7, 7), (1, 2048, 1, 1)),
    binary("sub, rows of 3", "sub", "subtract", "float32", (3,), (1 << 24, 3)),
    binary("div, odd length", "div", "divide", "float16", (50_000_017,), (50_000_017,)),
    binary("cmp_gt, per channel", "cmp_gt", "greater", "float32", IMAGES, CHANNELS),
    binary("cmp_gt, same shape", "cmp_gt", "greater", "float16", IMAGES, IMAGES),
    Case("tanh", "float32", (IMAGES,), partial(ops.pointwise, "tanh_fwd"), lambda library, x: library.tanh(x), "none"),
    Case("five nodes", "float32", (IMAGES, CHANNELS, CHANNELS, IMAGES), chain, peer_chain, "2x NumPy on a CPU"),
]


def peer_library(device: Device) -> Any:
    if device.is_host:
        return np
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    return torch if torch and torch.cuda.is_available() else None


def peer_views(library: Any, sets: Sequence[Sequence[Array]]) -> list[list[Any]]:
    view = host_view if library is np else library.from_dlpack
    return [[view(array) for array in arrays] for arrays in sets]


def copier(device: Device, library: Any, size: int) -> Callable[[], Any]:
    """Moves `size` bytes in all, with the peer's copy if there is a peer. On a CPU every thread copies a part."""
    values = np.random.default_rng(0).integers(0, 2**31, size // 8, np.int32)
    pairs = [(Array.of(values, device), Array.of(values, device)) for _ in range(COPIES)]
    if library is None:
        return BoundCall.chain([ops.pointwise.bind("identity", source, out=goal) for source, goal in pairs])
    views, threads = peer_views(library, pairs), ThreadPoolExecutor(count := device.target.processors)
    if not device.is_host:
        return lambda: [goal.copy_(source) for source, goal in views]
    parts = [part for pair in views for part in zip(*(np.array_split(array, count) for array in pair))]
    return lambda: list(threads.map(lambda part: np.copyto(*part[::-1]), parts))


def measure(case: Case, device: Device, with_peer: bool) -> str:
    random, library = np.random.default_rng(0), peer_library(device)
    hosts = [random.standard_normal(shape, np.float32).astype(case.dtype) for shape in case.shapes]
    order = (0, 3, 1, 2) if case.channels_last else None

    @treadle.op
    def run(result: Any, *operands: Any) -> Any:
        result, *operands = (x.transpose(*order) if order else x for x in (result, *operands))
        ops.pointwise("identity", case.function(*operands), out=result)

    with np.errstate(all="ignore"):
        expected = case.peer(np, *hosts)
    sets = [[Array.of(host, device) for host in hosts] for _ in range(COPIES)]
    results = [Array.of(np.zeros_like(expected), device) for _ in sets]
    ours = BoundCall.chain([run.bind(result, *operands) for result, operands in zip(results, sets)])
    ours()
    got = results[-1].numpy()
    if case.name == "tanh":
        np.testing.assert_array_max_ulp(got, np.tanh(hosts[0], dtype=float).astype(np.float32), 3)
    elif not np.array_equal(got, expected, equal_nan=True):
        raise SystemExit(f"{case.name}: the result is wrong")

    moved = expected.nbytes + sum(host.nbytes for host in hosts)
    works = [ours, copier(device, library, moved)]
    if library is not None and with_peer:
        views = peer_views(library, sets)
        works.append(np.errstate(all="ignore")(lambda: [case.peer(library, *operands) for operands in views]))
    seconds, *others = (each / COPIES for each in interleaved_seconds(device, works))
    copy, peer_seconds = [*others, math.nan][:2]
    return (
        f"{case.name:21}{case.dtype:9}{seconds * 1e6:9.1f}{moved / seconds / 1e9:8.0f}{moved / copy / 1e9:11.0f}"
        f"{copy / seconds:7.0%}{peer_seconds * 1e6:11.1f}{peer_seconds / seconds:7.1f}x  {case.bar}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--filter", default="", help="a regular expression for the rows' names")
    parser.add_argument("--no-peer", action="store_true", help="time only the copy beside it; NumPy is slow in f16")
    options = parser.parse_args()
    device = open_device(options.device)
    library = peer_library(device)
    print(f"{device.description}; " + (f"peer: {library.__name__}" if library else "no peer"))
    print(f"{'':30}{'us':>9}{'GB/s':>8}{'copy GB/s':>11}{'share':>7}{'peer us':>11}{'ahead':>8}  bar")
    for case in CASES:
        if re.search(options.filter, case.name):
            print(measure(case, device, not options.no_peer), flush=True)


if __name__ == "__main__":
    main()
