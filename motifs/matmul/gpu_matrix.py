"""The GPU's matmul for more than one token, skinny or tiled according to its tiling.

The block shares a ring of activations. Each wave streams its own bands of weights, widens them in registers,
and multiplies them by all of the tile's tokens. Sums then pass through shared memory, so that the epilogue
works on whole runs of a row whatever the matrix unit's layout is.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from treadle.lang import (
    Inbox,
    Index,
    Pointer,
    Value,
    as_value,
    await_predecessor,
    barrier,
    block_index,
    borrowed_shared,
    clamp,
    f32,
    i32,
    i64,
    loop,
    otherwise,
    parameter,
    pointer,
    shared,
    smaller,
    thread_index,
    wave_index,
    when,
)
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.matmul.multipliers import DEPTH, MULTIPLIERS, PARTS, Multiplier, Widener
from treadle.motifs.matmul.product import Epilogue, Product, ReadSums, Share, in_neighbourhoods
from treadle.motifs.matmul.stages import BoxedStages, PreparedStages
from treadle.motifs.matmul.streams import stream, take_all

_EARLY_BYTES = 40 << 10


@dataclass(frozen=True)
class MatrixTiling:
    multiplier: str
    tokens: int
    #: Bands for each wave; a block's waves across the bands, and along the columns.
    bands: int
    waves_n: int
    waves_k: int
    #: Blocks that divide the columns between them.
    splits: int
    #: Stages in a step of the activations' ring, its depth, and the depth of the weights' rings.
    stages: int
    slots: int
    weight_slots: int
    #: With two, a block leaves room for one of the next launch, which then fetches its first weights early.
    residency: int = 1
    #: The splits are one cluster, and send each other their sums. Otherwise those meet in global memory.
    clustered: bool = False
    #: It also holds a loop for three quarters of its tokens, so that one token more than half does not cost double.
    narrows: bool = False

    @property
    def rows(self) -> int:
        return self.waves_n * self.bands * TILE_ROWS

    @property
    def pitch(self) -> int:
        """The padding spreads a wave's sums over the banks."""
        return self.rows + 4

    @property
    def share(self) -> int:
        """The slots that a block finishes."""
        return -(-self.tokens // self.splits) if self.clustered else self.tokens

    @property
    def inbox(self) -> int:
        return self.splits * self.share * self.rows * self.clustered

    def __str__(self) -> str:
        split = f", {self.splits} splits{' in a cluster' * self.clustered}" * (self.splits > 1)
        return (
            f"{self.rows}x{self.tokens} by {self.multiplier}, {self.waves_n}x{self.waves_k} waves{split}, "
            f"slots {self.slots}x{self.stages} and {self.weight_slots}{', two resident' * (self.residency > 1)}"
        )


@dataclass(frozen=True)
class MatrixMatmul:
    name: str
    product: Product
    tiling: MatrixTiling
    activations: PreparedStages | BoxedStages
    #: The parameters that count the tiles of slots, and that point at room for the splits' sums.
    tiles: str
    partials: str | None
    threads: int

    @property
    def residency(self) -> int:
        return self.tiling.residency

    def body(self) -> None:
        product, tiling = self.product, self.tiling
        each = tiling.waves_n * tiling.bands
        blocks = product.starts(each)[-1]
        tile, block = in_neighbourhoods(block_index() // tiling.splits, parameter(self.tiles).to(i32), blocks)
        split = block_index() % tiling.splits
        inbox = Inbox(tiling.splits, tiling.inbox) if tiling.clustered else None
        if not product.is_early:
            await_predecessor()
        matrix, used = product.tokens.tile(tile, tiling.tokens)
        with when(used > 0):
            factors = shared(f32, tiling.tokens + tiling.rows + 1)
            with borrowed_shared():  # The sums go where the rings were.
                sums = shared(f32, tiling.waves_k * tiling.tokens * tiling.pitch)
            for tokens in self.widths(used):
                multiplier = MULTIPLIERS[tiling.multiplier][0](self.activations.order, tiling.bands, tokens)
                for share in product.each_format(block, each, matrix):
                    with borrowed_shared():
                        self.multiply(multiplier, share, tile, split, factors)
                self.gather_sums(multiplier, sums)

            def own(slot: Index, row: Index, lanes: int) -> Value:
                first = sums + slot * tiling.pitch + row
                parts = [(first + wave * tiling.tokens * tiling.pitch).load(lanes) for wave in range(tiling.waves_k)]
                return sum(parts[1:], parts[0])

            first, last = split * (tiling.share * tiling.clustered), as_value(True)
            total: ReadSums = own
            if inbox:
                total = self.trade(own, inbox, split, used)
            elif self.partials:
                last, total = self.meet(own, tile * blocks + block, split, used, factors)

            def read(slot: Index, row: Index, lanes: int) -> Value:
                return total(slot, row, lanes) * (factors + row).load(lanes) * factors[tiling.rows + first + slot]

            with when(last):
                batch = min(max(tiling.share * tiling.rows // (8 * self.threads), 1), 4)
                slots = tile * tiling.tokens + first, smaller(used - first, tiling.share)
                for segment, index in product.each_segment(block, each):
                    Epilogue(segment, product.tokens, index * each, each, *slots, read, 4).run(batch)

    def widths(self, used: Value) -> Iterator[int]:
        """Branches to the number of tokens to multiply."""
        tokens = self.tiling.tokens
        with when(not self.tiling.narrows or used > tokens * 3 // 4):
            yield tokens
        if self.tiling.narrows:
            with otherwise():
                yield tokens * 3 // 4

    def multiply(self, multiplier: Multiplier, share: Share, tile: Value, split: Value, factors: Pointer) -> None:
        tiling, prepared, source = self.tiling, self.activations, share.strips
        wave_k, wave_n = wave_index() // tiling.waves_n, wave_index() % tiling.waves_n
        turns, stages = (
            prepared.columns // source.layout.span // tiling.waves_k // tiling.splits,
            prepared.strip // DEPTH,
        )
        ring_steps = turns * stages * tiling.waves_k // tiling.stages
        bands = [
            smaller((share.index * tiling.waves_n + wave_n) * tiling.bands + i, share.bands - 1)
            for i in range(tiling.bands)
        ]

        def along(turn: Value) -> Value:
            # A turn past the last tile reads that tile again, against activations of zero.
            return smaller((split * turns + turn) * tiling.waves_k + wave_k, source.steps - 1)

        weights = [
            stream(source, lambda turn, band=band: (band, along(turn)), turns, multiplier.strips, tiling.weight_slots)  # type: ignore[misc]
            for band in bands
        ]
        magnitudes = source.magnitudes if tiling.multiplier != "scalar" else None
        wideners = [
            [Widener(magnitudes[band * TILE_ROWS + s // PARTS] if magnitudes else None) for s in multiplier.strips]
            for band in bands
        ]
        activations = prepared.ring(tile, split * ring_steps, ring_steps, tiling.stages, tiling.slots, tiling.tokens)
        # The copy engine keeps order, so a full ring of weights would hold up the first activations.
        turn_bytes = tiling.waves_n * tiling.waves_k * tiling.bands * source.layout.tile_bytes
        early = max(_EARLY_BYTES // turn_bytes, 1) if tiling.stages > 1 else tiling.weight_slots
        for own_weights in weights:
            own_weights.start(0, early)
        if self.product.is_early:
            await_predecessor()
        activations.start()
        if early < tiling.weight_slots:
            barrier()
            for own_weights in weights:
                own_weights.start(early, tiling.weight_slots)
        for band, own in enumerate(wideners):
            for strip, widener in zip(multiplier.strips, own):
                with when((wave_k == 0) & (strip % PARTS == 0)):
                    factors[(wave_n * tiling.bands + band) * TILE_ROWS + strip // PARTS] = widener.restore
        for slot in loop(thread_index(), tiling.tokens, self.threads):
            factors[tiling.rows + slot] = (
                pointer(prepared.factors, f32)[tile * tiling.tokens + slot] if prepared.factors else 1.0
            )

        own_stages, stage_bytes = tiling.stages // tiling.waves_k, tiling.tokens * prepared.order.row_bytes
        multiplier.settle()
        for turn in loop(turns):
            with take_all(weights, turn) as strips:
                for first in range(0, stages, own_stages):
                    step = turn * (stages // own_stages) + first // own_stages
                    data = activations.acquire(step) + wave_k * (own_stages * stage_bytes)
                    for stage in range(own_stages):
                        multiplier.multiply(
                            strips, wideners, (first + stage) * DEPTH, data + stage * stage_bytes * prepared.is_apart
                        )
                    with when(not multiplier.lag or step > 0):
                        activations.release(step - multiplier.lag)
        multiplier.settle()

    def gather_sums(self, multiplier: Multiplier, sums: Pointer) -> None:
        tiling, results = self.tiling, list(multiplier.results())
        barrier()
        wave_k, wave_n = wave_index() // tiling.waves_n, wave_index() % tiling.waves_n
        own = sums + (wave_k * (tiling.tokens * tiling.pitch) + wave_n * (tiling.bands * TILE_ROWS))
        for row, token, value, wanted in results:
            with when(wanted):
                own[token * tiling.pitch + row] = value
        barrier()

    def trade(self, own: ReadSums, inbox: Inbox, split: Value, used: Value) -> ReadSums:
        """Each split gets every split's sums of its own share of the slots."""
        tiling, size = self.tiling, self.tiling.share * self.tiling.rows
        for item in loop(4 * thread_index(), used * tiling.rows, 4 * self.threads):
            inbox.send(item // size, split * size + item % size, own(item // tiling.rows, item % tiling.rows, 4))
        mine = clamp(used - split * tiling.share, 0, tiling.share)
        return self.summed(inbox.receive(mine * (tiling.splits * tiling.rows)), size)

    def summed(self, parts: Pointer, size: int) -> ReadSums:
        def total(slot: Index, row: Index, lanes: int) -> Value:
            first = parts + slot * self.tiling.rows + row
            return reduce(operator.add, ((first + split * size).load(lanes) for split in range(self.tiling.splits)))

        return total

    def meet(self, own: ReadSums, work: Value, split: Value, used: Value, factors: Pointer) -> tuple[Value, ReadSums]:
        """Each split leaves its sums in memory. The last to arrive adds them, always in the same order."""
        tiling, size = self.tiling, self.tiling.tokens * self.tiling.rows
        assert self.partials and self.activations.counters
        partials = pointer(self.partials, f32) + work.to(i64) * (tiling.splits * size)
        for item in loop(4 * thread_index(), used * tiling.rows, 4 * self.threads):
            (partials + split * size + item).store(own(item // tiling.rows, item % tiling.rows, 4))
        arrivals = (factors + tiling.rows + tiling.tokens).cast(i32)
        barrier()
        with when(thread_index() == 0):
            arrivals.store((pointer(self.activations.counters[0], i32) + work).atomic_add(1))
        barrier()
        return arrivals.load() == tiling.splits - 1, self.summed(partials, size)
