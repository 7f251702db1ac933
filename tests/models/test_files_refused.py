"""Damaged files, and models that would not run as their authors meant, are refused by name."""

import json
import random
import struct

import numpy as np
import pytest
import tiny

from treadle.errors import InputError
from treadle.models import load_model
from treadle.models.checkpoint import open_checkpoint


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 8, "num_hidden_layers": 1}
    return tiny.make_model("llama", **sizes)


def refused(path, message):
    with pytest.raises(InputError, match=message) as caught:
        open_checkpoint(path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "unknown architecture 'gemma2'"),
        ({"hidden_act": "gelu"}, "unknown activation 'gelu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "unknown rope scaling 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "unknown rope scaling 'dynamic'"),
        ({"rope_scaling": {"type": "yarn"}}, "lacks its factor"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "differ by layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"layer_types": ["linear_attention"]}, "unknown layer type 'linear_attention'"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "qwen3_moe"}, "lacks 'model.layers.0.mlp.experts.0.gate_proj.weight'"),
        ({"model_type": "qwen2"}, "lacks 'blk.0.attn_q.bias'"),
        ({"num_hidden_layers": 2**40}, "num_hidden_layers"),
        ({"num_hidden_layers": 2}, "lacks 'blk.1.attn_norm.weight', .* and 6 more"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "4 heads do not divide among 3"),
        ({"vocab_size": 9}, r"'token_embd.weight' has shape \(8, 32\), .* \(9, 32\)"),
    ],
)
def test_config(model, changes, message, tmp_path):
    path = tiny.write_folder(model, tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    refused(tmp_path, message)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "unknown architecture 'mamba'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "unknown rope scaling 'longrope'"),
        ({"llama.block_count": None}, {}, "missing required field `block_count`"),
        ({"llama.block_count": 2**30}, {}, "block_count"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 2}, {}, "2 of 8 experts"),
        ({"llama.attention.causal": False}, {}, "attention.causal"),
        ({"llama.rope.dimension_count": 10}, {}, "rope cannot turn 10"),
        ({"general.alignment": 24}, {}, "power of two"),
        ({}, {"blk.0.ffn_up.weight": None}, "lacks 'blk.0.ffn_up.weight'"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(8, "f4")}, "'blk.0.attn_q_norm.weight', which would be ignored"),
        ({}, {"blk.0.attn_k.weight": np.ones((32, 16), "f4")}, r"'blk.0.attn_k.weight' has shape \(32, 16\)"),
        ({}, {"rope_freqs.weight": np.zeros(4, "f4")}, "4 positive f32 values"),
    ],
)
def test_gguf_contents(model, metadata, tensors, message, tmp_path):
    refused(tiny.write_gguf(model, tmp_path / "model.gguf", metadata=metadata, tensors=tensors), message)


def test_a_format_that_treadle_lacks_is_named_with_its_tensor(tmp_path):
    wide = tiny.make_model("llama", hidden_size=32, intermediate_size=256, vocab_size=8, num_hidden_layers=1)
    path = tiny.write_gguf(wide, tmp_path / "model.gguf")
    # Nothing in Python quantises to iq2_xxs, so the header's type changes from f32.
    entry = string(b"blk.0.ffn_down.weight") + struct.pack("<IQQ", 2, 256, 32)
    path.write_bytes(path.read_bytes().replace(entry + struct.pack("<I", 0), entry + struct.pack("<I", 16)))
    with pytest.raises(InputError, match=r"'blk\.0\.ffn_down\.weight' is iq2_xxs, a format that Treadle lacks"):
        load_model(path, "cpu")


def header(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def string(text):
    return struct.pack("<Q", len(text)) + text


def vector(name, size, kind=0):
    return string(name) + struct.pack("<IQIQ", 1, size, kind, 0)


BAD_HEADERS = {
    "empty file": b"",
    "not a GGUF file": b"<!doctype html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "little-endian": header(0, 0, version=3 << 24),
    f"claims {2**60} tensors": header(2**60, 0),
    f"claims {2**60} keys": header(0, 2**60),
    f"string of {2**63} bytes": header(0, 1) + struct.pack("<Q", 2**63),
    f"claims {2**40} array items": header(0, 1) + string(b"k") + struct.pack("<IIQ", 9, 8, 2**40),
    "values of type 9": header(0, 1) + string(b"k") + struct.pack("<IIQ", 9, 9, 1),
    "claims 5 axes": header(1, 0) + string(b"t") + struct.pack("<I", 5),
    "'t' has unknown ggml type 99": header(1, 0) + vector(b"t", 32, kind=99),
    "which q4_k cannot hold": header(1, 0) + vector(b"t", 32, kind=12),
    "cut short: .* 't' ends at": header(1, 0) + string(b"t") + struct.pack("<IQQIQ", 2, 2**32, 2**32, 0, 0),
    "overlaps": header(2, 0) + vector(b"t", 8) + vector(b"u", 8) + bytes(64),
}


@pytest.mark.parametrize("message", BAD_HEADERS)
def test_gguf_header(message, tmp_path):
    (tmp_path / "model.gguf").write_bytes(BAD_HEADERS[message])
    refused(tmp_path / "model.gguf", message)


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_short_or_missing_shard_is_named(model, kind, tmp_path):
    if kind == "gguf":
        tiny.write_gguf(model, tmp_path / "model.gguf", split_tensors=5)
    else:
        tiny.write_folder(model, tmp_path, max_shard_size="10KB")
    (shard,) = tmp_path.glob("model-00002-of-*")
    whole = shard.read_bytes()
    for length in (4, 20, 100, len(whole) - 1):
        shard.write_bytes(whole[:length])
        refused(tmp_path, f"{shard.name} is cut short")
    shard.unlink()
    refused(tmp_path, f"{shard.name} is missing")


def test_a_renamed_shard_is_not_taken_for_a_whole_model(model, tmp_path):
    first = tiny.write_gguf(model, tmp_path / "model.gguf", split_tensors=11)
    refused(first.rename(tmp_path / "whole.gguf"), "one shard of a split model")


def test_folders_without_usable_weights(model, tmp_path):
    refused(tmp_path / "absent", "does not exist")
    refused(tmp_path, "no config.json")
    (tiny.write_folder(model, tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    refused(tmp_path, "convert those to safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    refused(tmp_path, "same folder")


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_damaged_header_opens_or_raises_our_error(model, kind, tmp_path):
    if kind == "gguf":
        vocabulary = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "b", "ab", "<s>"], "merges": ["a b"]}
        vocabulary |= {"token_type": [1, 1, 1, 3], "bos_token_id": 3, "add_bos_token": True}
        metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        metadata |= {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
        path = tiny.write_gguf(model, tmp_path / "model.gguf", "q8_0", metadata)
    else:
        path = tiny.write_folder(model, tmp_path) / "model.safetensors"
    whole, generator, opened = path.read_bytes(), random.Random(0), 0
    end = len(whole) - sum(tensor.data.size for tensor in open_checkpoint(tmp_path).tensors.values())
    patches = [b"\0", b"\1", b"\x08", b"\x09", b"\xff", b"\xff" * 8, bytes(4), b"\0\0\xc0\x7f", b"0", b"9", b"-"]
    for _ in range(1500):
        damaged = bytearray(whole)
        for _ in range(generator.choice([1, 1, 3])):
            start, patch = generator.randrange(end), generator.choice([*patches, generator.randbytes(1)])
            damaged[start : start + len(patch)] = patch
        path.unlink()
        path.write_bytes(damaged[: generator.randrange(end)] if generator.random() < 0.1 else damaged)
        try:
            checkpoint = open_checkpoint(tmp_path)
            assert all(tensor.data.size for tensor in checkpoint.tensors.values())
            if checkpoint.tokenizer:
                checkpoint.tokenizer.encode("abba")
            opened += 1
        except InputError:
            pass
    assert 0 < opened < 750
