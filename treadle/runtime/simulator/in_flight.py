"""Asynchronous accesses between their issue and their wait."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from treadle.runtime.simulator.shared_memory import Touch


class InFlight:
    """Each actor commits its accesses in groups, which finish in order."""

    def __init__(self, actors: int) -> None:
        self._committed = np.zeros(actors, np.int64)
        self._touches: list[tuple[Touch, np.ndarray]] = []

    def add(self, touch: Touch) -> None:
        self._touches.append((touch, self._committed.take(touch.actors)))

    def commit(self, actors: np.ndarray) -> None:
        self._committed[actors] += 1

    def finish(self, actors: np.ndarray, pending: int) -> Iterator[Touch]:
        """Takes out all but the last `pending` groups of these actors."""
        finished = np.zeros_like(self._committed)
        finished[actors] = self._committed[actors] - pending
        touches, self._touches = self._touches, []
        for touch, groups in touches:
            done = groups < finished.take(touch.actors)
            count = np.count_nonzero(done)
            if count < len(done):
                self._touches.append((touch.part(~done), groups[~done]) if count else (touch, groups))
            if count:
                yield touch if count == len(done) else touch.part(done)
