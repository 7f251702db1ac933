"""Ending every process that a piece of work starts, even one that leaves its session."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _set_process_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        LIBC.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def die_with_parent() -> None:
    _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _children() -> set[int]:
    if sys.platform != "linux":
        return set()
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()  # The usual answer, which saves reading all of /proc for each case.
    found = set()
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            _state, parent, *_ = Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                found.add(int(entry))
    return found


@contextmanager
def no_strays() -> Iterator[Callable[[], None]]:
    """Kills all descendants started inside the block when it ends, or earlier through the function it yields.

    Linux hands orphans to this process, so killing children until none is left reaches every generation.
    """
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)
    earlier = _children()

    def kill_all() -> None:
        while strays := _children() - earlier:
            for pid in strays:
                with suppress(ProcessLookupError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)

    try:
        yield kill_all
    finally:
        kill_all()
