"""Opening a model's files: a GGUF file, a safetensors folder, or a Hugging Face name."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from treadle.errors import InputError
from treadle.models import hub
from treadle.models.config import Config
from treadle.models.from_gguf import read_gguf_model
from treadle.models.from_safetensors import read_safetensors_model
from treadle.models.gguf_file import gguf_shards, read_gguf
from treadle.models.gguf_vocabulary import gguf_tokenizer
from treadle.models.stored import StoredTensor
from treadle.models.tokenizer import Tokenizer, folder_tokenizer


@dataclass(eq=False)
class Checkpoint:
    """A model's settings and its mapped tensors, which are exactly those that the settings call for.

    Tensors have their GGUF names. "output.weight" is absent when it is tied to "token_embd.weight".
    """

    path: Path
    config: Config
    tensors: Mapping[str, StoredTensor] = field(repr=False)
    _load_tokenizer: Callable[[], Tokenizer | None] = field(repr=False)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Built on first use. None when the files hold no tokenizer."""
        return self._load_tokenizer()


def _only_gguf(folder: Path) -> Path:
    models = sorted({gguf_shards(file.name)[0] for file in folder.glob("*.gguf")})
    if len(models) != 1:
        fix = f"Name one of its GGUF files: {', '.join(models)}" if models else "Give the folder that holds the model."
        raise InputError(f"{folder} has no config.json. {fix}")
    return folder / models[0]


def open_checkpoint(path_or_name: str | os.PathLike[str]) -> Checkpoint:
    """Read and check a model's headers. The weights are mapped, and read when they are used."""
    path = Path(os.path.expanduser(path_or_name))
    if not os.path.lexists(path):
        if not isinstance(path_or_name, str):
            raise InputError(f"{path} does not exist. Give a GGUF file or a safetensors folder.")
        path = hub.fetch(path_or_name)
    if path.is_dir():
        if (path / "config.json").exists():
            return Checkpoint(path, *read_safetensors_model(path), partial(folder_tokenizer, path.absolute()))
        path = _only_gguf(path)
    file = read_gguf(path)
    return Checkpoint(path, *read_gguf_model(file), partial(gguf_tokenizer, file))
