"""Values: typed short vectors with Python's operators. A scalar is a vector of one lane."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from treadle.lang.chip import Instruction
from treadle.lang.ir import Register, Statement
from treadle.lang.tracing import current, mistake, target, user_line
from treadle.lang.types import DType, bf16, boolean, f16, f32, i32, i64, promote, u16, u32

_COMPARISONS = frozenset(("lt", "le", "gt", "ge", "eq", "ne"))
_BITWISE = frozenset(("and", "or", "xor", "shl", "shr"))
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}


def _operator(op: str, reflected: bool = False) -> Any:
    if reflected:
        return lambda self, other: binary(op, other, self)
    return lambda self, other: binary(op, self, other)


class Value(Register):
    """What one thread holds. Operands of different types are promoted, and a scalar spreads over a vector."""

    __slots__ = ()
    __array_ufunc__ = None
    __hash__ = Register.__hash__

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")

    def __truediv__(self, other: Number) -> Value:
        return binary("div", self.as_float(), other)

    def __rtruediv__(self, other: Number) -> Value:
        return binary("div", other, self.as_float())

    def __floordiv__(self, other: Index) -> Value:
        """Rounds down, as in Python, for a positive divisor."""
        if self.dtype.is_float:
            return unary("floor", self / other)
        if isinstance(other, int) and other.bit_count() == 1:
            return self >> other.bit_length() - 1
        if self.dtype.kind == "uint":
            return binary("div", self, other)
        sign = self >> self.dtype.bits - 1
        return binary("div", self ^ sign, other) ^ sign

    def __rfloordiv__(self, other: int) -> Value:
        return constant(other, self.dtype) // self

    def __mod__(self, other: Index) -> Value:
        if isinstance(other, int) and other.bit_count() == 1 and self.dtype.is_integer:
            return self & other - 1
        return self - self // other * other

    def __pow__(self, exponent: int) -> Value:
        if not isinstance(exponent, int) or exponent < 1:
            raise mistake("** takes a positive Python int; use exp and log, or sqrt, for other powers")
        return self if exponent == 1 else self * self ** (exponent - 1)

    def __neg__(self) -> Value:
        return unary("neg", self)

    def __abs__(self) -> Value:
        return unary("abs", self)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype is boolean else -1)

    def __bool__(self) -> bool:
        raise mistake("a traced value has no truth until the kernel runs: use `select` or `with when(...)`")

    def __index__(self) -> int:
        raise mistake("a traced value is not a Python number: use `loop` for a run-time count, and Treadle's own math")

    def __iter__(self) -> Iterator[Value]:
        return (self[lane] for lane in range(self.lanes))

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> Value:
        """The lanes named by a Python int, slice or list."""
        every = range(self.lanes)
        picked = tuple(every[lanes]) if isinstance(lanes, slice) else lanes if isinstance(lanes, Sequence) else (lanes,)
        picked = tuple(every[lane] for lane in picked)
        if picked == tuple(every):
            return self.get()
        if self.constant is not None:
            return constant([self.constant[lane] for lane in picked], self.dtype)
        return emit("pick", (self.dtype, len(picked)), self, detail=picked)

    def get(self) -> Value:
        """The value now. Only a `Variable` changes later."""
        return self

    def spread(self, lanes: int) -> Value:
        if self.lanes not in (1, lanes):
            raise mistake(f"vectors of {self.lanes} and {lanes} lanes cannot be combined")
        return self if self.lanes == lanes else self[[0] * lanes]

    def split(self, lanes: int) -> list[Value]:
        return [self[start : start + lanes] for start in range(0, self.lanes, lanes)]

    def as_float(self) -> Value:
        return self if self.dtype.is_float else self.to(f32)

    def to(self, dtype: DType) -> Value:
        """Converts. Floats round to the nearest float, and toward zero to an integer."""
        if dtype is self.dtype:
            return self.get()
        if dtype is boolean:
            return self != 0
        if self.constant is not None:
            return constant(self.constant, dtype)
        for narrow, (widen, shorten) in _SOFTWARE_FLOATS.items():
            if narrow in (dtype, self.dtype) and narrow.name not in target().features:
                return widen(self).to(dtype) if self.dtype is narrow else shorten(self.to(f32))
        if {dtype, self.dtype} & {f16, bf16} and f32 not in (dtype, self.dtype):
            return self.to(f32).to(dtype)
        return emit("convert", (dtype, self.lanes), self)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type; the number of lanes follows."""
        lanes, left_over = divmod(self.dtype.bits * self.lanes, dtype.bits)
        if left_over:
            raise mistake(f"{self.lanes} lanes of {self.dtype} are not a whole number of {dtype}")
        return self.get() if dtype is self.dtype else emit("bitcast", (dtype, lanes), self)


Number = Value | int | float
Index = Value | int


class Variable(Value):
    """A value that run-time loops and branches may change, with `set` or an operator such as `+=`."""

    __slots__ = ()

    def get(self) -> Value:
        return emit("read", (self.dtype, self.lanes), self)

    def set(self, value: Number) -> Self:
        emit("write", None, self, as_value(value, self.dtype).to(self.dtype).spread(self.lanes))
        return self

    def __iadd__(self, other: Number) -> Self:  # type: ignore[misc]
        return self.set(self + other)

    def __isub__(self, other: Number) -> Self:  # type: ignore[misc]
        return self.set(self - other)

    def __imul__(self, other: Number) -> Self:  # type: ignore[misc]
        return self.set(self * other)


def variable(first: Number) -> Variable:
    value = as_value(first)
    return emit("variable", (value.dtype, value.lanes), value, kind=Variable)


def emit(op: str, result: tuple[DType, int] | None, *operands: Value, detail: Any = None, kind: type = Value) -> Any:
    """Appends a statement to the kernel being traced, and returns its result."""
    recording = current()
    for operand in operands:
        if operand.block is not None and not operand.block.open:
            raise mistake("a value made inside a run-time loop or branch is used after it: carry it in a `variable`")
    named = op in ("read", "write")
    operands = tuple(operand if named and not place else operand.get() for place, operand in enumerate(operands))
    block = recording.blocks[-1]
    value = None if result is None else kind(*result, next(recording.numbers), block)
    block.statements.append(Statement(op, value, operands, detail, user_line()))
    return value


def constant(lanes: float | Iterable[float], dtype: DType) -> Value:
    numbers = tuple(lanes) if isinstance(lanes, Iterable) else (lanes,)
    if dtype.is_integer:
        low = -(1 << dtype.bits - 1) if dtype.kind == "int" else 0
        numbers = tuple((int(number) - low) % (1 << dtype.bits) + low for number in numbers)
    else:
        numbers = tuple(map(bool if dtype is boolean else float, numbers))
    return Value(dtype, len(numbers), constant=numbers)


def zeros(dtype: DType, lanes: int = 1) -> Value:
    return constant([0] * lanes, dtype)


def as_value(number: Any, like: DType | None = None) -> Value:
    """A Python number takes the type `like` if it fits that type, and otherwise bool, i32, i64 or f32."""
    if isinstance(number, Value):
        return number
    if isinstance(number, bool):
        return constant(number, like or boolean)
    if hasattr(number, "__index__"):
        number = number.__index__()
        fits = like is not None and (like.is_float or -(1 << like.bits - 1) <= number < 1 << like.bits - (like is i32))
        return constant(number, like if like and fits and like is not boolean else i32 if abs(number) < 2**31 else i64)
    if hasattr(number, "__float__"):
        return constant(float(number), like if like and like.is_float else f32)
    raise mistake(f"{type(number).__name__} is not a number or a traced value")


def agree(*numbers: Number) -> list[Value]:
    """The numbers as values of one type and one length."""
    first = numbers[0]
    if isinstance(first, Value) and all(
        type(n) is Value and (n.dtype, n.lanes) == (first.dtype, first.lanes) for n in numbers
    ):
        return list(numbers)  # type: ignore[arg-type]
    like = next((number.dtype for number in numbers if isinstance(number, Value)), None)
    values = [as_value(number, like) for number in numbers]
    dtype, lanes = values[0].dtype, max(value.lanes for value in values)
    for value in values:
        dtype = promote(dtype, value.dtype)
    return [value.to(dtype).spread(lanes) for value in values]


def binary(op: str, left: Number, right: Number) -> Value:
    a, b = agree(left, right)
    if op in _BITWISE and a.dtype.is_float:
        raise mistake(f"bitwise {op} needs integers, not {a.dtype}: use .view(u32) for a float's bits")
    if a.dtype.is_integer and op in _IDENTITIES:
        if b.constant == (_IDENTITIES[op],) * b.lanes:
            return a
        if op in ("add", "mul", "or") and a.constant == (_IDENTITIES[op],) * a.lanes:
            return b
    if a.dtype is bf16:
        result = binary(op, a.to(f32), b.to(f32))
        return result if op in _COMPARISONS else result.to(bf16)
    return emit(op, (boolean if op in _COMPARISONS else a.dtype, a.lanes), a, b)


def unary(op: str, number: Number) -> Value:
    value = as_value(number)
    return emit(op, (value.dtype, value.lanes), value)


def join(values: Iterable[Value]) -> Value:
    """One vector from several, end to end."""
    parts = list(values)
    return parts[0].get() if len(parts) == 1 else emit("join", (parts[0].dtype, sum(p.lanes for p in parts)), *parts)


def choose(condition: Value | bool, if_true: Number, if_false: Number) -> Value:
    a, b = agree(if_true, if_false)
    if not isinstance(condition, Value):
        return a if condition else b
    lanes = max(condition.lanes, a.lanes)
    return emit("select", (a.dtype, lanes), condition.to(boolean).spread(lanes), a.spread(lanes), b.spread(lanes))


def in_order(value: Value) -> Value:
    """The same value, computed before the next one that is marked so.

    A CPU's compiler otherwise finishes one sum of a register tile before it starts the next, and spills the rest.
    """
    is_register = not target().is_gpu and value.dtype.bits * value.lanes == 32 * target().lanes
    return emit("pin", (value.dtype, value.lanes), value) if is_register else value


def run(record: Instruction | str, *operands: Number) -> Any:
    """Issues a hardware instruction, given as its record or as the target's word for it."""
    instruction: Instruction = target().records[record] if isinstance(record, str) else record
    values = []
    for operand, (dtype, lanes) in zip(operands, instruction.operands, strict=True):
        value = as_value(operand, dtype)
        value = value.view(dtype) if value.dtype.bits * value.lanes == dtype.bits * lanes else value.to(dtype)
        values.append(value.spread(lanes))
    return emit("instruction", instruction.result, *values, detail=instruction)


def _widen_bf16(x: Value) -> Value:
    return (x.view(u16).to(u32) << 16).view(f32)


def _shorten_to_bf16(x: Value) -> Value:
    bits = x.view(u32)
    rounded = choose(x != x, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
    return (rounded >> 16).to(u16).view(bf16)


def _widen_f16(x: Value) -> Value:
    bits = x.view(u16).to(u32)
    size = (bits & 0x7FFF) << 13
    magnitude = choose(size >= 0x7C00 << 13, size | 0x7F800000, (size.view(f32) * 2.0**112).view(u32))
    return (magnitude | (bits & 0x8000) << 16).view(f32)


def _shorten_to_f16(x: Value) -> Value:
    bits, size = x.view(u32), abs(x).view(u32)
    normal = size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13
    # Adding 0.5 leaves a subnormal's bits, correctly rounded, at the bottom of the sum.
    finite = choose(abs(x) < 2.0**-14, (abs(x) + 0.5).view(u32) & 0x7FF, binary("min", normal, 0x7C00))
    return (choose(x != x, 0x7E00, finite) | bits >> 16 & 0x8000).to(u16).view(f16)


_SOFTWARE_FLOATS = {bf16: (_widen_bf16, _shorten_to_bf16), f16: (_widen_f16, _shorten_to_f16)}
