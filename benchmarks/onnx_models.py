"""ONNX models on the CPU, in turns with onnxruntime and onnxruntime-genai. Outputs are checked first.

    python benchmarks/onnx_models.py --models DIR [--filter REGEX] [--json FILE]

DIR holds smollm2-135m-genai, from
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o FOLDER
The encoder is downloaded. Decode's bar is 85% of the read bandwidth, measured between its steps, and ahead of the peer.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from genai import Genai
from huggingface_hub import hf_hub_download
from table import Line, Table, decode_bar, fixed, options_parser, select, times_peer

import treadle
from treadle.bench.models import ModelBench, Task
from treadle.bench.report import TOKENS_PER_SECOND, Cost, Row
from treadle.errors import InputError, TreadleError
from treadle.onnx import Session
from treadle.runtime import open_device
from treadle.runtime.timing import SPIN_SECONDS

TASKS = {
    Task(512): times_peer(2),
    Task(1, 64): decode_bar,
    Task(128, 32, 8): times_peer(2),
    Task(2048, 32): times_peer(1.5),
}
TEXT = (
    "A loom holds a set of threads under tension, so that another thread can be passed over and under them. The "
    "weaver presses a treadle with one foot to lift some of the threads, throws the shuttle through the gap, and beats "
    "the new row into place. Which threads are lifted, and in what order, decides the pattern of the cloth. In 1804, "
    "Jacquard built a machine that read this order from punched cards, and so one loom could weave any picture."
)


def _onnxruntime(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = open_device("cpu").target.processors
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _in_turns(runs: Mapping[str, Callable[[], object]], calls: int, rounds: int) -> dict[str, float]:
    """The median seconds of each. A pause between turns lets the other's workers stop spinning."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(SPIN_SECONDS)
            for _ in range(calls):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) for name, own in times.items()}


def encoder(batch: int, tokens: int, rounds: int) -> Row:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(0, 30000, (batch, tokens))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    feeds["attention_mask"][-1, -3:] = 0
    ours, theirs = (partial(session.run, None, feeds) for session in (Session(path, "cpu"), _onnxruntime(path)))
    if not (difference := np.abs(ours()[0] - theirs()[0]).max()) <= 1e-4:
        raise TreadleError(f"the output differs from onnxruntime's by {difference:.1e}")
    seconds = _in_turns({"ours": ours, "theirs": theirs}, max(1024 // ids.size, 1), rounds + 2)
    peers, notes = {"onnxruntime": ids.size / seconds["theirs"]}, [f"largest difference {difference:.1e}"]
    return Row("", ids.size / seconds["ours"], TOKENS_PER_SECOND, peers, notes=notes)


def _folder(options: argparse.Namespace) -> Path:
    if options.models is None:
        raise InputError("this row needs --models DIR")
    return Path(options.models / "smollm2-135m-genai")


_loaded = cache(partial(treadle.load_model, device="cpu"))


def logit_error(options: argparse.Namespace) -> Row:
    """Our relative error against onnxruntime at accuracy level 0, over onnxruntime's own at level 4."""
    model, path = _loaded(_folder(options)), str(_folder(options) / "model.onnx")
    ids, session, exact = np.array([model.tokenizer.encode(TEXT)]), Session(path, "cpu"), onnx.load(path)
    empty = np.zeros((1, model.config.kv_heads, 0, model.config.head_dim), np.float32)
    feeds = {port.name: empty for port in session.get_inputs()} | {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
    }
    for attribute in (each for node in exact.graph.node for each in node.attribute if each.name == "accuracy_level"):
        attribute.i = 0
    truth, rounded = (_onnxruntime(each).run(["logits"], feeds)[0] for each in (exact.SerializeToString(), path))
    results = rounded, session.run(["logits"], feeds)[0], model.logits(ids[0])
    theirs, *ours = (float(np.linalg.norm(each - truth) / np.linalg.norm(truth)) for each in results)
    notes = [f"onnxruntime {theirs:.4f}, Session {ours[0]:.4f}, load_model {ours[1]:.4f}"]
    return Row("", max(ours) / theirs, "times", notes=notes)


def generation(options: argparse.Namespace, task: Task) -> Row:
    model = _loaded(_folder(options))
    peer = Genai(_folder(options), model.device.target.processors)
    bench, config = ModelBench(model, task, {"genai": peer}), model.config
    row = bench.measure(options.rounds)
    if not task.generate:
        return row
    # A step reads every weight, since the embedding is tied to the head, and an f16 cache.
    cached = 4 * config.layers * config.kv_heads * config.head_dim * task.batch * (task.prompt + task.generate / 2)
    row.cost = Cost(sum(weight.nbytes for weight in model.steps.program.store.weights) + cached, 0, "")
    return bench.against_read(row, options.rounds)


def main() -> int:
    parser = options_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N", help="turns of each model")
    options = parser.parse_args()
    lines = [
        Line("smollm2-135m int4 logit error", partial(logit_error, options), fixed(1.5)),
        *(Line(f"smollm2-135m int4 {t}", partial(generation, options, t), bar) for t, bar in TASKS.items()),
        *(
            Line(f"minilm {b} x {t}", partial(encoder, b, t, options.rounds), times_peer(1))
            for b, t in ((1, 16), (32, 128))
        ),
    ]
    chosen, table = select(lines, options), Table(open_device("cpu").description, {}, options.json)
    return table.run(chosen)


if __name__ == "__main__":
    raise SystemExit(main())
