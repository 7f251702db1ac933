"""Every plan that generating from a model can need, for any target, with no weight read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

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


@dataclass(frozen=True)
class StepClass:
    """A call of one of `Steps`, which stands for all that share its plan."""

    step: str
    tokens: int = 1
    keys: int = 0
    wanted: str = "last"

    def __str__(self) -> str:
        sizes = f"-m{self.tokens}-s{self.keys}" * bool(self.keys)
        return self.step + sizes + f"-{self.wanted}" * (self.wanted != "last")


def step_classes(on_gpu: bool, context: int) -> Iterator[StepClass]:
    chunk = chunk_size(on_gpu)
    yield StepClass("choose")
    for keys in sorted({keys_for(length) for length in _both_sides_of_powers(context)}):
        yield StepClass("decode", 1, keys)
        if chunk <= keys and chunk < context:
            yield StepClass("read", chunk, keys, "nothing")
        for tokens in _both_sides_of_powers(min(chunk, keys, context)):
            if keys > chunk or keys_for(tokens) == keys:
                yield StepClass("read", tokens, keys)


def plans_of_model(checkpoint: Checkpoint, quantize: str | None, target: Target, context: int) -> Iterator[Plan]:
    """For one sequence of up to `context` tokens, with the default cache and no sampling. Plans may repeat."""
    config, parameters = checkpoint.config, Parameters(checkpoint, None, quantize, lambda weight: None)
    steps, state = Steps(config, parameters), Spec((5, 1), "i64")
    dtype, width = cache_form(default_cache(parameters, not target.is_gpu), config.head_dim)
    for each in step_classes(target.is_gpu, min(context, config.context)):
        memory = [Spec((config.kv_heads, 1, each.keys, width), dtype)] * (2 * config.layers)
        if each.step == "choose":
            yield steps.choose.plan(Spec((1, config.hidden), "f32"), state, None, 0, target=target)
        elif each.step == "decode":
            yield steps.decode.plan(state, memory, each.keys, None, target=target)
        else:
            yield steps.read.plan(Spec((4, each.tokens), "i64"), memory, 0, each.keys, each.wanted, target=target)
