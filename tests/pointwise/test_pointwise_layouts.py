"""Shapes, strides and broadcasts, and the kernels that they lead to."""

import mmap
import re

import numpy as np
import pytest

import treadle
from treadle import Spec, ops
from treadle.lang import i32, i64
from treadle.runtime import open_device, trace_schedule
from treadle.suite.guarded import LAYOUTS, Guarded
from treadle.targets import Module, find_target


def placed(device, values, random):
    """The values between guards on the device, in a random layout and with the axes in a random order in memory."""
    order = random.permutation(values.ndim) if random.random() < 0.5 else np.arange(values.ndim)
    array = Guarded.of(open_device(device), "an operand", values.transpose(order), random.choice(LAYOUTS))
    array.shape, array.strides = values.shape, tuple(array.strides[axis] for axis in np.argsort(order))
    return array


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_stride_and_broadcast(device, seed):
    random = np.random.default_rng(seed)
    shape = random.choice([1, 2, 3, 5, 8, 17], seed % 6).tolist() if seed < 8 else [67, *random.choice([3, 7, 12], 3)]
    dtype = [np.float32, np.float16, np.int8][seed % 3]

    def operand():
        extents = [extent if random.random() < 0.7 else 1 for extent in shape[random.integers(2) :]]
        return random.integers(-60, 60, extents).astype(dtype)

    a, b = operand(), operand()
    expected = np.asarray(a - b)
    out = placed(device, np.zeros_like(expected), random) if seed % 2 else None
    got, untouched = ops.pointwise("sub", placed(device, a, random), placed(device, b, random), out=out).read()
    np.testing.assert_array_equal(got, expected, strict=True)
    assert untouched


@pytest.mark.parametrize(
    ("first", "second"),
    [((3, 20, 56, 56), (1, 20, 1, 1)), ((90, 37, 7, 7), (37, 1, 1)), ((3,), (50001, 3)), ((0, 3), (3,))],
)
def test_large_and_narrow_shapes(kind_of_device, first, second):
    random = np.random.default_rng(3)
    a, b = random.standard_normal(first, "f4"), random.standard_normal(second, "f4")
    np.testing.assert_array_equal(ops.pointwise("sub", a, b, device=kind_of_device), a - b, strict=True)


def test_in_place_and_overlapping():
    x = np.arange(100, dtype="f4")
    assert ops.pointwise("mul", x, x, out=x) is x
    ops.pointwise("sub", x[1:], x[:-1], out=x[1:])
    ops.pointwise("add", x[::-1], 0, out=x)
    assert x.tolist() == [*range(197, 0, -2), 0]


def test_a_new_result_is_laid_out_like_a_channels_last_input():
    torch = pytest.importorskip("torch")
    x, bias = torch.arange(360.0).reshape(2, 6, 5, 6).permute(0, 3, 1, 2), torch.arange(6.0).reshape(6, 1, 1)
    got = ops.pointwise("sub", bias, x)
    assert got.stride() == x.stride() and torch.equal(got, bias - x)
    got = ops.pointwise("sub", bias.numpy(), x.numpy())
    assert got.strides == x.numpy().strides and (got == (bias - x).numpy()).all()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gen_index_knows_its_place(kind_of_device, axis):
    x = np.zeros((70, 50, 7), "f4")
    run = treadle.op(lambda x, out: ops.pointwise("gen_index", x, axis_tensor_uid=axis, out=out.transpose(2, 0, 1)))
    out = np.zeros((50, 7, 70), "i4")
    run(x, out, device=kind_of_device)
    np.testing.assert_array_equal(out.transpose(2, 0, 1), np.indices(x.shape)[axis])
    np.testing.assert_array_equal(
        ops.pointwise("gen_index", x, axis=axis, device=kind_of_device), np.indices(x.shape)[axis]
    )
    assert not ops.pointwise.plan("gen_index", x, axis=axis).constants


def test_gen_index_widens_past_2_to_the_31():
    for extent, dtype in ((2**31, i32), (2**31 + 1, i64)):
        _, result = ops.pointwise.graph("gen_index", Spec((extent,), "i8"), axis=0, target=find_target("sm_90"))
        assert result.dtype is dtype


def test_a_new_size_or_number_compiles_nothing(kind_of_device, loaded):
    for extent in (2, 3, 40, 777):
        x, bias = np.ones((extent + 1, extent, 16), "f2"), np.ones((extent, 1), "f2")
        if extent < 100:
            assert (ops.pointwise("add_square", x, bias, device=kind_of_device) == 2).all()
        assert (ops.pointwise("min_op", x[0], 1 / extent, device=kind_of_device) == np.float16(1 / extent)).all()
        if extent == 2:
            loaded.clear()
    assert not loaded


def test_offsets_past_2_to_the_31():
    memory = np.frombuffer(mmap.mmap(-1, 2**31 + 4096), "i1")
    rows = np.lib.stride_tricks.as_strided(memory, (2, 100), (2**31, 1))
    ops.pointwise("add", rows, np.int8([[1], [2]]), out=rows)
    assert memory[[0, 99, 100, 2**31 - 1, 2**31, 2**31 + 99]].tolist() == [1, 1, 0, 0, 2, 2]


def test_more_than_2_to_the_31_elements(kind_of_device):
    if kind_of_device.startswith("sim:"):
        pytest.skip("too slow to simulate")
    a, b = (np.arange(2**16 + 1) % 127).astype("i1")[:, None], (np.arange(2**15) % 113).astype("i1")
    got = ops.pointwise("sub", a, b, device=kind_of_device)
    assert got.size > 2**31
    for rows in (slice(None, None, 4099), slice(-3, None)):
        np.testing.assert_array_equal(got[rows], a[rows] - b)


@pytest.mark.parametrize(
    ("first", "second"),
    [((64, 256, 56, 56), (1, 256, 1, 1)), ((64, 2048, 7, 7), (2048, 1, 1)), ((10**6, 3), (3,)), ((999, 1001),) * 2],
)
def test_a_gpu_moves_16_bytes_at_a_time(first, second):
    target = find_target("sm_90")
    (launch,) = ops.pointwise.plan("add", Spec(first, "f16"), Spec(second, "f16"), target=target).launches
    assembly = Module.of(trace_schedule(launch.schedule, target), target).binary().decode()
    before_a_store = assembly.split("st.global")
    assert max(len(re.findall(r"ld\.global\.(?:v4\.b32|v2\.b64)", part)) for part in before_a_store) >= 2
    assert re.search(r"st\.global\.(v4\.b32|v2\.b64)", assembly) and not re.search(r"(div|rem)\.[su]64", assembly)


@pytest.mark.parametrize("width", [56, 49])
def test_a_gpus_64_bit_indices_on_a_shape_that_can_be_simulated(monkeypatch, width):
    (launch,) = ops.pointwise.plan("sub", Spec((2**16, 1), "i8"), Spec((2**15,), "i8"), target="sm_90").launches
    assert launch.schedule.index is i64
    monkeypatch.setattr("treadle.motifs.rows.core.i32", i64)
    a, b = np.arange(3000.0 * width, dtype="f4").reshape(30, 100, width), np.arange(100, dtype="f4")[:, None]
    np.testing.assert_array_equal(treadle.op(ops.pointwise)("sub", a, b, device="sim:sm_90"), a - b)
