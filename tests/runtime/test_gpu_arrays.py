"""Other libraries' arrays, streams and graphs on an NVIDIA GPU."""

import numpy as np
import pytest
from oracle import COARSE, assert_close, normal, rms_norm, wide

import treadle
from treadle import InputError, ops

pytestmark = pytest.mark.usefixtures("cuda")
X, W = normal(40, 256), treadle.quantize(normal(48, 256), "q4_0")
PRODUCT = wide(X) @ wide(W).T


@pytest.fixture
def torch(cuda_torch):
    return cuda_torch


def test_torch_tensors_stay_on_the_gpu_and_views_work(torch):
    x = torch.from_numpy(normal(41, 515)).cuda()[1:, 1:513:2]
    found = ops.matmul(x, W)
    assert found.device == x.device
    assert_close(found.cpu(), wide(x.cpu()) @ wide(W).T, COARSE)
    with pytest.raises(InputError, match="cpu and cuda:0"):
        ops.matmul(x, W, bias=normal(48))


def test_offsets_past_32_bits_on_the_gpu(torch):
    rows = torch.empty(2**31 + 256, dtype=torch.float32, device="cuda").as_strided((2, 256), (2**31, 1))
    rows.copy_(torch.from_numpy(X[:2]))
    assert_close(ops.matmul(rows, W).cpu(), PRODUCT[:2], COARSE)
    assert_close(ops.rms_norm(rows, out=rows).cpu(), rms_norm(X[:2]))


def test_work_is_ordered_on_the_callers_stream(torch):
    source, x = torch.from_numpy(X).cuda(), torch.zeros(X.shape, device="cuda")
    ops.matmul(x, W)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.copy_(source)
        assert_close(ops.matmul(x, W).cpu(), PRODUCT, COARSE)


def test_a_warm_call_can_be_captured(torch):
    x, graph = torch.zeros(X.shape, device="cuda"), torch.cuda.CUDAGraph()
    ops.matmul(x, W)
    with torch.cuda.graph(graph):
        found = ops.matmul(x, W)
    ops.matmul(torch.ones_like(x), W)
    for factor in (1, -2):
        x.copy_(torch.from_numpy(X * factor))
        graph.replay()
        assert_close(found.cpu(), PRODUCT * factor, COARSE)


def test_a_bad_index_on_the_gpu_raises_at_the_next_synchronisation(torch):
    memory = torch.zeros(8, 32, device="cuda")
    ops.set_rows(memory[:4], torch.ones(2, 32, device="cuda"), torch.tensor([1, 4], device="cuda"))
    with pytest.raises(InputError, match="out of range"):
        treadle.synchronize()
    assert memory.sum(1).tolist() == [0, 32, 0, 0, 0, 0, 0, 0]


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        found = ops.matmul(cupy.asarray(X)[::-1], W)
        assert isinstance(found, cupy.ndarray)
        assert_close(found.get(), PRODUCT[::-1], COARSE)


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(X)
    found = ops.matmul(x, W)
    assert isinstance(found, jax.Array) and found.devices() == x.devices()
    assert_close(np.asarray(found), PRODUCT, COARSE)
    with pytest.raises(InputError, match="read-only"):
        ops.rms_norm(x, out=x)
