"""A GPU wave's private stream of weight tiles, which runs ahead of its arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from treadle.lang import Index, Value, as_value, larger, loop, ring, smaller, variable
from treadle.motifs.formats.strips import Strip
from treadle.motifs.matmul.weights import PackedStrips, Strips

#: A step of the stream -> the band, and the tile along it.
Path = Callable[[Value], tuple[Index, Index]]
#: How many steps ahead a stream through registers asks the cache for its tiles.
_AHEAD = 4


def stream(
    source: Strips, path: Path, steps: Index, strips: Sequence[Index], slots: int
) -> RegisterStream | RingStream:
    """The lane's `strips` of each tile on the path: through a ring of `slots`, or with none, one step ahead."""
    if slots and isinstance(source, PackedStrips):
        return RingStream(source, path, steps, strips, slots)
    return RegisterStream(source, path, steps, strips)


class RingStream:
    def __init__(self, source: PackedStrips, path: Path, steps: Index, strips: Sequence[Index], slots: int) -> None:
        self.layout, self.strips = source.layout, strips
        self.ring = ring(lambda step: source.tile(*path(step)), steps, self.layout.tile_bytes, slots, per_wave=True)

    def start(self, first: int, end: int) -> None:
        """Asks for the tiles that go in these slots."""
        self.ring.start(first, end)

    @contextmanager
    def take(self, step: Index) -> Iterator[list[Strip]]:
        with self.ring.take(step) as tile:
            yield [Strip.at(self.layout, tile, index) for index in self.strips]


class RegisterStream:
    def __init__(self, source: Strips, path: Path, steps: Index, strips: Sequence[Index]) -> None:
        self.load = lambda step: [
            source.strip(*path(larger(smaller(as_value(step), steps - 1), 0)), index) for index in strips
        ]
        self.prefetch = lambda step: source.prefetch(*path(larger(smaller(as_value(step), steps - 1), 0)))
        for step in loop(1, _AHEAD):
            self.prefetch(step)
        self.held = [[variable(value) for value in strip.contents()] for strip in self.load(0)]

    def start(self, first: int, end: int) -> None:
        """It has no slots, and has started already."""

    @contextmanager
    def take(self, step: Index) -> Iterator[list[Strip]]:
        self.prefetch(step + _AHEAD)
        following = self.load(step + 1)
        current = [strip.with_contents([value.get() for value in held]) for strip, held in zip(following, self.held)]
        for strip, held in zip(following, self.held):
            for cell, value in zip(held, strip.contents()):
                cell.set(value)
        yield current


@contextmanager
def take_all(streams: Sequence[RegisterStream | RingStream], step: Index) -> Iterator[list[list[Strip]]]:
    with ExitStack() as taken:
        yield [taken.enter_context(one.take(step)) for one in streams]
