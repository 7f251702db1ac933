"""Arrays that Hopper's copy engine reads by the box. It swizzles them as a `Tile` wants, and pads them with zeros."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from treadle.lang.control import when
from treadle.lang.memory import Pointer, box_map
from treadle.lang.rings import BulkRing, SignalledRing
from treadle.lang.value import Index, Value, as_value, join, run

#: Boxes of one map: the corner of each, and its place in a ring's slot, in bytes.
Boxes = Iterable[tuple[Sequence[Index], Index]]


def prefetch_map(name: str) -> None:
    run("prefetch_map", box_map(name))


def prefetch_boxes(name: str, boxes: Boxes) -> None:
    for corner, _ in boxes:
        run("prefetch_box", box_map(name), join(map(as_value, corner)))


def _copy(ring: SignalledRing, step: Value, name: str, boxes: Boxes, size: int) -> None:
    signal: Pointer = ring.filled + ring.slot(step)
    run("expect_bytes", signal.address, size)
    for corner, place in boxes:
        run("copy_box", (ring.buffer(step) + place).address, box_map(name), join(map(as_value, corner)), signal.address)


class BoxRing(BulkRing):
    """A block's ring, as from `ring`, whose steps are boxes."""

    def __init__(self, name: str, boxes: Callable[[Value], Boxes], steps: Index, size: int, slots: int) -> None:
        self.name, self.boxes = name, boxes
        super().__init__(lambda step, offset: None, as_value(steps), size, slots, False)

    def request(self, step: Value) -> None:
        _copy(self, step, self.name, self.boxes(step), self.size)


class FilledRing(SignalledRing):
    """A ring that `fillers` threads fill with boxes, for as long as they like, and `users` waves use."""

    def __init__(self, size: int, slots: int, fillers: int, users: int) -> None:
        super().__init__(lambda step, offset: None, as_value(0), size, slots, False)
        self.create_signals(fillers, users)

    def fill(self, step: Value, name: str, boxes: Boxes, size: int) -> None:
        """One filler's part of a step, which is `size` bytes."""
        with when(step >= self.slots):
            self.wait(self.drained, step - self.slots)
        _copy(self, step, name, boxes, size)

    def release(self, step: Value) -> None:
        self.arrive(self.drained, step)
