"""Accesses of a kind that do not clash with one another, such as reads, kept for the writes that may follow."""

from __future__ import annotations

import numpy as np

from treadle.runtime.simulator.ordering import Ordering

#: A longer backlog is entered in the table, to bound its memory.
_LONGEST_BACKLOG = 1024


class Visits:
    """A table of each wave's last visit to each cell. Lanes with no barrier between their visits count as their wave.

    Visits wait in a backlog until a write needs them. A block barrier usually comes first, and then they are dropped.
    """

    def __init__(self, ordering: Ordering, cells: int) -> None:
        self.ordering, self.latest = ordering, 0
        self.times, self.actors, self.sites = np.zeros((3, cells * ordering.waves), np.int64)
        self._backlog: list[tuple[np.ndarray, np.ndarray, int, int, np.ndarray]] = []

    def record(self, cells: np.ndarray, actors: np.ndarray, site: int) -> None:
        ordering = self.ordering
        if self.latest <= ordering.block_met:
            self._backlog.clear()
        elif len(self._backlog) > _LONGEST_BACKLOG:
            self._enter_backlog()
        self.latest = ordering.now
        self._backlog.append((cells, actors, site, ordering.now, ordering.wave_met))

    def _enter_backlog(self) -> None:
        ordering = self.ordering
        for cells, actors, site, time, wave_met in self._backlog:
            waves = ordering.wave_of.take(actors)
            places = cells * ordering.waves + waves
            several = (self.times.take(places) > wave_met.take(waves)) & (self.actors.take(places) != actors)
            self.actors[places], self.sites[places], self.times[places] = actors, site, time
            several |= self.actors.take(places) != actors
            if np.count_nonzero(several):
                self.actors[places[several]] = waves[several] + ordering.size
        self._backlog.clear()

    def clash(self, cells: np.ndarray, actors: np.ndarray) -> tuple[int, int, int] | None:
        """A visit that is not ordered before the actors' access: the place in `cells`, its actor and its site."""
        ordering = self.ordering
        if self.latest <= ordering.block_met:
            return None
        self._enter_backlog()
        recent = np.flatnonzero(self.times.reshape(-1, ordering.waves).take(cells, 0) > ordering.block_met)
        rows, waves = np.divmod(recent, ordering.waves)
        places = cells[rows] * ordering.waves + waves
        late = ordering.unordered(actors[rows], self.actors[places], self.times[places])
        if not np.count_nonzero(late):
            return None
        first = late.argmax()
        return int(rows[first]), int(self.actors[places[first]]), int(self.sites[places[first]])
