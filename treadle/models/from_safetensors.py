"""A model's settings and tensors from a transformers folder, with the tensors renamed as GGUF names them."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.errors import InputError
from treadle.models.config import Config, check_tensors
from treadle.models.safetensors_file import read_safetensors
from treadle.models.stored import Span, StoredTensor
from treadle.models.transformers_config import read_config

_OUTER_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
}
_LAYER_TENSOR = re.compile(r"model\.layers\.(\d+)\.(.+)\.(weight|bias)")


def _gguf_name(name: str) -> str:
    """A name that is not known stays as it is, for check_tensors to report."""
    match = _LAYER_TENSOR.fullmatch(name)
    if match and match[2] in _LAYER_NAMES:
        return f"blk.{match[1]}.{_LAYER_NAMES[match[2]]}.{match[3]}"
    return _OUTER_NAMES.get(name, name)


def _take(folder: Path, tensors: dict[str, StoredTensor], name: str, shape: tuple[int, ...]) -> StoredTensor:
    if name not in tensors or tensors[name].shape != shape:
        raise InputError(f"{folder} lacks {name!r} with shape {shape}, which the model's settings call for")
    return tensors.pop(name)


def _take_experts(folder: Path, config: Config, tensors: dict[str, StoredTensor], layer: int) -> list[StoredTensor]:
    """Remove a layer's experts from `tensors`, and return them as three stacks."""
    prefix, experts, ffn, hidden = f"model.layers.{layer}.mlp.experts", config.experts, config.ffn, config.hidden
    shapes = {"gate": (ffn, hidden), "up": (ffn, hidden), "down": (hidden, ffn)}
    if f"{prefix}.gate_up_proj" in tensors:
        # transformers 5 can save its own layout: one tensor, with each expert's gate rows and then its up rows.
        both = _take(folder, tensors, f"{prefix}.gate_up_proj", (experts, 2 * ffn, hidden))
        ((mapping, start, size),) = both.spans
        step = size // (2 * experts)
        halves = tuple(Span(mapping, offset, step) for offset in range(start, start + size, step))
        parts = {
            "gate": [replace(both, spans=halves[0::2])],
            "up": [replace(both, spans=halves[1::2])],
            "down": [_take(folder, tensors, f"{prefix}.down_proj", (experts, hidden, ffn))],
        }
    else:
        parts = {
            role: [_take(folder, tensors, f"{prefix}.{expert}.{role}_proj.weight", shape) for expert in range(experts)]
            for role, shape in shapes.items()
        }
    stacks = []
    for role, pieces in parts.items():
        if len({piece.format for piece in pieces}) != 1:
            raise InputError(f"{folder}: the {role}_proj weights of {prefix} must all have one type")
        spans = tuple(span for piece in pieces for span in piece.spans)
        name = f"blk.{layer}.ffn_{role}_exps.weight"
        stacks.append(StoredTensor(name, pieces[0].format, (experts, *shapes[role]), spans))
    return stacks


def _same(first: StoredTensor, second: StoredTensor) -> bool:
    step = 2**18  # each comparison's result stays in cache
    return (first.format, first.shape) == (second.format, second.shape) and all(
        np.array_equal(first.data[start : start + step], second.data[start : start + step])
        for start in range(0, first.data.size, step)
    )


def read_safetensors_model(folder: Path) -> tuple[Config, dict[str, StoredTensor]]:
    config, tied = read_config(folder)
    stored = read_safetensors(folder)
    found = []
    if config.experts:
        found = [stack for layer in range(config.layers) for stack in _take_experts(folder, config, stored, layer)]
    # Older files carry rope's frequencies, which transformers works out again from the settings.
    found += [tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")]
    tensors: dict[str, StoredTensor] = {}
    for tensor in found:
        name = _gguf_name(tensor.name)
        if name in tensors:
            raise InputError(f"{folder} holds tensor {name!r} under two names")
        tensors[name] = replace(tensor, name=name)
    tensors = check_tensors(folder, config, tensors, tied and "output.weight" not in tensors)
    # Some tied models store the embedding twice. An output weight that differs from it is used, as in transformers.
    if tied and "output.weight" in tensors and _same(tensors["output.weight"], tensors["token_embd.weight"]):
        tensors.pop("output.weight").release()
    return config, tensors
