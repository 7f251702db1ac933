"""The language's words, against NumPy."""

import math
import operator

import numpy as np
import pytest
from oracle import bfloat16

import treadle
from treadle import TraceError, lang
from treadle.lang import f32, i32
from treadle.runtime import open_device
from treadle.suite.records.launching import launch
from treadle.targets import find_target


def mapped(function, *arrays, device):
    return treadle.op(treadle.motif(function))(*arrays, device=device)


def test_loops_branches_and_variables(device):
    def body():
        numbers, me = lang.pointer("numbers", i32), lang.block_index()
        value, steps = lang.variable(numbers[me]), lang.variable(0)
        with lang.repeat():
            lang.leave(value == 1)
            with lang.when(value % 2 == 0):
                value.set(value // 2)
            with lang.otherwise():
                value.set(3 * value + 1)
            steps += 1
        for odd in lang.loop(1, me, 2):
            steps += 1000 * odd
        numbers[me] = steps

    numbers = np.int32([1, 6, 27, 2, 1])
    launch(open_device(device), body, blocks=5, numbers=numbers)
    assert numbers.tolist() == [0, 8, 1111, 1001, 4000]


def test_vectors_split_join_and_fold(device):
    def body():
        data = lang.pointer("data", f32)
        low, high = data.load(8).split(4)
        data.store(lang.join([high[[3, 2, 1, 0]], low[:2] * 2, lang.fold(low), lang.fold(high, lang.larger)]))

    data = np.arange(8, dtype=np.float32)
    launch(open_device(device), body, data=data)
    assert data.tolist() == [7, 6, 5, 4, 0, 2, 6, 7]


@pytest.mark.parametrize("name", ["floordiv", "mod", "and_", "xor", "lt", "mul"])
def test_integer_operators_follow_python(kind_of_device, name):
    a, b = np.int32([[-7], [7], [0], [-(2**20)]]), np.int32([2, -2, 3, -5, 1])
    function = getattr(operator, name)
    np.testing.assert_array_equal(mapped(function, a, abs(b), device=kind_of_device), function(a, abs(b)))
    np.testing.assert_array_equal(treadle.op(function)(a, b, device=kind_of_device), function(a, b))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8"])
def test_integers_divide_as_in_numpy_at_the_ends_of_their_range(kind_of_device, dtype):
    limits = np.iinfo(dtype)
    near = (limits.min, limits.min + 1, -7, -3, -1, 0, 1, 3, 7, limits.max)
    a, b = np.meshgrid(*[np.array([x for x in near if x >= limits.min], dtype)] * 2)
    quotient, rest = treadle.op(lambda a, b: (a // b, a % b))(a, b, device=kind_of_device)
    with np.errstate(all="ignore"):
        assert quotient.tolist() == (a // b).tolist()
        assert rest[b != 0].tolist() == (a % b)[b != 0].tolist()


def test_a_tensor_of_integers_over_zero_is_zero(kind_of_device):
    assert treadle.op(operator.floordiv)(np.int32([7, -7]), np.int32([0, 0]), device=kind_of_device).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_16_bit_float_widens_and_ties_round_to_even(device, dtype):
    narrow = np.arange(0, 65536, 1 if device.startswith(("cpu", "cuda")) else 61, dtype=np.uint16).view(dtype)
    convert = treadle.op(lambda x, to: x.astype(to))
    with np.errstate(all="ignore"):
        widened = narrow.astype(np.float32)
        np.testing.assert_array_equal(convert(narrow, "f32", device=device), widened)
        following = (narrow.view(np.uint16) + 1).view(dtype).astype(np.float32)
        ties = np.concatenate([widened / 2 + following / 2, widened * np.float32(1.0004)])
        found = convert(ties, np.dtype(dtype), device=device)
        np.testing.assert_array_equal(found.astype(np.float32), ties.astype(dtype).astype(np.float32))


#: Each word's meaning in float64, and the most error in units of the last place.
MATH = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 3),
    "log": (np.log, 2),
    "log1p": (np.log1p, 4),
    "tanh": (np.tanh, 4),
    "erf": (np.vectorize(math.erf), 4),
    "erfc": (np.vectorize(math.erfc), 8),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
}


@pytest.mark.parametrize("name", MATH)
def test_math_accuracy(kind_of_device, name):
    meaning, ulps = MATH[name]
    sizes = np.concatenate([np.geomspace(1e-44, 1e5 if name in ("sin", "cos") else 3e38, 600), np.linspace(0, 12, 900)])
    x = np.float32([*sizes, *-sizes, 88.7, -103, np.inf, -np.inf, np.nan])
    found = treadle.op(getattr(lang, name))(x, device=kind_of_device)
    with np.errstate(all="ignore"):
        exact = meaning(x.astype(np.float64))
        np.testing.assert_array_equal(getattr(lang, name)(x.astype(np.float64)), exact)
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    assert (np.abs(found[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= ulps


def branches_on_a_value(x):
    return x if x > 0 else -x


def counts_to_a_value(x):
    return sum(range(x.to(i32)))


def masks_a_float(x):
    return x & 1


def mixes_lengths(x):
    return lang.join([x, x]) + lang.join([x, x, x])


def leaks_from_a_loop(x):
    return [x + index for index in lang.loop(3)][-1] + 1


@pytest.mark.parametrize(
    ("motif", "advice"),
    [
        (branches_on_a_value, "select"),
        (counts_to_a_value, "loop"),
        (masks_a_float, "view"),
        (mixes_lengths, "2 and 3 lanes"),
        (leaks_from_a_loop, "variable"),
    ],
)
def test_a_mistake_points_at_its_line(motif, advice, loaded):
    with pytest.raises(TraceError, match=advice) as caught:
        mapped(motif, np.ones(3, np.float32), device="cpu")
    assert f"{__file__}:{motif.__code__.co_firstlineno + 1}: return" in str(caught.value) and not loaded


def test_a_tensor_has_no_truth():
    with pytest.raises(TraceError, match="return x if x > 0"):
        treadle.compile(branches_on_a_value)(np.ones(3, np.float32))


def test_pythons_break_cannot_leave_a_run_time_loop():
    def body():
        for _ in lang.loop(3):
            break

    with pytest.raises(TraceError, match="break"):
        lang.trace("broken", body, find_target("portable"))
