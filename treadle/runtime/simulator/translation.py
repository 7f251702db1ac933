"""From a traced kernel to segments of closures.

What depends only on the thread's index is computed here, once. What depends on the parameters and the block's
index too moves to the block's start. A computation that is repeated in a scope runs once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from treadle.errors import TraceError
from treadle.lang import Instruction, Kernel, Target
from treadle.lang.ir import Block, BoxMap, Register, Statement
from treadle.lang.tracing import describe
from treadle.lang.types import map_address, shared_address
from treadle.runtime.simulator import actions
from treadle.runtime.simulator.arithmetic import LANEWISE, Function, function_of, storage
from treadle.runtime.simulator.block import Code, RunningBlock, Scope, Segment
from treadle.runtime.simulator.machine import SIGNAL_BYTES, Site
from treadle.runtime.simulator.storage import Region
from treadle.targets.lowering import passed_parameters

#: The homes of values that no segment of the kernel's own makes.
_KNOWN, _BLOCK_START = -1, 0


def translate(kernel: Kernel, target: Target) -> Code:
    with np.errstate(all="ignore"):
        return _Translation(kernel, target).code


def _polls(block: Block) -> bool:
    return any(each.op == "atomic" or (each.op == "load" and each.detail.sharing == "shared") for each in block.walk())


def _go_to(place: int) -> Callable[[RunningBlock], None]:
    return lambda block: block.move(place, block.mask.bits)


def _branch(condition: int, if_true: int, if_false: int) -> Callable[[RunningBlock], None]:
    return lambda block: block.branch(block.values[condition], if_true, if_false)


def _await_predecessor(block: RunningBlock) -> None:
    block.early &= ~block.mask.bits


def _read_groups(target: Target) -> dict[Instruction, actions.Effect]:
    """The records that group and end the shared-memory reads of wgmma."""
    if not target.has("warpgroup_await"):
        return {}
    waits = {target.records["warpgroup_await"](n): partial(RunningBlock.await_reads, pending=n) for n in range(8)}
    return {target.records["warpgroup_commit"]: RunningBlock.commit_reads, **waits}


class _Translation:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.records, self.read_groups = target.records, _read_groups(target)
        awaits = target.has("await_predecessor")
        self.code = Code(kernel.name, kernel.threads, kernel.cluster, target.wave, kernel.shared_bytes, awaits)
        self.code.lines.append(kernel.body.statements[-1].line if kernel.body.statements else (kernel.name, 0))
        #: The segment that makes each slot's value.
        self.homes: list[int] = []
        self.slots: dict[int, int] = {}
        self.computed: dict[Hashable, int] = {}
        self.regions: dict[int, Region] = {}
        self.leaves: list[list[tuple[int, int]]] = []
        self.block_index = self.new_slot(_BLOCK_START)
        for register in passed_parameters(kernel).values():
            self.slots[register.number] = self.new_slot(_BLOCK_START)
            self.code.widths.append(len(BoxMap._fields) if register.dtype is map_address else 1)
        self.unused = self.new_slot(_KNOWN)
        self.thread_index = self.new_slot(
            _KNOWN, np.arange(self.code.size, dtype=np.int32)[:, None] % self.code.block_size
        )
        self.scope, self.local = Scope(0), list[Hashable]()
        self.open().ending = _go_to(1)
        self.nested(kernel.body)

    @property
    def place(self) -> int:
        return len(self.code.segments) - 1

    @property
    def segment(self) -> Segment:
        return self.code.segments[-1]

    def open(self) -> Segment:
        self.code.segments.append(Segment(self.scope))
        return self.segment

    def new_slot(self, home: int, value: np.ndarray | None = None) -> int:
        self.homes.append(home)
        self.code.values.append(value)
        return len(self.homes) - 1

    def known(self, value: np.ndarray) -> int:
        key = (value.dtype, value.shape, value.tobytes())
        if key not in self.computed:
            uniform = key[2] == value[0].tobytes() * len(value)
            self.computed[key] = self.new_slot(_KNOWN, np.ascontiguousarray(value[:1] if uniform else value))
        return self.computed[key]

    def used(self, slot: int) -> int:
        if _BLOCK_START < self.homes[slot] != self.place:
            self.code.segments[self.homes[slot]].exports.add(slot)
        return slot

    def slot(self, register: Register, narrow: bool = False) -> int:
        lanes = register.constant
        if lanes is None:
            return self.used(self.slots[register.number])
        value = np.array([lanes], storage(register.dtype))
        if narrow and len(lanes) > 1 and value.tobytes() == value[0, 0].tobytes() * len(lanes):
            value = value[:, :1]
        return self.known(value)

    def nested(self, block: Block, finish: Callable[[], None] = lambda: None) -> Segment:
        """Translates a block into new segments, and returns the last."""
        outer = self.scope, self.local
        self.scope, self.local = Scope(self.place + 1), []
        self.open()
        for statement in block.statements:
            if function := function_of(statement, self.code.size, self.code.wave):
                slot = self.compute(statement, function)
            else:
                slot = getattr(self, "op_" + statement.op, self.effect)(statement)
            if statement.result is not None:
                self.slots[statement.result.number] = slot
        finish()
        for key in self.local:
            del self.computed[key]
        self.scope.stop = self.place + 1
        self.scope, self.local = outer
        return self.segment

    def compute(self, statement: Statement, function: Function) -> int:
        op, result = statement.op, statement.result
        assert result is not None
        narrow = op in LANEWISE and any(operand.constant is None for operand in statement.operands)
        operands = [self.slot(operand, narrow) for operand in statement.operands]
        if op == "instruction" and statement.detail.collective:
            record = statement.detail
            self.add_effect(statement, lambda block: block.check_whole_waves(record), [])
        key = (op, statement.detail, result.dtype, *operands)
        if key not in self.computed:
            slot = self.computed[key] = self.place_computation(function, operands)
            if self.homes[slot] > _BLOCK_START:
                self.local.append(key)
        if op == "offset" and statement.operands[0].number in self.regions:
            self.regions[result.number] = self.regions[statement.operands[0].number]
        return self.computed[key]

    def place_computation(self, function: Function, operands: list[int]) -> int:
        home = max((self.homes[slot] for slot in operands), default=_KNOWN)
        if home == _KNOWN:
            return self.known(function(*[self.code.values[slot] for slot in operands]))
        home = home and self.place
        slot = self.new_slot(home)
        self.code.segments[home].actions.append(actions.computing(function, slot, operands))
        return slot

    def site(self, statement: Statement) -> Site:
        """A pointer that comes from one `shared` by offsets alone must stay in that region."""
        self.code.lines.append(statement.line)
        address = next((operand for operand in statement.operands if operand.dtype is shared_address), None)
        whole = (0, self.code.shared_bytes)
        if address is None:
            return Site(len(self.code.lines) - 1, whole if statement.op == "instruction" else None)
        return Site(len(self.code.lines) - 1, self.regions.get(address.number, whole))

    def add_effect(self, statement: Statement, effect: actions.Effect, operands: list[int], result: int = 0) -> None:
        self.segment.actions.append(actions.affecting(effect, self.site(statement), result or self.unused, operands))

    def end_with(self, statement: Statement, wait: Callable[[RunningBlock], None]) -> None:
        self.add_effect(statement, lambda block: None, [])  # It sets the site.
        self.segment.ending = wait

    def effect(self, statement: Statement) -> int:
        result = self.unused if statement.result is None else self.new_slot(self.place)
        operands = [self.slot(operand) for operand in statement.operands]
        self.add_effect(statement, actions.effect_of(statement), operands, result)
        return result

    def write_cells(self, statement: Statement, size: int) -> int:
        if statement.operands[0].dtype is shared_address:
            self.code.cell = min(self.code.cell, size)
        return self.effect(statement)

    def op_store(self, statement: Statement) -> int:
        return self.write_cells(statement, statement.detail.alignment)

    def op_atomic(self, statement: Statement) -> int:
        return self.write_cells(statement, statement.operands[1].dtype.size)

    def op_instruction(self, statement: Statement) -> int:
        record = statement.detail
        if record is self.records.get("create_signal"):
            return self.write_cells(statement, SIGNAL_BYTES)
        if record is self.records.get("await_predecessor"):
            self.add_effect(statement, _await_predecessor, [])
        elif record is self.records.get("cluster_barrier"):
            self.end_with(statement, RunningBlock.meet_cluster)
            self.open()
        elif record is self.records.get("await_signal"):
            self.segment.ending = _go_to(self.place + 1)
            self.open().ending = RunningBlock.retry_if_waiting
            self.effect(statement)
            self.open()
        else:
            if record.name.startswith("st.async"):
                return self.write_cells(statement, statement.operands[1].lanes * statement.operands[1].dtype.size)
            if record in self.read_groups:
                self.add_effect(statement, self.read_groups[record], [])
            return self.effect(statement)
        return self.unused

    def op_barrier(self, statement: Statement) -> None:
        if statement.detail == "wave":
            self.effect(statement)
        else:
            self.end_with(statement, RunningBlock.meet_block)
            self.open()

    def op_call(self, statement: Statement) -> None:
        raise TraceError(f"only a CPU kernel can call native code\n  at {describe(statement.line)}")

    def op_prefetch(self, statement: Statement) -> None:
        """It never faults, and changes nothing that a kernel can see."""

    def op_thread(self, statement: Statement) -> int:
        return self.thread_index

    def op_block(self, statement: Statement) -> int:
        return self.block_index

    def op_shared(self, statement: Statement) -> int:
        assert statement.result is not None
        self.regions[statement.result.number] = statement.detail
        return self.known(self.code.ranks.astype(np.int64) * self.code.shared_pitch + statement.detail[0])

    def op_variable(self, statement: Statement) -> int:
        slot = self.new_slot(self.place)
        self.segment.actions.append(actions.copying(slot, self.slot(statement.operands[0])))
        return slot

    op_read = op_variable

    def op_write(self, statement: Statement) -> None:
        variable, value = map(self.slot, statement.operands)
        self.segment.actions.append(actions.assigning(variable, value, self.code.segments[self.homes[variable]].scope))

    def op_if(self, statement: Statement) -> None:
        assert statement.body is not None
        condition, before, start = self.slot(statement.operands[0]), self.segment, self.place + 1
        ends = [self.nested(statement.body)]
        before.ending = _branch(condition, start, self.place + 1)
        if statement.otherwise is not None:
            ends.append(self.nested(statement.otherwise))
        self.open()
        for end in ends:
            end.ending = _go_to(self.place)

    def op_loop(self, statement: Statement) -> int:
        assert statement.body is not None and statement.result is not None
        counter = self.slots[statement.result.number] = self.op_variable(statement)
        tests: list[tuple[Segment, int]] = []

        def test() -> None:
            self.segment.exports.add(counter)
            tests.append((self.segment, self.place_computation(np.less, [counter, self.slot(statement.operands[1])])))

        def count() -> None:
            self.segment.actions.append(actions.computing(np.add, counter, [counter, self.slot(statement.operands[2])]))
            test()

        test()
        start = self.place + 1
        self.nested(statement.body, count)
        self.open()
        for segment, more in tests:
            segment.ending = _branch(more, start, self.place)
        return counter

    def op_repeat(self, statement: Statement) -> None:
        assert statement.body is not None
        start = self.place + 1
        self.segment.ending = _go_to(start)
        self.leaves.append([])
        last = self.nested(statement.body)
        if _polls(statement.body):
            self.end_with(statement, lambda block: block.poll_again(start))
        else:
            last.ending = _go_to(start)
        self.open()
        for place, condition in self.leaves.pop():
            self.code.segments[place].ending = _branch(condition, self.place, place + 1)

    def op_leave(self, statement: Statement) -> None:
        self.leaves[-1].append((self.place, self.slot(statement.operands[0])))
        self.open()
