"""Write a GGUF file with a real model's shapes and random weights, for timing.

A GPU machine without a network cannot download an 8B model, but decode and
prefill speed depend only on shapes and formats. The file has no tokenizer and
its output is meaningless. llama-bench loads it, so both sides time one file.

    python benchmarks/random_gguf.py llama-8b Q4_K_M llama-8b.gguf
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


@dataclass(frozen=True)
class Model:
    arch: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool = False
    experts: int = 0
    experts_used: int = 0


MODELS = {
    "tiny": Model("llama", 1, 256, 256, 4, 2, 64, 256, tied=True),
    "llama-1b": Model("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "llama-8b": Model("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "qwen3-0.6b": Model("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, tied=True),
    "qwen3-4b": Model("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, tied=True),
    "qwen3-30b-a3b": Model("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, False, 128, 8),
}

# Byte offset and value of each f16 scale in a block: weights come out near N(0, 0.02).
SCALES = {
    Type.Q4_0: {0: 4e-3},
    Type.Q8_0: {0: 2.7e-4},
    Type.Q4_K: {0: 8e-5, 2: 6e-4},
    Type.Q6_K: {208: 1.5e-5},
}


def weight_type(recipe: str, name: str, layer: int, model: Model) -> Type:
    """Follow the usual mixes: a Q6_K head, and Q6_K for half of v and down in Q4_K_M."""
    if recipe in ("F16", "Q8_0"):
        return Type[recipe]
    if name == "output" or (name == "token_embd" and model.tied):
        return Type.Q6_K
    if recipe == "Q4_0":
        return Type.Q4_0
    eighth = model.layers // 8
    wide = layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2
    return Type.Q6_K if wide and name.startswith(("attn_v", "ffn_down")) else Type.Q4_K


def tensors(model: Model, recipe: str) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    hidden, q, kv = model.hidden, model.heads * model.head_dim, model.kv_heads * model.head_dim
    for name in ("token_embd",) if model.tied else ("token_embd", "output"):
        yield name, (model.vocab, hidden), weight_type(recipe, name, 0, model)
    yield "output_norm", (hidden,), Type.F32
    stack, suffix = ((model.experts,), "_exps") if model.experts else ((), "")
    matrices = {
        "attn_q": (q, hidden),
        "attn_k": (kv, hidden),
        "attn_v": (kv, hidden),
        "attn_output": (hidden, q),
        f"ffn_gate{suffix}": (*stack, model.ffn, hidden),
        f"ffn_up{suffix}": (*stack, model.ffn, hidden),
        f"ffn_down{suffix}": (*stack, hidden, model.ffn),
    }
    floats: dict[str, tuple[int, ...]] = {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    if model.arch.startswith("qwen3"):
        floats |= {"attn_q_norm": (model.head_dim,), "attn_k_norm": (model.head_dim,)}
    if model.experts:
        floats["ffn_gate_inp"] = (model.experts, hidden)
    for layer in range(model.layers):
        for name, shape in floats.items():
            yield f"blk.{layer}.{name}", shape, Type.F32
        for name, shape in matrices.items():
            yield f"blk.{layer}.{name}", shape, weight_type(recipe, name, layer, model)


def random_tensor(rng: np.random.Generator, shape: tuple[int, ...], kind: Type) -> np.ndarray:
    if kind in (Type.F32, Type.F16):
        # Drawing billions of floats takes minutes. A prime period keeps the rows distinct.
        values = (rng.random(min(math.prod(shape), 1_000_003), np.float32) - 0.5) * 0.07 + (len(shape) == 1)
        return np.resize(values.astype(np.float32 if kind == Type.F32 else np.float16), shape)
    size, block_bytes = tensor_bytes(shape, kind), gguf.GGML_QUANT_SIZES[kind][1]
    blocks = rng.bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size]
    blocks = blocks.reshape(-1, block_bytes)
    signs = rng.integers(0, 2, len(blocks), np.uint16) << 15  # keeps the weights' mean at zero
    for offset, scale in SCALES[kind].items():
        blocks.view(np.uint16)[:, offset // 2] = np.float16(scale).view(np.uint16) | signs
    return blocks.reshape(*shape[:-1], -1)


def tensor_bytes(shape: tuple[int, ...], kind: Type) -> int:
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // per_block * block_bytes


def file_bytes(model: Model, recipe: str) -> int:
    return sum(tensor_bytes(shape, kind) for _, shape, kind in tensors(model, recipe))


def write(model: Model, recipe: str, path: Path) -> None:
    """One tensor is in memory at a time, and the file takes its name only when it is whole."""
    draft = path.with_name(path.name + ".draft")
    writer = gguf.GGUFWriter(draft, model.arch)
    writer.add_block_count(model.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.ffn)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_dim)
    writer.add_value_length(model.head_dim)
    writer.add_rope_dimension_count(model.head_dim)
    writer.add_rope_freq_base(500000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(model.vocab)
    writer.add_tokenizer_model("none")
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(model.experts_used)
        writer.add_expert_feed_forward_length(model.ffn)
    rng = np.random.default_rng(0)
    for name, shape, kind in tensors(model, recipe):
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), tensor_bytes(shape, kind), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, shape, kind in tensors(model, recipe):
        writer.write_tensor_data(random_tensor(rng, shape, kind))
    writer.close()
    draft.replace(path)


def ensure(name: str, recipe: str, folder: Path) -> Path:
    """The model's file in a folder, written if it is not there."""
    path = folder / f"{name}-{recipe.lower()}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write(MODELS[name], recipe, path)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("recipe", choices=["Q4_K_M", "Q4_0", "Q8_0", "F16"])
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    write(MODELS[args.model], args.recipe, args.path)
