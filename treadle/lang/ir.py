"""The IR: ordered, structured statements over typed short vectors, as one thread runs them.

| op | operands | detail |
|---|---|---|
| add sub mul div rem min max and or xor shl shr | a, b | integer div and rem truncate; float min and max skip a NaN |
| lt le gt ge eq ne | a, b | |
| neg abs sqrt floor ceil round trunc | a | round goes to even |
| fma | a, b, c | fused where the target can |
| select | condition, a, b | |
| convert, bitcast | a | a bitcast may change the number of lanes |
| pick | a | the lanes of `a` to take |
| join | a, ... | |
| pin | a | CPU only; the result is `a` |
| variable | first value | the result names the variable |
| read, write | variable[, value] | |
| shared | | the byte offset and size of a region of shared memory |
| offset | address, bytes | |
| load, store | address[, value] | an `Access` |
| prefetch | address | never faults |
| atomic | address, value[, expected] | "add", "swap" or "compare"; the result is the old value |
| call | function address, i64 arguments | CPU only; the result is an i64 |
| loop | start, stop, step | the result is the counter; runs `body` while it is below `stop` |
| repeat | | runs `body` until a `leave` |
| leave | condition | ends the innermost `repeat` |
| if | condition | runs `body`, or else `otherwise` |
| thread, block | | the index of the thread in its block, and of the block in the launch |
| barrier | | "block" or "wave" |
| instruction | the record's operands | an `Instruction` |
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.lang.types import DType

Line = tuple[str, int]


@dataclass(eq=False)
class Block:
    statements: list[Statement] = field(default_factory=list)
    open: bool = True

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            yield statement
            for inner in (statement.body, statement.otherwise):
                if inner is not None:
                    yield from inner.walk()


class Register:
    """A statement's result, a parameter, or (when `constant` is a tuple of lanes) a literal."""

    __slots__ = ("block", "constant", "dtype", "lanes", "number")

    def __init__(
        self, dtype: DType, lanes: int, number: int = -1, block: Block | None = None, constant: Any = None
    ) -> None:
        self.dtype, self.lanes, self.number, self.block, self.constant = dtype, lanes, number, block, constant

    def __repr__(self) -> str:
        if self.constant is None:
            return f"v{self.number}"
        return repr(self.constant[0] if len(set(self.constant)) == 1 else self.constant)


class Access(NamedTuple):
    alignment: int
    #: "constant" memory is not written during the launch. "shared" accesses are atomic, and acquire or release.
    #: A "hint" may be stale, and leaves nothing in a cache that a later load could mistake for fresh.
    #: A "streaming" store goes past the caches.
    sharing: str = "plain"


@dataclass(eq=False, slots=True)
class Statement:
    op: str
    result: Register | None
    operands: tuple[Register, ...]
    detail: Any
    line: Line
    body: Block | None = None
    otherwise: Block | None = None


class BoxMap(NamedTuple):
    """The words that a launch passes for a map: an array of four axes, and the boxes that are copied from it.

    A box is 128 bytes of each of its rows. Strides are in bytes, and they and the address are multiples of 16.
    """

    address: Any
    element_bytes: Any
    columns: Any
    rows: Any
    layers: Any
    stacks: Any
    row_stride: Any
    layer_stride: Any
    stack_stride: Any
    box_rows: Any
    box_layers: Any

    @classmethod
    def names(cls, name: str) -> list[str]:
        return [f"{name}.{field}" for field in cls._fields]


@dataclass(eq=False)
class Kernel:
    """A traced kernel. Each parameter is a 64-bit integer, an address or a map, and is known by its name."""

    name: str
    threads: int
    #: How many blocks must fit on one processor at once, which caps the registers of each.
    residency: int = 1
    parameters: dict[str, Register] = field(default_factory=dict)
    shared_bytes: int = 0
    #: The blocks in a cluster.
    cluster: int = 1
    body: Block = field(default_factory=Block)

    def __str__(self) -> str:
        parameters = ", ".join(f"{name}={register!r}" for name, register in self.parameters.items())
        head = f"kernel {self.name}({parameters}) threads={self.threads} shared={self.shared_bytes}"
        return "\n".join([head, *_listing(self.body, "  ")])


def _listing(block: Block, indent: str) -> Iterator[str]:
    for statement in block.statements:
        result = statement.result
        left = "" if result is None else f"{result!r}: {result.dtype}{f'x{result.lanes}' * (result.lanes > 1)} = "
        detail = "" if statement.detail is None else f" [{statement.detail}]"
        yield f"{indent}{left}{statement.op} {', '.join(map(repr, statement.operands))}{detail}"
        if statement.body is not None:
            yield from _listing(statement.body, indent + "  ")
        if statement.otherwise is not None:
            yield f"{indent}otherwise"
            yield from _listing(statement.otherwise, indent + "  ")
