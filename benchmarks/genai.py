"""onnxruntime-genai, as a peer."""

from __future__ import annotations

import json
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from treadle.bench.models import Task
from treadle.errors import TreadleError


class Genai:
    """Called with a task, it returns tokens per second. `folder` is the output of its model builder."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.library = import_module("onnxruntime_genai")
        config = self.library.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = self.library.Model(config)
        self.vocab = json.loads((folder / "genai_config.json").read_text())["model"]["vocab_size"]

    def __call__(self, task: Task) -> float:
        length, parameters = task.prompt + task.generate + 2, self.library.GeneratorParams(self.model)
        parameters.set_search_options(batch_size=task.batch, min_length=length, max_length=length, do_sample=False)
        prompts = np.random.default_rng(0).integers(3, self.vocab, (task.batch, task.prompt), np.int32)
        try:
            generator = self.library.Generator(self.model, parameters)
            times = [time.perf_counter()]
            generator.append_tokens(prompts)
            for _ in range(task.generate + 1):
                generator.generate_next_token()
                generator.get_next_tokens()
                times.append(time.perf_counter())
        except RuntimeError as error:
            raise TreadleError(f"onnxruntime-genai failed: {error}") from None
        return task.tokens / (times[-1] - times[1] if task.generate else times[1] - times[0])
