"""A model's settings and tensors from a GGUF file."""

from typing import Annotated

import msgspec
import numpy as np
from msgspec import field

from treadle.errors import InputError, unknown
from treadle.models.config import ARCHITECTURES, QKV, Config, check_tensors, default_head_dim
from treadle.models.gguf_file import GgufFile
from treadle.models.gguf_vocabulary import read_vocabulary
from treadle.models.rope_scaling import RopeScaling
from treadle.models.settings import MAX_SMALL_COUNT, Base, Count, Index, NonNegative, Positive, SmallCount, convert
from treadle.models.stored import StoredTensor


class _Settings(msgspec.Struct, kw_only=True):
    """The keys that follow the architecture's name."""

    block_count: SmallCount
    context_length: Count
    embedding_length: Count
    feed_forward_length: Index = 0
    vocab_size: Count | None = None
    expert_count: Annotated[int, msgspec.Meta(ge=0, le=MAX_SMALL_COUNT)] = 0
    expert_used_count: Index = 0
    expert_feed_forward_length: Index = 0
    expert_weights_norm: bool = True
    heads: SmallCount = field(name="attention.head_count")
    kv_heads: SmallCount | None = field(name="attention.head_count_kv", default=None)
    head_dim: SmallCount | None = field(name="attention.key_length", default=None)
    eps: NonNegative = field(name="attention.layer_norm_rms_epsilon")
    window: Index = field(name="attention.sliding_window", default=0)
    windowed: list[bool] | None = field(name="attention.sliding_window_pattern", default=None)
    rope_base: Base = field(name="rope.freq_base", default=10000.0)
    rope_dims: SmallCount | None = field(name="rope.dimension_count", default=None)
    scaling: str = field(name="rope.scaling.type", default="linear")
    factor: NonNegative = field(name="rope.scaling.factor", default=0.0)
    older_factor: NonNegative = field(name="rope.scale_linear", default=0.0)
    trained_context: Index = field(name="rope.scaling.original_context_length", default=0)
    gain: Positive = field(name="rope.scaling.attn_factor", default=1.0)
    yarn_gain: Positive | None = field(name="rope.scaling.yarn_attn_factor", default=None)
    beta_fast: NonNegative = field(name="rope.scaling.yarn_beta_fast", default=0.0)
    beta_slow: NonNegative = field(name="rope.scaling.yarn_beta_slow", default=0.0)
    truncate: bool = field(name="rope.scaling.yarn_truncate", default=True)

    def rope_scaling(self) -> RopeScaling:
        factor = self.factor or self.older_factor or 1.0
        unscaled = self.scaling == "none" or (self.scaling == "linear" and factor == 1)
        return RopeScaling(
            rope_type="default" if unscaled else self.scaling,
            factor=factor,
            original_max_position_embeddings=self.trained_context or None,
            attention_factor=self.yarn_gain,
            beta_fast=self.beta_fast,
            beta_slow=self.beta_slow,
            truncate=self.truncate,
        )


# Keys that change what a model computes, each with the only value that these architectures follow.
_FIXED = {"attention.causal": True, "rope.scaling.yarn_ext_factor": 1, "rope.scaling.yarn_log_multiplier": 0}


def _read_settings(file: GgufFile, architecture: str) -> _Settings:
    prefix = architecture + "."
    values = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    for key, value in _FIXED.items():
        if values.get(key, value) != value:
            raise InputError(f"{file.path}: {prefix}{key} is not {value}, the only value that is supported")
    settings = convert(values, _Settings, file.path)
    mixture = architecture == "qwen3moe"
    if (settings.expert_count > 0, settings.expert_used_count > 0) != (mixture, mixture):
        raise InputError(
            f"{file.path} is a {architecture} model that uses {settings.expert_used_count} of "
            f"{settings.expert_count} experts. Experts are needed in qwen3moe, and supported only there."
        )
    return settings


def _stored_factors(file: GgufFile, tensor: StoredTensor, dims: int) -> np.ndarray:
    """Llama 3's divisors, which the converter works out and stores as a tensor."""
    if (tensor.format, tensor.shape) == ("f32", (dims // 2,)):
        factors = tensor.data.view("<f4")
        if np.all(np.isfinite(factors) & (factors > 0)):
            return factors
    raise InputError(f"{file.path}: tensor {tensor.name!r} must hold {dims // 2} positive f32 values")


def read_gguf_model(file: GgufFile) -> tuple[Config, dict[str, StoredTensor]]:
    architecture = str(file.metadata.get("general.architecture"))[:80]
    if architecture not in ARCHITECTURES:
        raise unknown("architecture", architecture, ARCHITECTURES)
    settings, tensors = _read_settings(file, architecture), dict(file.tensors)
    head_dim = settings.head_dim or default_head_dim(settings.embedding_length, settings.heads)
    dims = settings.rope_dims or head_dim
    factors, gain, context = settings.rope_scaling().resolve(settings.rope_base, dims, settings.context_length)
    if stored := tensors.pop("rope_freqs.weight", None):
        factors = tuple((_stored_factors(file, stored, dims) * np.array(factors or 1.0)).tolist())
    embedding = tensors.get("token_embd.weight")
    windowed = settings.windowed or [True] * settings.block_count
    biases = frozenset(name for name in ARCHITECTURES[architecture] if f"blk.0.{name}.bias" in tensors)
    config = Config(
        architecture=architecture,
        layers=settings.block_count,
        hidden=settings.embedding_length,
        ffn=settings.expert_feed_forward_length if settings.expert_count else settings.feed_forward_length,
        heads=settings.heads,
        kv_heads=settings.kv_heads or settings.heads,
        head_dim=head_dim,
        vocab=settings.vocab_size or (embedding.shape[0] if embedding and embedding.shape else 0),
        context=context,
        eps=settings.eps,
        rope_base=settings.rope_base,
        rope_dims=dims,
        # The converter reorders llama's Q and K rows, so that rope's partners are neighbours.
        rope_style="adjacent" if architecture == "llama" else "neox",
        rope_factors=factors,
        rope_gain=gain * settings.gain,
        windows=tuple(settings.window if sliding and settings.window else None for sliding in windowed),
        biases=QKV if architecture == "qwen2" else biases,
        experts=settings.expert_count,
        experts_used=settings.expert_used_count,
        normalize_top_k=settings.expert_count > 0 and settings.expert_weights_norm,
        stop_tokens=read_vocabulary(file).stop_tokens(),
    )
    return config, check_tensors(file.path, config, tensors, tied="output.weight" not in tensors)
