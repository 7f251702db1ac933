"""A model's settings from the config.json that transformers writes, in its older form or its newer one."""

from pathlib import Path
from typing import Any

import msgspec

from treadle.errors import InputError, unknown
from treadle.models.config import ARCHITECTURES, ATTENTION, FEED_FORWARD, QKV, Config, default_head_dim
from treadle.models.rope_scaling import RopeScaling
from treadle.models.settings import Base, Count, Index, NonNegative, SmallCount, convert, read_json

# For each model_type: its architecture, and the values that transformers gives to keys that a file leaves out.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_MODEL_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"max_position_embeddings": 2048}),
    "mistral": ("llama", {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}),
    "qwen2": ("qwen2", _QWEN),
    "qwen3": ("qwen3", _QWEN | {"head_dim": 128}),
    "qwen3_moe": ("qwen3moe", _QWEN | {"num_key_value_heads": 4}),
}


class _Generation(msgspec.Struct):
    eos_token_id: int | list[int] | None = None

    def stop_tokens(self) -> frozenset[int]:
        ids = self.eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or [])


class _Settings(_Generation, kw_only=True):
    model_type: str
    num_hidden_layers: SmallCount
    hidden_size: Count
    intermediate_size: Count
    num_attention_heads: SmallCount
    vocab_size: Count
    max_position_embeddings: Count
    num_key_value_heads: SmallCount | None = None
    head_dim: SmallCount | None = None
    hidden_act: str = "silu"
    rms_norm_eps: NonNegative = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Base = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    sliding_window: Index | None = None
    use_sliding_window: bool = False
    max_window_layers: Index = 28
    layer_types: list[str] | None = None
    num_experts: SmallCount = 128
    num_local_experts: SmallCount | None = None  # the newer name of num_experts
    num_experts_per_tok: SmallCount = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None
    quantization_config: dict[str, Any] | None = None

    def windows(self) -> tuple[int | None, ...]:
        enabled = self.model_type == "mistral" or (self.model_type != "llama" and self.use_sliding_window)
        window = (self.sliding_window or None) if enabled else None
        if self.layer_types is None:
            first = self.max_window_layers if self.model_type in ("qwen2", "qwen3") else 0
            return tuple(window if layer >= first else None for layer in range(self.num_hidden_layers))
        kinds = {"full_attention": None, "sliding_attention": window}
        for kind in self.layer_types:
            if kind not in kinds:
                raise unknown("layer type", kind, kinds)
        return tuple(kinds[kind] for kind in self.layer_types)

    def biases(self) -> frozenset[str]:
        if self.model_type == "qwen2":
            return QKV
        asked = (ATTENTION if self.attention_bias else frozenset()) | (FEED_FORWARD if self.mlp_bias else frozenset())
        return asked & ARCHITECTURES[_MODEL_TYPES[self.model_type][0]]


def _read_settings(path: Path) -> tuple[_Settings, RopeScaling]:
    values = read_json(path, dict[str, Any])
    model_type = str(values.get("model_type"))
    if model_type not in _MODEL_TYPES:
        raise unknown("architecture", model_type, _MODEL_TYPES)
    settings = convert(_MODEL_TYPES[model_type][1] | values, _Settings, path)
    if settings.hidden_act not in ("silu", "swish"):
        raise unknown("activation", settings.hidden_act, ["silu", "swish"])
    if settings.quantization_config:
        method = settings.quantization_config.get("quant_method")
        raise InputError(f"{path}: weights quantised with {method!r} are not supported. Use the original or a GGUF.")
    if model_type == "qwen3_moe" and (settings.mlp_only_layers or settings.decoder_sparse_step != 1):
        raise InputError(f"{path}: dense layers among experts (mlp_only_layers, decoder_sparse_step) are not supported")
    parameters = settings.rope_scaling or settings.rope_parameters or {}
    if any(isinstance(value, dict) for value in parameters.values()):
        raise InputError(f"{path}: rope_parameters that differ by layer type are not supported")
    rope = convert(parameters, RopeScaling, path)
    if (rope.partial_rotary_factor or settings.partial_rotary_factor or 1) != 1:
        raise InputError(f"{path}: partial_rotary_factor must be 1, since {model_type} turns the whole of each head")
    return settings, rope


def read_config(folder: Path) -> tuple[Config, bool]:
    """The folder's settings, and whether they tie the output weight to the embedding."""
    settings, rope = _read_settings(folder / "config.json")
    generation = read_json(folder / "generation_config.json", _Generation, optional=True)
    architecture = _MODEL_TYPES[settings.model_type][0]
    mixture = architecture == "qwen3moe"
    head_dim = settings.head_dim or default_head_dim(settings.hidden_size, settings.num_attention_heads)
    base = rope.rope_theta or settings.rope_theta
    factors, gain, context = rope.resolve(base, head_dim, settings.max_position_embeddings)
    config = Config(
        architecture=architecture,
        layers=settings.num_hidden_layers,
        hidden=settings.hidden_size,
        ffn=settings.moe_intermediate_size if mixture else settings.intermediate_size,
        heads=settings.num_attention_heads,
        kv_heads=settings.num_key_value_heads or settings.num_attention_heads,
        head_dim=head_dim,
        vocab=settings.vocab_size,
        context=context,
        eps=settings.rms_norm_eps,
        rope_base=base,
        rope_dims=head_dim,
        rope_style="neox",
        rope_factors=factors,
        rope_gain=gain,
        windows=settings.windows(),
        biases=settings.biases(),
        experts=(settings.num_local_experts or settings.num_experts) if mixture else 0,
        experts_used=settings.num_experts_per_tok if mixture else 0,
        normalize_top_k=mixture and settings.norm_topk_prob,
        stop_tokens=settings.stop_tokens() | generation.stop_tokens(),
    )
    return config, settings.tie_word_embeddings
