"""Numbers in each form that a caller may hold them."""

import ml_dtypes
import numpy as np
import pytest
import torch
from oracle import assert_close, normal

import treadle
from treadle import InputError, ops

X, TWO = normal(4, 32), np.int64(2)


@pytest.mark.parametrize("kind", [np.float16, np.longdouble, np.uint8, ml_dtypes.bfloat16, np.array, torch.tensor])
def test_a_scalar_before_arrays_leaves_their_addresses_alone(kind_of_device, kind):
    scaled = treadle.op(lambda scale, x, y: x * scale + y)
    for scale in (2, 3):
        assert_close(np.asarray(scaled(kind(scale), X, X[0], device=kind_of_device)), X * scale + X[0])


def test_equal_tuples_of_other_numbers_are_told_apart():
    scaled, counts = treadle.op(lambda x, scales: x * scales[0]), np.arange(3, dtype=np.int32)
    assert [scaled(counts, (scale,)).dtype for scale in (3, 3.0, np.int8(3))] == [np.int32, np.float32, np.int32]
    assert [np.signbit(scaled(abs(X), (zero,))).all() for zero in (0.0, -0.0)] == [False, True]


def test_a_nan_is_traced_once():
    traced = []
    add = treadle.op(lambda x, number: traced.append(number) or x + number)
    for _ in range(2):
        assert np.isnan(add(X, np.float32("nan"))).all()
    assert len(traced) == 1


VIEWS = {
    "reshape": lambda x: x.reshape(TWO, -1),
    "product": lambda x: x.reshape((x.shape[0] * TWO, -1)),
    "index": lambda x: x[TWO],
    "slice": lambda x: x[TWO:, TWO : 4 * TWO : TWO],
}


@pytest.mark.parametrize("name", VIEWS)
def test_numpy_integers_serve_in_views(kind_of_device, name):
    view = VIEWS[name]
    assert_close(treadle.op(lambda x: view(x) + 1)(X, device=kind_of_device), view(X) + 1)


def test_numpy_integers_serve_in_shapes():
    shape = tuple(np.uint8([16, 32]))
    assert ops.rms_norm.plan(treadle.Spec(shape, "f32")) is ops.rms_norm.plan(treadle.Spec((16, 32), "f32"))
    assert treadle.Array.empty(shape, "f32", "cpu").buffer.size == 2048
    assert_close(treadle.op(lambda x: x.broadcast_to((TWO, 2 * TWO, 16 * TWO)) + 1)(X), np.stack([X, X]) + 1)


@pytest.mark.parametrize("indices", [list(torch.arange(2)), [np.array(1), 0]])
def test_a_list_of_arrays_is_not_one_array(indices):
    with pytest.raises(InputError, match=r"indices must be one array .* not a list of arrays"):
        ops.get_rows(X, indices)
