"""The file of tuned routes: measured winners, each for one class of problems on one chip."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import tomli

from treadle.errors import InputError
from treadle.files import read_utf8
from treadle.lang import Target
from treadle.targets.store import key_of

VERSION, VARIABLE, USUAL_FILE = 1, "TREADLE_ROUTES", "treadle-routes.toml"
Word = bool | int | float | str
_asked: list[Path | None] = []


class Winner(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    #: A digest of the table, the chip and the whole problem. `problem` says the same to people.
    key: str
    problem: str
    chip: str
    edge: str
    setting: dict[str, Word]
    #: The candidate that won, and its time.
    name: str
    microseconds: float


class Routes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: int
    routes: list[Winner] = []


def chip_of(target: Target) -> str:
    """`host` differs from one machine to the next, so a CPU goes by its instruction set."""
    return (
        target.name
        if target.is_gpu
        else " ".join([target.llvm[0].partition("-")[0], target.llvm[1], *sorted(target.features)])
    )


def _spelt(value: Any) -> str:
    if isinstance(value, Target):
        return chip_of(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelt, value))})"
    if is_dataclass(value) and not hasattr(value, "name"):
        return type(value).__name__ + _spelt(tuple(getattr(value, field.name) for field in fields(value)))
    return str(value)


def problem_key(table: str, problem: Any) -> str:
    return key_of(table, _spelt(problem))[:16]


def words_of(setting: Any) -> dict[str, Word]:
    """A setting as flat, plain data."""
    words: dict[str, Word] = {}
    for field in fields(setting) if is_dataclass(setting) else ():
        if is_dataclass(value := getattr(setting, field.name)):
            words |= {f"{field.name}_{name}": word for name, word in words_of(value).items()}
        elif value is not None:
            words[field.name] = value if isinstance(value, Word) else str(value)
    return words


def routes_file() -> Path:
    return Path(os.environ.get(VARIABLE) or USUAL_FILE)


@contextmanager
def use_routes(path: Path | None) -> Iterator[None]:
    """Plans that are made inside take this file's routes, or with None, no tuned routes at all."""
    _asked.append(path)
    try:
        yield
    finally:
        _asked.pop()


def read_routes(path: Path) -> dict[str, Winner]:
    text = read_utf8(path, "routes file", 16)
    try:
        written = tomli.loads(text)
        if written.get("version", VERSION) == VERSION:
            return {winner.key: winner for winner in msgspec.convert(written, Routes).routes}
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is not a file of tuned routes: {error}. `treadle tune` writes those.") from None
    raise InputError(f"{path} has version {written['version']!r}, and this Treadle reads version {VERSION}")


@lru_cache(maxsize=4)
def _read_once(path: Path, stamp: object) -> Mapping[str, Winner]:
    return read_routes(path)


def winner_for(table: str, problem: Any) -> tuple[Path, Winner] | None:
    """The usual file may be absent. One that is asked for by name may not."""
    if (path := _asked[-1] if _asked else routes_file()) is None:
        return None
    status = path.stat() if path.is_file() else None
    if status is None and not (_asked or os.environ.get(VARIABLE)):
        return None
    stamp = status and (status.st_ino, status.st_mtime_ns, status.st_size)
    winner = _read_once(path.absolute(), stamp).get(problem_key(table, problem))
    return None if winner is None else (path, winner)
