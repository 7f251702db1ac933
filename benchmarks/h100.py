"""Every bar for an NVIDIA H100: whole models, single ops, and shapes and formats that were not tuned.

    python benchmarks/h100.py [--filter REGEX] [--json FILE] [--llama-cpp DIR] [--sweep]

Each row's output is checked before it is timed. Single ops are set beside PyTorch in the same run. Models are files
of random weights, and llama.cpp's figures are those recorded on an H100 80GB HBM3 unless its folder is given.
"""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import random_gguf
from table import SMOOTH, Bar, Line, OpCall, Table, fixed, options_parser, rate_of_other, select, times_peer
from workers import LIMITS, ModelTask, Setting, Worker

from treadle.bench.limits import describe_limits
from treadle.bench.models import Task
from treadle.bench.report import Row
from treadle.runtime import open_device
from treadle.targets import usable_cores

DECODE, PREFILL = Task(1, 128), Task(512)
#: For each model and task: llama.cpp's tokens per second, and the bar.
MODELS = {
    ("llama-8b", "Q4_K_M"): {
        DECODE: (267, 535),
        Task(16384, 128): (209, 370),
        Task(128, 64, 8): (1964, 3500),
        Task(128, 64, 16): (3248, 6500),
        Task(128, 64, 64): (4524, 12000),
        PREFILL: (10360, 26000),
        Task(4096): (10588, 29000),
    },
    ("llama-8b", "Q4_0"): {DECODE: (309, 550)},
    ("llama-8b", "Q8_0"): {DECODE: (231, 340)},
    ("llama-8b", "F16"): {DECODE: (171, 195), PREFILL: (24074, 36000)},
    ("qwen3-4b", "Q4_K_M"): {DECODE: (323, 700), PREFILL: (15025, 38000)},
    ("llama-1b", "Q4_K_M"): {DECODE: (903, 2000), PREFILL: (44054, 100000)},
    ("llama-1b", "F16"): {DECODE: (736, 1050)},
    ("qwen3-0.6b", "Q4_K_M"): {DECODE: (785, 1800), PREFILL: (43836, 90000)},
    ("qwen3-30b-a3b", "Q4_K_M"): {DECODE: (297, 600), PREFILL: (11256, 23000)},
}
#: Each is N, K and a format, then the same of its tuned neighbour. Q4_K cannot hold a width of 896 or 2880.
UNTUNED = [
    ((4864, 896, "q4_0"), (4096, 1024, "q4_0")),
    ((5760, 2880, "q4_0"), (4096, 4096, "q4_0")),
    ((13824, 5120, "q4_k"), (14336, 4096, "q4_k")),
    *(((14336, 4096, format), (14336, 4096, "q4_k")) for format in ("q5_k", "iq4_xs", "mxfp4")),
]
#: The memory to allow for a process, for an op's row with its peers, and for a model's caches and scratch.
_PROCESS_BYTES, _OP_BYTES, _MODEL_BYTES = 1e9, 0.5e9, 2e9


def model_lines() -> Iterator[Line]:
    for (model, recipe), tasks in MODELS.items():
        for task, (peer, bar) in tasks.items():
            work = ModelTask(model, recipe, task)
            yield Line(f"{model} {recipe} {task}", work, fixed(bar), recorded={"llama.cpp, recorded": peer})


def _matmul(m: int, n: int, k: int, weight: str, with_peers: bool = True) -> OpCall:
    return OpCall("matmul", {"n": n, "k": k, "m": m}, weight, "f16", with_peers=with_peers)


def _attention(tokens: int, keys: int) -> OpCall:
    return OpCall("attention", {"m": tokens, "s": keys, "kv_heads": 8, "group": 4, "d": 128}, "f16", "f16", "causal")


def op_lines() -> Iterator[Line]:
    four_bit = {1: fixed(12), 16: fixed(16), 64: fixed(24), 512: times_peer(1 / 1.3, "torch f16")}
    rows: list[tuple[OpCall, Bar]] = [
        *((_matmul(m, 14336, 4096, format), bar) for format in ("q4_0", "q4_k") for m, bar in four_bit.items()),
        *((_matmul(m, 4096, 4096, "f16"), fixed(bar)) for m, bar in {1: 12.5, 16: 13, 64: 14.5}.items()),
        *((_matmul(size, size, size, "f16"), times_peer(0.95)) for size in (2048, 4096)),
        *(
            (OpCall("rms_norm", {"m": m, "k": 4096}, None, "f16", "gain"), fixed(bar))
            for m, bar in ((512, 4.1), (16384, 95))
        ),
        (OpCall("channel_add", {"m": 64, "c": 256, "h": 56, "w": 56}, None, "f16"), fixed(75)),
        *((_attention(1, keys), fixed(bar)) for keys, bar in {512: 4.3, 4096: 9, 32768: 48}.items()),
        *((_attention(tokens, tokens), times_peer(0.9, "torch cudnn")) for tokens in (4096, 16384)),
    ]
    yield from (Line(f"op {work}", work, bar) for work, bar in rows)
    yield Line("overhead of a call above its launch", "overhead", fixed(10))
    named = {f"op {work}" for work, _ in rows}
    for shape, neighbour in UNTUNED:
        for m in (1, 16, 512):
            work, tuned = _matmul(m, *shape, with_peers=False), _matmul(m, *neighbour, with_peers=False)
            if f"op {tuned}" not in named:
                yield Line(f"op {tuned}", tuned)
            yield Line(f"untuned {work}", work, rate_of_other(0.8, bandwidth=m <= 16), f"op {tuned}")


def sweep_lines() -> Iterator[Line]:
    works = [_matmul(m, 14336, 4096, "q4_k", with_peers=False) for m in (*range(1, 129), 256, 512, 1024, 2048, 4096)]
    yield Line(f"sweep {works[0]}", works[0])
    for before, work in pairwise(works):
        yield Line(f"sweep {work}", work, rate_of_other(SMOOTH, bandwidth=False), f"sweep {before}")


def _bytes_needed(lines: Sequence[Line]) -> float:
    if not isinstance(work := lines[0].work, ModelTask):  # A sweep's rows share their weights.
        return _PROCESS_BYTES + sum(_OP_BYTES / (10 if line.name.startswith("sweep") else 1) for line in lines)
    size = random_gguf.file_bytes(random_gguf.MODELS[work.model], work.recipe)
    return _PROCESS_BYTES + _MODEL_BYTES * max(len(lines) - 2, 1) + 1.1 * size


def waves(lines: Sequence[Line], processes: int, room: float) -> Iterator[list[list[Line]]]:
    """The lines of each process, for each set of processes that fits the machine at once. Models come first."""
    by_model: dict[tuple[str, str], list[Line]] = {}
    for line in lines:
        if isinstance(line.work, ModelTask):
            by_model.setdefault((line.work.model, line.work.recipe), []).append(line)
    ops = [line for line in lines if not isinstance(line.work, ModelTask)]
    size = max(-(-len(ops) // processes), 1)
    wave: list[list[Line]] = []
    for part in [*by_model.values(), *(ops[start : start + size] for start in range(0, len(ops), size))]:
        if wave and (len(wave) == processes or sum(map(_bytes_needed, [*wave, part])) > room):
            yield wave
            wave = []
        wave.append(part)
    yield wave


def run(lines: Sequence[Line], setting: Setting, keep_models: bool, path: Path | None) -> int:
    device, start = open_device(setting.device), time.perf_counter()
    # llama.cpp needs room for its own copy of a model.
    room = min(device.memory_bytes * (0.55 if setting.llama_cpp else 0.75), shutil.disk_usage(setting.models).free)
    prober, table = Worker([LIMITS], setting), None
    for wave in waves(lines, max(usable_cores() - 1, 1), room):
        workers = [Worker([line.work for line in part], setting) for part in wave]
        for worker in workers:
            worker.wait()
        if table is None:
            limits = prober.measure_next()
            prober.stop()
            print(f"{device.description}\nlimits: {limits if isinstance(limits, Row) else describe_limits(limits)}")
            table = Table(device.description, {} if isinstance(limits, Row) else limits, path)
        print(f"({len(wave)} processes ready after {time.perf_counter() - start:.0f} s)", flush=True)
        for worker, part in zip(workers, wave):
            for line in part:
                table.add(line, worker.measure_next().against(table.limits))
        for worker in workers:
            worker.stop()
        for file in () if keep_models else setting.models.iterdir():
            file.unlink()
    assert table is not None
    return table.finish()


def main() -> int:
    parser = options_parser(__doc__)
    parser.add_argument("--sweep", action="store_true", help="add every M from 1 to 128, then powers of two")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--patience", type=float, default=300, metavar="S", help="give up on a silent process")
    options = parser.parse_args()
    lines = select([*model_lines(), *op_lines(), *(sweep_lines() if options.sweep else ())], options)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.models or Path(scratch)).mkdir(parents=True, exist_ok=True)
        setting = Setting(options.device, folder, options.llama_cpp, options.patience)
        return run(lines, setting, options.models is not None, options.json)


if __name__ == "__main__":
    raise SystemExit(main())
