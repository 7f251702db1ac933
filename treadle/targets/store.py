"""The on-disk kernel cache. An entry is a digest and then the code, so a damaged one reads as absent."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from treadle.files import write_whole


def folder() -> Path:
    return Path(os.environ.get("TREADLE_CACHE") or platformdirs.user_cache_dir("treadle"))


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def fetch(key: str) -> bytes | None:
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    digest, code = entry[:32], entry[32:]
    return code if hashlib.sha256(code).digest() == digest else None


def keep(key: str, code: bytes) -> bytes:
    """Stores the code atomically, and returns it. A folder that cannot be written only costs a later compile."""
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(folder() / key, hashlib.sha256(code).digest() + code)
    return code
