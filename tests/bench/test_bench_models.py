"""A whole model in `treadle bench`, `build` and `suite`."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from treadle import load_model
from treadle.bench import limits, profiles
from treadle.bench.costs import cost_of_step
from treadle.bench.llama_cpp import LlamaCpp
from treadle.bench.models import ModelBench, Task, check_tokens
from treadle.bench.report import Cost, Row
from treadle.errors import TreadleError
from treadle.runtime import open_device, timing
from treadle.suite.judge import WrongResult


def test_a_model(cli, model_file):
    status, out, _ = cli(f"bench --model {model_file} --prompt 9 --generate 3 --depth 5 --batch 2 --device cpu")
    assert status == 0 and "prefill 9" in out and "decode batch 2 depth 5" in out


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
