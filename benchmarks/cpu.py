"""Every bar for a CPU: whole models, single ops, each format against Q4_0, M from 1 to 64, and the overheads.

    python benchmarks/cpu.py --models DIR --llama-cpp DIR [--filter REGEX] [--json FILE] [--large]

Outputs are checked, and the peers take turns with Treadle. The models' folder holds smollm2-135m-q4_0.gguf and
smollm2-360m-{q4_0,q4_k_m,q8_0}.gguf, and may hold onnxruntime-genai's int4 folders, such as smollm2-135m-genai.
Larger models, of random weights, are written there when first needed. Build llama.cpp natively: a generic build
is several times slower. If OpenBLAS does not know the processor, name its best kernel in OPENBLAS_CORETYPE.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path

import overheads
import random_gguf
from genai import Genai
from table import SMOOTH, Bar, Line, OpCall, Table, decode_bar, fixed, options_parser, select, share_of, times_peer

from treadle.bench.calls import CallBench
from treadle.bench.limits import READ, describe_limits, measure_limits
from treadle.bench.llama_cpp import LlamaCpp
from treadle.bench.models import ModelBench, Peer, Task
from treadle.bench.report import Row
from treadle.errors import InputError
from treadle.models import Model, load_model
from treadle.motifs.formats import FORMATS
from treadle.runtime import open_device

MODELS = [
    ("smollm2-135m", "Q4_0"),
    *(("smollm2-360m", recipe) for recipe in ("Q4_0", "Q4_K_M", "Q8_0")),
    *(("llama-1b", recipe) for recipe in ("Q4_K_M", "Q8_0")),
]
PREFILL, DECODE, BATCH, DEEP = Task(512), Task(1, 64), Task(128, 32, 8), Task(2048, 32)


@lru_cache(maxsize=1)
def _loaded(path: Path, device: str) -> Model:
    return load_model(path, device, cache="f16")


class Rows:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, open_device(options.device)

    def file(self, name: str, recipe: str) -> Path:
        if (folder := self.options.models) is None:
            raise InputError("this row needs --models DIR")
        if name in random_gguf.MODELS:
            return random_gguf.ensure(name, recipe, folder)
        return Path(folder / f"{name}-{recipe.lower()}.gguf")

    def model(self, name: str, recipe: str, task: Task) -> Row:
        path, peers = self.file(name, recipe), dict[str, Peer]()
        model = _loaded(path, self.device.name)
        if self.options.llama_cpp:
            peers["llama.cpp"] = LlamaCpp(self.options.llama_cpp, path, self.device)
        if recipe == "Q4_0" and (folder := path.with_name(f"{name}-genai")).is_dir() and find_spec("onnxruntime_genai"):
            peers["genai"] = Genai(folder, self.device.target.processors)
        limits: list[dict[str, float]] = []
        bench, rounds = ModelBench(model, task, peers), self.options.rounds
        if task.generate:
            return bench.against_read(bench.measure(rounds), rounds)
        row = bench.measure(rounds, lambda: limits.append(measure_limits(self.device)))
        return row.against({kind: max(each[kind] for each in limits) for kind in limits[0]})

    def measured(self, bench: CallBench) -> Row:
        return bench.measure(self.options.rounds + 2).against(measure_limits(self.device, bench.cost.kinds))

    def op(self, work: OpCall) -> Row:
        return self.measured(CallBench(work.call(), self.device, work.with_peers))

    def beside(self, work: OpCall, other: OpCall, name: str, share: float, bandwidth: bool) -> Row:
        """Two of our own calls in turns. The bar is a share of the other's bytes or operations per second."""
        ours, theirs = (CallBench(each.call(), self.device, with_peers=False) for each in (work, other))
        ours.peers[name] = theirs.ours
        row = self.measured(ours)
        row.bar = row.peers[name] * ours.cost.times(theirs.cost, bandwidth) / share
        assert row.value is not None
        row.notes.append(f"{row.bar * share / row.value:.0%} of its {'bandwidth' if bandwidth else 'rate'}")
        return row

    def model_lines(self) -> Iterator[Line]:
        for name, recipe in MODELS:
            prefill = times_peer(2 if recipe == "Q4_0" else 2.5)
            bars = {PREFILL: prefill, DECODE: decode_bar, BATCH: times_peer(2), DEEP: times_peer(1.5)}
            for task, bar in bars.items():
                yield Line(f"{name} {recipe} {task}", partial(self.model, name, recipe, task), bar)
        for task, peer in {PREFILL: 113, DECODE: 10.3}.items() if self.options.large else ():
            work, recorded = (
                partial(self.model, "llama-8b", "Q4_K_M", task),
                {"llama.cpp, recorded on a 16-core Xeon": peer},
            )
            yield Line(f"llama-8b Q4_K_M {task}", work, times_peer(2), recorded=recorded)

    def op_lines(self) -> Iterator[Line]:
        first = {1: share_of(READ, 0.7), 512: times_peer(1.5, "onnxruntime")}
        rows: list[tuple[OpCall, Bar]] = [
            *((_matmul(m, format, 14336), bar) for format in ("q4_0", "q4_k") for m, bar in first.items()),
            *((_matmul(m, "q4_0"), times_peer(2, "onnxruntime")) for m in (8, 512)),
            (_matmul(2048, "f32", 2048, 2048), times_peer(0.95, "numpy")),
        ]
        yield from (Line(f"op {work}", partial(self.op, work), bar) for work, bar in rows)
        for format in (name for name, format in FORMATS.items() if format.block > 1 and name != "q4_0"):
            for phase, m in {"decode": 1, "prefill": 512}.items():
                compared = partial(self.beside, _matmul(m, format), _matmul(m, "q4_0"), "q4_0", 0.7, m == 1)
                yield Line(f"format {format} {phase}", compared)
        yield Line(f"sweep {_matmul(1, 'q4_0')}", partial(self.op, _matmul(1, "q4_0")))
        for m in range(2, 65):
            compared = partial(self.beside, _matmul(m, "q4_0"), _matmul(m - 1, "q4_0"), f"m{m - 1}", SMOOTH, False)
            yield Line(f"sweep {_matmul(m, 'q4_0')}", compared)

    def overhead_lines(self) -> Iterator[Line]:
        small = partial(self.file, "smollm2-135m", "Q4_0")
        yield Line("overhead import", overheads.import_time, fixed(0.3))
        yield Line("overhead warm call", lambda: overheads.CallOverhead(self.device).measure(), fixed(10))
        yield Line("overhead compile, median", overheads.compile_time, fixed(0.3))
        yield Line("overhead CK sweep for gfx942, empty cache", overheads.sweep_build, fixed(20))
        yield Line("overhead first token, warm cache", lambda: overheads.first_token(small(), cold=False), fixed(1))
        yield Line("overhead first token, empty cache", lambda: overheads.first_token(small(), cold=True), fixed(10))
        for name, recipe in ("smollm2-360m", "Q4_0"), ("llama-1b", "Q8_0"):
            peak = partial(lambda *model: overheads.peak_memory(self.file(*model)), name, recipe)
            yield Line(f"overhead peak memory, {name} {recipe}", peak)


def _matmul(m: int, weight: str, n: int = 4096, k: int = 4096) -> OpCall:
    return OpCall("matmul", {"n": n, "k": k, "m": m}, weight)


def main() -> int:
    parser = options_parser(__doc__)
    parser.add_argument("--device", default="cpu", help="such as cpu:x86-avx2")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N", help="turns of each model")
    parser.add_argument("--large", action="store_true", help="add llama-8b, for a machine of 16 cores or so")
    rows = Rows(options := parser.parse_args())
    lines = select([*rows.model_lines(), *rows.op_lines(), *rows.overhead_lines()], options)
    limits = measure_limits(rows.device)
    print(f"{rows.device.description}\nlimits: {describe_limits(limits)}; each row measures its own again")
    table = Table(rows.device.description, limits, options.json)
    return table.run(lines)


if __name__ == "__main__":
    raise SystemExit(main())
