"""Clusters: neighbouring blocks that Hopper starts together, and that can write to each other's shared memory."""

from __future__ import annotations

from treadle.lang.control import when
from treadle.lang.memory import Pointer, lasting_shared, shared
from treadle.lang.threads import thread_index
from treadle.lang.tracing import current, target
from treadle.lang.types import f32, u64
from treadle.lang.value import Index, Value, run


class Inbox:
    """f32 values that the blocks of a cluster send to one another, once. Making it puts each `blocks` blocks of the
    launch in a cluster, and every thread must do so.

    Sending needs no fence, and a block may end as soon as it has what it expects.
    """

    def __init__(self, blocks: int, elements: int) -> None:
        current().kernel.cluster = blocks
        self.memory, self.signal = shared(f32, elements), lasting_shared(u64, 1)
        with when(thread_index() == 0):
            run("create_signal", self.signal.address, 1)
        run("cluster_barrier")

    def send(self, block: Index, place: Index, values: Value) -> None:
        """Sends one, two or four values."""
        there, signal = (run("in_block", own.address, block) for own in (self.memory + place, self.signal))
        run(target().records["send"](values.lanes), there, values, signal)

    def receive(self, elements: Index) -> Pointer:
        """Waits until so many values have come."""
        with when(thread_index() == 0):
            run("expect_bytes", self.signal.address, 4 * elements)
        run("await_signal", self.signal.address, 0)
        return self.memory
