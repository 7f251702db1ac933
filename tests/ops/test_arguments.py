"""What every op promises about its arguments."""

import mmap

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from oracle import COARSE, assert_close, attention, normal, rms_norm, rope, wide

import treadle
from treadle import InputError, ops
from treadle.motifs.checks import number
from treadle.runtime import Program

X, Q, KV = normal(3, 32), normal(3, 2, 32), normal(5, 1, 32)
W, EXPERTS = treadle.quantize(normal(32, 32), "q8_0"), treadle.quantize(normal(2, 32, 32), "q8_0")

#: Each takes a float array [T, 32], with its reference.
CALLS = {
    "matmul": (lambda x, **o: ops.matmul(x, W, precision="exact", **o), lambda x: x @ wide(W).T),
    "weight": (lambda w, **o: ops.matmul(X, w, **o), lambda w: X @ w.T),
    "rms_norm": (ops.rms_norm, rms_norm),
    "pair": (lambda x, **o: ops.pair("mul", x, x, **o), np.square),
    "get_rows": (lambda x, **o: ops.get_rows(x, [1, 0], **o), lambda x: x[[1, 0]]),
    "rope": (lambda x, **o: ops.rope(x[None], [3], **o), lambda x: rope(x[None], [3])),
    "argmax": (ops.argmax, lambda x: x.argmax(1)),
    "attention": (
        lambda x, **o: ops.attention(*[x[:, None]] * 3, **o),
        lambda x: attention(*[x[:, None]] * 3),
    ),
}


def unaligned(values):
    view = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    view[...] = values
    return view


VIEWS = {
    "strided": normal(6, 70)[::2, 3:67:2],
    "reversed": normal(3, 32)[::-1, ::-1],
    "transposed": normal(32, 3).T,
    "broadcast": np.broadcast_to(normal(32), (3, 32)),
    "unaligned": unaligned(X),
}


@pytest.mark.parametrize("name", CALLS)
def test_views(name):
    call, reference = CALLS[name]
    for view in VIEWS.values():
        assert_close(call(view), reference(wide(view)))


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"weight"}))
def test_views_of_memory_on_the_device(kind_of_device, name):
    call, reference = CALLS[name]
    memory = normal(3, 67)
    found = treadle.compile(lambda x: call(x[:, 1:65:2]))(treadle.Array.of(memory, kind_of_device))
    assert isinstance(found, treadle.Array)
    assert_close(found, reference(wide(memory[:, 1:65:2])))


@pytest.mark.parametrize("name", CALLS)
def test_offsets_past_32_bits(name):
    call, reference = CALLS[name]
    rows = as_strided(np.frombuffer(mmap.mmap(-1, 2**33 + 4096), np.float32), (2, 32), (2**33, 4))
    rows[...] = normal(2, 32)
    assert_close(call(rows), reference(wide(rows)))


@pytest.mark.parametrize("name", CALLS)
def test_out_may_be_a_view_and_nothing_beside_it_changes(kind_of_device, name):
    call, reference = CALLS[name]
    expected = reference(wide(X))
    memory = np.full((*expected.shape, 3), -7, np.int32 if name == "argmax" else np.float32)
    out = memory[::-1, ..., 1]
    assert call(X, out=out, device=kind_of_device) is out
    assert_close(out, expected)
    assert (memory[..., ::2] == -7).all()


@pytest.mark.parametrize("name", ["matmul", "rms_norm", "pair"])
@pytest.mark.parametrize("shift", [-33, 0, 1])
def test_out_may_overlap_the_input(kind_of_device, name, shift):
    call, reference = CALLS[name]
    memory = normal(200)
    x, out = (memory[start : start + 96].reshape(3, 32) for start in (40, 40 + shift))
    expected = reference(wide(x))
    assert_close(call(x, out=out, device=kind_of_device), expected)


class Foreign:
    """An array of a library that Treadle knows only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def from_dlpack(array):
    """Treadle looks for this name in the module that defines an array's class."""
    return Foreign(np.from_dlpack(array))


def test_a_dlpack_array_comes_back_as_its_own_kind(kind_of_device):
    assert_close(ops.rms_norm(Foreign(VIEWS["strided"]), device=kind_of_device).array, rms_norm(VIEWS["strided"]))


def test_torch_tensors_are_used_in_place_and_come_back(kind_of_device):
    x = torch.from_numpy(X).bfloat16()
    found = ops.rms_norm(x, device=kind_of_device)
    assert found.dtype is torch.bfloat16
    assert_close(found.float(), rms_norm(x.float()), COARSE)
    cache = torch.zeros(32, 4).T
    assert ops.set_rows(cache, x, torch.tensor([2, 0, 1]), device=kind_of_device) is cache
    assert torch.equal(cache[[2, 0, 1]], x.float())


def test_lists_numpy_scalars_and_keywords():
    assert_close(ops.rms_norm(eps=np.float32(0.5), gain=[2.0] * 32, x=X.tolist()), rms_norm(X, 2, 0.5))
    assert_close(ops.rms_norm(X, eps=1), rms_norm(X, eps=1))
    found = ops.attention(v=KV, k=KV, q=Q, length=np.int64(4), causal=np.True_, window=np.uint8(2), scale=1)
    assert_close(found, attention(Q, KV, KV, True, 4, 2, scale=1))
    assert_close(ops.rope(Q, (1, 2, 3), base=100, factors=(2,) * 16), rope(Q, [1, 2, 3], 100, factors=2))
    np.testing.assert_array_equal(ops.get_rows(X, [np.int64(2)]), X[2:])


def test_a_new_python_number_is_never_mistaken_for_the_last():
    for eps in (1, 2, 2.0, 0.0):
        assert_close(ops.rms_norm(X, eps=eps), rms_norm(X, eps=eps))
    for length in (5, 1, 3):
        assert_close(ops.attention(Q, KV, KV, length=length), attention(Q, KV, KV, length=length))


NO_IDS = np.empty((0, 2), np.int32)
EMPTY = {
    "matmul": (lambda **o: ops.matmul(X[:0], W, **o), (0, 32)),
    "no outputs": (lambda **o: ops.matmul(X, X[:0], **o), (3, 0)),
    "gated_matmul": (lambda **o: ops.gated_matmul(Q[:, :0], W, W, **o), (3, 0, 32)),
    "matmul_id": (lambda **o: ops.matmul_id(X[:0], EXPERTS, NO_IDS, **o), (0, 2, 32)),
    "matmul_selected": (lambda **o: ops.matmul_selected(X, W, [], **o), (0, 32)),
    "rms_norm": (lambda **o: ops.rms_norm(X[:0], **o), (0, 32)),
    "no columns": (lambda **o: ops.rms_norm(X[:, :0], **o), (3, 0)),
    "rope": (lambda **o: ops.rope(Q[:0], [], **o), (0, 2, 32)),
    "get_rows": (lambda **o: ops.get_rows(W, [], **o), (0, 32)),
    "set_rows": (lambda **o: ops.set_rows(X.copy(), X[:0], [], **o), (3, 32)),
    "attention": (lambda **o: ops.attention(Q[:0], KV, KV, splits=2, **o), (0, 2, 32)),
    "unary": (lambda **o: ops.unary("exp", X[:0], **o), (0, 32)),
    "argmax": (lambda **o: ops.argmax(X[:0], **o), (0,)),
    "sample": (lambda **o: ops.sample(X[:0], 1, top_k=2, **o), (0,)),
    "top_k": (lambda **o: ops.top_k(X[:0], 2, **o)[1], (0, 2)),
}


@pytest.mark.parametrize("name", EMPTY)
def test_zero_sizes_launch_nothing(kind_of_device, name, monkeypatch):
    call, shape = EMPTY[name]
    monkeypatch.setattr(Program, "__init__", lambda *_: pytest.fail("a program was made"))
    assert call(device=kind_of_device).shape == shape


def test_a_product_over_no_columns_is_its_bias(kind_of_device):
    assert ops.matmul(X[:2, :0], X[:, :0], [1.0, 2.0, 3.0], device=kind_of_device).tolist() == [[1, 2, 3]] * 2


HUGE = np.broadcast_to(np.float32(1), (2**32, 1))
REFUSED = [
    ("x has shape .3, 31. and w .32, 32.", lambda: ops.matmul(X[:, :31], W)),
    ("x has dtype float64", lambda: ops.matmul(wide(X), W)),
    ("x must be an array, not NoneType", lambda: ops.matmul(None, W)),
    ("w must be an array, not str", lambda: ops.matmul(X, "w")),
    ("complex64", lambda: ops.matmul(X.astype(np.complex64), W)),
    (">f4", lambda: ops.rms_norm(X.astype(">f4"))),
    ("bias has shape", lambda: ops.matmul(X, W, bias=X[0, :5])),
    ("residual has shape", lambda: ops.matmul(X, W, residual=X[:2])),
    ("activation 'silo'. Did you mean 'silu'", lambda: ops.matmul(X, W, activation="silo")),
    ("activation", lambda: ops.matmul(X, W, activation=X)),
    ("route 'fast'", lambda: ops.matmul(X, W, route="fast")),
    ("route 'fast'", lambda: ops.rms_norm(X, route="fast")),
    ("route 'fast'", lambda: ops.matmul(X[:0], W, route="fast")),
    ("route ''", lambda: ops.matmul(X, W, route="")),
    ("precision 'high'", lambda: ops.matmul(X, W, precision="high")),
    ("device 'tpu'", lambda: ops.matmul(X, W, device="tpu")),
    ("target 'sm_1'", lambda: ops.matmul(X, W, device="sim:sm_1")),
    ("target must be a name .* not None", lambda: treadle.route("matmul", m=4, n=64, k=64, target=None)),
    ("target must be a name .* not 90", lambda: treadle.route("matmul", m=4, n=64, k=64, target=90)),
    ("'biass'", lambda: ops.matmul(X, W, biass=X[0])),
    ("too many", lambda: ops.unary("exp", X, X)),
    ("out is f16", lambda: ops.matmul(X, W, out=X.astype(np.float16))),
    ("out is f32.2, 32.", lambda: ops.matmul(X, W, out=X[:2].copy())),
    ("overlaps itself", lambda: ops.rms_norm(X, out=as_strided(X.copy(), (3, 32), (0, 4)))),
    ("read-only", lambda: ops.rms_norm(X, out=np.broadcast_to(X, X.shape))),
    ("out= must hold 2", lambda: ops.add_rms_norm(X, X, out=X.copy())),
    ("too large", lambda: ops.pair("add", HUGE, HUGE.T)),
    ("too large", lambda: ops.pair("add", HUGE, HUGE.T, device="sim:sm_90")),
    ("do not broadcast", lambda: ops.pair("add", X, X[:2])),
    ("gate has 32 rows and up has 3", lambda: ops.gated_matmul(X, W, X)),
    ("ids holds 2", lambda: ops.matmul_id(X, EXPERTS, [[0], [2], [1]])),
    ("ids holds -1", lambda: ops.matmul_id(X, EXPERTS, [[0], [-1], [1]])),
    ("ids must be integers", lambda: ops.matmul_id(X, EXPERTS, X)),
    ("rows holds 3", lambda: ops.matmul_selected(X, W, [3])),
    ("eps must be", lambda: ops.rms_norm(X, eps=-1.0)),
    ("eps must be", lambda: ops.rms_norm(X, eps=float("nan"))),
    ("gain has shape", lambda: ops.rms_norm(X, X[0, :1])),
    ("skip has shape", lambda: ops.add_rms_norm(X, X[0])),
    ("style 'gptj'", lambda: ops.rope(Q, [0, 1, 2], style="gptj")),
    ("dims must be even", lambda: ops.rope(Q, [0, 1, 2], dims=5)),
    ("positions has shape", lambda: ops.rope(Q, [0, 1])),
    ("factors has shape", lambda: ops.rope(Q, [0, 1, 2], factors=[1.0])),
    ("each of factors", lambda: ops.rope(Q, [0, 1, 2], factors=(0.0,) * 16)),
    ("'bass'", lambda: ops.rope_set_rows(Q.copy(), Q, [0, 1, 2], [0, 1, 2], bass=5.0)),
    ("indices holds -1", lambda: ops.get_rows(X, [-1])),
    ("indices holds 3", lambda: ops.get_rows(X, (3,))),
    ("indices holds 32", lambda: ops.get_rows(W, [32])),
    ("a row twice", lambda: ops.set_rows(X.copy(), X, [0, 1, 1])),
    ("a row twice", lambda: ops.set_rows(X.copy(), X, (0, 1, 1))),
    ("heads", lambda: ops.attention(KV, Q, Q)),
    ("length is 6", lambda: ops.attention(Q, KV, KV, length=6)),
    ("length holds 6", lambda: ops.attention(Q, KV, KV, length=[6])),
    ("window must be", lambda: ops.attention(Q, KV, KV, window=0)),
    ("splits must be", lambda: ops.attention(Q, KV, KV, splits=0)),
    ("mask must be", lambda: ops.attention(Q, KV, KV, mask=X)),
    ("causal must be", lambda: ops.attention(Q, KV, KV, X[:, :5])),
    ("sinks has shape", lambda: ops.attention(Q, KV, KV, sinks=X[0])),
    ("k=33", lambda: ops.top_k(X, 33)),
    ("top_p", lambda: ops.sample(X, 0, top_p=1.5)),
    ("temperature", lambda: ops.sample(X, 0, temperature=-1.0)),
    ("seed", lambda: ops.sample(X, [1, 2])),
    ("b must be an array, not int", lambda: ops.pair("mul", X, 2)),
    ("logits", lambda: ops.argmax(X[:, :0])),
    ("a list cannot be used", lambda: ops.rms_norm([[1.0], [1.0, 2.0]])),
    ("sparse", lambda: ops.rms_norm(torch.eye(3).to_sparse())),
    ("masked", lambda: ops.rms_norm(np.ma.masked_less(X, 0))),
]


@pytest.mark.parametrize(("message", "call"), REFUSED, ids=[message for message, _ in REFUSED])
def test_bad_input_is_named_before_anything_is_compiled(message, call, loaded):
    with pytest.raises(InputError, match=message) as caught:
        call()
    assert len(str(caught.value)) < 400 and not loaded


def test_a_bad_index_on_the_device_touches_nothing_and_raises(kind_of_device):
    def on_device(values):
        return treadle.Array.of(values, kind_of_device)

    cache, x, far = on_device(np.zeros((3, 32), np.float32)), on_device(X), on_device([2**32, 2**40 + 1, 35])
    q, kv = on_device(Q), on_device(KV)
    for call in (
        lambda: ops.set_rows(cache, x, far),
        lambda: ops.get_rows(x, far),
        lambda: ops.get_rows(W, far),
        lambda: ops.matmul_id(x, EXPERTS, on_device([[0], [2**32], [1]])),
        lambda: ops.matmul_id(x, EXPERTS, on_device([[0], [-1], [1]]), route="tiled"),
        lambda: ops.attention(q, kv, kv, length=on_device([2**32 + 1])),
    ):
        with pytest.raises(InputError, match=r"out of range|outside"):
            call()
            treadle.synchronize()
        treadle.synchronize()
    assert not cache.numpy().any()


@pytest.mark.filterwarnings("error")
def test_a_narrow_numpy_number_is_checked_in_full_width():
    assert number(np.float32(0.5), "eps") == 0.5
    with pytest.raises(treadle.TreadleError, match="eps must be a finite number"):
        number(np.float32("inf"), "eps")
