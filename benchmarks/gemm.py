"""The GEMM family against NumPy in f32 on the CPU, or against PyTorch in f16 on a GPU.

    python benchmarks/gemm.py [--device cuda] [--filter REGEX] [--no-compile]

Every output is checked first. Each call has its own random arrays, and together they are larger than the last-level
cache. In a row's name, `rc` has B column-major and `rr` has it row-major.
"""

from __future__ import annotations

import argparse
import importlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from treadle import ops
from treadle.bench.peers import copies_for
from treadle.graph import BoundCall
from treadle.runtime import Device, open_device
from treadle.runtime.timing import interleaved_seconds

FP8 = ml_dtypes.float8_e4m3fn


@dataclass(frozen=True)
class Case:
    name: str
    bar: str
    #: Each operand's shape, whether it is column-major, and its type if that is not the usual one.
    operands: list[tuple[tuple[int, ...], bool, Any]]
    #: Each takes the operands. `plain` is the expression in NumPy or PyTorch, and `ours` binds the op.
    ours: Callable[..., BoundCall]
    plain: Callable[..., Any]
    #: Further ways in PyTorch, given that module first.
    others: dict[str, Callable[..., Any]] = field(default_factory=dict)


def multi_abd(size: int, layout: str, bar: str) -> Case:
    operands = [((size, size), group == "b" and layout == "rc", None) for group in "aabbdd"]
    return Case(
        f"multi-ABD {size}^3 {layout}", bar, operands,
        lambda *x: ops.gemm_multi_abd.bind(x[:2], x[2:4], x[4:]),
        lambda a0, a1, b0, b1, d0, d1: (a0 + a1) @ (b0 + b1) + d0 + d1,
    )  # fmt: skip


def batched(count: int, size: int, layout: str, bar: str) -> Case:
    operands = [((count, size, size), turned, None) for turned in (False, layout == "rc")]
    return Case(f"batched {count} x {size}^3 {layout}", bar, operands, ops.gemm_batched.bind, lambda a, b: a @ b)


def grouped(count: int, size: int, bar: str) -> Case:
    """Row counts differ, so that no batched product serves. PyTorch's grouped product takes them stacked."""
    ends = np.cumsum([size * (2 + index % 5) // 4 for index in range(count)]).tolist()
    spans, offsets = list(zip([0, *ends], ends)), {}

    def stacked(torch: Any, a: Any, b: Any) -> Any:
        if not offsets:
            offsets["ends"] = torch.tensor(ends, dtype=torch.int32, device=a.device)
        # It is fastest in bf16. The same bits serve for a timing, and this result is not compared.
        return torch._grouped_mm(a.view(torch.bfloat16), b.view(torch.bfloat16), offsets["ends"])

    return Case(
        f"grouped {count} x about {size}^3 rc", bar,
        [((ends[-1], size), False, None), ((count, size, size), True, None)],
        lambda a, b: ops.gemm_grouped.bind([a[low:high] for low, high in spans], list(b)),
        lambda a, b: [a[low:high] @ own for (low, high), own in zip(spans, b)],
        {"_grouped_mm": stacked},
    )  # fmt: skip


def scaled(size: int, dtype: Any, on_gpu: bool, bar: str) -> Case:
    def plain(a: Any, b: Any, rows: Any, columns: Any) -> Any:
        a, b = (x.astype("f") if isinstance(x, np.ndarray) else x.bfloat16() for x in (a, b))
        return a @ b * rows * columns

    def native(torch: Any, a: Any, b: Any, rows: Any, columns: Any) -> Any:
        return torch._scaled_mm(a, b, rows, columns, out_dtype=torch.bfloat16) if dtype is FP8 else torch._int_mm(a, b)

    codes = [((size, size), turned, dtype) for turned in (False, True)]
    return Case(
        f"{'fp8' if dtype is FP8 else 'int8'} {size}^3 rc", bar,
        [*codes, ((size, 1), False, np.float32), ((1, size), False, np.float32)],
        partial(ops.gemm_scaled.bind, dtype="f16" if on_gpu else "f32"), plain, {"8-bit units": native},
    )  # fmt: skip


def cases(on_gpu: bool) -> Iterator[Case]:
    large, bar = (4096, "0.9x") if on_gpu else (1024, "0.95x")
    sizes = {512: "4.9 us", 1024: "9 us", 4096: "1.11x"} if on_gpu else dict.fromkeys((512, 1024, 2048), bar)
    for layout in ("rc", "rr"):
        yield from (multi_abd(size, layout, own) for size, own in sizes.items())
        yield batched(8, large // 2, layout, bar)
        yield batched(256, 64, layout, "ahead" if on_gpu else bar)
    yield grouped(8, large // 2, bar)
    yield grouped(48, 128, "ahead" if on_gpu else bar)
    yield from (scaled(large, dtype, on_gpu, "0.85x" if on_gpu else bar) for dtype in (FP8, np.int8))


def random_operands(case: Case, usual: Any) -> list[np.ndarray]:
    random, made = np.random.default_rng(0), []
    for shape, turned, dtype in case.operands:
        values = random.standard_normal(shape, np.float32) * {np.int8: 20, np.float32: 0.1}.get(dtype, 1)
        stored = np.ascontiguousarray(values.swapaxes(-1, -2) if turned else values).astype(dtype or usual)
        made.append(stored.swapaxes(-1, -2) if turned else stored)
    return made


def placed(array: np.ndarray, torch: Any, device: Device) -> Any:
    """A copy on the device, in the same layout."""
    if torch is None:
        return array.copy("K")
    tensor = torch.from_numpy(array.view(np.uint8) if array.dtype == FP8 else array).to(device.name)
    return tensor.view(torch.float8_e4m3fn) if array.dtype == FP8 else tensor


def relative_error(found: Any, hosts: list[np.ndarray], case: Case) -> float:
    """max|error| / max|reference|, against the plain expression in NumPy's f32 for a GPU and its float64 for a CPU."""
    found = found if isinstance(found, list) else [found]
    on_host = isinstance(found[0], np.ndarray)
    expected = case.plain(*(x.astype("d" if on_host else "f") for x in hosts))
    pairs = zip(found, expected if isinstance(expected, list) else [expected], strict=True)
    return float(np.max([abs((y if on_host else y.cpu().numpy()) - z).max() / abs(z).max() for y, z in pairs]))


def replayed(torch: Any, function: Callable[..., Any], sets: list[list[Any]]) -> Callable[[], Any]:
    """On a GPU a peer's calls are replayed as a graph, as ours are."""
    if torch is None:
        return lambda: [function(*operands) for operands in sets]
    function(*sets[0])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        results = [function(*operands) for operands in sets]
    return lambda: (graph.replay(), results)


def measure(case: Case, device: Device, compiles: bool) -> str:
    torch = None if device.is_host else importlib.import_module("torch")
    hosts = random_operands(case, np.float32 if device.is_host else np.float16)
    copies = max(copies_for(device, sum(host.nbytes for host in hosts)), 4 * (not device.is_host))
    sets = [[placed(host, torch, device) for host in hosts] for _ in range(copies)]
    ours = BoundCall.chain([case.ours(*operands) for operands in sets])
    if not (error := relative_error(ours(), hosts, case)) < (1e-5 if device.is_host else 1e-3):
        raise SystemExit(f"{case.name}: the error is {error:.1e}")
    functions, peers, notes = {"PyTorch" if torch else "NumPy": case.plain}, {}, ""
    if torch:
        functions |= {name: partial(other, torch) for name, other in case.others.items()}
        if compiles and case.name.startswith("multi"):
            functions["torch.compile"] = torch.compile(case.plain, dynamic=False)
    for name, function in functions.items():
        try:
            peers[name] = replayed(torch, function, sets)
        except RuntimeError as failure:
            notes += f"; {name} failed: {failure!r:.80}"
    seconds, *others = (1e6 * each / copies for each in interleaved_seconds(device, [ours, *peers.values()]))
    best, name = min(zip(others, peers))
    return f"{case.name:30}{seconds:10.1f}{best:10.1f}{best / seconds:7.2f}x{error:9.1e}  {case.bar:8}{name}{notes}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--filter", default="", help="a regular expression for the rows' names")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    options = parser.parse_args()
    device = open_device(options.device)
    print(f"{device.description}\n{'':30}{'us':>10}{'peer us':>10}{'speed':>8}{'error':>9}  {'bar':8}best peer")
    for case in cases(not device.is_host):
        if re.search(options.filter, case.name):
            print(measure(case, device, not options.no_compile), flush=True)


if __name__ == "__main__":
    main()
