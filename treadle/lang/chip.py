"""What the language and the schedules know of a chip: a few sizes, and its instruction records."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from treadle.lang.types import DType, f32

Type = tuple[DType, int]


class Intrinsic(NamedTuple):
    """A call of an LLVM intrinsic. `{0}`, `{1}`... stand for the operands."""

    call: str
    #: Lines of IR that come first. Each gives an i32, which counts as one more operand.
    steps: tuple[str, ...] = ()


class Assembly(NamedTuple):
    """A line of assembly. `{r}` is the result and `{0}`, `{1}`... the operands; a vector is a list of registers."""

    text: str
    #: The result lives in the registers of operand 0.
    in_place: bool = False


class Machine(Protocol):
    """What the meaning of a record with effects may ask of the simulator, on behalf of the active threads."""

    @property
    def waves(self) -> np.ndarray: ...
    def read(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray: ...
    def read_now(self, addresses: np.ndarray, size: int) -> np.ndarray: ...
    def copy_async(self, destination: np.ndarray, source: np.ndarray) -> None: ...
    def commit_copies(self) -> None: ...
    def await_copies(self, pending: int) -> None: ...
    def copy_bulk(self, destination: np.ndarray, source: np.ndarray, size: np.ndarray, signal: np.ndarray) -> None: ...
    def copy_box(self, destination: np.ndarray, map: np.ndarray, corner: np.ndarray, signal: np.ndarray) -> None: ...
    def send(self, destination: np.ndarray, values: np.ndarray, signal: np.ndarray) -> None: ...
    def in_block(self, address: np.ndarray, block: np.ndarray) -> np.ndarray: ...
    def create_signal(self, signal: np.ndarray, arrivals: np.ndarray) -> None: ...
    def arrive(self, signal: np.ndarray, expected_bytes: np.ndarray | None = None) -> None: ...
    def await_signal(self, signal: np.ndarray, parity: np.ndarray) -> None: ...


@dataclass(frozen=True, eq=False)
class Instruction:
    """One hardware instruction: how it is spelt, its types, and what it computes.

    `meaning` takes one array per operand, shaped [threads of a wave, lanes of the vector], and returns the
    result in the same way. A `collective` record's arrays may have a leading axis of waves, and the others' may
    have any number of threads. A record with `effects` takes a `Machine` first, and is never moved or dropped.
    """

    name: str
    spelling: Intrinsic | Assembly
    operands: tuple[Type, ...]
    result: Type | None
    meaning: Callable[..., Any]
    effects: bool = False
    #: Every thread of the wave takes part.
    collective: bool = False

    def __str__(self) -> str:
        return self.name


#: (lane, slot) -> (row, column) of a matrix. It is called with ints, NumPy arrays and traced values alike.
Fragment = Callable[[Any, int], tuple[Any, Any]]


@dataclass(frozen=True, eq=False)
class Matrix:
    """A wave's matrix instruction, C[rows, columns] += A[rows, depth] B[depth, columns], with its lane layouts.

    The instruction's operands are (C, A, B).
    """

    instruction: Instruction
    rows: int
    columns: int
    depth: int
    a: Fragment
    b: Fragment
    c: Fragment

    def slots(self, operand: Literal["c", "a", "b"]) -> int:
        """How many elements of an operand each lane holds."""
        return self.instruction.operands["cab".index(operand)][1]


def matrix_record(
    name: str,
    spelling: Intrinsic | Assembly,
    dtype: DType,
    shape: tuple[int, int, int],
    slots: tuple[int, int, int],
    layouts: tuple[Fragment, Fragment, Fragment],
) -> Matrix:
    """A `Matrix` whose meaning follows from its layouts. `slots` and `layouts` are in the order A, B, C."""
    rows, columns, depth = shape

    def meaning(c: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        product = gather_matrix(a, layouts[0], (rows, depth)) @ gather_matrix(b, layouts[1], (depth, columns))
        return add_to_fragments(c, product, layouts[2])

    operands = ((f32, slots[2]), (dtype, slots[0]), (dtype, slots[1]))
    return Matrix(Instruction(name, spelling, operands, operands[0], meaning, collective=True), *shape, *layouts)


@cache
def fragment_places(layout: Fragment, wave: int, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of every [lane, slot]."""
    rows, columns = np.broadcast_arrays(*layout(np.arange(wave)[:, None], np.arange(slots)))  # type: ignore[arg-type]
    return rows, columns


@cache
def _holders(layout: Fragment, wave: int, slots: int, shape: tuple[int, int]) -> np.ndarray:
    """For each element of the matrix, `lane * slots + slot` of a place that holds it."""
    holders = np.full(shape, wave * slots)
    holders[fragment_places(layout, wave, slots)] = np.arange(wave * slots).reshape(wave, slots)
    return holders


def gather_matrix(fragments: np.ndarray, layout: Fragment, shape: tuple[int, int]) -> np.ndarray:
    *waves, wave, slots = fragments.shape
    return fragments.reshape(*waves, -1).take(_holders(layout, wave, slots, shape), -1).astype(np.float64)


def add_to_fragments(sums: np.ndarray, matrix: np.ndarray, layout: Fragment) -> np.ndarray:
    rows, columns = fragment_places(layout, *sums.shape[-2:])
    elements = matrix.reshape(*matrix.shape[:-2], -1).take(rows * matrix.shape[-1] + columns, -1)
    return (sums + elements).astype(sums.dtype)


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    kind: Literal["cpu", "nvidia", "amd"]
    #: LLVM's triple, processor and feature string.
    llvm: tuple[str, str, str]
    #: Threads that run in step. A CPU's blocks have one thread.
    wave: int
    #: The 32-bit lanes of a thread's widest vector: a register on a CPU, a load on a GPU.
    lanes: int
    #: A thread's vector registers.
    registers: int
    #: The most that one block may use. On a CPU, shared memory is the worker's own scratch.
    shared_bytes: int
    #: Cores or multiprocessors, and the cost model's rough rates: bytes and f32 operations per second.
    processors: int
    bandwidth: float
    flops: float
    features: frozenset[str] = frozenset()
    #: Instruction records, or functions from immediate operands to records, by the word that the language uses.
    records: Mapping[str, Any] = field(default_factory=dict)
    matrices: Mapping[DType, Matrix] = field(default_factory=dict)
    #: The streams that a core reads at once to reach its best rate, if they need not be long to pay. Intel's are so.
    streams: int | None = None

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def launch_seconds(self) -> float:
        """Roughly what one more launch adds to a plan."""
        return 2e-6 if self.is_gpu else 1e-6

    def has(self, word: str) -> bool:
        return word in self.records
