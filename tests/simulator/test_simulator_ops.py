"""Every computing op of the IR gives what the CPU's compiled code gives."""

import numpy as np
import pytest

from treadle import lang
from treadle.lang import bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from treadle.lang.value import binary, unary
from treadle.runtime import open_device
from treadle.suite.records.launching import launch

INTEGERS, FLOATS = (i8, i16, i32, i64, u8, u16, u32, u64), (f16, bf16, f32, f64)
COMMON = ["add", "sub", "mul", "min", "max", "lt", "le", "gt", "ge", "eq", "ne"]
ROWS, LANES, MOST_RESULTS = 64, 4, 48


def operands(dtype, seed):
    random = np.random.default_rng(seed)
    if dtype.is_integer:
        numbers = random.integers(0, 256, (ROWS, LANES * dtype.size), np.uint8).view(dtype.numpy)
        numbers[:8] = random.integers(-2, 3, (8, LANES)).astype(dtype.numpy)
        return numbers
    numbers = random.integers(-400, 400, (ROWS, LANES)) / 4
    numbers[:8] = random.choice([np.nan, np.inf, -np.inf, 0.5, 1.5, 2.5, -2.5], (8, LANES))
    return numbers.astype(dtype.numpy)


def outcome(device, dtype, compute):
    """Each result as bits if it is an integer, and as an f64 if not."""
    found = np.zeros((MOST_RESULTS, ROWS, LANES), np.uint64)

    def body():
        place = (lang.block_index() * lang.block_threads() + lang.thread_index()) * LANES
        a, b = ((lang.pointer(name, dtype) + place).load(LANES) for name in "ab")
        for row, value in enumerate(compute(a, b)):
            if value.dtype.is_float:
                value = lang.select(value != value, 12345.0, value.to(f64)).view(u64)
            (lang.pointer("out", u64) + row * ROWS * LANES + place).store(value)

    threads = device.target.wave
    launch(device, body, threads, ROWS // threads, a=operands(dtype, 1), b=operands(dtype, 2), out=found)
    return found


def assert_agree(device, dtype, compute):
    expected = outcome(open_device("cpu"), dtype, compute)
    assert expected.any()
    np.testing.assert_array_equal(outcome(device, dtype, compute), expected)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_ops(simulator, dtype):
    def compute(a, b):
        divisor = lang.select((b == 0) | (b == -1), 3, b)
        yield from (binary(op, a, b) for op in [*COMMON, "and", "or", "xor"])
        yield from (binary(op, a, divisor) for op in ("div", "rem"))
        yield from (binary(op, a, b & dtype.bits - 1) for op in ("shl", "shr"))
        yield from (-a, abs(a), a // 7, a % 7, a + lang.constant([1, 2, 3, 4], dtype), ~(a < b) ^ (a > 0))
        yield from (a.to(goal) for goal in (*INTEGERS, *FLOATS, boolean))
        yield from (lang.join([a[3], b[:2], lang.constant(5, dtype)]), a[[2, 2, 0, 1]], a.view(u8)[-4:])

    assert_agree(simulator, dtype, compute)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_ops(simulator, dtype):
    def compute(a, b):
        yield from (binary(op, a, b) for op in [*COMMON, "div"])
        yield from (a.to(goal) for goal in FLOATS)
        wide, other = (a, b) if dtype.bits > 16 else (a.to(f32), b.to(f32))
        yield from (unary(op, wide) for op in ("neg", "abs", "sqrt", "floor", "ceil", "round", "trunc"))
        yield from (binary("rem", wide, other), lang.fma(wide, other, wide))
        finite = lang.select(abs(wide) <= 100, a, 1)
        yield from ((finite if goal.kind == "int" else abs(finite.to(f32))).to(goal) for goal in INTEGERS)

    assert_agree(simulator, dtype, compute)


def test_divergent_loops_and_branches(simulator):
    def compute(a, b):
        total, number, steps = lang.variable(a), lang.variable(b[0] % 50 + 1), lang.variable(0)
        for i in lang.loop(a[0] & 3, a[1] & 15, (a[2] & 1) + 1):
            product = total * i
            with lang.when(i % 3 == 0):
                for j in lang.loop(b[1] & 3):
                    total += product + j
            with lang.otherwise():
                total -= b
        with lang.repeat():
            lang.leave(number == 1)
            with lang.when(number % 2 == 1):
                lang.leave(steps > 40)
                number.set(3 * number + 1)
            number.set(number // 2)
            steps += 1
        return total.get(), number.spread(LANES), steps.spread(LANES)

    assert_agree(simulator, i32, compute)
