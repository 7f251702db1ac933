"""llama.cpp's own benchmarks, as a peer."""

from __future__ import annotations

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from treadle.bench.models import Task
from treadle.errors import InputError, TreadleError
from treadle.runtime import Device

_GPU_OPTIONS = ["-ngl", "99", "-fa", "1", "-ub", "2048", "-b", "4096"]


@dataclass(frozen=True)
class LlamaCpp:
    """Called with a task, it returns tokens per second."""

    folder: Path
    model: Path
    device: Device

    def __post_init__(self) -> None:
        self._program("llama-bench")
        if not self.model.is_file():
            raise InputError(f"llama.cpp takes a GGUF file, and {self.model} is not one")

    def _program(self, name: str) -> str:
        if (found := shutil.which(name, path=self.folder.absolute())) is None:
            raise InputError(f"{self.folder} holds no {name}. Name the bin folder of a llama.cpp build.")
        return found

    def _run(self, name: str, *options: object) -> dict[str, float]:
        place = ["-ngl", "0", "-t", self.device.target.processors] if self.device.is_host else _GPU_OPTIONS
        command = [self._program(name), *map(str, ["-m", self.model.absolute(), *place, *options])]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            raise TreadleError(f"{name} gave no figure (status {done.returncode}): {done.stderr.strip()[-200:]}")
        return dict(json.loads(lines[-1]))

    def __call__(self, task: Task) -> float:
        if task.batch > 1:
            room = task.batch * -(-(task.prompt + task.generate) // 256) * 256
            sizes = ("-npp", task.prompt, "-ntg", task.generate, "-npl", task.batch, "-c", room)
            return self._run("llama-batched-bench", *sizes, "--output-format", "jsonl")["speed_tg"]
        prompt, depth = (0, task.prompt * (task.prompt > 1)) if task.generate else (task.prompt, 0)
        runs = ("-r", 1 if self.device.is_host else 3, "-o", "jsonl")
        return self._run("llama-bench", "-p", prompt, "-n", task.generate, "-d", depth, *runs)["avg_ts"]
