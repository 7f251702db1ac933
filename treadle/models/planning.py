"""Every plan that generating from a model can need, for any target, with no weight read."""

from __future__ import annotations

from collections.abc import Iterator

from treadle.graph import Plan, Spec
from treadle.lang import Target
from treadle.models.batch import chunk_size, keys_for
from treadle.models.checkpoint import Checkpoint
from treadle.models.model import cache_form, default_cache
from treadle.models.parameters import Parameters
from treadle.models.steps import Steps


def _both_sides_of_powers(most: int) -> list[int]:
    """Plans change at powers of two."""
    return sorted({min((1 << bits) + more, most) for bits in range(most.bit_length()) for more in (0, 1)} | {most})


def plans_of_model(checkpoint: Checkpoint, quantize: str | None, target: Target, context: int) -> Iterator[Plan]:
    """For one sequence of up to `context` tokens, with the default cache and no sampling. Plans may repeat."""
    config, parameters = checkpoint.config, Parameters(checkpoint, None, quantize, lambda weight: None)
    steps, state, context = Steps(config, parameters), Spec((5, 1), "i64"), min(context, config.context)
    dtype, width = cache_form(default_cache(parameters, not target.is_gpu), config.head_dim)
    chunk = chunk_size(target.is_gpu)
    yield steps.choose.plan(Spec((1, config.hidden), "f32"), state, None, 0, target=target)
    for keys in sorted({keys_for(length) for length in _both_sides_of_powers(context)}):
        memory = [Spec((config.kv_heads, 1, keys, width), dtype)] * (2 * config.layers)
        yield steps.decode.plan(state, memory, keys, None, target=target)
        if chunk <= keys and chunk < context:
            yield steps.read.plan(Spec((4, chunk), "i64"), memory, 0, keys, "nothing", target=target)
        for tokens in _both_sides_of_powers(min(chunk, keys, context)):
            if keys > chunk or keys_for(tokens) == keys:
                yield steps.read.plan(Spec((4, tokens), "i64"), memory, 0, keys, "last", target=target)
