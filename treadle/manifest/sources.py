"""Finding what a manifest names. Everything is imported by name, so this layer knows no op and no motif."""

from __future__ import annotations

import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.errors import InputError, TreadleError, unknown
from treadle.graph import Compiled
from treadle.targets.store import key_of


def weight_formats() -> Any:
    return import_module("treadle.motifs.formats")


def module_of(source: str) -> str:
    """The part of `module:name` or `file.py:name` before the name."""
    return source if source.endswith(".py") or ":" not in source else source.rpartition(":")[0]


def file_of(source: str, folder: Path) -> Path | None:
    module = module_of(source)
    return (folder / module).resolve() if module.endswith(".py") else None


def load_module(source: str, folder: Path) -> ModuleType:
    """A file is run once, and may import its neighbours."""
    path = file_of(source, folder)
    if path and not path.is_file():
        raise InputError(f"{path} does not exist. A source file's path starts from the manifest's folder.")
    try:
        return _run(path) if path else import_module(module_of(source))
    except TreadleError:
        raise
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f" at line {own[-1].lineno}" if own else ""
        raise InputError(f"cannot import {module_of(source)}{line}: {type(error).__name__}: {error}") from None


def _run(path: Path) -> ModuleType:
    name = f"treadle_source_{key_of(str(path))}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:  # Cached bytecode would miss an edit that keeps the file's length and the second of its last change.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_reference(source: str, folder: Path) -> Any:
    found = getattr(load_module(source, folder), source[len(module_of(source)) + 1 :], None)
    if not callable(found):
        raise InputError(f"the reference {source!r} is not a function. Write it as file.py:name or module:name.")
    return found


def load_op(source: str, default_name: str, folder: Path) -> Compiled:
    module, name = load_module(source, folder), source[len(module_of(source)) + 1 :] or default_name
    found = getattr(module, name, None)
    if not isinstance(found, Compiled):
        ops = [key for key, value in vars(module).items() if isinstance(value, Compiled)]
        if callable(found) or not ops:
            raise InputError(f"{module_of(source)} has no op {name!r}: put @treadle.op above its function")
        raise unknown(f"op in {module_of(source)}:", name, ops)
    return found
