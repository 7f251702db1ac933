"""Run-time loops and branches. Python's own `for` and `if` run while tracing, and so unroll and specialise."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.lang.ir import Block, Statement
from treadle.lang.tracing import current, mistake
from treadle.lang.types import boolean
from treadle.lang.value import Index, Value, agree, as_value, emit


@contextmanager
def _inside(block: Block) -> Iterator[None]:
    blocks = current().blocks
    blocks.append(block)
    yield
    blocks.pop().open = False


def _open_body() -> Block:
    statement = current().blocks[-1].statements[-1]
    statement.body = Block()
    if statement.result is not None:
        statement.result.block = statement.body
    return statement.body


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """`for i in loop(...)` is `range` at run time, for a positive step. The body is traced once."""
    start, stop, step = agree(0, start, step) if stop is None else agree(start, stop, step)
    counter = emit("loop", (start.dtype, 1), start, stop, step)
    with _inside(_open_body()):
        yield counter


@contextmanager
def repeat() -> Iterator[None]:
    """Runs its body again and again, until `leave`."""
    emit("repeat", None)
    with _inside(_open_body()):
        yield


def leave(condition: Value | bool = True) -> None:
    """Ends the innermost `repeat` if the condition holds."""
    emit("leave", None, as_value(condition))


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Runs its body in the threads where the condition holds."""
    if condition is True:
        yield
        return
    value = as_value(condition)
    if value.lanes != 1:
        raise mistake(f"`when` takes one condition, not a vector of {value.lanes}: use `select` for lanes")
    emit("if", None, value.to(boolean))
    with _inside(_open_body()):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    """Directly after a `when`: runs its body in the other threads."""
    last: Statement | None = next(reversed(current().blocks[-1].statements), None)
    if last is None or last.op != "if" or last.otherwise is not None:
        raise mistake("`otherwise` must come directly after a `with when(...)`")
    last.otherwise = Block()
    with _inside(last.otherwise):
        yield
