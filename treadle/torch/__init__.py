"""Treadle's ops as PyTorch custom ops, and quantised linear layers. See docs/pytorch.md."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("treadle.torch needs PyTorch: pip install 'treadle[torch]'", name="torch")

from treadle.torch.custom_ops import custom_op, ops
from treadle.torch.handles import quantize, register
from treadle.torch.linear import QuantizedLinear, quantize_linears
