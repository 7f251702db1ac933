import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from treadle import Array, load_model
from treadle.bench import formulas, limits, peers, profiles
from treadle.bench.checking import check_call
from treadle.bench.costs import cost_of_call, cost_of_step
from treadle.bench.llama_cpp import LlamaCpp
from treadle.bench.models import ModelBench, Task, check_tokens
from treadle.bench.probes import Read
from treadle.bench.report import Cost, Row
from treadle.errors import TreadleError
from treadle.manifest import read_manifest
from treadle.manifest.questions import describe_call
from treadle.runtime import open_device, timing, trace_schedule
from treadle.suite.inputs import random_inputs
from treadle.suite.judge import WrongResult
from treadle.suite.reference import flatten, from_function, interpret
from treadle.targets import Module, find_target

ATTENTION = {"m": 40, "s": 40, "kv_heads": 1, "group": 2, "d": 32}


def test_the_read_probe_reads_every_word_that_it_counts(kind_of_device):
    device = open_device(kind_of_device)
    probe = Read(device.target, 4, 0 if device.target.is_gpu else 512)
    words = np.random.default_rng(0).integers(0, 2**32, probe.per_step * 2 * 3 // 4, np.uint32)
    results = np.empty(2 * probe.threads, np.uint32)
    run = limits.launch(device, probe, device.upload(words), 2, 3)
    device.read(run().address, results)
    assert np.bitwise_xor.reduce(results) == np.bitwise_xor.reduce(words)


@pytest.mark.parametrize(
    ("target", "probe", "options", "instruction", "count"),
    [
        ("x86-avx512", limits.Multiply, (False,), "vfmadd", 128),
        ("x86-avx512", limits.Multiply, (True,), "vpdpbusd", 128),
        ("x86-avx2", limits.Multiply, (True,), "vpmaddubsw", 64),
        ("sm_90", limits.Multiply, (False,), "fma.rn.f32", 512),
        ("sm_90", limits.Multiply, (True,), "dp4a", 512),
        ("sm_80", limits.WaveMatrix, (), "mma.sync", 8),
        ("sm_90", limits.WarpgroupMatrix, (), "wgmma.mma_async", 4),
    ],
)
def test_the_compiler_drops_none_of_a_probes_arithmetic(target, probe, options, instruction, count):
    from treadle.manifest.listing import listing_of

    chip = find_target(target)
    text = listing_of(Module.of(trace_schedule(probe(chip, *options), chip), chip)).binary().decode()
    assert text.count(instruction) >= count


@pytest.mark.parametrize("op", read_manifest().entries)
def test_every_op_is_checked_and_counted(op):
    from treadle.bench.calls import CallBench

    entry = read_manifest().entry(op)
    call = describe_call(op, entry.shapes[0] | {"m": 25}).in_whole_blocks()
    bench = CallBench(call, open_device("cpu"))
    assert bench.cost.bytes > 0 and not [note for note in bench.notes if "failed" in note]


def test_costs_count_what_is_touched():
    def cost(*described, **options):
        call = describe_call(*described, **options)
        return cost_of_call(call, random_inputs(call, 0), find_target("sm_90"))

    matmul = cost("matmul", {"m": 3, "n": 16, "k": 64}, "q4_0")
    assert (matmul.bytes, matmul.operations, matmul.arithmetic) == (16 * 36 + 3 * 4 * 80, 2 * 3 * 16 * 64, "matrix")
    assert cost("attention", ATTENTION, "f16", variant="causal").operations == 4 * 2 * 32 * (40 * 41 // 2)
    assert cost("get_rows", {"m": 1, "n": 100, "k": 64}, "f32").bytes == 256 + 4 + 256


@pytest.mark.parametrize("token", [0, 20, 39])
def test_a_wrong_token_fails_a_sampled_check(token):
    call = describe_call("attention", ATTENTION, "f16", variant="causal")
    inputs = random_inputs(call, 0)
    result = call.entry.op(**call.keywords(lambda name, _: inputs[name]))
    check_call(call, inputs, {}, Array.of(result, "cpu"))
    result[token] *= 1.1
    with pytest.raises(WrongResult):
        check_call(call, inputs, {}, Array.of(result, "cpu"))


@pytest.mark.parametrize("op", read_manifest().entries)
def test_peers_compute_the_same_function(op):
    entry = read_manifest().entry(op)
    sizes = ATTENTION if op == "attention" else entry.shapes[0] | {"m": 3}
    weight = None if not entry.known_formats else "array" if op.startswith("gemm") else "f32"
    call = describe_call(op, sizes, weight, "f32", {"attention": "causal", "rms_norm": "gain"}.get(op, "plain"))
    inputs = random_inputs(call, 0)
    if "positions" in inputs:
        inputs["positions"] %= 50  # The peers take their angles in f32.
    found = {name: prepare() for name, prepare in peers.peers_of(call, inputs, open_device("cpu"), eager=True)}
    assert {"numpy f32", "torch f32"} <= set(found) and ("onnxruntime f32" in found) == (op in formulas.IN_ONNX)
    expected = expected_of(call, call.keywords(lambda name, _: inputs[name]))
    for name, peer in found.items():
        for theirs, exact in zip(flatten(peer.run()), expected, strict=True):
            theirs = theirs[0].transpose(0, 1) if (op, name) == ("attention", "torch f32") else theirs
            tolerance = 1e-4 * (1 + np.nanmax(abs(exact)) * (op == "gemm_scaled"))
            np.testing.assert_allclose(theirs, exact, atol=tolerance, err_msg=name)


def expected_of(call, keywords):
    op, reference = call.entry.op, call.entry.reference
    expected = from_function(reference, op, keywords) if reference else interpret(op, keywords)
    return [estimate.value for estimate, _ in expected.results] or [expected.changed["cache"].value]


def test_an_op_as_json_and_as_a_plot(cli, tmp_path):
    status, out, _ = cli(f"bench matmul --n 32 --k 64 --device cpu --json --plot {tmp_path}/chart.png")
    report = json.loads(out)
    (row,) = report["rows"]
    assert status == 0 and set(report["limits"]) == {"read", "f32", "int8"}
    assert {"numpy f32", "torch f32"} <= set(row["ratios"]) and set(row["shares"]) == {"read", "int8"}
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_model(cli, model_file):
    status, out, _ = cli(f"bench --model {model_file} --prompt 9 --generate 3 --depth 5 --batch 2 --device cpu")
    assert status == 0 and "prefill 9" in out and "decode batch 2 depth 5" in out


def test_probes_follow_each_work_and_the_best_median_counts(monkeypatch):
    order = []

    def taking(name, *seconds):
        remaining = iter(seconds)
        return lambda: order.append(name) or next(remaining)

    monkeypatch.setattr(limits, "wall_seconds", lambda work: work())
    monkeypatch.setattr(limits, "_trials", lambda *_: [(taking("a", 1, 10, 10), 100), (taking("b", 4, 9, 3), 80)])
    assert limits.read_beside(open_device("cpu"), [taking("work", 7, 1, 5)] * 3) == (5, 20)
    assert order == ["work", "a", "b"] * 3


@pytest.mark.parametrize(("generate", "timed", "size"), [(3, 3, 1e6), (19, 16, 4e9)])
def test_decodes_share_of_the_read_rate_counts_only_steps_of_decode(model_file, monkeypatch, generate, timed, size):
    """On this clock a prompt takes 100 s, a step 2 s, and the probe 1 s for 5 GB."""
    bench, ticks = ModelBench(load_model(model_file, "cpu"), Task(5, generate, 2)), []
    stream_batch = bench.model.stream_batch

    def ticking(*arguments, **options):
        for step, tokens in enumerate(stream_batch(*arguments, **options)):
            ticks.append(2 if step else 100)
            yield tokens

    monkeypatch.setattr(bench.model, "stream_batch", ticking)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(ticks)))
    monkeypatch.setattr(limits, "_trials", lambda *_: [(lambda: ticks.append(1), 5e9)])
    row = bench.against_read(Row("decode", 77, cost=Cost(size, 0, "f32")), rounds=2)
    assert (ticks.count(100), ticks.count(2)) == (2, 2 * timed)
    assert (row.value, row.seconds, row.shares) == (77, 2, {"read": pytest.approx(size / 2 / 5e9)})
    assert row.notes[0] == "in turns, 1 beside 5.0 GB/s" and ("in cache" in row.notes[-1]) == (size == 1e6)


def test_a_models_profile_counts_each_weight_once(cli, model_file, monkeypatch):
    monkeypatch.setattr(profiles, "_ROUNDS", 1)
    monkeypatch.setattr(profiles, "measure_limits", lambda _: {"read": 1e9})
    line = f"bench --model {model_file} --prompt 9 --generate 3 --depth 5 --batch 2 --device cpu --profile --json"
    prefill, decode = json.loads(cli(line)[1])["profiles"]
    assert (prefill["name"], decode["name"]) == ("prefill 9", "decode batch 2 depth 5")
    least = cost_of_step(load_model(model_file, "cpu"), 2, 1, 5)
    costs = [launch["cost"] for launch in decode["launches"]]
    assert sum(cost["operations"] for cost in costs) == least.operations
    assert least.bytes < sum(cost["bytes"] for cost in costs) < 1.3 * least.bytes


def test_wrong_tokens_fail_a_models_check(model_file):
    model, prompt = load_model(model_file, "cpu"), np.arange(5)
    generated = np.array(list(model.stream(prompt, 4, ignore_eos=True)))
    check_tokens(model, prompt, generated)
    with pytest.raises(WrongResult, match="disagrees"):
        check_tokens(model, prompt, (generated + np.arange(1, 5)) % 256)


def test_llama_cpp_is_asked_for_the_same_work(model_file, tmp_path):
    script = f"#!{sys.executable}\nimport sys\nprint('{{\"avg_ts\": %s}}' % sys.argv[sys.argv.index('-d') + 1])"
    (tmp_path / "llama-bench").write_text(script)
    (tmp_path / "llama-bench").chmod(0o700)
    peer = LlamaCpp(tmp_path, model_file, open_device("cpu"))
    assert (peer(Task(77, 4)), peer(Task(77))) == (77, 0)
    with pytest.raises(TreadleError, match="no llama-batched-bench"):
        peer(Task(4, 4, 2))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench matmul --prompt 4", "--prompt needs --model"),
        ("bench --m 4", "--m needs an OP"),
        ("bench matmul --model x", "not both"),
        ("bench matmul --m 0 --device cpu", "a size is 0"),
        ("bench matmul --plot notes.txt", ".png"),
        ("bench --profile", "--profile needs an OP or --model"),
        ("bench matmul --profile --plot a.png", "draws no chart"),
        ("route matmul --plot notes.txt", ".png"),
        ("build --quantize q4_0", "--quantize needs --model"),
        ("suite --quantize q4_0", "--quantize needs --model"),
    ],
)
def test_wrong_use(cli, line, words):
    status, _, error = cli(line)
    assert status == 2 and words in error


def test_a_built_model_compiles_nothing_more(cli, model_file, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    script = (
        "import treadle, treadle.targets as t; del t.Module._compile\n"
        f"list(treadle.load_model({str(model_file)!r}, 'cpu').stream([1] * 7, 3))"
    )
    assert "_compile" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert cli(f"build --model {model_file} --context 12 --target host")[0] == 0
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_suite_runs_a_models_steps(model_file):
    command = [sys.executable, "-c", "from treadle.cli import main; main()", "suite", "--model", model_file]
    done = subprocess.run([*command, "--filter", "decode.*s128|choose", "--jobs", "1"], capture_output=True, text=True)
    assert "2 passed, 0 failed" in done.stdout
