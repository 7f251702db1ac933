"""A real model, which is downloaded once, and `treadle run`."""

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from oracle import assert_close

import treadle
from treadle.models import hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def fetch_or_skip():
    try:
        return hub.fetch(NAME)
    except treadle.InputError as error:
        # The hub's client raises this when it is offline, cannot connect, or finds the server down.
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            pytest.skip(f"the hub cannot be reached: {error}")
        raise


@pytest.fixture(scope="module")
def folder():
    return fetch_or_skip()


@pytest.mark.parametrize(
    ("failure", "outcome"),
    [(LocalEntryNotFoundError("offline"), pytest.skip.Exception), (TypeError("a wrong call"), treadle.InputError)],
)
def test_only_an_unreachable_hub_is_a_skip(failure, outcome, monkeypatch, tmp_path):
    def download(*_, **__):
        raise failure

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises((pytest.skip.Exception, treadle.InputError)) as caught:
        fetch_or_skip()
    assert caught.type is outcome


def test_unquantised_logits_match_transformers(folder):
    model = treadle.load_model(NAME, "cpu")
    tokens = model.tokenizer.chat([{"role": "user", "content": QUESTION}])
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_close(model.logits(tokens), reference(torch.tensor([tokens])).logits[0].detach(), 1e-4)


def test_run_answers(folder, cli):
    status, reply, progress = cli("run", NAME, QUESTION, "--quantize", "q8_0", "--max-tokens", "20")
    assert status == 0 and "Paris" in reply and "Loading" in progress and "Loading" not in reply


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.gguf", "Hi"], "missing.gguf does not exist"),
        ([NAME, "Hi", "--top-k", "5"], "Give a temperature"),
        ([NAME, "Hi", "--max-tokens", "-1"], "--max-tokens"),
        ([NAME, "Hi", "--device", "tpu"], "unknown device 'tpu'"),
    ],
)
def test_run_refuses_briefly(cli, arguments, message):
    status, reply, error = cli("run", *arguments)
    assert (status, reply) == (2, "") and message in error and len(error.splitlines()) <= 2
