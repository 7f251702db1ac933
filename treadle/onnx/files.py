"""Reading a model's file and its external data. The model need not pass ONNX's checker."""

from __future__ import annotations

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from treadle.errors import InputError
from treadle.onnx.network import Constants, Network, Node, Port, named_dimensions

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto


class ExternalData:
    """The files beside a model, each mapped once."""

    def __init__(self, model: Path | None) -> None:
        self.model, self._mapped = model, cache(self._map)

    def _map(self, location: str) -> np.ndarray:
        if self.model is None:
            raise InputError("a model that is given in memory has no folder. Load it by its path")
        path, folder = self.model.parent / location, self.model.parent
        # In Hugging Face's cache the model and its data are both links, into one folder of blobs.
        homes = folder.resolve(), self.model.resolve().parent
        stays = not os.path.isabs(location) and Path(os.path.normpath(location)).parts[:1] != ("..",)
        if not stays or not any(map(path.resolve().is_relative_to, homes)):
            raise InputError("that path leaves the model's folder. Keep the data beside the model")
        if not path.is_file():
            raise InputError(f"{folder} has no such file. Copy it there")
        return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)

    def read(self, name: str, tensor: Any) -> np.ndarray:
        try:
            if not isinstance(tensor, ir.ExternalTensor):
                return np.asarray(tensor.numpy())
            return self._read_external(tensor)
        except (OSError, ValueError, TypeError) as error:
            where = f" is in {str(tensor.location)!r}, but" if isinstance(tensor, ir.ExternalTensor) else " is damaged:"
            raise InputError(f"tensor {name!r}{where} {error}") from None

    def _read_external(self, tensor: ir.ExternalTensor) -> np.ndarray:
        start, size, shape = tensor.offset or 0, tensor.nbytes, tensor.shape.numpy()
        data = self._mapped(str(tensor.location))[start:][: tensor.length] if size else np.empty(0, np.uint8)
        if start < 0 or len(data) < size:
            raise InputError(f"only {len(data):,} of its {size:,} bytes are there. Copy or download the file again")
        if tensor.dtype.bitwidth < 8:
            return np.asarray(ir.PackedTensor(data[:size], tensor.dtype, shape=shape).numpy())
        return data[:size].view(tensor.dtype.numpy()).reshape(shape)


def _port(value: ir.Value) -> Port:
    name, dtype = value.name or "", value.dtype if isinstance(value.type, ir.TensorType) else None
    shape: list[int | str] | None = None
    if value.shape is not None:
        shape = named_dimensions(name, (extent if isinstance(extent, int) else extent.value for extent in value.shape))
    if not dtype:
        return Port(name, None, shape, str(value.type))
    return Port(name, dtype.numpy(), shape, f"tensor({dtype.name.lower()})")


def _node(node: ir.Node, number: int, opsets: dict[str, int], data: ExternalData) -> Node:
    domain, name = "" if node.domain == "ai.onnx" else node.domain, node.name or f"#{number}"
    attributes = {
        key: data.read(name, attribute.value) if attribute.type == ir.AttributeType.TENSOR else attribute.value
        for key, attribute in node.attributes.items()
    }
    inputs, outputs = (
        tuple((value and value.name) or "" for value in values) for values in (node.inputs, node.outputs)
    )
    version = opsets.get(domain) or (1 if domain else opsets.get("ai.onnx", onnx.defs.onnx_opset_version()))
    origin = f"{domain}.{node.op_type}" if domain else node.op_type
    return Node(node.op_type, inputs, outputs, attributes, domain, version, name, origin)


def read_network(source: ModelSource) -> Network:
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise InputError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    path = None if isinstance(source, bytes | onnx.ModelProto) else Path(source).expanduser()
    try:
        stored: Any = source if path is None else path.read_bytes()
        if isinstance(stored, bytes):
            stored = onnx.load_model_from_string(stored)
            stored.graph.ClearField("value_info")  # Tracing finds the shapes, and parsing these is slow.
        model = ir.serde.deserialize_model(stored)
        if model.functions:
            from onnx_ir.passes.common import InlinePass

            InlinePass()(model)
        model.graph.sort()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Give the path of a .onnx file.") from None
    except (DecodeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path or 'the data'} is not a whole ONNX model: {str(error)[:200]}") from None
    graph, data = model.graph, ExternalData(path)
    if not graph.outputs:
        raise InputError(f"{path or 'the data'} is not a whole ONNX model: it has no outputs")
    return Network(
        [_port(value) for value in graph.inputs if value.name not in graph.initializers],
        [_port(value) for value in graph.outputs],
        [_node(node, number, model.opset_imports, data) for number, node in enumerate(graph)],
        Constants({name: partial(data.read, name, value.const_value) for name, value in graph.initializers.items()}),
        {value.name for value in graph.inputs if value.name and value.name in graph.initializers},
    )
