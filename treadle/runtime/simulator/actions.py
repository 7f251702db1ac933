"""Statements as closures over the numbers of their values' slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.lang import Instruction
from treadle.lang.ir import Statement
from treadle.runtime.simulator.arithmetic import Function, storage
from treadle.runtime.simulator.block import Action, RunningBlock, Scope
from treadle.runtime.simulator.machine import Site

#: What a statement with effects does, given the block and its operands.
Effect = Callable[..., Any]


def computing(function: Function, result: int, operands: Sequence[int]) -> Action:
    """Nearly every statement has one or two operands, and naming them is much quicker than a list."""
    if len(operands) == 1:
        (a,) = operands

        def action(values: list[Any], block: RunningBlock) -> None:
            values[result] = function(values[a])

    elif len(operands) == 2:
        a, b = operands

        def action(values: list[Any], block: RunningBlock) -> None:
            values[result] = function(values[a], values[b])

    else:

        def action(values: list[Any], block: RunningBlock) -> None:
            values[result] = function(*[values[slot] for slot in operands])

    return action


def copying(result: int, source: int) -> Action:
    def action(values: list[Any], block: RunningBlock) -> None:
        values[result] = values[source]

    return action


def assigning(variable: int, source: int, scope: Scope) -> Action:
    def action(values: list[Any], block: RunningBlock) -> None:
        new = values[source]
        values[variable] = block.mask.merge(new, values[variable]) if block.others_in(scope) else new

    return action


def affecting(effect: Effect, site: Site, result: int, operands: Sequence[int]) -> Action:
    def action(values: list[Any], block: RunningBlock) -> None:
        block.site = site
        values[result] = effect(block, *[values[slot] for slot in operands])

    return action


def _issue(record: Instruction, block: RunningBlock, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    rows = [block.mask.take(operand) for operand in operands]
    if record.collective:
        block.check_whole_waves(record)
        rows = [operand.reshape(-1, block.code.wave, operand.shape[1]) for operand in rows]
    result = record.meaning(block, *rows)
    if record.result is None:
        return None
    return block.mask.spread(np.asarray(result, storage(record.result[0])).reshape(-1, record.result[1]))


def effect_of(statement: Statement) -> Effect:
    """For a load, a store, an atomic, a wave barrier or an instruction with effects."""
    detail, result = statement.detail, statement.result
    match statement.op:
        case "load":
            assert result is not None
            size, dtype = result.dtype.size * result.lanes, storage(result.dtype)
            return lambda block, address: block.load(address, size, detail).view(dtype)
        case "store":
            return lambda block, address, value: block.store(address, value, detail)
        case "atomic":
            return lambda block, *operands: block.atomic(detail, *operands)
        case "barrier":
            return RunningBlock.meet_wave
    return lambda block, *operands: _issue(detail, block, operands)
