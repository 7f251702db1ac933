"""Tiny random models, each written by transformers as a safetensors folder and by the gguf package as a GGUF file.

model = tiny.make_model("qwen3", tie_word_embeddings=True)    # a transformers model: the reference
folder = tiny.write_folder(model, tmp_path / "model")
file = tiny.write_gguf(model, tmp_path / "model.gguf", format="q8_0")
"""

import copy

import gguf
import numpy as np
import torch
import transformers

# The names that make_model takes, and the architecture of each.
KINDS = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3moe"}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}

_COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 256,
    "rms_norm_eps": 2**-16,  # exact in the f32 that GGUF stores
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_PARTICULAR = {
    "mistral": {"sliding_window": None},
    "qwen3": {"head_dim": 64},
    "qwen3moe": {
        "head_dim": 64,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "norm_topk_prob": True,
    },
}


def make_model(kind="llama", **settings):
    """An f32 model in which every gain and bias matters. `settings` are keys of transformers' configuration."""
    settings = _COMMON | _PARTICULAR.get(kind, {}) | copy.deepcopy(settings)
    config = transformers.AutoConfig.for_model(kind.replace("moe", "_moe"), **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        spread = 0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
        parameter.normal_(1.0 if "norm" in name else 0.0, spread, generator=generator)
    return model


def write_folder(model, folder, **options):
    """`options` go to save_pretrained, as max_shard_size="200KB" does. For bf16, pass model.bfloat16()."""
    model.save_pretrained(folder, **options)
    return folder


def architecture(model):
    return KINDS[model.config.model_type.replace("_", "")]


def gguf_tensors(model, permute=True):
    """The weights in f32 under their GGUF names. `permute` makes rope's partners neighbours in llama's Q and K."""
    config, kind = model.config, architecture(model)
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        values = parameter.float().numpy()
        if ".experts." in name:
            block = f"blk.{name.split('.')[2]}"
            roles = ("gate", "up") if name.endswith("gate_up_proj") else ("down",)
            for role, part in zip(roles, np.split(values, len(roles), axis=1)):
                tensors[f"{block}.ffn_{role}_exps.weight"] = np.ascontiguousarray(part)
            continue
        if permute and kind == "llama" and ("q_proj" in name or "k_proj" in name):
            order = np.arange(len(values)).reshape(-1, 2, config.head_dim // 2).transpose(0, 2, 1)
            values = values[order.ravel()]
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors


def _add_rope(writer, model, tensors):
    rope = model.config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        for ours, theirs in (("attention_factor", "attn_factor"), ("beta_fast",) * 2, ("beta_slow",) * 2):
            if ours in rope:
                writer.add_float32(f"{writer.arch}.rope.scaling.yarn_{theirs}", rope[ours])
    if rope["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq.double().numpy()
        plain = rope["rope_theta"] ** (-np.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).astype(np.float32)


def write_gguf(model, path, format="f32", metadata=None, tensors=None, split_tensors=0):
    """Write the model with its matrices in `format`, and return the path: that of the first shard, if it is split.

    `metadata` and `tensors` add or replace entries, and a value of None removes one.
    """
    config, stored = model.config, gguf_tensors(model)
    writer = gguf.GGUFWriter(path, architecture(model), split_max_tensors=split_tensors)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_eos_token_id(config.eos_token_id)
    if getattr(config, "head_dim", None):
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
        if getattr(config, "layer_types", None):
            writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
    if writer.arch == "qwen3moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_weights_norm(config.norm_topk_prob)
    _add_rope(writer, model, stored)
    for key, value in (metadata or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (stored | (tensors or {})).items():
        if values is not None:
            matrix = values.ndim > 1 and "ffn_gate_inp" not in name
            kind = gguf.GGMLQuantizationType[format.upper() if matrix else "F32"]
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
