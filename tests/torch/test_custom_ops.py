"""The ops as torch.library custom ops, on the CPU."""

import copy
import gc
import io
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from oracle import COARSE, assert_close, normal, rms_norm, wide
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode

import treadle
import treadle.torch
from treadle import InputError
from treadle.graph.signature import Signature
from treadle.lang.types import DTYPES
from treadle.manifest import describe_call, read_manifest
from treadle.torch import QuantizedLinear, custom_op, ops, quantize_linears

X, W = torch.from_numpy(normal(1, 256)), treadle.torch.quantize(normal(64, 256), "q8_0")


class Recording:
    """A backend that keeps each graph as it is after functionalisation."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        return aot_autograd(fw_compiler=lambda graph, _: self.graphs.append(graph) or graph)(module, inputs)


@pytest.mark.parametrize("name", read_manifest().entries)
def test_every_op_has_a_fake_with_the_shapes_of_its_plan(name):
    entry = read_manifest().entry(name)
    call = describe_call(name, entry.shapes[0] | {"m": 3}).in_whole_blocks()
    plan = call.plan("host")

    def fake(_, argument):
        spec = call.spec(argument)
        is_array = isinstance(spec, treadle.Spec)
        return torch.empty(spec.shape, dtype=getattr(torch, DTYPES[spec.dtype].numpy_name)) if is_array else spec

    with FakeTensorMode():
        keywords = call.keywords(fake)
        returned = getattr(ops, name)(**keywords)
    listed = returned if isinstance(returned, tuple | list) else [returned]
    new = [y for y in listed if not any(y is x for x in keywords.values())]
    sizes = plan.evaluate(*Signature.of_specs((), call.keywords()).numbers)
    assert [(list(y.shape), str(y.dtype)) for y in new] == [
        ([sizes[extent] for extent in shape], f"torch.{dtype.numpy_name}") for shape, dtype in plan.outputs
    ]
    assert hasattr(torch.ops.treadle, name) and (new or plan.written)


def test_one_graph_serves_every_token_count_and_length():
    @custom_op
    @treadle.op
    def doubled_head(x, count):
        return x[:count].reshape(count * 2, -1) * 2

    backend = Recording()
    step = torch.compile(lambda x: doubled_head(x, x.shape[0] - 1) + 1, fullgraph=True, backend=backend)
    for tokens in (5, 9, 40):
        torch._dynamo.mark_dynamic(x := torch.from_numpy(normal(tokens, 8)), 0)
        assert torch.equal(step(x), x[:-1].reshape(-1, 4) * 2 + 1)
    assert len(backend.graphs) == 1


def test_a_guard_of_the_trace_is_a_guard_of_the_compiled_graph():
    longer = custom_op(treadle.op(lambda x: (x if x.shape[0] > 4 else x[:1]) * 2))
    step = torch.compile(lambda x: longer(x).shape[0], fullgraph=True, backend="eager", dynamic=True)
    assert [step(torch.ones(tokens, 8)) for tokens in (6, 3, 7)] == [6, 1, 7]


def test_writes_are_declared_and_keep_their_order():
    @custom_op
    @treadle.op
    def store_and_norm(x, cache, rows):
        return treadle.ops.set_rows(cache, x, rows), treadle.ops.rms_norm(x)

    def step(x, cache, rows, out):
        before = cache.sum()
        same, normalised = store_and_norm(x, cache[2:], rows)
        ops.set_rows(cache, x * 2, rows - 1)
        ops.rms_norm(x, out=out)
        return before, same.sum(1), normalised

    backend, cache, out = Recording(), torch.ones(5, 256), torch.empty(1, 256)
    before, sums, normalised = torch.compile(step, fullgraph=True, backend=backend)(X, cache, torch.tensor([1]), out)
    expected = torch.ones(5, 256)
    expected[3], expected[0] = X[0], 2 * X[0]
    assert before == 5 * 256 and torch.equal(cache, expected) and torch.equal(sums, expected[2:].sum(1))
    assert_close(torch.cat([normalised, out]), rms_norm(X.expand(2, -1)))
    assert sum("auto_functionalized" in str(node.target) for node in backend.graphs[0].graph.nodes) == 3


def test_a_compiled_graph_follows_the_weight_that_it_is_given():
    step = torch.compile(lambda x, w: ops.matmul(x, w), fullgraph=True, backend="aot_eager")
    for weight in (W, treadle.torch.register(treadle.quantize(normal(64, 256, seed=1), "q8_0"))):
        assert_close(step(X, weight), wide(X) @ wide(weight).T, COARSE)
    with pytest.raises(Exception, match=r"through treadle\.torch\.register"):
        step(X, treadle.quantize(normal(64, 256), "q8_0"))


def test_a_weight_is_not_kept_alive():
    ops.matmul(X, weight := treadle.quantize(normal(64, 256), "q8_0"))
    reference = weakref.ref(weight)
    del weight
    gc.collect(0)
    assert reference() is None


def test_results_are_dense_and_new_and_settings_arrive_whole():
    view = custom_op(treadle.op(lambda x, axes, dtype, table: (x.transpose(*axes), (x + table).astype(dtype))))
    x = torch.arange(6.0).reshape(2, 3).T
    turned, added = view(x, (1, 0), torch.float16, table=[0.5, float("inf")])
    assert torch.equal(turned, x.T) and turned.data_ptr() != x.data_ptr() and added.is_contiguous()
    assert torch.equal(added, (x + torch.tensor([0.5, torch.inf])).half())


def test_wrong_use():
    closed = torch.zeros(1, 256)
    for words, call in {
        "made by treadle.op": lambda: custom_op(abs),
        "takes no device=": lambda: ops.rms_norm(X, device="cpu"),
        "not this ndarray": lambda: ops.rms_norm(X, np.ones(256, np.float32)),
        r"matmul: x has shape \[1, 8\]": lambda: ops.matmul(X[:, :8], W),
        "closes over": lambda: custom_op(treadle.op(lambda x: treadle.ops.rms_norm(x, out=closed)))(X),
    }.items():
        with pytest.raises(InputError, match=words):
            call()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        QuantizedLinear(W)(X.clone().requires_grad_()).sum().backward()


def layers():
    torch.manual_seed(0)
    shared = torch.nn.Linear(256, 256)
    return torch.nn.Sequential(shared, torch.nn.ReLU(), shared, torch.nn.Linear(256, 40), torch.nn.Linear(40, 8))


def test_no_layer_is_swapped_unless_all_can_be():
    model = layers()
    for words, skip in {"4: q8_0 needs K to be a multiple of 32": [], "matches no": ["head"], "holds no": "*"}.items():
        with pytest.raises(InputError, match=words):
            quantize_linears(model, "Q8_0", skip)
    assert not any(isinstance(layer, QuantizedLinear) for layer in model)


@torch.no_grad()
def test_swapped_layers_compile_copy_and_load():
    model = quantize_linears(layers(), "q8_0", skip=["[34]"])
    found = model(X)
    assert model[0] is model[2] and isinstance(model[0], QuantizedLinear)
    assert_close(found, layers()(X), COARSE)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(X), found)
    assert torch.equal(copy.deepcopy(model)(X), found)
    torch.save(model.state_dict(), file := io.BytesIO())
    other = quantize_linears(layers(), "q4_0", skip=["[34]"])
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(other(X), found)


def test_pytorch_is_optional():
    script = (
        "import sys; sys.modules['torch'] = None; import treadle, treadle.ops; print('ready'); import treadle.torch"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "ready\n" and "pip install 'treadle[torch]'" in done.stderr
