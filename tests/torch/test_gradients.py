"""There are no gradients, so no backward pass may get around an op."""

import pytest
import torch
from oracle import assert_close, rms_norm

import treadle
import treadle.torch
from treadle import InputError, ops

X, GAIN = torch.linspace(1, 2, 32)[None], torch.nn.Parameter(torch.full((32,), 2.0))
closing = treadle.op(lambda x: ops.rms_norm(x, GAIN))
PLAIN = {
    "argument": lambda: ops.rms_norm(X, GAIN),
    "bound": lambda: ops.rms_norm.bind(X, GAIN)(),
    "closed over": lambda: closing(X),
}
custom_closing = treadle.torch.custom_op(closing)
CUSTOM = {
    "argument": lambda: treadle.torch.ops.rms_norm(X, GAIN),
    "written": lambda: treadle.torch.ops.rms_norm(X, GAIN, out=torch.empty(2, 32)[:1]),
    "closed over": lambda: custom_closing(X),
}


@pytest.mark.parametrize("call", PLAIN.values(), ids=PLAIN)
def test_a_plain_op_refuses_a_tensor_that_autograd_follows(call):
    for mode in torch.no_grad, torch.inference_mode:
        with pytest.raises(InputError, match=r"requires grad.*torch\.no_grad\(\).*\.detach\(\)"):
            call()
        with mode():
            assert_close(call(), 2 * rms_norm(X))


def test_an_8_bit_float_is_no_exception():
    codes = X.to(torch.float8_e4m3fn).requires_grad_()
    with pytest.raises(InputError, match="requires grad"):
        ops.gemm_scaled(codes, codes, transpose_b=True)


@pytest.mark.parametrize("call", CUSTOM.values(), ids=CUSTOM)
def test_a_custom_op_runs_and_its_backward_pass_raises(call):
    assert_close((found := call()).detach(), 2 * rms_norm(X))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (found + GAIN).sum().backward()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match=r"no autograd formula|requires grad"):
        (compiled() + GAIN).sum().backward()
    with torch.no_grad():
        assert torch.equal(compiled(), found)


def test_what_makes_no_tensor_takes_a_parameter():
    assert (treadle.quantize(torch.nn.Parameter(X), "f32").dequantize() == X.numpy()).all()
    assert ops.rms_norm.plan(X, GAIN).launches and closing.plan(X).launches
