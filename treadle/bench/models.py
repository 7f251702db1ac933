"""Timing a model by the wall clock, through its public API, with every token delivered to the host."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from treadle.bench.costs import cost_of_step
from treadle.bench.limits import READ, read_beside, rotation_bytes
from treadle.bench.profiles import Profile, profile
from treadle.bench.report import TOKENS_PER_SECOND, Row, figure_text
from treadle.errors import InputError, TreadleError
from treadle.models.batch import Sampling, chunk_size
from treadle.models.model import Model
from treadle.runtime import Array
from treadle.runtime.timing import SPIN_SECONDS, Work, typical
from treadle.suite.judge import WrongResult

#: Routes round differently, so a near tie may go either way. A token picked by chance lies about four
#: standard deviations of the logits below the best, and the checked ones may lie this far below it on average.
_MOST_SHORTFALL, _CHECKED_TOKENS = 0.25, 16
#: The steps of decode between two samples of the read rate.
_TURN = 8


@dataclass(frozen=True)
class Task:
    """With nothing to generate, the prompt is timed. Otherwise only the tokens after the prompt's own are."""

    prompt: int = 1
    generate: int = 0
    batch: int = 1

    def __str__(self) -> str:
        if not self.generate:
            return f"prefill {self.prompt}"
        return "decode" + f" batch {self.batch}" * (self.batch > 1) + f" depth {self.prompt}" * (self.prompt > 1)

    @property
    def tokens(self) -> int:
        return self.batch * (self.generate or self.prompt)


#: Runs a task, and returns its tokens per second.
Peer = Callable[[Task], float]


def _last_logits(model: Model, tokens: np.ndarray, count: int) -> np.ndarray:
    """The end of `model.logits`. All of it can be many gigabytes."""
    rows = np.empty((0, model.config.vocab), np.float32)
    with model._batch(1, len(tokens)) as batch:
        for chunk in batch.read(0, tokens, "all"):
            tail = np.empty((min(count, chunk.shape[0]), model.config.vocab), np.float32)
            model.device.read(chunk.buffer.address + (chunk.shape[0] - len(tail)) * tail[0].nbytes, tail)
            rows = np.concatenate([rows, tail])[-count:]
    return rows


def check_tokens(model: Model, prompt: np.ndarray, generated: np.ndarray) -> None:
    """The tokens that were generated one by one must be those that a prefill of the whole text favours."""
    chosen = generated[-_CHECKED_TOKENS:]
    logits = _last_logits(model, np.concatenate([prompt, generated[:-1]]), len(chosen))
    if not np.isfinite(logits).all():
        raise WrongResult("the model's logits are not all finite")
    shortfall = (logits.max(1) - logits[np.arange(len(chosen)), chosen]) / logits.std(1)
    if not shortfall.mean() <= _MOST_SHORTFALL:
        raise WrongResult(f"decode disagrees with prefill, by {shortfall.mean():.2f} standard deviations of the logits")


class ModelBench:
    """Making one compiles, runs and checks the task. `measure` then only times."""

    def __init__(self, model: Model, task: Task, peers: Mapping[str, Peer] | None = None) -> None:
        if task.prompt + task.generate > model.context:
            raise InputError(f"{task} needs {task.prompt + task.generate} tokens; the context holds {model.context}")
        self.model, self.task, self.peers = model, task, peers or {}
        self.prompts = np.random.default_rng(0).integers(0, model.config.vocab, (task.batch, task.prompt))
        generated = self._run()[1]
        for sequence in {0, task.batch - 1}:
            check_tokens(model, self.prompts[sequence], generated[:, sequence])

    def _run(self) -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        steps = self.model.stream_batch(list(self.prompts), self.task.generate + 1, ignore_eos=True)
        tokens = [next(steps)]
        first = time.perf_counter()
        tokens += steps
        return time.perf_counter() - first if self.task.generate else first - start, np.array(tokens)

    def against_read(self, row: Row, rounds: int) -> Row:
        """A CPU's decode, with its share of the read rate taken from steps and probes in turns.

        The row's own figure is the best of other runs, so a note gives the two medians that make the share.
        """
        device, turn = self.model.device, min(_TURN, self.task.generate)

        def turns() -> Iterator[Work]:
            for _ in range(rounds):
                steps = self.model.stream_batch(list(self.prompts), self.task.generate + 1, ignore_eos=True)
                next(steps)
                yield from [partial(list, islice(steps, turn)) for _ in range(self.task.generate // turn)]

        seconds, rate = read_beside(device, turns())
        notes = [*row.notes, f"in turns, {figure_text(self.task.batch * turn / seconds)} beside {rate / 1e9:.1f} GB/s"]
        if row.cost and row.cost.bytes < rotation_bytes(device):
            notes.append("small enough to stay partly in cache, which flatters the share")
        return replace(row, seconds=seconds / turn, notes=notes).against({READ: rate})

    def profile(self) -> Profile:
        """Of the first step of decode, or of the last chunk of the prompt."""
        model, task = self.model, self.task
        arguments: tuple[Any, ...]
        with model._batch(task.batch, task.prompt + task.generate) as batch:
            if task.generate:
                next(batch.generate(list(self.prompts), 1, Sampling(), np.zeros(task.batch, np.int64)))
                step, arguments = model.steps.decode, (batch.state, batch.memory, batch.visible(task.prompt + 1), None)
            else:
                list(batch.read(0, self.prompts[0], "last"))
                size = chunk_size(model.device.target.is_gpu)
                places = np.arange((task.prompt - 1) // size * size, task.prompt)
                chunk = np.stack([self.prompts[0, places], places, places, np.full(len(places), task.prompt)])
                step = model.steps.read
                arguments = (Array.of(chunk, model.device), batch.memory, 0, batch.visible(task.prompt), "last")
            return replace(profile(step, *arguments, precision=model.precision), name=str(task))

    def measure(self, rounds: int = 3, between: Callable[[], object] = lambda: None) -> Row:
        """A CPU's peers take turns with us. A GPU is not shared, so its peers run once."""
        task, device, ours, notes = self.task, self.model.device, [], []
        theirs: dict[str, list[float]] = {name: [] for name in self.peers}
        self._run()  # Another task may have replaced this one's caches and graphs.
        for turn in range(rounds):
            ours.append(self._run()[0])
            between()
            for name in list(theirs) if device.is_host or turn == rounds - 1 else ():
                try:
                    time.sleep(SPIN_SECONDS)
                    theirs[name].append(task.tokens / self.peers[name](task))
                    time.sleep(SPIN_SECONDS)
                except TreadleError as error:
                    notes.append(str(error))
                    del theirs[name]
        seconds = typical(device, ours)
        peers = {name: task.tokens / typical(device, own) for name, own in theirs.items()}
        if task.generate:
            cost = cost_of_step(self.model, task.batch, 1, task.prompt + task.generate / 2)
        else:
            cost = cost_of_step(self.model, task.batch, task.prompt, task.prompt / 2)
        step = seconds / max(task.generate, 1)
        return Row(str(task), task.tokens / seconds, TOKENS_PER_SECOND, peers, step, cost, notes=notes)
