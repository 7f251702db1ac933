"""The calls of the shipped ops that make up a model, at its own sizes and in its own formats."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.manifest import Call, read_manifest
from treadle.manifest.schema import PLAIN, TOKENS
from treadle.models.checkpoint import open_checkpoint
from treadle.models.config import Config
from treadle.models.parameters import Parameters, Part

#: One count for each family of routes.
MODEL_TOKENS = (1, 8, 65)
_KEYS = 256
#: The reference holds a weight in float64, so a longer vocabulary or stack of experts is cut to this.
_MOST_ELEMENTS = 1 << 26

Use = tuple[str, Any, dict[str, int], str]


def _sizes(weight: Any) -> dict[str, int]:
    *stack, n, k = weight.shape
    sizes = {"n": min(n, _MOST_ELEMENTS // k), "k": k}
    return sizes | {"experts": min(stack[0], max(_MOST_ELEMENTS // (n * k), 2))} if stack else sizes


def _layer(config: Config, layer: Part) -> Iterator[Use]:
    """A fused op takes one format, so it is called in that of each of its weights."""
    heads = {"kv_heads": config.kv_heads, "d": config.head_dim, "s": _KEYS}
    style = "adjacent" if config.rope_style == "adjacent" else PLAIN
    for weight in layer.attn_q, layer.attn_k, layer.attn_v:
        yield "norm_qkv", weight.format, {"k": config.hidden, "heads": config.heads, **heads}, style
    yield "attention", "f16", {"group": config.heads // config.kv_heads, **heads}, "causal"
    for weight in filter(None, [layer.attn_output, layer.ffn_down]):
        yield "matmul_residual", weight.format, _sizes(weight), PLAIN
    for weight in filter(None, [layer.ffn_gate, layer.ffn_up]):
        yield "norm_gated_matmul", weight.format, _sizes(weight), PLAIN
    if config.experts:
        yield "matmul", layer.ffn_gate_inp.format, _sizes(layer.ffn_gate_inp), PLAIN
        for op, weight in ("gated_matmul_id", layer.ffn_gate_exps), ("matmul_id", layer.ffn_down_exps):
            yield op, weight.format, _sizes(weight) | {"chosen": config.experts_used}, PLAIN


def calls_of_model(model: str | Path, quantize: str | None, tokens: Sequence[int] = MODEL_TOKENS) -> list[Call]:
    checkpoint, manifest = open_checkpoint(model), read_manifest()
    config, parameters = checkpoint.config, Parameters(checkpoint, None, quantize, lambda weight: None)
    head = parameters.output or parameters.token_embd
    uses: list[Use] = [
        ("get_rows", parameters.token_embd.format, _sizes(parameters.token_embd), PLAIN),
        *(use for layer in parameters.layers for use in _layer(config, layer)),
        ("matmul", head.format, _sizes(head), PLAIN),
        ("argmax", None, {"n": config.vocab}, PLAIN),
    ]
    calls = (
        Call(manifest.entry(op), {TOKENS: count, **sizes}, getattr(format, "name", format), "f32", variant)
        for op, format, sizes, variant in uses
        for count in tokens
    )
    return list({str(call): call for call in calls}.values())
