"""The `onnx.backend` interface. A device is "CPU", "CUDA", "CUDA:N" or any of Treadle's own names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from treadle.errors import InputError, TreadleError
from treadle.onnx.session import Session
from treadle.runtime import open_device


class Prepared(BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The inputs are a dictionary, a list in the model's order, or the only one."""
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self.session.get_inputs()]
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), not {len(given)}")
            inputs = dict(zip(names, given))
        outputs = namedtupledict("Outputs", [port.name for port in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


def prepare(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> Prepared:
    return Prepared(Session(model, device.lower()))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **_: Any) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = helper.make_graph([node], "node", ports, [helper.make_empty_tensor_value_info(n) for n in node.output if n])
    opset = helper.make_opsetid("", options.get("opset_version", onnx.defs.onnx_opset_version()))
    model = onnx.shape_inference.infer_shapes(
        helper.make_model(graph, opset_imports=[opset, helper.make_opsetid(node.domain or "com.microsoft", 1)])
    )
    return run_model(model, feeds, device)


def supports_device(device: str) -> bool:
    try:
        open_device(device.lower())
    except TreadleError:
        return False
    return True


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
    """Whether the model loads. A type that an operator lacks is found only when it runs."""
    try:
        prepare(model, device)
    except TreadleError:
        return False
    return True
