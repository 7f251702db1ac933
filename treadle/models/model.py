"""A loaded language model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from treadle.errors import InputError, unknown
from treadle.graph.nodes import Options
from treadle.graph.tensor import numbers_as_array
from treadle.lang import DType, bf16, f16, f32, u8
from treadle.models.batch import Batch, Sampling, keys_for, refuse_unused_sampling
from treadle.models.checkpoint import Checkpoint, open_checkpoint
from treadle.models.parameters import Parameters
from treadle.models.steps import Steps
from treadle.models.tokenizer import Tokenizer
from treadle.motifs.checks import count, number
from treadle.motifs.formats import Weight
from treadle.motifs.formats.legacy import Q8_0
from treadle.runtime import Device, best_device, open_device
from treadle.runtime.libraries import host_view

CACHES = {"f16": f16, "bf16": bf16, "f32": f32, "q8_0": u8}

#: Called with the bytes of weights that are ready on the device, and with the bytes of all of them.
Progress = Callable[[int, int], None]


def cache_form(name: str, head: int) -> tuple[DType, int]:
    """A cache's element type, and how many elements hold one head."""
    if name.lower() not in CACHES:
        raise unknown("cache format", name, CACHES)
    if CACHES[name.lower()] is not u8:
        return CACHES[name.lower()], head
    if head % Q8_0.block:
        raise InputError(f"a q8_0 cache needs heads in multiples of {Q8_0.block}, and this model's are {head}")
    return u8, head // Q8_0.block * Q8_0.size


def default_cache(parameters: Parameters, on_host: bool, precision: str = "default") -> str:
    """Where the products are wholly f32, an f16 cache would be the largest error by far."""
    unrounded = {"f32", "bf16"} if on_host else {"f32"}
    formats = {weight.format.name for weight in parameters.weights}
    return "f32" if precision == "exact" or formats <= unrounded else "f16"


class Model:
    """Every call starts from an empty cache. Weights are packed, and kernels compiled, when first needed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Device,
        quantize: str | None,
        context: int | None,
        cache: str | None,
        precision: str,
        progress: Progress | None,
    ) -> None:
        self.checkpoint, self.config, self.device = checkpoint, checkpoint.config, device
        self.context = self.config.context if context is None else count(context, "context")
        if self.context > self.config.context:
            raise InputError(
                f"context={context} is more than the {self.config.context} tokens that this model was made for"
            )
        self.precision, self._progress, self._ready = Options().within(None, precision).precision, progress, 0
        self.steps = self._make_steps(quantize)
        self.parameters = self.steps.model
        cache = default_cache(self.parameters, device.is_host, self.precision) if cache is None else cache
        self._cache = cache_form(cache, self.config.head_dim)
        self._spare: list[Batch] = []

    def _make_steps(self, quantize: str | None) -> Steps:
        return Steps(self.config, Parameters(self.checkpoint, self.device, quantize, self._packed))

    def _packed(self, weight: Weight) -> None:
        self._ready += weight.nbytes
        if self._progress is not None:
            self._progress(min(self._ready, self.parameters.nbytes), self.parameters.nbytes)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.checkpoint.tokenizer is None:
            raise InputError(f"{self.checkpoint.path} holds no tokenizer, so it takes only token ids")
        return self.checkpoint.tokenizer

    def _tokens(self, token_ids: Any, room: int) -> np.ndarray:
        tokens = numbers_as_array(token_ids) if isinstance(token_ids, list | tuple) else host_view(token_ids)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise InputError("token ids are a flat list of whole numbers; `generate` takes text")
        if len(tokens) + room > self.context + 1 or len(tokens) > self.context:
            raise InputError(f"the prompt has {len(tokens)} tokens, and the context holds {self.context}")
        if outside := tokens[(tokens < 0) | (tokens >= self.config.vocab)].tolist():
            raise InputError(f"token id {outside[0]} is outside this model's 0 to {self.config.vocab - 1}")
        return tokens.astype(np.int64)

    @contextmanager
    def _batch(self, sequences: int, length: int) -> Iterator[Batch]:
        """The last call's caches and graphs are used again if they fit."""
        batch = self._spare.pop() if self._spare else None
        if batch is None or batch.sequences != sequences or batch.capacity < length:
            del batch  # Its memory is needed for the new one.
            capacity = keys_for(length) if length < 2048 else -(-length // 2048) * 2048
            batch = Batch(self.steps, self.device, sequences, capacity, self._cache, self.precision)
        try:
            yield batch
        finally:
            self._spare[:] = [batch]

    def logits(self, token_ids: Any) -> np.ndarray:
        """The f32 logits [T, vocab] after each token."""
        tokens = self._tokens(token_ids, 0)
        with self._batch(1, len(tokens)) as batch:
            chunks = [chunk.numpy() for chunk in batch.read(0, tokens, "all")]
        return np.concatenate(chunks) if chunks else np.empty((0, self.config.vocab), np.float32)

    def stream_batch(
        self,
        prompts: Sequence[Any],
        max_tokens: int = 128,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[list[int]]:
        """Yields one id for each sequence at each step, until all have given a stop token or the context is full.

        A sequence that has stopped goes on beside the others: drop what follows its first id in `config.stop_tokens`.
        """
        sequences, max_tokens = [self._tokens(prompt, 1) for prompt in prompts], count(max_tokens, "max_tokens", 0)
        if not sequences or not all(map(len, sequences)):
            raise InputError("there must be at least one prompt, and each needs at least one token")
        if top_p is not None and number(top_p, "top_p", 0) > 1:
            raise InputError(f"top_p may be at most 1, not {top_p}")
        sampling = Sampling(
            number(temperature, "temperature", 0), top_k and min(count(top_k, "top_k", 0), self.config.vocab), top_p
        )
        refuse_unused_sampling(sampling.temperature, top_k, top_p, seed)
        seeds = np.random.default_rng(None if seed is None else count(seed, "seed", 0)).integers(
            1 << 62, size=len(sequences)
        )
        longest = max(map(len, sequences))
        total = min(max_tokens, self.context + 1 - longest)

        def steps() -> Iterator[list[int]]:
            running = set(range(len(sequences)))
            with self._batch(len(sequences), longest + total - 1) as batch:
                for tokens in batch.generate(sequences, total, sampling, seeds):
                    yield tokens
                    running = {index for index in running if ignore_eos or tokens[index] not in self.config.stop_tokens}
                    if not running:
                        return

        return steps() if total else iter(())

    def stream(
        self, token_ids: Any, max_tokens: int = 128, temperature: float = 0.0, ignore_eos: bool = False, **sampling: Any
    ) -> Iterator[int]:
        """Yields the ids that follow, without the stop token. It also takes `top_k`, `top_p` and `seed`."""
        steps = self.stream_batch([token_ids], max_tokens, temperature, ignore_eos, **sampling)
        return (token for (token,) in steps if ignore_eos or token not in self.config.stop_tokens)

    def stream_text(
        self, prompt: str | Sequence[Mapping[str, Any]], max_tokens: int = 128, **options: Any
    ) -> Iterator[str]:
        """Yields the reply to a user's message, or to a list of chat messages, piece by piece.

        A model with no chat template continues the text instead.
        """
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            tokens = (
                tokenizer.chat([{"role": "user", "content": prompt}])
                if tokenizer.template
                else tokenizer.encode(prompt)
            )
        else:
            tokens = tokenizer.chat(prompt)
        return tokenizer.decode_stream(self.stream(tokens, max_tokens, **options))

    def generate(self, prompt: str | Sequence[Mapping[str, Any]], max_tokens: int = 128, **options: Any) -> str:
        return "".join(self.stream_text(prompt, max_tokens, **options))


def load_model(
    path_or_name: str | os.PathLike[str],
    device: str | None = None,
    quantize: str | None = None,
    context: int | None = None,
    cache: str | None = None,
    precision: str = "default",
    progress: Progress | None = None,
) -> Model:
    """Opens a GGUF file, a safetensors folder or a Hugging Face name, by default for the first GPU or else the CPU.

    `quantize` converts the weights to a format. `context` lowers the model's own limit on a sequence's length.
    `cache` is f32, f16, bf16 or q8_0. By default it is f32 if `precision` is "exact" or every weight is f32 (or on a
    CPU, bf16), and otherwise f16.
    """
    chosen = best_device() if device is None else open_device(device)
    return Model(open_checkpoint(path_or_name), chosen, quantize, context, cache, precision, progress)
