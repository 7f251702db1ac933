"""What NVIDIA's records of every generation are made from."""

from __future__ import annotations

from typing import Any

from treadle.lang import Instruction, u32
from treadle.lang.chip import Assembly, Machine, Type
from treadle.lang.types import global_address, shared_address

WORD, SHARED, GLOBAL = (u32, 1), (shared_address, 1), (global_address, 1)


def effect(text: str, *operands: Type, meaning: str | None = None, collective: bool = False) -> Instruction:
    """An instruction with no result. `meaning` names the method of `Machine` that takes its operands."""

    def mean(machine: Machine, *values: Any) -> None:
        if meaning:
            getattr(machine, meaning)(*values)

    name = text.removesuffix("; }}").rpartition("; ")[2].split()[0].rstrip(";")
    return Instruction(name, Assembly(text), operands, None, mean, True, collective)


def rows_of_sixteen(lane: Any, slot: Any) -> tuple[Any, Any]:
    """The layout of a matrix instruction's A, and of its sums."""
    return lane // 4 + slot // 2 % 2 * 8, lane % 4 * 2 + slot % 2 + slot // 4 * 8
