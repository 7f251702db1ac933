"""Reading a model's settings into typed records, with errors that name the file and the key."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from treadle.errors import InputError
from treadle.files import read_utf8

# The bounds are far above any real model's. They keep a damaged file from asking for a huge loop or table.
MAX_SMALL_COUNT = 4096  # layers, heads, experts and the values in a head
Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Index = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
SmallCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_SMALL_COUNT)]
Positive = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Base = Annotated[float, msgspec.Meta(gt=1, le=1e30)]


def convert[Record](values: object, record: type[Record], source: Path) -> Record:
    """Check decoded values against a record's annotations."""
    try:
        return msgspec.convert(values, record)
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {error}") from error


def read_text(path: Path) -> str:
    return read_utf8(path, "model's text file", 256)


def parse_json(text: str | bytes, source: Path) -> dict[str, Any]:
    """A JSON object. Python's own parser takes the `Infinity` and `NaN` that transformers may write."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} does not hold valid JSON: {error}") from error
    return convert(values, dict[str, Any], source)


def read_json[Record](path: Path, record: type[Record], optional: bool = False) -> Record:
    """A JSON file as a record. An optional file that is absent gives the record's defaults."""
    return convert({} if optional and not path.exists() else parse_json(read_text(path), path), record, path)
