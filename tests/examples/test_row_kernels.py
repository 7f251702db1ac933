import runpy
from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle import InputError, TraceError, ops
from treadle.lang import constant, f32
from treadle.suite.judge import WrongResult, compare
from treadle.suite.reference import interpret

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/core_kernel/softmax.py"))


@treadle.row_kernel
def mirrored_sum(result, x, y, factor=1.0):
    for column in x.columns():
        result[column] = factor * x[x.width - 1 - column] + y[column]


def test_arguments_may_broadcast_be_strided_and_be_empty(kind_of_device):
    x, y = np.arange(2 * 3 * 70, dtype=np.float16).reshape(2, 70, 3).transpose(0, 2, 1), np.float32([[1], [2], [3]])
    result = mirrored_sum(x, y, factor=2.0, device=kind_of_device)
    assert result.dtype == np.float16 and np.array_equal(result, 2 * x[..., ::-1] + y)
    assert mirrored_sum(x[:0], y, device=kind_of_device).shape == (0, 3, 70)
    assert mirrored_sum(x[..., :0], y, device=kind_of_device).shape == (2, 3, 0)


def test_the_result_may_overwrite_an_input():
    x = np.arange(40, dtype=np.float32).reshape(2, 20)
    expected = x[:, ::-1] + x
    assert np.array_equal(mirrored_sum(x, x, out=x), expected)


def test_reductions_before_and_after_it_stay_right():
    @treadle.op
    def between(x):
        mirrored = mirrored_sum(x - treadle.row_max(x), x)
        return mirrored - treadle.row_sum(mirrored), mirrored * 2

    x = np.arange(12, dtype=np.float32).reshape(2, 6) ** 2
    mirrored = (x - x.max(-1, keepdims=True))[:, ::-1] + x
    assert np.array_equal(between(x), [mirrored - mirrored.sum(-1, keepdims=True), mirrored * 2])


def test_the_judge_allows_a_products_rounding_and_no_more():
    random = np.random.default_rng(0)
    x, weight = random.standard_normal((9, 64), np.float32), treadle.quantize(random.normal(size=(40, 64)) / 8, "q8_0")
    ((expected, _),) = interpret(EXAMPLE["percentages"], {"x": x, "weight": weight}).results
    actual = 100 * EXAMPLE["in_numpy"](ops.matmul(x, weight))
    assert compare("result", actual, expected).error > 1e-4
    with pytest.raises(WrongResult):
        compare("result", actual * 1.02, expected)
    with pytest.raises(InputError, match="give row_kernel a reference="):
        interpret(mirrored_sum, {"x": x, "y": x})


MISTAKES = {
    "never writes its result": lambda result, x: None,
    "cannot be read back": lambda result, x: result[0],
    "an input cannot be written": lambda result, x: x.__setitem__(0, 1.0),
    "column -1 is outside 0 to 7": lambda result, x: x[-1],
    "index is one whole number": lambda result, x: x[x[0]],
    "not over the row": lambda result, x: sum(x),
    "vector of 2 cannot be written": lambda result, x: result.__setitem__(0, constant([1, 2], f32)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_shows_the_users_line(message):
    with pytest.raises(TraceError, match=f'{message}.*\n  at .*test_row_kernels.py:.*"[^"]*{message}'):
        treadle.row_kernel(MISTAKES[message])(np.ones((2, 8), np.float32))
