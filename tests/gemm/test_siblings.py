import numpy as np
import pytest
from oracle import BYTES, COARSE, F16, F32, MATMUL_ROUTES, assert_close, normal, wide

import treadle
from treadle import InputError, Spec, ops

PROBLEMS = [(5, 24, 72), (70, 24, 72), (0, 8, 8), (1, 40, 16), (3, 8, 0)]


@pytest.mark.parametrize("route", MATMUL_ROUTES)
def test_batched(kind_of_device, route):
    a, b = normal(3, 19, 72, dtype=np.float16), normal(3, 72, 20, dtype=np.float16)
    assert_close(ops.gemm_batched(a, b, route=route, device=kind_of_device), wide(a) @ wide(b), F16)


def test_batch_strides_and_broadcasts():
    a, b = normal(7, 6, 33).transpose(1, 0, 2)[::2], normal(3, 40, 50)[:, 2:35, 5:22]
    for x, w in (a, b), (a[:1], b), (a, b[:1]):
        assert_close(ops.gemm_batched(x, w), wide(x) @ wide(w))


def test_a_packed_stack(kind_of_device):
    a, b = normal(2, 9, 64, dtype=np.float16), normal(2, 24, 64, dtype=np.float16)
    found = ops.gemm_batched(a, treadle.quantize(b, "f16"), device=kind_of_device)
    assert_close(found, wide(a) @ wide(b).swapaxes(1, 2), F16)


@pytest.mark.parametrize(("k", "splits"), [(5, 8), (64, 2), (200, 3), (320, 8)])
def test_split_k(kind_of_device, k, splits):
    a, b = (np.random.default_rng(k).integers(-2, 3, shape).astype("e") for shape in ((2, 3, k), (2, k, 8)))
    out = np.full((2, 3, 8), np.nan, "e")
    for _ in range(2):
        assert (ops.gemm_batched(a, b, splits, out=out, device=kind_of_device) == wide(a) @ wide(b)).all()


def test_contraction(kind_of_device):
    a, b, d = normal(2, 3, 4, 5, 6, 7), normal(2, 3, 9, 6, 7), normal(2, 3, 4, 5, 9)
    found = ops.gemm_contraction(a, b, [d], batch_axes=2, k_axes=2, device=kind_of_device)
    assert_close(found, np.einsum("ghmpkl,ghnkl->ghmpn", wide(a), wide(b)) + d)


def test_contraction_of_permuted_axes():
    a, b = normal(6, 4, 7).transpose(1, 2, 0), normal(7, 5, 6).transpose(1, 0, 2)
    assert_close(ops.gemm_contraction(a, b, batch_axes=0, k_axes=2), np.einsum("mkl,nkl->mn", wide(a), wide(b)))


def check_grouped(problems, dtype, tolerance, **options):
    a = [normal(m, k, seed=i, dtype=dtype) for i, (m, _, k) in enumerate(problems)]
    b = [normal(k, n, seed=i + 99, dtype=dtype) for i, (_, n, k) in enumerate(problems)]
    for found, x, w in zip(ops.gemm_grouped(a, b, **options), a, b, strict=True):
        if x.size:
            assert_close(found, wide(x) @ wide(w), tolerance)
        else:
            assert found.shape == (len(x), w.shape[1]) and not found.any()


def test_grouped(device):
    check_grouped(PROBLEMS, np.float16, F16, device=device)


@pytest.mark.parametrize("route", MATMUL_ROUTES)
def test_grouped_with_unlike_depths(kind_of_device, route):
    check_grouped([(3, 17, 5), (9, 8, 400)], np.float32, F32, device=kind_of_device, route=route)


def test_more_groups_than_one_launch_has_arguments_for():
    check_grouped([(1 + i % 5, 16, 16) for i in range(90)], np.float32, F32)


def test_grouped_is_one_launch_on_hopper():
    sizes = [(100 + 50 * i, 256 + 128 * (i % 2), 512) for i in range(16)]
    a, b = [Spec((m, k), "f16") for m, _, k in sizes], [Spec((n, k), "f16") for _, n, k in sizes]
    assert len(ops.gemm_grouped.plan(a, b, transpose_b=True, target="sm_90").launches) == 1


@pytest.mark.parametrize("kind", BYTES)
def test_every_code(kind_of_device, kind):
    codes, one = np.arange(256, dtype=np.uint8).view(BYTES[kind])[:, None], np.ones((1, 1), BYTES[kind])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ops.gemm_scaled(codes, one, device=kind_of_device), codes.astype("f"))


@pytest.mark.parametrize(
    ("kinds", "grids"),
    [
        (("int8", "int8"), ((12, 1), (1, 16))),
        (("fp8", "bf8"), ((1, 1), (1, 2))),
        (("fp8", "fp8"), ((12, 2), (2, 2))),
        (("bf8", "int8"), ((3, 1), (4, 16))),
    ],
)
def test_scales(kind_of_device, kinds, grids):
    codes = [(20 * normal(*shape)).astype(BYTES[kind]) for shape, kind in zip([(12, 64), (64, 16)], kinds)]
    scales = [1e4 * np.exp(normal(*grid)) for grid in grids]
    x, w = (wide(c) * np.kron(s, np.ones(np.array(c.shape) // s.shape)) for c, s in zip(codes, scales))
    rounds = kind_of_device != "cpu" and max(grids[0][1], grids[1][0]) > 1
    assert_close(ops.gemm_scaled(*codes, *scales, device=kind_of_device), x @ w, COARSE if rounds else F32)


def test_bad_calls_compile_nothing(loaded):
    a, codes = normal(2, 3, 4), np.ones((4, 4), np.int8)
    for call, message in [
        (lambda: ops.gemm_batched(a, normal(3, 4, 5)), "same number of matrices"),
        (lambda: ops.gemm_batched(a, normal(2, 4, 5), splits=0), "splits must be"),
        (lambda: ops.gemm_contraction(a, normal(2, 3, 5)), "must match"),
        (lambda: ops.gemm_grouped([a[0]], [a[0].T, a[1].T]), "equally many"),
        (lambda: ops.gemm_scaled(codes, codes.view(np.uint8)), "b_type"),
        (lambda: ops.gemm_scaled(codes, codes.view(BYTES["fp8"]), b_type="bf8"), "b is fp8"),
        (lambda: ops.gemm_scaled(codes, codes, normal(3, 1)), "must divide"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert not loaded


def test_grouped_tiles_of_unlike_kernels(kind_of_device):
    check_grouped([(130, 72, 64), (3, 16, 200), (65, 72, 64)], np.float16, F16, device=kind_of_device, route="tiled")
