"""What the simulator reports."""

from __future__ import annotations

import numpy as np

from treadle.errors import DeviceError


class KernelFault(DeviceError):
    """A simulated kernel broke a rule of the hardware. The message has the motif's line."""


class Violation(Exception):
    """A fault that does not know its kernel and line yet. `earlier` is the site of the access that it clashes with."""

    def __init__(self, message: str, earlier: int | None = None) -> None:
        super().__init__(message)
        self.earlier = earlier


def check_alignment(addresses: np.ndarray, threads: np.ndarray, alignment: int, action: str) -> None:
    if np.count_nonzero(excess := addresses & alignment - 1):
        first = np.flatnonzero(excess)[0]
        raise Violation(
            f"misaligned access: thread {threads[first]} {action} at {excess[first]} past a multiple of {alignment}"
        )
