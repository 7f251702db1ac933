"""`treadle bench`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from treadle.cli import options, plots
from treadle.errors import InputError

#: Each is an op, its sizes, and the format of its weights or cache.
_DEFAULT_SET = [
    ("matmul", {"m": 1}, "q4_0"),
    ("matmul", {"m": 8}, "q4_0"),
    ("matmul", {"m": 256}, "q4_0"),
    ("rms_norm", {"m": 512}, None),
    ("attention", {"s": 4096}, "f16"),
]


def bench(
    op: Annotated[str | None, Argument(metavar="OP", help="An op of the manifest. Default: a short set.")] = None,
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    size: options.Sizes = None,
    weight: options.WeightFormat = None,
    dtype: options.DataType = None,
    variant: options.Variant = "plain",
    family: options.Family = None,
    precision: options.Precision = None,
    manifest: options.ManifestFile = None,
    model: options.ModelName = None,
    quantize: options.Quantize = None,
    prompt: Annotated[int | None, Option(metavar="N", min=0, help="Tokens of prefill. Default: 512.")] = None,
    generate: Annotated[int | None, Option(metavar="N", min=0, help="Tokens of decode. Default: 128.")] = None,
    depth: Annotated[int | None, Option(metavar="N", min=0, help="Tokens in the cache before decode.")] = None,
    batch: Annotated[int | None, Option(metavar="N", min=1, help="Sequences that decode together.")] = None,
    llama_cpp: Annotated[Path | None, Option(metavar="DIR", help="A folder with llama-bench, as the peer.")] = None,
    device: Annotated[str | None, Option(metavar="D", help="Default: the first GPU, or else the CPU.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    plot: plots.Plot = None,
    profile: Annotated[bool, Option("--profile", help="Time each launch of the op, or of the model's steps.")] = False,
) -> None:
    """Check an op or a model, then print its speed, its share of this machine's limit, and each peer's speed."""
    of_op = {"m": m, "n": n, "k": k, "size": size or None, "weight": weight, "dtype": dtype, "route": family}
    of_op |= {"manifest": manifest, "variant": None if variant == "plain" else variant}  # type: ignore[dict-item]
    of_model = {"quantize": quantize, "prompt": prompt, "generate": generate, "depth": depth, "batch": batch}
    if op and model:
        raise InputError("give an OP or --model, not both")
    options.only_with("an OP", op, **of_op)
    options.only_with("an OP or --model", op or model, precision=precision, profile=profile or None)
    options.only_with("--model", model, **of_model, llama_cpp=llama_cpp)
    if prompt == generate == 0:
        raise InputError("--prompt and --generate are both 0, so there is nothing to time")
    if generate == 0 and (depth or batch):
        raise InputError("--depth and --batch apply to decode, and --generate is 0")
    if llama_cpp and quantize:
        raise InputError("llama.cpp would time the file's own format: leave out --quantize, or quantise the file")
    if profile and (plot or llama_cpp):
        raise InputError("--profile times no peer and draws no chart: leave out --llama-cpp and --plot")
    plots.check_plot(plot)

    from treadle.bench import profiles, report
    from treadle.bench.calls import CallBench
    from treadle.bench.limits import describe_limits, is_simulated, measure_limits
    from treadle.bench.llama_cpp import LlamaCpp
    from treadle.bench.models import ModelBench, Task
    from treadle.loading import load_model
    from treadle.manifest.questions import describe_call
    from treadle.runtime import best_device, open_device

    chosen = open_device(device) if device else best_device()
    if model:
        peers = {"llama.cpp": LlamaCpp(llama_cpp, Path(model), chosen)} if llama_cpp else {}
        loaded = load_model(model, chosen.name, quantize, cache="f16", precision=precision or "default")
        prefill = Task(512 if prompt is None else prompt)
        decode = Task(depth or 1, 128 if generate is None else generate, batch or 1)
        tasks = [prefill] * (prompt != 0) + [decode] * (generate != 0)
        benches: Iterable[ModelBench | CallBench] = [ModelBench(loaded, task, peers) for task in tasks]
    elif op:
        call = describe_call(
            op, options.dimensions(size, m=m, n=n, k=k), weight, dtype, variant, family, precision, manifest
        )
        benches = [CallBench(call, chosen, with_peers=not profile)]
    elif is_simulated(chosen):
        raise InputError("the default set is too large for the simulator: name an OP, with small sizes")
    else:
        benches = (CallBench(describe_call(*each), chosen) for each in _DEFAULT_SET)
    if profile:
        made = [bench.profile() for bench in benches]
        print(profiles.as_json(made) if as_json else "\n\n".join(map(str, made)))
        return
    limits, rows = measure_limits(chosen), []
    if not as_json:
        print(f"{chosen.description}\nlimits: {describe_limits(limits)}\n{report.HEADING.replace('bar', '   ')}")
    for bench in benches:
        rows.append(bench.measure().against(limits))
        if not as_json:
            print(rows[-1], flush=True)
    if as_json:
        print(report.as_json(chosen.description, limits, rows))
    if plot:
        report.plot(chosen.description, rows, plot)
