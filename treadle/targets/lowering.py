"""From a traced kernel to the text of an LLVM module.

A CPU kernel is `i64 (ptr arguments, i64 block, ptr scratch, i64 visit)`, with its parameters in an array of 64-bit
words. `visit` is 1 for a worker's first block of a launch and 0 for its others. It is negative while the worker waits
for the launch before, and only a kernel that asks for `waiting_turn` then runs. A GPU kernel takes its parameters
directly.
"""

from __future__ import annotations

import struct
from itertools import count

import numpy as np

from treadle.lang import DType, Instruction, Kernel, Target, bf16, boolean, f16, f32, i32
from treadle.lang.chip import Assembly, Intrinsic
from treadle.lang.ir import Block, BoxMap, Register, Statement
from treadle.lang.types import global_address, map_address, shared_address
from treadle.targets.dialects import DIALECTS

_FLOATS = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double"}
#: The spellings for floats, signed and unsigned integers. One that starts with a dot is an intrinsic.
_ARITHMETIC = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "min": (".minnum", ".smin", ".umin"),
    "max": (".maxnum", ".smax", ".umax"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "sqrt": (".sqrt", "", ""),
    "floor": (".floor", "", ""),
    "ceil": (".ceil", "", ""),
    "round": (".roundeven", "", ""),
    "trunc": (".trunc", "", ""),
    "fma": (".fmuladd", "", ""),
}
_VECTOR_REGISTERS = {"x86_64": "v", "aarch64": "w", "arm64": "w"}
_MAP = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'
#: Python has already unrolled what should be unrolled.
_METADATA = '!0 = !{}\n!1 = distinct !{!1, !2}\n!2 = !{!"llvm.loop.unroll.disable"}\n'
#: The parameters through which a CPU kernel sees `visit`.
_VISIT = ("fresh", "waiting")


def lower(kernel: Kernel, target: Target) -> str:
    return _Lowering(kernel, target).module()


def passed_parameters(kernel: Kernel) -> dict[str, Register]:
    """Those that a launch passes, in order. Maps come first, since they are aligned to 64 bytes."""
    passed = (pair for pair in kernel.parameters.items() if pair[0] not in _VISIT)
    return dict(sorted(passed, key=lambda pair: pair[1].dtype is not map_address))


def launch_parameters(kernel: Kernel) -> list[str]:
    """The names of the words that a launch passes, in order."""
    return [
        word
        for name, register in passed_parameters(kernel).items()
        for word in (BoxMap.names(name) if register.dtype is map_address else [name])
    ]


def _literal(number: float, dtype: DType) -> str:
    if dtype is boolean:
        return "true" if number else "false"
    if not dtype.is_float:
        return str(number)
    with np.errstate(over="ignore"):
        rounded = np.array(number, dtype.numpy)
    if dtype in (f16, bf16):
        return f"0x{'H' if dtype is f16 else 'R'}{int(rounded.view(np.uint16)):04X}"
    return "0x" + struct.pack(">d", float(rounded)).hex().upper()


class _Lowering:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target, self.dialect = kernel, target, DIALECTS[target.kind]
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.exits: list[str] = []
        self.serial = count()

    def module(self) -> str:
        kernel, dialect = self.kernel, self.dialect
        passed = list(passed_parameters(kernel).values())
        self.names = {register.number: f"%p{register.number}" for register in passed}
        if self.target.is_gpu:
            head = f"@shared = external addrspace(3) global [0 x i8], align 1024\ndefine {dialect.convention} void"
            declared = (f"{_MAP} {self.name(p)}" if p.dtype is map_address else self.typed(p) for p in passed)
            signature, end = ", ".join(declared), "ret void"
        else:
            head, signature, end = (
                "define i64",
                "ptr %arguments, i64 %block, ptr noalias %shared, i64 %visit",
                "ret i64 0",
            )
            self.names |= {kernel.parameters[name].number: "%visit" for name in _VISIT if name in kernel.parameters}
            if "waiting" not in kernel.parameters:
                early = self.add("icmp slt i64 %visit, 0")
                self.lines += [f"br i1 {early}, label %early, label %due", "early:", end, "due:"]
            for place, register in enumerate(passed):
                word = self.add(f"getelementptr i64, ptr %arguments, i64 {place}")
                self.lines.append(f"{self.name(register)} = load {self.type(register)}, ptr {word}")
        self.block(kernel.body)
        attributes = dialect.attributes.format(threads=kernel.threads, residency=kernel.residency)
        attributes += f' "nvvm.cluster_dim"="{kernel.cluster},1,1"' * (kernel.cluster > 1)
        start = f'target triple = "{self.target.llvm[0]}"\n{head} @{kernel.name}({signature}) nounwind {attributes} {{'
        return "\n".join([start, "entry:", *self.entry, *self.lines, end, "}", _METADATA + dialect.metadata])

    def spell(self, dtype: DType, lanes: int = 1) -> str:
        if dtype.kind == "address":
            spaces = {global_address: self.dialect.global_pointer, shared_address: self.dialect.shared_pointer}
            return spaces.get(dtype, "ptr")
        element = _FLOATS.get(dtype.name) or f"i{dtype.bits}"
        if dtype in (f16, bf16) and dtype.name not in self.target.features:
            element = "i16"  # Only moved, never computed with.
        return element if lanes == 1 else f"<{lanes} x {element}>"

    def type(self, register: Register) -> str:
        return self.spell(register.dtype, register.lanes)

    def name(self, register: Register) -> str:
        if register.constant is None:
            return self.names[register.number]
        element = self.spell(register.dtype)
        lanes = [_literal(number, register.dtype) for number in register.constant]
        if element == "i16" and register.dtype.is_float:
            lanes = [str(int(lane[3:], 16)) for lane in lanes]
        if len(set(lanes)) == 1:
            return lanes[0] if len(lanes) == 1 else f"splat ({element} {lanes[0]})"
        return "<" + ", ".join(f"{element} {lane}" for lane in lanes) + ">"

    def typed(self, register: Register) -> str:
        return f"{self.type(register)} {self.name(register)}"

    def add(self, text: str) -> str:
        name = f"%t{next(self.serial)}"
        self.lines.append(f"{name} = {text}")
        return name

    def block(self, block: Block) -> None:
        for statement in block.statements:
            method = self.arithmetic if statement.op in _ARITHMETIC else getattr(self, "op_" + statement.op)
            name = method(statement, *statement.operands)
            if statement.result is not None and name is not None:
                self.names[statement.result.number] = name

    def intrinsic(self, name: str, *operands: Register, extra: str = "") -> str:
        first = operands[0]
        suffix = (f"v{first.lanes}" if first.lanes > 1 else "") + first.dtype.name.replace("u", "i")
        return self.add(f"call {self.type(first)} @llvm{name}.{suffix}({', '.join(map(self.typed, operands))}{extra})")

    def arithmetic(self, statement: Statement, a: Register, *others: Register) -> str:
        spelling = _ARITHMETIC[statement.op][0 if a.dtype.is_float else 1 if a.dtype.kind == "int" else 2]
        if spelling.startswith("."):
            return self.intrinsic(spelling, a, *others)
        return self.add(f"{spelling} {self.typed(a)}, {self.name(others[0])}")

    def op_neg(self, statement: Statement, a: Register) -> str:
        return self.add(
            f"fneg {self.typed(a)}" if a.dtype.is_float else f"sub {self.type(a)} zeroinitializer, {self.name(a)}"
        )

    def op_abs(self, statement: Statement, a: Register) -> str:
        if a.dtype.is_float:
            return self.intrinsic(".fabs", a)
        return self.intrinsic(".abs", a, extra=", i1 false") if a.dtype.kind == "int" else self.name(a)

    def op_select(self, statement: Statement, *operands: Register) -> str:
        return self.add("select " + ", ".join(map(self.typed, operands)))

    def op_convert(self, statement: Statement, a: Register) -> str:
        assert statement.result is not None
        source, goal = a.dtype, statement.result.dtype
        if source.is_float and goal.is_float:
            how = "fpext" if goal.bits > source.bits else "fptrunc"
        elif source.is_float or goal.is_float:
            sign = "s" if "int" in (source.kind, goal.kind) else "u"
            how = f"fpto{sign}i" if source.is_float else f"{sign}itofp"
        elif source.bits == goal.bits:
            return self.name(a)
        else:
            how = "trunc" if goal.bits < source.bits else "sext" if source.kind == "int" else "zext"
        converted = self.add(f"{how} {self.typed(a)} to {self.type(statement.result)}")
        # A float out of range gives some integer, and never poison.
        return self.add(f"freeze {self.type(statement.result)} {converted}") if how.startswith("fpto") else converted

    def op_bitcast(self, statement: Statement, a: Register) -> str:
        assert statement.result is not None
        how = (
            "ptrtoint"
            if a.dtype.kind == "address"
            else "inttoptr"
            if statement.result.dtype.kind == "address"
            else "bitcast"
        )
        return self.add(f"{how} {self.typed(a)} to {self.type(statement.result)}")

    def vector(self, a: Register) -> str:
        """`a` with its type, as an LLVM vector even if it has one lane."""
        if a.lanes > 1:
            return self.typed(a)
        return f"<1 x {self.type(a)}> " + self.add(f"insertelement <1 x {self.type(a)}> poison, {self.typed(a)}, i32 0")

    def shuffle(self, a: str, b: str | None, lanes: list[int | None]) -> str:
        mask = ", ".join(f"i32 {'poison' if lane is None else lane}" for lane in lanes)
        return self.add(f"shufflevector {a}, {b or a[: a.index('>') + 1] + ' poison'}, <{len(lanes)} x i32> <{mask}>")

    def op_pick(self, statement: Statement, a: Register) -> str:
        if len(statement.detail) == 1:
            return self.add(f"extractelement {self.typed(a)}, i32 {statement.detail[0]}")
        return self.shuffle(self.vector(a), None, statement.detail)

    def op_join(self, statement: Statement, *parts: Register) -> str:
        assert statement.result is not None
        whole, lanes, joined, start = self.type(statement.result), statement.result.lanes, "poison", 0
        for part in parts:
            if part.lanes == 1:
                joined = self.add(f"insertelement {whole} {joined}, {self.typed(part)}, i32 {start}")
            else:
                wide = self.shuffle(self.typed(part), None, [i if i < part.lanes else None for i in range(lanes)])
                mask: list[int | None] = [lanes + i - start if 0 <= i - start < part.lanes else i for i in range(lanes)]
                joined = self.shuffle(f"{whole} {joined}", f"{whole} {wide}", mask)
            start += part.lanes
        return joined

    def op_pin(self, statement: Statement, a: Register) -> str:
        registers = _VECTOR_REGISTERS.get(self.target.llvm[0].partition("-")[0])
        if registers is None:
            return self.name(a)
        return self.add(f'call {self.type(a)} asm sideeffect "", "={registers},0"({self.typed(a)}) nounwind')

    def cell(self, register: Register) -> str:
        """A stack cell, which LLVM turns into registers."""
        name = f"%cell{next(self.serial)}"
        self.entry.append(f"{name} = alloca {self.type(register)}{self.dialect.stack}")
        return f"ptr{self.dialect.stack.lstrip(',')} {name}"

    def op_variable(self, statement: Statement, first: Register) -> str:
        cell = self.cell(first)
        self.lines.append(f"store {self.typed(first)}, {cell}")
        return cell

    def op_read(self, statement: Statement, variable: Register) -> str:
        return self.add(f"load {self.type(variable)}, {self.name(variable)}")

    def op_write(self, statement: Statement, variable: Register, value: Register) -> None:
        self.lines.append(f"store {self.typed(value)}, {self.name(variable)}")

    def op_shared(self, statement: Statement) -> str:
        base = "@shared" if self.target.is_gpu else "%shared"
        return self.add(f"getelementptr i8, {self.dialect.shared_pointer} {base}, i32 {statement.detail[0]}")

    def op_offset(self, statement: Statement, address: Register, size: Register) -> str:
        return self.add(f"getelementptr i8, {self.typed(address)}, {self.typed(size)}")

    def op_load(self, statement: Statement, address: Register) -> str:
        assert statement.result is not None
        alignment, sharing = statement.detail
        access = f"{self.type(statement.result)}, {self.typed(address)}"
        if sharing == "shared":
            return self.add(f"load atomic {access} acquire, align {alignment}")
        invariant = sharing == "constant" and address.dtype is global_address and self.target.is_gpu
        return self.add(
            f"load {'volatile ' * (sharing == 'hint')}{access}, align {alignment}" + ", !invariant.load !0" * invariant
        )

    def op_store(self, statement: Statement, address: Register, value: Register) -> None:
        alignment, sharing = statement.detail
        access = f"{self.typed(value)}, {self.typed(address)}"
        store = f"store atomic {access} release" if sharing == "shared" else f"store {access}"
        self.lines.append(f"{store}, align {alignment}" + ", !nontemporal !{i32 1}" * (sharing == "streaming"))

    def op_prefetch(self, statement: Statement, address: Register) -> None:
        self.lines.append(
            self.dialect.prefetch.format(pointer=self.typed(address), locality=2 if statement.detail else 3)
        )

    def op_atomic(self, statement: Statement, address: Register, value: Register, *expected: Register) -> str:
        order = self.dialect.atomic_order
        if expected:
            pair = self.add(
                f"cmpxchg {self.typed(address)}, {self.typed(expected[0])}, {self.typed(value)} {order} acquire"
            )
            return self.add(f"extractvalue {{{self.type(value)}, i1}} {pair}, 0")
        how = "xchg" if statement.detail == "swap" else "fadd" if value.dtype.is_float else "add"
        return self.add(f"atomicrmw {how} {self.typed(address)}, {self.typed(value)} {order}")

    def op_call(self, statement: Statement, function: Register, *arguments: Register) -> str:
        callee = self.add(f"inttoptr {self.typed(function)} to ptr")
        return self.add(f"call i64 {callee}({', '.join(map(self.typed, arguments))})")

    def labels(self, *roles: str) -> list[str]:
        number = next(self.serial)
        return [f"{role}{number}" for role in roles]

    def op_loop(self, statement: Statement, start: Register, stop: Register, step: Register) -> None:
        assert statement.result is not None and statement.body is not None
        (head, body, done), cell, kind = self.labels("head", "body", "done"), self.cell(start), self.type(start)
        sign = "s" if start.dtype.kind == "int" else "u"
        self.lines += [f"store {self.typed(start)}, {cell}", f"br label %{head}", f"{head}:"]
        counter = self.names[statement.result.number] = self.add(f"load {kind}, {cell}")
        more = self.add(f"icmp {sign}lt {kind} {counter}, {self.name(stop)}")
        self.lines += [f"br i1 {more}, label %{body}, label %{done}", f"{body}:"]
        self.block(statement.body)
        following = self.add(f"add n{sign}w {kind} {counter}, {self.name(step)}")
        self.lines += [f"store {kind} {following}, {cell}", f"br label %{head}, !llvm.loop !1", f"{done}:"]

    def op_repeat(self, statement: Statement) -> None:
        assert statement.body is not None
        again, done = self.labels("again", "done")
        self.lines += [f"br label %{again}", f"{again}:"]
        self.exits.append(done)
        self.block(statement.body)
        self.lines += [f"br label %{again}", f"{self.exits.pop()}:"]

    def op_leave(self, statement: Statement, condition: Register) -> None:
        (stay,) = self.labels("stay")
        self.lines += [f"br {self.typed(condition)}, label %{self.exits[-1]}, label %{stay}", f"{stay}:"]

    def op_if(self, statement: Statement, condition: Register) -> None:
        yes, no, done = self.labels("then", "else", "done")
        self.lines.append(f"br {self.typed(condition)}, label %{yes}, label %{no}")
        for label, block in ((yes, statement.body), (no, statement.otherwise)):
            self.lines.append(f"{label}:")
            self.block(block or Block())
            self.lines.append(f"br label %{done}")
        self.lines.append(f"{done}:")

    def op_thread(self, statement: Statement) -> str:
        return self.add(f"call range(i32 0, {self.kernel.threads}) i32 @{self.dialect.thread}()")

    def op_block(self, statement: Statement) -> str:
        if self.target.is_gpu:
            return self.add(f"call range(i32 0, 2147483647) i32 @{self.dialect.block}()")
        return self.add(f"and i32 {self.add('trunc i64 %block to i32')}, 2147483647")

    def op_barrier(self, statement: Statement) -> None:
        self.lines.append(self.dialect.block_barrier if statement.detail == "block" else self.dialect.wave_barrier)

    def op_instruction(self, statement: Statement, *operands: Register) -> str | None:
        record: Instruction = statement.detail
        if isinstance(record.spelling, Intrinsic):
            arguments = [self.typed(operand) for operand in operands]
            for step in record.spelling.steps:
                arguments.append("i32 " + self.add(step.format(*arguments)))
            call = "@" + record.spelling.call.format(*arguments)
            if record.result is not None:
                return self.add(f"call {self.spell(*record.result)} {call}")
            self.lines.append(f"call void {call}")
            return None
        return self.assembly(record, record.spelling, operands)

    def machine_words(self, dtype: DType, lanes: int) -> tuple[DType, int]:
        """How assembly sees a type: 64-bit and f32 lanes as they are, and anything else packed in 32-bit words."""
        if dtype is shared_address:
            return i32, 1
        return (dtype, lanes) if dtype is f32 or dtype.bits == 64 else (i32, dtype.bits * lanes // 32)

    def assembly(self, record: Instruction, spelling: Assembly, operands: tuple[Register, ...]) -> str | None:
        constraints: list[str] = []
        arguments: list[str] = []

        def claim(dtype: DType, words: int, prefix: str = "") -> str:
            places = [f"${len(constraints) + word}" for word in range(words)]
            constraints.extend([prefix + self.dialect.register_classes["f32" if dtype is f32 else dtype.bits]] * words)
            return places[0] if words == 1 else "{" + ", ".join(places) + "}"

        word, words = self.machine_words(*record.result) if record.result else (i32, 0)
        result, places = claim(word, words, "=") if words else "", []
        for operand in operands:
            dtype, lanes = self.machine_words(operand.dtype, operand.lanes)
            how, whole = "ptrtoint" if operand.dtype is shared_address else "bitcast", self.spell(dtype, lanes)
            cast = self.add(f"{how} {self.typed(operand)} to {whole}")
            pieces = (
                [cast] if lanes == 1 else [self.add(f"extractelement {whole} {cast}, i32 {i}") for i in range(lanes)]
            )
            arguments += [f"{self.spell(dtype)} {piece}" for piece in pieces]
            places.append(claim(dtype, lanes))
        if spelling.in_place:
            constraints[words : 2 * words] = map(str, range(words))
        element = self.spell(word)
        returned = "void" if not words else element if words == 1 else "{" + ", ".join([element] * words) + "}"
        call = (
            f'call {returned} asm {"sideeffect " * record.effects}"{spelling.text.format(*places, r=result)}", '
            f'"{",".join(constraints + ["~{memory}"] * record.effects)}"({", ".join(arguments)}) nounwind'
            + " convergent" * record.collective
            + " willreturn memory(none)" * (not record.effects)
        )
        if record.result is None:
            self.lines.append(call)
            return None
        value, whole = self.add(call), self.spell(word, words)
        if words > 1:
            fields, value = value, "poison"
            for i in range(words):
                field = self.add(f"extractvalue {returned} {fields}, {i}")
                value = self.add(f"insertelement {whole} {value}, {element} {field}, i32 {i}")
        how = "inttoptr" if record.result[0] is shared_address else "bitcast"
        return self.add(f"{how} {whole} {value} to {self.spell(*record.result)}")
