"""Running one block, or one cluster, whose blocks' threads and shared memories lie end to end.

Each thread has its own place in the code, and all the threads at the earliest place run together. Since the code
is structured, threads that part at a branch meet again after it. A wave stands still while any of its lanes waits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from treadle.lang.ir import Line
from treadle.lang.tracing import describe
from treadle.runtime.simulator.faults import KernelFault, Violation
from treadle.runtime.simulator.global_memory import GlobalMemory
from treadle.runtime.simulator.machine import BlockMachine, Site
from treadle.runtime.simulator.masks import bits_of, mask_of
from treadle.runtime.simulator.ordering import Ordering
from treadle.runtime.simulator.shared_memory import SharedMemory

#: One statement, over the block's values.
Action = Callable[[list[Any], "RunningBlock"], None]


@dataclass(eq=False)
class Scope:
    """The segments of one IR block, from `start` up to `stop`."""

    start: int
    stop: int = 0


@dataclass(eq=False)
class Segment:
    """Statements with no branch or wait among them. `ending` sends the threads on."""

    scope: Scope
    actions: list[Action] = field(default_factory=list)
    #: The values that it makes and other segments use.
    exports: set[int] = field(default_factory=set)
    ending: Callable[[RunningBlock], None] = lambda block: None


@dataclass(eq=False)
class Code:
    """A kernel, ready to run."""

    name: str
    threads: int
    cluster: int
    wave: int
    shared_bytes: int
    must_await_predecessor: bool
    #: The narrowest write to shared memory.
    cell: int = 16
    segments: list[Segment] = field(default_factory=list)
    #: A block's values at its start. The first are its index and the parameters.
    values: list[Any] = field(default_factory=list)
    #: The words of each parameter.
    widths: list[int] = field(default_factory=list)
    #: The line of each site.
    lines: list[Line] = field(default_factory=list)

    @property
    def block_size(self) -> int:
        return self.threads + -self.threads % self.wave

    @property
    def size(self) -> int:
        return self.block_size * self.cluster

    @property
    def shared_pitch(self) -> int:
        """A power of two, so that an address has its block's rank in its upper bits, as on the chip."""
        return 1 << max(self.shared_bytes - 1, 1023).bit_length()

    @cached_property
    def ranks(self) -> np.ndarray:
        """Each thread's block, as a value."""
        return np.arange(self.size if self.cluster > 1 else 1, dtype=np.int32)[:, None] // self.block_size


class RunningBlock(BlockMachine):
    def __init__(self, code: Code, memory: GlobalMemory, index: int, words: np.ndarray) -> None:
        ordering = Ordering(code.size, code.wave)
        size = code.shared_pitch * (code.cluster - 1) + code.shared_bytes
        super().__init__(memory, SharedMemory(size, code.shared_pitch, code.cell, ordering), code.cluster)
        #: The threads of each block.
        self.teams = [(1 << code.threads) - 1 << rank * code.block_size for rank in range(code.cluster)]
        self.code, self.index, self.everyone = code, index, sum(self.teams)
        arguments = np.split(words[None], np.cumsum(code.widths), 1)[:-1]
        self.values = [code.ranks + index, *arguments, *code.values[1 + len(arguments) :]]
        self.early = self.everyone if code.must_await_predecessor else 0
        self.site, self.place = Site(0, None), 0
        #: The threads at each segment, apart from those that run now.
        self.places = {0: self.everyone}
        self._at_barrier = self._at_cluster_barrier = self._polling = 0
        self._waits: dict[int, Site] = {}

    def advance(self) -> bool:
        """Runs until the block ends, which gives True, or until it only polls memory that others may change."""
        self._polling = 0
        try:
            while self._choose():
                self._run(self.code.segments[self.place])
            if self.places and not self._polling:
                raise self.deadlock()
            if not self.places and self.early == self.everyone:
                raise Violation("too early: the block ends, and no thread has called await_predecessor()")
        except Violation as violation:
            earlier = [] if violation.earlier is None else [f"after {describe(self.code.lines[violation.earlier])}"]
            raise self._fault(str(violation), f"at {describe(self.code.lines[self.site.number])}", *earlier) from None
        return not self.places

    def _fault(self, message: str, *lines: str) -> KernelFault:
        return KernelFault("\n  ".join([f"{message}, in block {self.index} of {self.code.name}", *lines]))

    def _still(self) -> int:
        bits = self._at_barrier | self._at_cluster_barrier | self._polling | self.waiting
        return bits and mask_of(bits, self.code.size, self.code.wave).wave_bits

    def deadlock(self) -> KernelFault:
        waves: dict[int, list[int]] = {}
        for wave in mask_of(self._still(), self.code.size, self.code.wave).waves.tolist():
            waves.setdefault(self._waits[wave].number, []).append(wave)
        lines = (f"waves {group} wait at {describe(self.code.lines[site])}" for site, group in waves.items())
        if self._at_barrier and not self._polling | self.waiting:
            return self._fault("deadlock: only some waves reach a block barrier, and the others have ended", *lines)
        return self._fault("deadlock: nothing that still runs can end these waits", *lines)

    def _choose(self) -> bool:
        still = self._still()
        for place in sorted(self.places):
            if bits := self.places[place] & ~still:
                self.move(place, self.places.pop(place) ^ bits)
                self.place, self.mask = place, mask_of(bits, self.code.size, self.code.wave)
                return True
        return False

    def _run(self, segment: Segment) -> None:
        values = self.values
        kept = [(slot, values[slot]) for slot in segment.exports] if self.others_in(segment.scope) else ()
        for action in segment.actions:
            action(values, self)
        for slot, old in kept:
            if old is not None:
                values[slot] = self.mask.merge(values[slot], old)
        segment.ending(self)

    def others_in(self, scope: Scope) -> bool:
        """Whether threads that do not run now may still need their values of this scope."""
        return bool(self.places) and any(scope.start <= place < scope.stop for place in self.places)

    def move(self, place: int, bits: int) -> None:
        if bits:
            self.places[place] = self.places.get(place, 0) | bits

    def branch(self, condition: np.ndarray, if_true: int, if_false: int) -> None:
        bits = self.mask.bits
        chosen = bits & bits_of(condition) if len(condition) > 1 else bits if condition[0, 0] else 0
        self.move(if_true, chosen)
        self.move(if_false, bits ^ chosen)

    def _note_wait(self, bits: int) -> None:
        self._waits.update(dict.fromkeys(mask_of(bits, self.code.size, self.code.wave).waves.tolist(), self.site))

    def check_all_lanes(self, what: str) -> None:
        """As `check_whole_waves`, but a block's last wave may be short."""
        if self.mask.wave_bits & self.everyone != self.mask.bits:
            self.check_whole_waves(what)

    def meet_wave(self) -> None:
        self.check_all_lanes("a wave barrier")
        self.ordering.wave_barrier(self.mask)

    def meet_block(self) -> None:
        self.check_all_lanes("a block barrier")
        self._at_barrier |= self.mask.bits
        self.move(self.place + 1, self.mask.bits)
        self._note_wait(self.mask.bits)
        for team in self.teams:
            if self._at_barrier & team == team:
                self._at_barrier ^= team
                if team == self.everyone:
                    self.ordering.block_barrier()
                else:
                    self.ordering.team_barrier(mask_of(team, self.code.size, self.code.wave))

    def meet_cluster(self) -> None:
        self.check_all_lanes("a cluster barrier")
        self._at_cluster_barrier |= self.mask.bits
        self.move(self.place + 1, self.mask.bits)
        self._note_wait(self.mask.bits)
        if self._at_cluster_barrier == self.everyone:
            self._at_cluster_barrier = 0
            self.publish_signals()

    def retry_if_waiting(self) -> None:
        if waiting := self.waiting & self.mask.bits:
            self._note_wait(waiting)
        self.move(self.place, waiting)
        self.move(self.place + 1, self.mask.bits ^ waiting)

    def poll_again(self, place: int) -> None:
        """Lets every other wave and block run before the next round of a loop that watches memory."""
        self._polling |= self.mask.bits
        self._note_wait(self.mask.bits)
        self.move(place, self.mask.bits)
