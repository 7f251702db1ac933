"""The cases of `treadle suite --model`."""

from dataclasses import replace

import numpy as np
import pytest
import tiny

from treadle.models.checkpoint import open_checkpoint
from treadle.models.planning import StepClass, plans_of_model
from treadle.runtime import open_device
from treadle.suite.judge import WrongResult
from treadle.suite.model_steps import ModelJudge, fewest_layers, model_cases

MODELS = {
    "llama": ("q4_0", {"num_hidden_layers": 3, "rope_parameters": tiny.YARN}),
    "qwen2": ("f32", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3moe": ("q8_0", {}),
}
READ, DECODE = StepClass("read", 2, 128), StepClass("decode", 1, 128)


def written(kind, folder, **options):
    format, settings = MODELS[kind]
    return open_checkpoint(tiny.write_gguf(tiny.make_model(kind, **settings), folder / "m.gguf", format, **options))


@pytest.mark.parametrize("kind", MODELS)
def test_the_cases_pass_and_load_the_models_kernels(kind, tmp_path, monkeypatch):
    checkpoint, device, loaded = written(kind, tmp_path), open_device("cpu"), set()
    functions = device.functions
    monkeypatch.setattr(device, "functions", lambda wanted, *rest: loaded.update(wanted) or functions(wanted, *rest))
    judge = ModelJudge(checkpoint, None, device, 0)
    for case in model_cases(checkpoint, "cpu", context=2).values():
        judge(case)
    planned = {schedule for plan in plans_of_model(checkpoint, None, device.target, 2) for schedule in plan.schedules}
    assert planned and planned <= loaded


def test_one_layer_of_each_kind_is_kept_and_the_last(tmp_path):
    checkpoint = open_checkpoint(tiny.write_gguf(tiny.make_model(num_hidden_layers=5), tmp_path / "m.gguf"))
    checkpoint.tensors["blk.2.ffn_down.weight"].format = "f16"
    short = fewest_layers(checkpoint)
    kept = [short.tensors[f"blk.{number}.attn_q.weight"].name for number in range(short.config.layers)]
    assert kept == [f"blk.{number}.attn_q.weight" for number in (0, 2, 4)]
    assert fewest_layers(replace(short, config=replace(short.config, layers=1, windows=(None,)))).config.layers == 1


@pytest.mark.parametrize(
    ("kind", "part", "name", "case", "words"),
    [
        ("qwen2", 0, "attn_k_bias", READ, "layer 0's keys"),
        ("qwen3moe", 0, "attn_q_norm", DECODE, "layer 1's"),
        ("llama", -1, "ffn_norm", READ, "the hidden state"),
        ("llama", None, "output_norm", StepClass("choose"), "was chosen"),
    ],
)
def test_a_vector_that_is_read_backwards_is_caught(kind, part, name, case, words, tmp_path):
    judge = ModelJudge(written(kind, tmp_path), None, device := open_device("cpu"), 0)
    vector = getattr(judge.steps.model if part is None else judge.steps.model.layers[part], name)
    device.write(vector.buffer.address, vector.numpy()[::-1].copy())
    with pytest.raises(WrongResult, match=words):
        judge(case)


def test_a_window_that_is_one_too_long_is_caught(tmp_path):
    judge = ModelJudge(written("qwen2", tmp_path), None, open_device("cpu"), 0)
    judge.steps.config = replace(judge.config, windows=tuple(size and size + 1 for size in judge.config.windows))
    with pytest.raises(WrongResult, match="layer 2's"):
        judge(DECODE)


def test_experts_that_nearly_tie_may_be_chosen_either_way(tmp_path):
    random = np.random.default_rng(0)
    router = (random.normal(0, 0.1, 128) + random.normal(0, 1e-9, (6, 128))).astype(np.float32)
    checkpoint = written("qwen3moe", tmp_path, tensors={f"blk.{n}.ffn_gate_inp.weight": router for n in (0, 1)})
    judge = ModelJudge(checkpoint, None, open_device("cpu"), 0)
    assert all(0 < judge(case).limit < 0.1 for case in (READ, DECODE) * 3)
