"""Merging the splits of the keys inside one launch, where they are the blocks of a cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from treadle.lang import Inbox, Value, block_threads, join, loop, target, thread_index
from treadle.motifs.attention.scene import Scene, Work
from treadle.motifs.attention.softmax import Partial, Partials

MOST_IN_CLUSTER = 16


class ClusterMerge:
    """The pieces of a tile's rows are dealt out to the blocks in turn, and each gets every split's part of its own."""

    def __init__(self, scene: Scene, rows: int) -> None:
        self.rows, self.splits, self.record = rows, scene.cluster, Partials(scene.lanes(target().lanes))
        self.inbox = Inbox(self.splits, (rows * scene.size // self.record.size + self.splits) * self.record.pitch)

    def __call__(self, work: Work, pieces: Iterable[tuple[Value, Partial]]) -> Iterator[tuple[Value, Partial]]:
        splits, pitch, lanes = self.splits, self.record.pitch, self.record.size
        for item, partial in pieces:
            place = (item - item % splits + work.split) * pitch
            self.inbox.send(item % splits, place, partial.values)
            self.inbox.send(item % splits, place + pitch - 4, join([partial.top, partial.total]))
        mine = (work.existing(self.rows, 0) * work.pieces[1] + splits - 1 - work.split) // splits
        memory = self.inbox.receive(mine * (splits * (lanes + 2)))
        for turn in loop(thread_index(), mine, block_threads()):
            parts = [self.record.load(memory + (turn * splits + split) * pitch, 0, lanes) for split in range(splits)]
            yield turn * splits + work.split, Partial.merged(parts)
