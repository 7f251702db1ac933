"""Every op through Python, on tiny and large shapes that nothing was tuned to, beside the best installed peer.

A figure is the wall-clock time of one plain call, on data that may stay in cache. On a CPU the activations are f32
NumPy arrays; on a GPU they are f16 PyTorch tensors, and the peer is eager PyTorch. Rows are sorted by their gap.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from table import Line, OpCall, failure, options_parser, select

from treadle.bench.checking import check_call
from treadle.bench.peers import peers_of
from treadle.bench.report import MICROSECONDS, Row, as_json, figure_text
from treadle.errors import TreadleError
from treadle.graph.copies import Snapshot
from treadle.manifest import read_manifest
from treadle.runtime import Array, Device, best_device, open_device
from treadle.runtime.timing import interleaved_seconds
from treadle.suite.inputs import random_inputs
from treadle.suite.reference import flatten
from treadle.targets import usable_cores

#: A row is behind if it takes this many times as long as the best peer.
_BEHIND = 1.1
#: Weights, or a cache, in the activations' own type.
_FLOATS = "floats"


def _shapes(on_gpu: bool) -> dict[str, tuple[list[str | None], str, list[dict[str, int]]]]:
    """For each op: its formats, its variant, and its sizes from tiny to large. A GPU's large ones are larger."""
    m, n, k = (1500, 5000, 2944) if on_gpu else (150, 1500, 1184)
    rows, side = 6000 if on_gpu else 1100, 700 if on_gpu else 190
    products = [{"m": 3, "n": 40, "k": 96}, {"m": m, "n": n, "k": k}]
    decode = [{"m": tokens, "n": n, "k": k} for tokens in (1, 11)]
    maps = [{"m": 3, "k": 100}, {"m": rows, "k": 3000}]
    heads = [{"m": 2, "heads": 3, "d": 48}, {"m": rows, "heads": 20, "d": 96}]
    experts = [
        {"experts": 5, "chosen": 2, **products[0]},
        {"experts": 12, "chosen": 3, "m": m, "n": n // 5, "k": k},
    ]
    stacks = [{"g": 3, "m": 5, "n": 24, "k": 40}, {"g": 6, "m": side, "n": side + 50, "k": 2 * side + 4}]
    qkv = [{"m": 3, "k": 96, "heads": 4, "kv_heads": 2, "d": 16}, {"m": m, "k": k, "heads": 12, "kv_heads": 3, "d": 96}]
    keys = {"kv_heads": 3, "group": 5, "d": 96}
    attention = [
        {"m": 1, "s": 19, "kv_heads": 1, "group": 3, "d": 48},
        {"m": 1, "s": 3 * rows, **keys},
        {"m": 2 * m, "s": 2 * m, **keys},
    ]
    logits = [{"m": 2, "n": 300}, {"m": 1, "n": 100_003}, {"m": m // 5, "n": 50_257}]
    pairs = {"a_count": 2, "b_count": 2, "d_count": 2}
    return {
        "matmul": (["q4_0", _FLOATS, "array"], "plain", products + decode),
        "matmul_residual": ([_FLOATS], "plain", products),
        "matmul_selected": ([_FLOATS], "plain", [each | {"s": 3 * each["m"]} for each in products]),
        "gated_matmul": (["q8_0"], "plain", products),
        "norm_gated_matmul": ([_FLOATS], "plain", products),
        "norm_qkv": ([_FLOATS], "plain", [each | {"s": each["m"] + 50} for each in qkv]),
        "matmul_id": ([_FLOATS], "plain", experts),
        "gated_matmul_id": (["q4_0"], "plain", experts),
        "gemm_multi_abd": (["array"], "plain", [each | pairs for each in products]),
        "gemm_batched": (["array"], "plain", stacks),
        "gemm_grouped": (["array"], "plain", stacks),
        "gemm_contraction": (["array"], "plain", stacks),
        "gemm_scaled": ([None], "plain", products),
        "attention": ([_FLOATS], "causal", attention),
        "rms_norm": ([None], "gain", maps),
        "add_rms_norm": ([None], "gain", maps),
        "rope": ([None], "plain", heads),
        "get_rows": (["array"], "plain", [products[0], {"m": rows, "n": n, "k": k}]),
        "set_rows": ([_FLOATS], "plain", [{"m": 3, "s": 9, "k": 100}, {"m": m, "s": 2 * m, "k": 3000}]),
        "rope_set_rows": ([_FLOATS], "plain", [heads[0] | {"s": 9}, heads[1] | {"m": m, "s": 2 * m}]),
        "unary": ([None], "plain", maps),
        "pair": ([None], "plain", maps),
        "pointwise": ([None], "plain", maps),
        "argmax": ([None], "plain", logits),
        "sample": ([None], "plain", logits[::2]),
        "top_k": ([None], "plain", [{"m": 2, "n": 20}, {"m": rows, "n": 160}]),
    }


def lines(on_gpu: bool) -> list[Line]:
    found = []
    for op, (formats, variant, sizes) in _shapes(on_gpu).items():
        dtype = "f16" if on_gpu and "f16" in read_manifest().entry(op).dtypes else "f32"
        works = (OpCall(op, own, dtype if f == _FLOATS else f, dtype, variant) for f in formats for own in sizes)
        found += [Line(str(work), work) for work in works]
    return found


def _placing(device: Device) -> Callable[[np.ndarray], Any]:
    if device.is_host:
        return np.copy
    if find_spec("torch") and device.dlpack[0] == 2 and (torch := import_module("torch")).cuda.is_available():
        return partial(torch.tensor, device=device.name)
    return partial(Array.of, device=device)


def prepare(work: OpCall, device: Device) -> Callable[[], Row]:
    """Compiles, runs and checks the call, and returns what times it."""
    call, place = work.call(), _placing(device)
    inputs = random_inputs(call, 0)
    placed = {name: place(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
    ours = partial(call.entry.op, **call.keywords(lambda name, _: placed[name]))
    new = [y for y in flatten(ours()) if not any(y is x for x in placed.values())]

    def fetched(array: Any) -> Array:
        return Array.of(Snapshot(array).dense(), "cpu")

    changed = {name: fetched(placed[name]) for name, argument in call.arguments.items() if argument.kind == "cache"}
    check_call(call, inputs, changed, list(map(fetched, new)))
    peers, notes = {}, []
    for name, make in peers_of(call, inputs, device, eager=True):
        try:
            peers[name] = make().run
        except Exception as error:  # Each library has its own errors for a shape that it lacks.
            notes.append(f"{name} failed: {error!r:.80}")

    def measure() -> Row:
        times = interleaved_seconds(device, [ours, *peers.values()], 2 if device.is_host else 7, by_wall=True)
        own, *others = (1e6 * seconds for seconds in times)
        return Row("", own, MICROSECONDS, dict(zip(peers, others)), notes=notes)

    return measure


def _attempt(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except Exception as error:
        return failure(error)


def _run_share(share: Sequence[OpCall], device: str, barrier: Any, turn: Any) -> list[Row]:
    """All processes prepare at once. Then they time one at a time, and none frees its memory until all have."""
    ready = [_attempt(lambda: prepare(work, open_device(device))) for work in share]
    barrier.wait()
    with turn:
        rows = [each if isinstance(each, Row) else _attempt(each) for each in ready]
    barrier.wait()
    return rows


def measure_all(chosen: Sequence[Line], device: Device) -> list[Row]:
    if not device.is_host:
        os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # Each process computes references.
    count, context = min(usable_cores(), len(chosen), 15), multiprocessing.get_context("spawn")
    shares = [chosen[first::count] for first in range(count)]
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        run = partial(_run_share, device=device.name, barrier=manager.Barrier(count), turn=manager.Lock())
        measured = list(pool.map(run, [[line.work for line in share] for share in shares]))
    for share, rows in zip(shares, measured):
        for line, row in zip(share, rows):
            row.name = line.name
    return [row for rows in measured for row in rows]


def gap(row: Row) -> float:
    """Our time over the best peer's. A row that failed sorts first, and one with no peer last."""
    return np.inf if row.value is None else row.value / min(row.peers.values(), default=np.inf)


def report(rows: Sequence[Row]) -> str:
    text = [f"{'':<72}{'us':>9}{'gap':>8}  peers, in us (the gap is our time over the best one's)"]
    for row in sorted(rows, key=gap, reverse=True):
        if row.value is None:
            text.append(str(row))
            continue
        peers = [f"{name} {figure_text(row.peers[name])}" for name in sorted(row.peers, key=row.peers.__getitem__)]
        ratio = f"{gap(row):.2f}x" if peers else ""
        text.append(f"{row.name:<72}{figure_text(row.value):>9}{ratio:>8}  {', '.join(peers + row.notes)}")
    failed = sum(row.value is None for row in rows)
    behind = sum(gap(row) > _BEHIND for row in rows) - failed
    return "\n".join([*text, f"{len(rows)} rows: {behind} behind by more than {_BEHIND - 1:.0%}, {failed} failed"])


def main() -> int:
    parser = options_parser(__doc__)
    parser.add_argument("--device", help="cpu or cuda; the default is the first GPU, or else the CPU")
    options = parser.parse_args()
    if options.llama_cpp or options.models:
        parser.error("this table has no models")
    try:
        device = open_device(options.device) if options.device else best_device()
    except TreadleError as error:
        parser.error(str(error))
    rows = measure_all(select(lines(device.target.is_gpu), options), device)
    print(f"{device.description}\n{report(rows)}")
    if options.json:
        options.json.write_text(as_json(device.description, {}, rows))
    return int(any(row.value is None for row in rows))


if __name__ == "__main__":
    sys.exit(main())
