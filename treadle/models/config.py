"""What a decoder needs to know about a model, whichever kind of file it came from, and the tensors that implies."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import InputError
from treadle.models.settings import MAX_SMALL_COUNT
from treadle.models.stored import StoredTensor

QKV = frozenset({"attn_q", "attn_k", "attn_v"})
ATTENTION = QKV | {"attn_output"}
FEED_FORWARD = frozenset({"ffn_gate", "ffn_up", "ffn_down"})

# Each architecture, and the projections that may have a bias in it.
ARCHITECTURES = {"llama": ATTENTION | FEED_FORWARD, "qwen2": QKV, "qwen3": ATTENTION, "qwen3moe": ATTENTION}


@dataclass(frozen=True, kw_only=True)
class Config:
    """A pre-norm decoder with RMSNorm, rope, grouped-query attention and SwiGLU."""

    architecture: str
    layers: int
    hidden: int
    ffn: int  # of one expert, in a mixture
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    eps: float
    rope_base: float
    rope_dims: int
    rope_style: str  # "neox" or "adjacent"
    rope_factors: tuple[float, ...] | None  # a divisor for each of the rope_dims / 2 frequencies
    rope_gain: float  # multiplies the sines and cosines, for both Q and K
    windows: tuple[int | None, ...]  # for each layer: the keys that a query sees, itself included, or None for all
    biases: frozenset[str]  # the projections that have a bias in every layer, such as "attn_q"
    experts: int  # 0 in a dense model
    experts_used: int
    normalize_top_k: bool  # whether the chosen experts' softmax weights are rescaled to sum to 1
    stop_tokens: frozenset[int]

    def __post_init__(self) -> None:
        rules = {
            f"{self.heads} heads do not divide among {self.kv_heads} KV heads": self.heads % self.kv_heads,
            f"rope cannot turn {self.rope_dims} of a head's {self.head_dim} values in pairs": (
                self.rope_dims % 2 or not 0 < self.rope_dims <= self.head_dim
            ),
            f"{self.experts_used} of {self.experts} experts are used": self.experts_used > self.experts,
            f"{len(self.windows)} layer types are given for {self.layers} layers": len(self.windows) != self.layers,
        }
        for fault, broken in rules.items():
            if broken:
                raise InputError(f"the model's settings disagree: {fault}")

    @property
    def qk_norm(self) -> bool:
        """Whether each head of Q and K goes through an RMSNorm before rope."""
        return self.architecture in ("qwen3", "qwen3moe")


def default_head_dim(hidden: int, heads: int) -> int:
    """The size of a head in a file that does not state it."""
    if not 0 < hidden // heads <= MAX_SMALL_COUNT:
        raise InputError(f"the model's settings disagree: {heads} heads cannot share a width of {hidden}")
    return hidden // heads


def tensor_shapes(config: Config, tied: bool) -> dict[str, tuple[int, ...]]:
    """Every tensor that the model uses, under its GGUF name."""
    hidden, queries, keys = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim
    stack, suffix = ((config.experts,), "_exps") if config.experts else ((), "")
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        f"ffn_gate{suffix}": (*stack, config.ffn, hidden),
        f"ffn_up{suffix}": (*stack, config.ffn, hidden),
        f"ffn_down{suffix}": (*stack, hidden, config.ffn),
    }
    if config.qk_norm:
        layer["attn_q_norm"] = layer["attn_k_norm"] = (config.head_dim,)
    if config.experts:
        layer["ffn_gate_inp"] = (config.experts, hidden)
    shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": (config.vocab, hidden)}
    for number in range(config.layers):
        for name, shape in layer.items():
            shapes[f"blk.{number}.{name}.weight"] = shape
            if name in config.biases:
                shapes[f"blk.{number}.{name}.bias"] = shape[:1]
    shapes["output_norm.weight"] = (hidden,)
    if not tied:
        shapes["output.weight"] = (config.vocab, hidden)
    return shapes


def _some(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:3]) + (f" and {len(quoted) - 3} more" if len(quoted) > 3 else "")


def check_tensors(
    source: Path, config: Config, tensors: Mapping[str, StoredTensor], tied: bool
) -> dict[str, StoredTensor]:
    """The tensors in the order of their use, once they are exactly those that the settings call for."""
    shapes = tensor_shapes(config, tied)
    faults = []
    if missing := _some(name for name in shapes if name not in tensors):
        faults.append(f"lacks {missing}")
    if unused := _some(name for name in tensors if name not in shapes):
        faults.append(f"has {unused}, which would be ignored")
    if faults:
        raise InputError(f"{source} is not a plain {config.architecture} model: it {'; it '.join(faults)}")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise InputError(
                f"{source}: tensor {name!r} has shape {tensors[name].shape}, but the model's settings call for {shape}"
            )
    return {name: tensors[name] for name in shapes}
