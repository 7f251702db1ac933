"""Some sequences being generated together: their caches, and their state on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np

from treadle.errors import DeviceError, InputError
from treadle.graph import BoundCall
from treadle.lang import DType
from treadle.models.steps import TOKEN, Steps
from treadle.runtime import Array, Device
from treadle.runtime.recall import recalling

#: Attention is planned for powers of two of keys, from this many.
FEWEST_KEYS = 128


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def on(self, device: Device) -> list[Array | None] | None:
        """The settings of `ops.sample`, or None for argmax."""
        if not self.temperature:
            return None
        settings = (self.temperature, np.float32), (self.top_k, np.int32), (self.top_p, np.float32)
        return [None if value is None else Array.of(np.array([value], dtype), device) for value, dtype in settings]


def refuse_unused_sampling(temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
    if not temperature and any(setting is not None for setting in (top_k, top_p, seed)):
        raise InputError("top-k, top-p and seed have no effect at temperature 0. Give a temperature, such as 0.8.")


def keys_for(length: int) -> int:
    return max(1 << (length - 1).bit_length(), FEWEST_KEYS)


def chunk_size(on_gpu: bool) -> int:
    """Tokens of a prompt that are read at once."""
    return 4096 if on_gpu else 512


class Batch:
    def __init__(
        self, steps: Steps, device: Device, sequences: int, capacity: int, cache: tuple[DType, int], precision: str
    ) -> None:
        """`cache` is the type of the caches' elements, and how many of those a head has."""
        config, self.steps, self.device, self.precision = steps.config, steps, device, precision
        self.sequences, self.capacity = sequences, capacity
        shape = (config.kv_heads, sequences, capacity, cache[1])
        needed = 2 * config.layers * int(np.prod(shape)) * cache[0].size
        if needed + steps.model.nbytes > device.memory_bytes:
            raise DeviceError(
                f"caches for {sequences} x {capacity} tokens take {needed / 1e9:.1f} GB, more than {device} has left"
            )
        self.memory = [Array.empty(shape, cache[0], device) for _ in range(2 * config.layers)]
        self.state = Array.empty((5, sequences), "i64", device)
        # Freeing a GPU's memory waits for all its work, so every chunk of every prompt goes to the same place.
        self._chunk = Array.empty((4, chunk_size(device.target.is_gpu)), "i64", device)
        self._decodes: dict[tuple[int, Sampling], BoundCall] = {}

    def read(self, sequence: int, tokens: np.ndarray, wanted: str) -> Iterator[Any]:
        """Reads a prompt into a sequence's cache, and yields each chunk's result."""
        size = self._chunk.shape[1]
        for start in range(0, len(tokens), size):
            positions = np.arange(start, end := min(start + size, len(tokens)))
            chunk = np.stack(
                [tokens[start:end], positions, positions + sequence * self.capacity, np.full(end - start, end)]
            )
            result = "nothing" if wanted == "last" and end < len(tokens) else wanted
            self.device.write(self._chunk.buffer.address, chunk.astype(np.int64))
            placed = replace(self._chunk, shape=chunk.shape)
            yield self._run(self.steps.read, placed, self.memory, sequence, self.visible(end), result)

    def _run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        with recalling():
            return step(*arguments, precision=self.precision)

    def visible(self, length: int) -> int:
        return min(keys_for(length), self.capacity)

    def generate(
        self, prompts: Sequence[np.ndarray], count: int, sampling: Sampling, seeds: np.ndarray
    ) -> Iterator[list[int]]:
        """Yields each sequence's next token, `count` times. A GPU works one step ahead of the host."""
        lengths = np.array([len(prompt) for prompt in prompts])
        state = np.stack(
            [0 * lengths, lengths - 1, lengths - 1 + np.arange(len(prompts)) * self.capacity, lengths, seeds]
        )
        self.device.write(self.state.buffer.address, state.astype(np.int64))
        settings = sampling.on(self.device)
        for sequence, prompt in enumerate(prompts):
            *_, hidden = self.read(sequence, prompt, "last")
            self._run(self.steps.choose, hidden, self.state, settings, sequence)
        steps = self._steps(int(lengths.max()) + 1, int(lengths.max()) + count, sampling, settings)
        if self.device.is_host:  # A step leaves the caches cold, which makes every line of Python here slow.
            tokens = np.from_dlpack(self.state)[TOKEN]
            yield tokens.tolist()
            for step in steps:
                step()
                yield tokens.tolist()
            return
        pending = self._fetch()
        for step in steps:
            step()
            earlier, pending = pending, self._fetch()
            yield earlier()
        yield pending()

    def _steps(self, length: int, end: int, sampling: Sampling, settings: object) -> Iterator[BoundCall]:
        """The step of decode for each length from this one up to `end`."""
        while length < end:
            key = (visible := self.visible(length), sampling)
            if key not in self._decodes:
                self._decodes[key] = self._run(self.steps.decode.bind, self.state, self.memory, visible, settings)
            yield from repeat(self._decodes[key], min(visible + 1, end) - length)
            length = visible + 1

    def _fetch(self) -> Callable[[], list[int]]:
        tokens = np.empty(self.sequences, np.int64)
        complete = self.device.read_later(self.state.buffer.address, tokens)

        def fetched() -> list[int]:
            complete()
            return list(tokens.tolist())

        return fetched
