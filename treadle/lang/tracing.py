"""Recording a kernel: the state behind every word of the language."""

from __future__ import annotations

import linecache
import os
import sys
import threading
from collections.abc import Callable
from itertools import count
from typing import Any

from treadle.errors import TraceError
from treadle.lang.chip import Target
from treadle.lang.ir import Block, Kernel, Line, Statement

_HERE = tuple(os.path.join(os.path.dirname(os.path.dirname(__file__)), part, "") for part in ("lang", "graph"))
_state = threading.local()


class Trace:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.blocks: list[Block] = [kernel.body]
        self.numbers = count()
        self.shared_in_use = 0
        self.lasting: list[Statement] = []
        #: Values that stand in for parameters, and for the block's index.
        self.stand_ins: dict[str, Any] = {}

    @property
    def is_looping(self) -> bool:
        return any(block.statements[-1].op in ("loop", "repeat") for block in self.blocks[:-1])


def current() -> Trace:
    found: Trace | None = getattr(_state, "trace", None)
    if found is None:
        raise mistake("this is a word of the kernel language, and no kernel is being traced")
    return found


def target() -> Target:
    """The target of the kernel being traced."""
    return current().target


def trace(name: str, body: Callable[[], None], target: Target, threads: int = 1, residency: int = 1) -> Kernel:
    """Runs `body` once, and returns what it did as a kernel for blocks of `threads` threads."""
    kernel = Kernel(name, threads, residency)
    outer = getattr(_state, "trace", None)
    _state.trace = recording = Trace(kernel, target)
    try:
        body()
    finally:
        _state.trace = outer
    if len(recording.blocks) > 1:
        raise TraceError(f"{name}: Python's break or return left a run-time loop; use `when` or `leave` instead")
    for statement in recording.lasting:  # These go above everything that is reused.
        statement.detail = (kernel.shared_bytes + -kernel.shared_bytes % 16, statement.detail[1])
        kernel.shared_bytes = sum(statement.detail)
    if kernel.shared_bytes > target.shared_bytes:
        raise TraceError(
            f"{name} needs {kernel.shared_bytes} bytes of shared memory, and {target.name} has {target.shared_bytes}"
        )
    return kernel


def user_line() -> Line:
    """The innermost line outside the language and the graph."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_code.co_filename.startswith(_HERE) or "contextlib" in frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def describe(line: Line) -> str:
    return f"{line[0]}:{line[1]}: {linecache.getline(*line).strip()}"


def mistake(message: str) -> TraceError:
    return TraceError(f"{message}\n  at {describe(user_line())}")
