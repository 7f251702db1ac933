"""Arrays that Hopper's copy engine reads by the box. It swizzles them as a `Tile` wants, and pads them with zeros."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from treadle.lang.clusters import cluster_barrier, cluster_size, in_block
from treadle.lang.control import when
from treadle.lang.memory import Pointer, box_map
from treadle.lang.rings import SignalledRing
from treadle.lang.threads import lane_index, wave_barrier
from treadle.lang.value import Index, Value, as_value, join, run


def copy_box(name: str, corner: Sequence[Index], destination: Pointer, signal: Pointer, blocks: Index | None) -> None:
    """Copies the box at a corner of the named map. `blocks` has a bit for each block of the cluster that gets it."""
    operands = destination.address, box_map(name), join(map(as_value, corner)), signal.address
    run("copy_box", *operands) if blocks is None else run("copy_box_to_many", *operands, blocks)


def prefetch_map(name: str) -> None:
    run("prefetch_map", box_map(name))


class BoxRing(SignalledRing):
    """A ring that `fillers` threads fill with boxes, for `users` waves. A user may hold two steps at once.

    In a cluster, blocks may fill parts of each other's slots, so a slot is free only when it is free in them all.
    """

    def __init__(self, size: int, slots: int, fillers: int, users: int) -> None:
        super().__init__(lambda step, offset: None, as_value(0), size, slots, False)
        self.create_signals(fillers, users * cluster_size())

    def meet(self) -> None:
        cluster_barrier() if cluster_size() > 1 else super().meet()

    @contextmanager
    def fill(self, step: Value, size: int) -> Iterator[tuple[Pointer, Pointer]]:
        """A step's buffer and its signal, for a filler whose part of it, with other blocks' help, is `size` bytes."""
        with when(step >= self.slots):
            self.wait(self.drained, step - self.slots)
        signal = self.filled + self.slot(step)
        run("expect_bytes", signal.address, size)
        yield self.buffer(step), signal

    def release(self, step: Value) -> None:
        if cluster_size() == 1:
            return self.arrive(self.drained, step)
        wave_barrier()
        with when(lane_index() < cluster_size()):
            run("arrive_in_cluster", in_block(self.drained + self.slot(step), lane_index()))

    def close(self) -> None:
        """Every thread calls it last, so that no block ends while another may still signal to it."""
        if cluster_size() > 1:
            cluster_barrier()
