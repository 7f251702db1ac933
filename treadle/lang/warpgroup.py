"""Hopper's asynchronous matrix instruction, which four waves issue together.

A batch's operands and sums must stay untouched until its `wait`. So a loop whose turns each issue one batch must
wait for it in the same turn: the next turn would put its operands in the same registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.lang.tracing import target
from treadle.lang.value import Value, run


def held(value: Value) -> Value:
    """The same value. Work that makes it stays before this point, and work that uses it stays after."""
    same: Value = run(target().records["hold"](value.dtype, value.lanes), value)
    return same


def multiply(sums: Value, steps: Sequence[tuple[Value, Value]], turned: bool = False) -> Value:
    """Starts a batch. Each step is a wave's 16 x 16 operand, and the descriptor of the other in shared memory."""
    operands = [held(operand) for operand, _ in steps]
    instruction = target().records["warpgroup_multiply"](operands[0].dtype, 2 * sums.lanes, turned)
    run("warpgroup_fence")
    for operand, (_, descriptor) in zip(operands, steps):
        sums = run(instruction, sums, operand, descriptor)
    run("warpgroup_commit")
    return sums


def multiply_tiles(
    sums: Value,
    steps: Sequence[tuple[Value, Value]],
    kinds: tuple[str, str],
    turned: tuple[bool, bool],
    adds: bool = True,
) -> Value:
    """Starts a batch whose steps are pairs of descriptors. Unless it `adds`, what the sums held is ignored."""
    record = target().records["warpgroup_multiply_tiles"]
    run("warpgroup_fence")
    for place, descriptors in enumerate(steps):
        sums = run(record(kinds, 2 * sums.lanes, turned, adds or place > 0), sums, *descriptors)
    run("warpgroup_commit")
    return sums


def wait(pending: int = 0) -> None:
    """Waits until at most `pending` batches are unfinished."""
    run(target().records["warpgroup_await"](pending))


def keep_registers(count: int) -> None:
    """In a block of twelve waves, each starts with 168 registers. Four waves give some up, or take those."""
    run(target().records["set_registers"](count, count > 168))
