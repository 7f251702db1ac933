"""What the copy engine reads for a box."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.lang import BoxMap
from treadle.runtime.simulator.faults import Violation
from treadle.runtime.simulator.global_memory import GlobalMemory


def read_box(memory: GlobalMemory, box: BoxMap, corner: Sequence[int], thread: int) -> np.ndarray:
    """Its pieces of 16 bytes, in order, with zeros for what lies outside the array."""
    size, strides = box.element_bytes, (box.row_stride, box.layer_stride, box.stack_stride)
    extents, sides = (box.columns, box.rows, box.layers, box.stacks), (box.box_rows, box.box_layers)
    is_aligned = not any(step % 16 for step in (box.address, corner[0] * size, *strides))
    if not is_aligned or min(*extents, *strides, *sides) < 1 or max(sides) > 256:
        raise Violation(f"misaligned access: thread {thread} copies a box at {list(corner)} of an invalid {box}")
    layer, row, column = np.ogrid[: box.box_layers, : box.box_rows, : 128 // size]
    places = [column + corner[0], row + corner[1], layer + corner[2], np.array(corner[3])]
    inside = np.ones((box.box_layers, box.box_rows, 128 // size), bool)
    for place, extent in zip(places, extents):
        inside &= (place >= 0) & (place < extent)
    addresses = box.address + sum(place * stride for place, stride in zip(places, (size, *strides)))
    data = np.zeros((*inside.shape, size), np.uint8)
    if count := int(np.count_nonzero(inside)):
        data[inside] = memory.load(addresses[inside], np.full(count, thread), size, size)
    return data.reshape(-1, 16)
