"""Clusters: neighbouring blocks that Hopper starts together, and that can write to each other's shared memory."""

from __future__ import annotations

from treadle.lang.control import when
from treadle.lang.memory import Pointer, lasting_shared, shared
from treadle.lang.threads import block_index, thread_index
from treadle.lang.tracing import current, target
from treadle.lang.types import f32, u64
from treadle.lang.value import Index, Value, run


def join_cluster(size: int) -> Index:
    """Makes each `size` blocks of the launch a cluster, and gives this block's place in its own."""
    current().kernel.cluster = size
    return block_index() % size if size > 1 else 0


def cluster_size() -> int:
    return current().kernel.cluster


def cluster_barrier() -> None:
    """Waits for every thread of the cluster. Signals made before it may then be used; it orders no other memory."""
    run("cluster_barrier")


def in_block(address: Pointer, block: Index) -> Value:
    """The same place in the shared memory of another block of the cluster."""
    there: Value = run("in_block", address.address, block)
    return there


class Inbox:
    """f32 values that the blocks of a cluster send to one another, once. Every thread of the cluster must make it.

    Sending needs no fence, and a block may end as soon as it has what it expects.
    """

    def __init__(self, blocks: int, elements: int) -> None:
        join_cluster(blocks)
        self.memory, self.signal = shared(f32, elements), lasting_shared(u64, 1)
        with when(thread_index() == 0):
            run("create_signal", self.signal.address, 1)
        cluster_barrier()

    def send(self, block: Index, place: Index, values: Value) -> None:
        """Sends one, two or four values."""
        there = in_block(self.memory + place, block)
        run(target().records["send"](values.lanes), there, values, in_block(self.signal, block))

    def receive(self, elements: Index) -> Pointer:
        """Waits until so many values have come."""
        with when(thread_index() == 0):
            run("expect_bytes", self.signal.address, 4 * elements)
        run("await_signal", self.signal.address, 0)
        return self.memory
