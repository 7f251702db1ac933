"""ONNX models, traced into the same graphs as every other function of ops. See docs/onnx.md."""

from importlib.util import find_spec

from treadle.errors import InputError

if find_spec("onnx_ir") is None:
    raise InputError("ONNX models need an extra: pip install 'treadle[onnx]'")

from treadle.onnx import backend
from treadle.onnx.session import Session
