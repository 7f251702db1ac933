"""Tiny random models against transformers."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from oracle import assert_close

import treadle
from treadle import DeviceError, InputError, Spec
from treadle.models import batch
from treadle.runtime import open_device

TOKENS = np.random.default_rng(0).integers(3, 300, size=200).tolist()
SETTINGS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": tiny.YARN},
    "qwen3": {},
    "qwen3moe": {},
}


@cache
def reference(kind):
    return tiny.make_model(kind, **SETTINGS[kind])


def logits(kind, tokens):
    return reference(kind)(torch.tensor([tokens])).logits[0].numpy()


def assert_greedy(kind, prompt, generated):
    assert generated == logits(kind, prompt + generated)[len(prompt) - 1 : -1].argmax(1).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(kind="llama", form="safetensors"):
        folder = tmp_path_factory.mktemp(kind)
        if form == "safetensors":
            return tiny.write_folder(reference(kind), folder)
        return tiny.write_gguf(reference(kind), folder / "model.gguf", form)

    return saved


@pytest.mark.parametrize("form", ["safetensors", "f32"])
@pytest.mark.parametrize("kind", SETTINGS)
def test_prefill_decode_and_a_ragged_batch(kind_of_device, saved, kind, form):
    model = treadle.load_model(saved(kind, form), kind_of_device)
    assert_close(model.logits(TOKENS[:7]), logits(kind, TOKENS[:7]), 1e-4)
    generated = list(model.stream(TOKENS[:7], 3, ignore_eos=True))
    assert len(generated) == 3
    assert_greedy(kind, TOKENS[:7], generated)
    prompts = [TOKENS[:5], TOKENS[9:10]]
    for prompt, generated in zip(prompts, zip(*model.stream_batch(prompts, 3, ignore_eos=True)), strict=True):
        assert_greedy(kind, prompt, list(generated))


def test_a_prompt_in_chunks_then_decoding_past_a_cache_class(saved, monkeypatch):
    monkeypatch.setattr(batch, "chunk_size", lambda on_gpu: 60)
    model = treadle.load_model(saved())
    assert_close(model.logits(TOKENS[:181]), logits("llama", TOKENS[:181]), 1e-4)
    assert_greedy("llama", TOKENS[:125], list(model.stream(TOKENS[:125], 8, ignore_eos=True)))


@pytest.mark.parametrize(("cache", "tolerance"), [("f16", 2e-3), ("bf16", 2e-2), ("q8_0", 2e-2)])
def test_narrow_caches(saved, cache, tolerance):
    model = treadle.load_model(saved(), cache=cache)
    assert_close(model.logits(TOKENS[:7]), logits("llama", TOKENS[:7]), tolerance)


def test_quantised_weights(kind_of_device, saved):
    model = treadle.load_model(saved(form="q8_0"), kind_of_device)
    assert_close(model.logits(TOKENS[:7]), logits("llama", TOKENS[:7]), 4e-2)


@pytest.mark.parametrize("target", ["host", "sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize("form", ["safetensors", "q8_0"])
def test_a_dense_layer_is_five_launches_at_one_token(tmp_path, target, form):
    def launches(layers):
        model, place = tiny.make_model(num_hidden_layers=layers), tmp_path / str(layers)
        path = tiny.write_folder(model, place) if form == "safetensors" else tiny.write_gguf(model, place, form)
        caches = [Spec((2, 1, 128, 32), "f16")] * 2 * layers
        return treadle.load_model(path, "cpu").steps.decode.plan(Spec((5, 1), "i64"), caches, 32, None, target=target)

    assert len(launches(2).launches) - len(launches(1).launches) == 5


def test_new_lengths_compile_nothing(saved, loaded):
    model = treadle.load_model(saved())
    list(model.stream(TOKENS[:17], 2))
    loaded.clear()
    list(model.stream(TOKENS[:29], 40, ignore_eos=True))
    assert not loaded


def test_seeds_and_sampling_settings(saved):
    model = treadle.load_model(saved())

    def drawn(seed, temperature=1.0, **settings):
        return list(model.stream(TOKENS[:7], 12, temperature, True, seed=seed, **settings))

    assert drawn(1) == drawn(1) != drawn(2)
    assert drawn(None, 0.0) == drawn(1, top_k=1) == drawn(2, top_p=1e-6) != drawn(1)
    assert drawn(np.int64(1), top_k=np.int32(0)) == drawn(1)


def test_two_streams_of_one_model_do_not_disturb_each_other(saved):
    model, prompts = treadle.load_model(saved()), [TOKENS[:7], TOKENS[7:14]]
    list(model.stream(TOKENS[:7], 2))
    for prompt, generated in zip(prompts, zip(*zip(*(model.stream(p, 5, ignore_eos=True) for p in prompts)))):
        assert_greedy("llama", prompt, list(generated))


def test_a_stop_token_or_a_full_context_ends_the_stream(saved, tmp_path):
    free = list(treadle.load_model(saved(), context=10).stream(TOKENS[:7], 50, ignore_eos=True))
    assert len(free) == 4
    path = tiny.write_gguf(reference("llama"), tmp_path / "m.gguf", metadata={"tokenizer.ggml.eos_token_id": free[2]})
    assert list(treadle.load_model(path).stream(TOKENS[:7], 50)) == free[: free.index(free[2])]


def test_progress_reaches_the_whole(saved):
    reports = []
    treadle.load_model(saved(), progress=lambda *report: reports.append(report)).logits(TOKENS[:7])
    assert len(reports) > 2 and reports == sorted(reports) and reports[-1][0] == reports[-1][1]


@pytest.mark.parametrize(
    ("message", "settings", "call"),
    [
        ("11 tokens, and the context holds 10", {"context": 10}, lambda model: model.logits(TOKENS[:11])),
        ("11 tokens, and the context holds 10", {"context": 10}, lambda model: model.stream(TOKENS[:11])),
        ("context=257", {"context": 257}, None),
        ("context must be", {"context": 0}, None),
        ("format 'q9'", {"quantize": "q9"}, None),
        ("tensor .*multiple of 256", {"quantize": "q4_k"}, None),
        ("cache format 'q4_0'", {"cache": "q4_0"}, None),
        ("token id 300", {}, lambda model: model.logits([1, 300])),
        ("token id -1", {}, lambda model: model.stream([-1])),
        ("`generate` takes text", {}, lambda model: model.stream("Hello")),
        ("a list cannot be used", {}, lambda model: model.logits([[1], [1, 2]])),
        ("at least one token", {}, lambda model: model.stream([])),
        ("no tokenizer", {}, lambda model: model.generate("Hello")),
        ("temperature", {}, lambda model: model.stream([1], temperature=-1)),
        ("top_p", {}, lambda model: model.stream([1], temperature=1, top_p=2)),
        ("no effect at temperature 0", {}, lambda model: model.stream([1], top_k=3)),
        ("no effect at temperature 0", {}, lambda model: model.stream([1], top_p=0.5)),
        ("no effect at temperature 0", {}, lambda model: model.stream_batch([[1]], seed=0)),
        ("max_tokens", {}, lambda model: model.stream([1], max_tokens=-1)),
    ],
)
def test_refusals(saved, loaded, message, settings, call):
    with pytest.raises(InputError, match=message):
        call(treadle.load_model(saved(), **settings))
    assert not loaded


def test_a_model_or_its_caches_too_large_for_the_device(saved, monkeypatch, loaded):
    monkeypatch.setattr(open_device("sim:sm_90"), "memory_bytes", 1_000_000)
    with pytest.raises(DeviceError, match="weights take"):
        treadle.load_model(saved(), "sim:sm_90")
    with pytest.raises(DeviceError, match="caches for 64 x"):
        next(treadle.load_model(saved(), "sim:sm_90", "q4_0").stream_batch([[1]] * 64))
    assert not loaded
