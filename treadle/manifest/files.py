"""Reading a file that is parsed whole, up to a stated size."""

from __future__ import annotations

from pathlib import Path

from treadle.errors import InputError


def read_limited(path: Path, kind: str, mebibytes: int) -> bytes:
    """A pipe or a device has no size to ask for, so the limit is on what is read."""
    try:
        with path.open("rb") as file:
            content = file.read((mebibytes << 20) + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {kind} {path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > mebibytes << 20:
        raise InputError(f"{path} is larger than {mebibytes} MiB, the limit for a {kind}. Is it the right file?")
    return content
