"""Opening a language model of any kind."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from treadle import models


def load_model(path_or_name: str | os.PathLike[str], *settings: Any, **named: Any) -> models.Model:
    """Opens an onnxruntime-genai folder, or anything that `treadle.models.load_model` does, with the same settings."""
    folder = Path(os.path.expanduser(path_or_name))
    if not (folder / "genai_config.json").is_file():
        return models.load_model(path_or_name, *settings, **named)
    from treadle.onnx.genai import load_genai

    return load_genai(folder, *settings, **named)


load_model.__wrapped__ = models.load_model  # type: ignore[attr-defined]
