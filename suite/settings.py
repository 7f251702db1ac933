"""What a run is asked to do. The command line imports this, so it stays free of pytest."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from treadle.errors import InputError

DEFAULT_TIMEOUT = 120.0


class Output(StrEnum):
    FAILED = "failed"
    ALL = "all"
    NONE = "none"


@dataclass(frozen=True)
class Settings:
    paths: Sequence[Path] = ()
    list_only: bool = False
    pattern: str | None = None
    cases: Sequence[str] = ()
    jobs: int | None = None
    output: Output = Output.FAILED
    devices: Sequence[str] = ()
    timeout: float = DEFAULT_TIMEOUT
    junit: Path | None = None
    manifest: Path | None = None
    model: str | None = None
    quantize: str | None = None
    full: bool = False
    seed: int = 0
    transports: Sequence[str] = ()

    def __post_init__(self) -> None:
        inputs = [*self.paths, *filter(None, [self.manifest])]
        for path in inputs:
            if not path.exists():
                raise InputError(f"{path} does not exist. Check the path.")
        if self.quantize and not self.model:
            raise InputError("--quantize needs --model")
        if self.model and (inputs or self.full):
            raise InputError("--model chooses the cases, so leave out PATH, --manifest and --full")
        if self.jobs is not None and self.jobs < 1:
            raise InputError(f"--jobs must be 1 or more, not {self.jobs}")
        if self.jobs and self.transports:
            raise InputError("--tx sets the number of workers, so leave out --jobs and write it as --tx '4*SPEC'")
        if not self.timeout > 0:
            raise InputError(f"--timeout must be a positive number of seconds, not {self.timeout:g}")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise InputError(f"--filter '{self.pattern}' is not a regular expression: {error}") from None
        if self.junit and self.junit.exists():
            named = [*inputs, *map(Path, filter(None, [self.model]))]
            sources = (source for path in named for source in (path, *path.rglob("*.py")))
            # A manifest or a case may bring in any Python or TOML file, and only running it would tell which.
            is_source = self.junit.resolve().suffix in (".py", ".toml")
            if is_source or any(source.exists() and self.junit.samefile(source) for source in sources):
                raise InputError(f"--junit {self.junit} would overwrite an input. Name another file.")

    @property
    def model_options(self) -> list[str]:
        model = self.model and (Path(self.model).absolute() if Path(self.model).exists() else self.model)
        return [f"--{name}={value}" for name, value in (("model", model), ("quantize", self.quantize)) if value]

    def repeat_command(self, case: str, device: str | None) -> str:
        words = ["treadle", "suite", *map(str, self.paths), "--case", case, "--seed", str(self.seed)]
        words += ["--device", device] if device else []
        words += ["--manifest", str(self.manifest)] if self.manifest else []
        words += self.model_options
        words += ["--full"] if self.full else []
        words += ["--timeout", f"{self.timeout:g}"] if self.timeout != DEFAULT_TIMEOUT else []
        return shlex.join(words)
