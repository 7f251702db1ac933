"""Good model files give the settings and the bytes that their writers put in."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tiny

from treadle.models.checkpoint import open_checkpoint
from treadle.models.stored import BLOCKS


def assert_holds(checkpoint, expected):
    assert checkpoint.tensors.keys() == expected.keys()
    for name, tensor in checkpoint.tensors.items():
        assert (tensor.name, tensor.shape, tensor.data.dtype) == (name, expected[name].shape, np.uint8)
        assert not tensor.data.flags.writeable
        values = gguf.dequantize(tensor.data, gguf.GGMLQuantizationType[tensor.format.upper()])
        np.testing.assert_array_equal(values.reshape(tensor.shape), expected[name], err_msg=name)


def open_both(model, tmp_path):
    paths = tiny.write_folder(model, tmp_path / "model"), tiny.write_gguf(model, tmp_path / "model.gguf")
    return [open_checkpoint(path) for path in paths]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_both_kinds_of_file_give_the_same_model(kind, tied, tmp_path):
    model = tiny.make_model(kind, tie_word_embeddings=tied)
    folder, file = open_both(model, tmp_path)
    assert_holds(folder, tiny.gguf_tensors(model, permute=False))
    assert_holds(file, tiny.gguf_tensors(model))
    assert ("output.weight" in folder.tensors) != tied
    assert folder.tokenizer is None and file.tokenizer is None
    config = folder.config
    assert (config.architecture, config.rope_style) == (tiny.KINDS[kind], "neox")
    assert (config.layers, config.hidden, config.heads, config.kv_heads, config.vocab) == (2, 128, 4, 2, 300)
    assert (config.context, config.eps, config.stop_tokens, config.windows) == (256, 2**-16, {2}, (None, None))
    assert config.head_dim == config.rope_dims == (64 if "qwen3" in kind else 32)
    mixture = (96, 6, 2, True) if kind == "qwen3moe" else (160, 0, 0, False)
    assert (config.ffn, config.experts, config.experts_used, config.normalize_top_k) == mixture
    assert file.config == dataclasses.replace(config, rope_style="neox" if "qwen" in kind else "adjacent")


def test_llama_may_have_a_bias_on_every_projection(tmp_path):
    model = tiny.make_model("llama", attention_bias=True, mlp_bias=True)
    folder, file = open_both(model, tmp_path)
    assert_holds(file, tiny.gguf_tensors(model))
    assert len(folder.config.biases) == 7 and folder.config.biases == file.config.biases


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = YARN | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
IN_GGUF = [{"rope_type": "linear", "factor": 2.0}, LLAMA3, YARN, YARN | {"beta_fast": 8.0, "attention_factor": 1.5}]


@pytest.mark.parametrize("rope", [*IN_GGUF, YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}])
def test_rope_scaling_matches_transformers(rope, tmp_path):
    model = tiny.make_model("llama", rope_parameters=rope | {"rope_theta": 5e4}, max_position_embeddings=8192)
    folder, file = open_both(model, tmp_path)
    reference = model.model.rotary_emb
    for config in (folder.config, file.config) if rope in IN_GGUF else (folder.config,):
        frequencies = config.rope_base ** (-np.arange(16) / 16) / config.rope_factors
        np.testing.assert_allclose(frequencies, reference.inv_freq.numpy(), rtol=2e-6)
        assert config.rope_gain == pytest.approx(reference.attention_scaling)
    assert "rope_freqs.weight" not in file.tensors


def test_an_older_config_saved_on_windows_reads_the_same(tmp_path):
    model = tiny.make_model("qwen2", rope_parameters=YARN | {"rope_theta": 1e6}, max_position_embeddings=2048)
    folder = tiny.write_folder(model, tmp_path)
    newer = open_checkpoint(folder).config
    values = json.loads((folder / "config.json").read_text())
    del values["rope_parameters"], values["layer_types"]
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}
    values |= {"rope_theta": 1000000, "rope_scaling": scaling, "sliding_window": 16}
    (folder / "config.json").write_text(json.dumps(values, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert open_checkpoint(folder).config == newer
    assert (newer.rope_gain, newer.context) == (pytest.approx(1.138629), 8192)


@pytest.mark.parametrize(
    ("kind", "settings", "windows"),
    [
        ("mistral", {}, (8, 8)),
        ("qwen2", {}, (None, None)),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, (None, 8)),
        ("qwen3moe", {"use_sliding_window": True}, (8, 8)),
    ],
)
def test_windows(kind, settings, windows, tmp_path):
    for checkpoint in open_both(tiny.make_model(kind, sliding_window=8, **settings), tmp_path):
        assert checkpoint.config.windows == windows


def test_stop_tokens_include_those_of_the_generation_config(tmp_path):
    folder = tiny.write_folder(tiny.make_model(), tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    assert open_checkpoint(folder).config.stop_tokens == {0, 2, 7}


@pytest.mark.parametrize("format", ["f16", "bf16", "q4_0", "q5_1", "q8_0", "mxfp4"])
def test_gguf_bytes_are_those_that_the_gguf_package_reads(format, tmp_path):
    path = tiny.write_gguf(tiny.make_model("qwen3moe"), tmp_path / "model.gguf", format)
    tensors = open_checkpoint(path).tensors
    assert tensors["blk.1.ffn_up_exps.weight"].format == format
    for theirs in gguf.GGUFReader(path).tensors:
        assert tensors[theirs.name].data.tobytes() == theirs.data.tobytes()
        assert not tensors[theirs.name].data.flags.owndata


def test_block_sizes_are_those_of_the_gguf_package():
    theirs = {kind.name.lower(): (kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert {format: theirs[format] for format in BLOCKS} == BLOCKS


def behind_links(folder, blobs):
    blobs.mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.symlink_to(file.rename(blobs / str(number)))
    return folder


@pytest.mark.parametrize("expert_by_expert", [True, False])
def test_sharded_bf16_experts_behind_links(expert_by_expert, tmp_path):
    model = tiny.make_model("qwen3moe").bfloat16()
    folder = tiny.write_folder(model, tmp_path / "model", max_shard_size="100KB", save_original_format=expert_by_expert)
    assert ("gate_up_proj" in (folder / "model.safetensors.index.json").read_text()) != expert_by_expert
    (folder / "consolidated.safetensors").write_bytes(b"another copy, which the index does not name")
    assert_holds(open_checkpoint(behind_links(folder, tmp_path / "blobs")), tiny.gguf_tensors(model))


def test_split_gguf_opens_from_any_shard_and_finds_its_output_weight(tmp_path):
    model, folder = tiny.make_model(), tmp_path / "model"
    folder.mkdir()
    first = tiny.write_gguf(model, folder / "model.gguf", split_tensors=12)
    assert b"\0output.weight" not in first.read_bytes()
    behind_links(folder, tmp_path / "blobs")
    for path in (first, folder / "model-00002-of-00002.gguf", folder):
        assert_holds(open_checkpoint(path), tiny.gguf_tensors(model))


@pytest.mark.parametrize("same", [True, False])
def test_a_tied_model_keeps_its_output_weight_only_if_it_differs(same, tmp_path):
    path = tiny.write_folder(tiny.make_model(tie_word_embeddings=True), tmp_path) / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes())
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["lm_head.weight"][-1, -1] += not same
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(16, np.float32)
    safetensors.numpy.save_file(tensors, path)
    assert ("output.weight" in open_checkpoint(tmp_path).tensors) != same


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_release_drops_the_pages_and_keeps_the_values(tmp_path):
    def resident_kilobytes():
        return int(
            re.search(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())[1]
        )

    path = tiny.write_gguf(tiny.make_model(vocab_size=8192), tmp_path / "model.gguf")
    tensor = open_checkpoint(path).tensors["token_embd.weight"]
    values, before = tensor.data.tobytes(), resident_kilobytes()
    tensor.release()
    assert before - resident_kilobytes() >= 4096
    assert tensor.data.tobytes() == values
