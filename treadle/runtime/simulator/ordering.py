"""Happens-before within a block, kept as vector clocks.

An *actor* is a thread, a wave (for what several of its lanes did), or the copies that complete on one signal.
A clock holds, for each actor, the time up to which its accesses are known to have happened.
"""

from __future__ import annotations

import numpy as np

from treadle.runtime.simulator.masks import Mask

#: The time of a write that has not happened.
NEVER = np.iinfo(np.int32).max


class Ordering:
    def __init__(self, size: int, wave: int) -> None:
        self.size, self.wave, self.waves = size, wave, size // wave
        self.now = 1
        #: The wave of each thread and of each wave's actor.
        self.wave_of = np.concatenate([np.arange(size) // wave, np.arange(self.waves)])
        #: Two actors that nobody ever hears from.
        self.nobody, self.copy_in_flight = len(self.wave_of), len(self.wave_of) + 1
        self._actors = self.copy_in_flight + 1
        #: A clock for each wave, then one for each thread that has learnt more than its wave.
        self._clocks = np.zeros((self.waves, self._actors), np.int32)
        self._clock_of = self.wave_of.copy()
        self._owners: list[int] = []
        #: The time of the last block barrier, and of each wave's last barrier of either kind. Visits keep old arrays.
        self.block_met, self.wave_met = 0, np.zeros(self.waves, np.int64)

    def new_actor(self) -> int:
        if self._actors == self._clocks.shape[1]:
            self._clocks = np.pad(self._clocks, ((0, 0), (0, 64)))
        self._actors += 1
        return self._actors - 1

    def unordered(self, actors: np.ndarray, others: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Where nothing orders what `others` did at `times` before what `actors` do now."""
        late = self._clocks.take(self._clock_of.take(actors) * self._clocks.shape[1] + others) < times
        return late & ((actors != others) | (actors >= self.size)) if np.count_nonzero(late) else late

    def tick(self) -> int:
        self.now += 1
        return self.now - 1

    def block_barrier(self) -> None:
        self._clocks[: self.waves] = self._clocks.max(0)
        self.block_met = self._clocks[: self.waves, : self.nobody] = self.tick()
        self.wave_met = np.full(self.waves, self.block_met)
        self._clocks, self._clock_of, self._owners = self._clocks[: self.waves], self.wave_of.copy(), []

    def team_barrier(self, mask: Mask) -> None:
        """The barrier of one block of a cluster."""
        self.acquire(mask.threads, self.release(mask.threads, np.zeros(0, np.int32)))
        self.wave_barrier(mask)

    def wave_barrier(self, mask: Mask) -> None:
        for thread in self._owners:
            if mask.chosen[thread]:
                clock = self._clocks[thread // self.wave]
                np.maximum(clock, self._clocks[self._clock_of[thread]], out=clock)
        self.wave_met = self.wave_met.copy()
        now = self.wave_met[mask.waves] = self.tick()
        self._clocks[self.wave_of[mask.threads], mask.threads] = self._clocks[mask.waves, self.size + mask.waves] = now
        for thread in self._owners:
            if mask.chosen[thread]:
                self._clocks[self._clock_of[thread]] = self._clocks[thread // self.wave]

    def widened(self, clock: np.ndarray) -> np.ndarray:
        missing = self._clocks.shape[1] - len(clock)
        return np.pad(clock, (0, missing)) if missing else clock

    def release(self, threads: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """`earlier`, joined with all that the threads have done and know."""
        known = self._clocks[list(set(self._clock_of[threads].tolist()))].max(0)
        clock = np.maximum(self.widened(earlier), known)
        clock[threads] = self.tick()
        of_waves = clock[self.size : self.nobody]
        np.maximum(of_waves, clock[: self.size].reshape(-1, self.wave).min(1), out=of_waves)
        return clock

    def acquire(self, threads: np.ndarray, clock: np.ndarray) -> None:
        waves = self.wave_of[threads]
        whole = np.bincount(waves, minlength=self.waves) == self.wave
        for thread in threads[~whole[waves]].tolist():
            if self._clock_of[thread] < self.waves:
                self._clock_of[thread] = len(self._clocks)
                self._clocks = np.concatenate([self._clocks, self._clocks[None, thread // self.wave]])
                self._owners.append(thread)
        rows = list({*self._clock_of[threads].tolist(), *np.flatnonzero(whole).tolist()})
        self._clocks[rows] = np.maximum(self._clocks[rows], self.widened(clock))

    def name(self, actor: int) -> str:
        if actor < self.size:
            return f"thread {actor}"
        return f"wave {actor - self.size}" if actor < self.nobody else "an asynchronous copy"
