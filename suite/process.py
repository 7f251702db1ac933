"""Calling a function in a forked process that may crash, hang or print without end."""

import faulthandler
import io
import os
import pickle
import resource
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from tempfile import TemporaryFile
from typing import IO, NoReturn

from treadle.suite.strays import LIBC, die_with_parent, no_strays

KEPT_BYTES = 32 * 1024  # of each end of the output
_STACK_DUMP_SECONDS = 1.0


@dataclass(frozen=True)
class Ending[Result]:
    """`result` is what the function returned, or None if it did not: then `fault` says why."""

    result: Result | None
    fault: str
    output: str


class _Output:
    """The start and the end of what comes through a pipe."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.pipe = pipe
        self.open = True
        self.kept = bytearray()
        self.left_out = 0

    def read(self, patience: float) -> bool:
        if not self.open or not select.select([self.pipe], [], [], patience)[0]:
            return False
        chunk = self.pipe.read(1 << 16)
        self.open = bool(chunk)
        self.kept += chunk
        self.left_out += max(0, len(self.kept) - 2 * KEPT_BYTES)
        del self.kept[KEPT_BYTES:-KEPT_BYTES]
        return self.open

    def text(self) -> str:
        gap = f"\n[{self.left_out} bytes left out]\n".encode() if self.left_out else b""
        return (self.kept[:KEPT_BYTES] + gap + self.kept[KEPT_BYTES:]).decode(errors="replace")


def call_forked[Result](function: Callable[[], Result], timeout: float) -> Ending[Result]:
    """Nothing that `function` starts outlives this call. Its result must pickle, and must not be None."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe, TemporaryFile() as answer, TemporaryFile() as stack:
        output = _Output(pipe)
        with no_strays():
            LIBC.fflush(None)  # Otherwise the child prints the parent's buffered text again.
            pid = os.fork()
            if pid == 0:
                _be_child(function, writer, answer, stack)
            os.close(writer)
            try:
                code = _wait(pid, output, timeout)
                if code is None:
                    os.kill(pid, signal.SIGABRT)  # faulthandler answers with the line that is stuck.
                    _wait(pid, output, _STACK_DUMP_SECONDS)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
        while output.read(0):
            pass
        answer.seek(0)
        if code == 0 and (pickled := answer.read()):
            return Ending(pickle.loads(pickled), "", output.text())
        return Ending(None, "\n".join([_describe(code, timeout), *_frames(stack)]), output.text())


def _be_child(function: Callable[[], object], output: int, answer: IO[bytes], stack: IO[bytes]) -> NoReturn:
    code = 1
    try:
        pid = os.getpid()
        os.setsid()
        die_with_parent()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file of a process with a GPU takes minutes.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)
        faulthandler.enable(stack, all_threads=False)
        result = function()
        if os.getpid() == pid:  # A fork made by the function returns here too.
            pickle.dump(result, answer)
            answer.flush()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        LIBC.fflush(None)
        os._exit(code)


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    """A crash loses whatever waits in a buffer."""
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", write_through=True)


def _wait(pid: int, output: _Output, timeout: float) -> int | None:
    """The exit code, or None if time runs out. The end of the pipe proves nothing: a grandchild can hold it open."""
    deadline = time.monotonic() + timeout
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if time.monotonic() > deadline:
            return None
        if not output.read(patience=0.05):
            time.sleep(0.0005)


def _describe(code: int | None, timeout: float) -> str:
    if code is None:
        return f"timed out after {timeout:g} s; --timeout sets the limit"
    if code >= 0:
        return f"exited early with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"killed by signal {names.get(-code, -code)} ({signal.strsignal(-code)})"


def _frames(stack: IO[bytes]) -> list[str]:
    """faulthandler's frames, innermost first, down to where pytest's own begin."""
    stack.seek(0)
    frames = (line for line in stack.read().decode(errors="replace").splitlines() if line.startswith("  File"))
    return list(takewhile(lambda line: "/_pytest/" not in line, frames))
