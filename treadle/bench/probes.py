"""Kernels that do one thing as fast as the chip can. Each thread stores its result, so that no work is dropped."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import reduce
from itertools import product

from treadle.lang import (
    ByteSum,
    Target,
    Value,
    await_predecessor,
    barrier,
    block_index,
    block_threads,
    f16,
    f32,
    fma,
    fold,
    i32,
    i64,
    in_order,
    join,
    loop,
    parameter,
    pointer,
    run,
    shared,
    target,
    thread_index,
    u32,
    u64,
    variable,
    zeros,
)

_LINE_WORDS = 16
#: An arithmetic probe's register tile is this many columns wide.
_COLUMNS = 4
#: The width of Hopper's largest matrix instruction, and the independent sums of any other.
_WARPGROUP_COLUMNS, _MATRIX_SUMS = 256, 8


@dataclass(frozen=True)
class Probe:
    """It runs `steps` steps on `data`. `per_step` is what one block gets done in one: bytes or operations."""

    chip: Target
    residency = 1

    @property
    def name(self) -> str:
        return f"probe_{type(self).__name__.lower()}"

    @property
    def threads(self) -> int:
        return 256 if self.chip.is_gpu else 1

    @property
    def per_step(self) -> int:
        raise NotImplementedError

    def result(self, steps: Value) -> Value:
        raise NotImplementedError

    def body(self) -> None:
        await_predecessor()
        result = fold(self.result(parameter("steps").to(i32)).view(u32), operator.xor)
        pointer("results", u32)[block_index() * block_threads() + thread_index()] = result


@dataclass(frozen=True)
class Read(Probe):
    """Each block reads its own stretch as several streams. A core needs them, and prefetches, to fill its queues."""

    streams: int = 8
    prefetch_bytes: int = 0

    @property
    def _words(self) -> int:
        """Of one stream in one step."""
        return max(self.threads * self.chip.lanes, _LINE_WORDS)

    @property
    def per_step(self) -> int:
        return 4 * self.streams * self._words

    def result(self, steps: Value) -> Value:
        lanes, length = self._words // self.threads, steps.to(i64) * self._words
        start = pointer("data", u32).constant() + (block_index().to(i64) * self.streams * length)
        total = variable(zeros(u32, lanes))
        for step in loop(steps):
            here = start + (step * self._words + thread_index() * lanes)
            places = [here + stream * length for stream in range(self.streams)]
            for place in places if self.prefetch_bytes else ():
                (place + self.prefetch_bytes // 4).prefetch()
            total.set(reduce(operator.xor, [place.load(lanes) for place in places], total.get()))
        return total.get()


@dataclass(frozen=True)
class Multiply(Probe):
    """A register tile of f32 multiply-adds, or of byte dot products, whose operands stay in the first cache."""

    bytewise: bool = False

    @property
    def _rows(self) -> int:
        """With 16 registers, byte products need room for their 16-bit partial sums too."""
        return 4 if self.chip.registers >= 32 else 2 if self.bytewise else 3

    @property
    def _shape(self) -> tuple[int, int]:
        """The lanes of a sum, and the products that a step adds to it."""
        return (1, 32) if self.chip.is_gpu else (self.chip.lanes, 8)

    @property
    def per_step(self) -> int:
        return (8 if self.bytewise else 2) * self.threads * math.prod(self._shape) * self._rows * _COLUMNS

    def result(self, steps: Value) -> Value:
        (lanes, depths), data = self._shape, pointer("data", u32 if self.bytewise else f32)
        tile = list(product(range(_COLUMNS), range(self._rows)))
        sums = [variable(zeros(i32 if self.bytewise else f32, lanes)) for _ in tile]
        for step in loop(steps):
            dots = [ByteSum(4, lanes, total.get()) for total in sums if self.bytewise]
            for depth in range(depths):
                # A GPU pays an issue slot for each load, so it keeps a step's operands.
                here = data + (step % 2 * depths + (thread_index() if self.chip.is_gpu else depth)) * 8 * lanes
                rows = [(here + row * lanes).load(lanes) for row in range(self._rows)]
                columns = [here[4 * lanes + column] for column in range(_COLUMNS)]
                for place, (column, row) in enumerate(tile):
                    if self.bytewise:
                        dots[place].add(rows[row], columns[column])
                    else:
                        sums[place].set(in_order(fma(rows[row], columns[column], sums[place])))
            for total, dot in zip(sums, dots):
                total.set(dot.total())
        return reduce(operator.add, [total.get() for total in sums])


@dataclass(frozen=True)
class WaveMatrix(Probe):
    """A wave's f16 matrix instruction, on operands in registers."""

    @property
    def per_step(self) -> int:
        matrix = self.chip.matrices[f16]
        return 2 * matrix.rows * matrix.columns * matrix.depth * _MATRIX_SUMS * self.threads // self.chip.wave

    def result(self, steps: Value) -> Value:
        matrix, data = self.chip.matrices[f16], pointer("data", f16) + thread_index() * 16
        a = data.load(matrix.slots("a"))
        bs = [(data + 16 * (1 + index)).load(matrix.slots("b")) for index in range(_MATRIX_SUMS)]
        sums = [variable(zeros(f32, matrix.slots("c"))) for _ in bs]
        for _ in loop(steps):
            for total, b in zip(sums, bs):
                total.set(run(matrix.instruction, total, a, b))
        return join(sums)


@dataclass(frozen=True)
class WarpgroupMatrix(Probe):
    """Hopper's asynchronous instruction, without which it reaches about 60% of its rate."""

    @property
    def per_step(self) -> int:
        return 2 * 64 * _WARPGROUP_COLUMNS * 64 * self.threads // 128

    def result(self, steps: Value) -> Value:
        records, data = target().records, pointer("data", f16)
        stage = shared(f16, 64 * _WARPGROUP_COLUMNS, 1024)
        for start in loop(0, 64 * _WARPGROUP_COLUMNS, 8 * self.threads):
            (stage + (start + thread_index() * 8)).store((data + (start + thread_index() * 8)).load(8))
        run("publish_to_copy_engine")
        barrier()
        descriptor = (stage.address.view(u64) >> 4 & 0x3FFF) | (1 << 62 | 64 << 32 | 1 << 16)  # Swizzled rows.
        operands = [run(records["hold"](f16, 8), (data + (thread_index() + part) * 8).load(8)) for part in range(4)]
        sums = variable(run(records["hold"](f32, _WARPGROUP_COLUMNS // 2), zeros(f32, _WARPGROUP_COLUMNS // 2)))
        for _ in loop(steps):
            run("warpgroup_fence")
            for part, a in enumerate(operands):
                sums.set(run(records["warpgroup_multiply"](f16, _WARPGROUP_COLUMNS), sums, a, descriptor + 2 * part))
            run("warpgroup_commit")
            run(records["warpgroup_await"](1))
        run(records["warpgroup_await"](0))
        return run(records["hold"](f32, sums.lanes), sums)
