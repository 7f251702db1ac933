import itertools

import numpy as np
import pytest
from oracle import COARSE, F16, F32, MATMUL_ROUTES, assert_close, bfloat16, normal, wide

import treadle
from treadle import InputError, Spec, ops
from treadle.lang import tanh
from treadle.motifs.matmul.operand_routes import GEMM

TOLERANCES = {np.float32: F32, np.float16: F16, bfloat16: COARSE}
MEANINGS = {
    "PassThrough": lambda group: group[0],
    "MultiDAdd": sum,
    "MultiDMultiply": lambda group: np.prod(group, 0),
    "AddScale": lambda group: 0.5 * sum(group),
}


def groups(m, n, k, counts=(2, 2, 2), dtype=np.float32):
    shapes = (m, k), (k, n), (m, n)
    return [[normal(*s, seed=9 * g + i, dtype=dtype) for i in range(c)] for g, (s, c) in enumerate(zip(shapes, counts))]


def expected(a, b, d, names=("MultiDAdd",) * 3):
    x, w = (wide(MEANINGS[name]([wide(t) for t in g]).astype(a[0].dtype)) for g, name in zip((a, b), names))
    return MEANINGS[names[2]]([x @ w, *map(wide, d)])


@treadle.op
def laid_out(a, b, d, out, layout):
    """Host arrays reach a GPU as dense copies, so each that is column-major is passed as its transpose."""
    turn = [lambda x, letter=letter: x.transpose() if letter == "c" else x for letter in layout]
    ops.gemm_multi_abd([*map(turn[0], a)], [*map(turn[1], b)], [*map(turn[3], d)], out=turn[2](out))


def run_laid_out(a, b, d, layout, **options):
    a, b, d, (out,) = (
        [np.ascontiguousarray(x.T if letter == "c" else x) for x in group]
        for group, letter in zip((a, b, d, [np.full_like(d[0], np.nan)]), [layout[i] for i in (0, 1, 3, 2)])
    )
    laid_out(a, b, d, out, layout, **options)
    return out.T if layout[2] == "c" else out


def test_the_worked_example(device):
    a, b = [np.float32([[1, 2], [3, 4]]), np.ones((2, 2), "f")], [np.eye(2, dtype="f"), np.zeros((2, 2), "f")]
    d = [np.broadcast_to(np.float32(value), (2, 2)) for value in (10, 100)]
    assert ops.gemm_multi_abd(a, b, d, device=device).tolist() == [[112, 113], [114, 115]]
    with pytest.raises(InputError, match="overlaps itself"):
        ops.gemm_multi_abd(a, b, d, out=np.lib.stride_tricks.as_strided(np.zeros(2, "f"), (2, 2), (0, 4)))


@pytest.mark.parametrize("layout", ["rcrr", "rrcr", "ccrc", "crcc"])
def test_layouts_in_f16(kind_of_device, layout):
    a, b, d = groups(72, 80, 136, dtype=np.float16)
    found, reference = run_laid_out(a, b, d, layout, device=kind_of_device), expected(a, b, d)
    assert abs(wide(found) - reference).max() < 1e-3 * abs(reference).max()


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_odd_sizes_in_column_major(device, dtype):
    a, b, d = groups(19, 37, 67, dtype=dtype)
    assert_close(run_laid_out(a, b, d, "crrr", device=device), expected(a, b, d), TOLERANCES[dtype])


@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("family", MATMUL_ROUTES)
def test_loader_and_pass_agree(kind_of_device, family, combined, monkeypatch):
    a, b, d = groups(5, 24, 72, dtype=np.float16)
    op, target = treadle.op(ops.gemm_multi_abd), treadle.runtime.open_device(kind_of_device).target
    problem = op.plan(a, b, d, target=target).routes[0].problem
    choice = next(c for c in GEMM.choices(problem) if c.family == family and ("combine" in c.kernels) == combined)
    monkeypatch.setitem(GEMM.measured, problem, (choice.edge, choice.setting))
    op = treadle.op(op)
    assert op.plan(a, b, d, target=target).routes[0].kernels == choice.kernels
    assert_close(op(a, b, d, device=kind_of_device), expected(a, b, d), F16)


@pytest.mark.parametrize(("turn", "counts"), [*enumerate([(1, 1, 0), (3, 2, 1), (2, 4, 3), (1, 3, 2)])])
def test_named_ops_and_counts(turn, counts):
    names = list(itertools.islice(itertools.cycle(MEANINGS), turn, turn + 3))
    scales = {f"{group}_scale": 0.5 for group, name in zip(("a", "b", "cde"), names) if name == "AddScale"}
    a, b, d = groups(9, 20, 33, counts)
    assert_close(ops.gemm_multi_abd(a, b, d, *names, **scales), expected(a, b, d, names))


def test_a_motif_on_each_group(kind_of_device):
    a, b, d = groups(9, 20, 32, (2, 2, 1))
    motifs = lambda x, y: x - y, lambda x, y: tanh(x) * y, lambda c, e: c * c + e
    reference = ((wide(a[0]) - a[1]) @ (np.tanh(wide(b[0])) * b[1])) ** 2 + d[0]
    assert_close(ops.gemm_multi_abd(a, b, d, *motifs, device=kind_of_device), reference)


def test_each_tensor_has_strides_of_its_own():
    a, b, d = groups(40, 36, 50)
    a, b = [np.asfortranarray(a[0]), np.repeat(a[1], 2, 1)[:, ::2]], [np.pad(b[0], 3)[3:-3, 3:-3], b[1][::-1]]
    assert_close(ops.gemm_multi_abd(a, b, d), expected(a, b, d))


def test_a_packed_weight_serves_as_b(kind_of_device):
    a, b, d = groups(20, 24, 64, (2, 1, 2), np.float16)
    found = ops.gemm_multi_abd(a, [treadle.quantize(b[0].T, "f16")], d, device=kind_of_device)
    assert_close(found, expected(a, b, d), F16)


@pytest.mark.parametrize("sizes", [(0, 4, 4), (4, 0, 4), (4, 4, 0)])
def test_empty_sizes(sizes):
    a, b, d = groups(*sizes)
    np.testing.assert_allclose(ops.gemm_multi_abd(a, b, d), expected(a, b, d), atol=1e-6)


def test_hopper_combines_both_groups_in_one_launch():
    square = [Spec((1024, 1024), "f16")] * 2
    plan = ops.gemm_multi_abd.plan(square, square, square, target="sm_90")
    assert len(plan.launches) == 2 and plan.routes[0].kernels[0] == "combine"


def test_bad_calls_compile_nothing(loaded):
    a, b, d = groups(3, 4, 5)
    for arguments, options, message in [
        (([], b, d), {}, "a needs at least one"),
        (([a[0], a[1][:2]], b, d), {}, "one shape and one dtype"),
        ((a, [x.astype("e") for x in b], d), {}, "must have one dtype"),
        ((a, [x.astype("d") for x in b], d), {}, "float64"),
        ((a, a, d), {}, "K = 5 and b has K = 3"),
        ((a, b, a), {}, "d has shape"),
        ((a, b, d), {"b_op": "MultiAdd"}, "Did you mean|Choose from"),
        ((a, b, d), {"a_scale": 2.0}, "needs a_op"),
        ((a, [treadle.quantize(b[0].T, "f16"), b[1]], d), {}, "the only b"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.gemm_multi_abd(*arguments, **options)
    assert not loaded


@pytest.mark.parametrize("motif", [lambda x: x, np.tanh, lambda x, y: np.tanh(x), lambda x, y: None])
@pytest.mark.parametrize("name", ["a_op", "b_op", "cde_op"])
def test_an_unfit_motif_is_named(name, motif):
    with pytest.raises(InputError, match=f"gemm_multi_abd: {name} must take one value for .*, 2 in all"):
        ops.gemm_multi_abd(*groups(3, 4, 5, (2, 2, 1)), **{name: motif})


def test_bind_takes_an_empty_list_for_d():
    a, b, d = groups(3, 8, 16, (1, 1, 1))
    there = [[treadle.Array.of(matrix, "sim:sm_90")] for (matrix,) in (a, b)]
    assert_close(ops.gemm_multi_abd.bind(*there, [], device="sim:sm_90")(), expected(a, b, []), F16)
    for on_host in d, [d[0].tolist()]:
        with pytest.raises(InputError, match="bind needs its arrays"):
            ops.gemm_multi_abd.bind(*there, on_host, device="sim:sm_90")
