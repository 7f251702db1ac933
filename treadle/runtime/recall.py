"""Finding a schedule's code in the cache without tracing it, which is a quarter of a model's start-up.

The cache's own key is a hash of the traced code, and so is never stale. This shortcut is keyed on the schedule and on
the state of Treadle's source files instead. So it serves only schedules made wholly of Treadle's own code, and only
inside `recalling()`, where a model's kernels are made.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType
from typing import Any

from treadle.lang import Kernel, Target
from treadle.targets import Module, compile_all, store
from treadle.targets.compiler import PIPELINE

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
is_recalling = ContextVar("is_recalling", default=False)


class _Foreign(Exception):
    """A schedule holds something whose code may change unseen."""


@contextmanager
def recalling() -> Iterator[None]:
    before = is_recalling.set(True)
    try:
        yield
    finally:
        is_recalling.reset(before)


def _state_of_sources() -> str:
    folders = os.walk(_PACKAGE, followlinks=True)
    paths = sorted(os.path.join(folder, name) for folder, _, names in folders for name in names if name.endswith(".py"))
    return store.key_of(*(f"{path} {(s := os.stat(path)).st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for path in paths))


#: It is taken as the files are imported, so that code which is edited while it runs is not filed as the new code.
_SOURCES = _state_of_sources()


def _describe(thing: Any, seen: dict[int, tuple[Any, str]]) -> str:
    if thing is None or type(thing) in (bool, int, float, str):
        return repr(thing)
    if id(thing) not in seen:
        seen[id(thing)] = thing, "itself"
        name, parts = _parts(thing)
        seen[id(thing)] = thing, store.key_of(name, *(_describe(part, seen) for part in parts))
    return seen[id(thing)][1]


def _parts(thing: Any) -> tuple[str, Sequence[Any]]:
    named = thing if isinstance(thing, FunctionType | BuiltinFunctionType | type) else type(thing)
    name = f"{named.__module__}.{named.__qualname__}"
    if isinstance(thing, tuple | list | Mapping) and name.startswith(("builtins.", "treadle.")):
        return name, list(thing.items() if isinstance(thing, Mapping) else thing)
    if isinstance(thing, FunctionType) and thing.__code__.co_filename.startswith(_PACKAGE):
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        places = repr(list(thing.__code__.co_positions()))  # Lambdas on one line may differ in nothing else here.
        return name, [places, thing.__code__.co_code.hex(), thing.__defaults__, thing.__kwdefaults__, *cells]
    if (named is thing and name.startswith(("_operator.", "builtins."))) or type(thing).__name__ == "ufunc":
        return f"{name} {thing.__name__}", []
    if name.startswith("treadle.") and not isinstance(thing, FunctionType):
        if named is thing:
            return name, []
        if dataclasses.is_dataclass(thing):
            return name, [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    raise _Foreign


def recall(
    schedules: Sequence[Any], target: Target, trace: Callable[[Any], Kernel], finished: Callable[[Module], None]
) -> dict[Any, tuple[Module, bytes]]:
    """The module and the code of each schedule."""
    chip, seen = repr((target.name, target.llvm, target.processors)), dict[int, tuple[Any, str]]()
    built, traced = {}, {}
    for schedule in schedules:
        try:
            note = store.key_of(PIPELINE, _SOURCES, chip, _describe(schedule, seen))
        except _Foreign:
            note, seen = "", {}
        if note and (text := store.fetch(note)) and (code := store.fetch((found := json.loads(text))[-1])):
            built[schedule] = Module(found[0], tuple(found[1]), found[2], found[3], target.llvm, found[-1]), code
        else:
            traced[schedule] = note, Module.of(trace(schedule), target)
    codes = compile_all([module for _, module in traced.values()], finished)
    for schedule, (note, module) in traced.items():
        built[schedule], facts = (module, codes[module.key]), dataclasses.astuple(module)[:4]
        if note:
            store.keep(note, json.dumps([*facts, module.key]).encode())
    return built
