"""Reading a file whole, up to a stated size, and writing one whole."""

from __future__ import annotations

import io
import uuid
from pathlib import Path

from treadle.errors import InputError


def read_limited(path: Path, kind: str, mebibytes: int) -> bytes:
    """A pipe or a device has no size to ask for, so the limit is on what is read."""
    try:
        with path.open("rb") as file:
            content = file.read((mebibytes << 20) + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {kind} {path!s:.200}: {getattr(error, 'strerror', error)}") from None
    if len(content) > mebibytes << 20:
        raise InputError(f"{path} is larger than {mebibytes} MiB, the limit for a {kind}. Is it the right file?")
    return content


def read_utf8(path: Path, kind: str, mebibytes: int) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_limited(path, kind, mebibytes)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as a {kind} must be. Save it as UTF-8.") from None


def write_whole(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
