"""The custom ops on an NVIDIA GPU: CUDA graphs, torch.compile's own graphs, and streams."""

import gc

import pytest
import torch
from oracle import COARSE, assert_close, normal, rms_norm, silu, wide

import treadle
import treadle.torch
from treadle.graph.binding import Binding
from treadle.torch import ops

WEIGHTS = [treadle.torch.quantize(normal(256, 256, seed=seed) / 16, "q4_0") for seed in range(3)]


@pytest.fixture(autouse=True)
def needs_cuda(cuda_torch):
    yield
    torch.compiler.reset()


@treadle.torch.custom_op
@treadle.op
def chain(x, weights):
    """More launches than run directly, with scratch between them."""
    for weight in [*weights, weights[0]]:
        x = treadle.ops.matmul(treadle.ops.rms_norm(x), weight, residual=x)
    return x


def step(x, cache, rows):
    y = chain(x * 2, WEIGHTS)
    ops.set_rows(cache, y, rows)
    return ops.unary("silu", y) + 1


def inputs(tokens, turn):
    rows = (torch.arange(tokens) + 3 * turn) % 64
    return torch.from_numpy(normal(tokens, 256, seed=turn)).to("cuda"), rows.to("cuda")


def check(found, cache, x, rows):
    y = wide(x.cpu()) * 2
    for weight in [*WEIGHTS, WEIGHTS[0]]:
        y = y + rms_norm(y) @ wide(weight).T
    assert_close(cache[rows].cpu(), y, COARSE)
    assert_close(found.cpu(), silu(y) + 1, COARSE)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_captured_step_replays_on_changed_inputs(tokens):
    (x, rows), cache, graph = inputs(tokens, 0), torch.zeros(64, 256, device="cuda"), torch.cuda.CUDAGraph()
    step(x, cache, rows)
    with torch.cuda.graph(graph):
        found = step(x, cache, rows)
    for turn in (1, 2):
        step(inputs(50, turn)[0], cache, inputs(50, turn)[1])  # It needs more scratch than the graph's launches do.
        for static, new in zip((x, rows), inputs(tokens, turn)):
            static.copy_(new)
        graph.replay()
        check(found, cache, x, rows)


@pytest.mark.parametrize("tokens", [1, 40])
def test_reduce_overhead_replays_graphs(tokens, monkeypatch):
    runs, run = [], Binding.run
    monkeypatch.setattr(Binding, "run", lambda *given, **named: runs.append(1) or run(*given, **named))
    compiled, cache = torch.compile(step, fullgraph=True, mode="reduce-overhead"), torch.zeros(64, 256, device="cuda")
    torch._dynamo.mark_static_address(cache)
    for turn in range(5):
        runs.clear()
        x, rows = inputs(tokens, turn)
        torch.compiler.cudagraph_mark_step_begin()
        check(compiled(x, cache, rows).clone(), cache, x, rows)
    assert not runs


def test_a_side_stream_orders_the_work():
    (source, rows), cache = inputs(40, 1), torch.zeros(64, 256, device="cuda")
    x = torch.zeros_like(source)
    step(x, cache, rows)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.copy_(source)
        check(step(x, cache, rows), cache, source, rows)


def test_freeing_and_a_first_call_do_not_spoil_a_capture():
    x, graph = inputs(40, 0)[0], torch.cuda.CUDAGraph()
    dropped, unpacked = (treadle.quantize(normal(256, 256), "q4_0") for _ in range(2))
    ops.matmul(x, WEIGHTS[0])
    spare = treadle.Array.empty((1024,), "f32", "cuda")
    ops.matmul(x, dropped)
    with torch.cuda.graph(graph):
        del dropped, spare
        gc.collect()
        with pytest.raises(treadle.DeviceError, match="once before the capture"):
            ops.matmul(x, unpacked)
        found = ops.matmul(x, WEIGHTS[0])
    x.neg_()
    graph.replay()
    assert_close(found.cpu(), wide(x.cpu()) @ wide(WEIGHTS[0]).T, COARSE)


@torch.no_grad()
def test_swapped_layers_under_reduce_overhead():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.SiLU()).half().to("cuda")
    compiled = torch.compile(treadle.torch.quantize_linears(model, "q8_0"), fullgraph=True, mode="reduce-overhead")
    for turn in range(4):
        x = inputs(5, turn)[0].half()
        expected = silu(wide(x.cpu()) @ wide(model[0].quantized).T + wide(model[0].bias.cpu()))
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(compiled(x).cpu(), expected, COARSE)
