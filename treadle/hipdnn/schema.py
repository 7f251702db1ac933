"""A graph as hipDNN writes it. Reading checks only the form, and `plan` the meaning."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from treadle.errors import InputError
from treadle.files import read_limited

POINTWISE, UNSET = "PointwiseAttributes", "unset"


class NodeInputs(Struct, frozen=True, forbid_unknown_fields=True):
    """hipDNN keeps the mode and its parameters among the inputs."""

    operation: str
    in_0_tensor_uid: int | None = None
    in_1_tensor_uid: int | None = None
    in_2_tensor_uid: int | None = None
    relu_lower_clip: float | None = None
    relu_upper_clip: float | None = None
    relu_lower_clip_slope: float | None = None
    swish_beta: float | None = None
    elu_alpha: float | None = None
    softplus_beta: float | None = None
    axis_tensor_uid: int | None = None

    @property
    def uids(self) -> list[int | None]:
        """Up to the last that is set."""
        uids = [self.in_0_tensor_uid, self.in_1_tensor_uid, self.in_2_tensor_uid]
        return uids[: max((place + 1 for place, uid in enumerate(uids) if uid is not None), default=0)]

    @property
    def parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__struct_fields__[1:] if not name.startswith("in_")}


class NodeOutputs(Struct, frozen=True, forbid_unknown_fields=True):
    out_0_tensor_uid: int


class Node(Struct, frozen=True, forbid_unknown_fields=True):
    inputs: NodeInputs
    outputs: NodeOutputs
    name: str = ""
    type: str = POINTWISE
    compute_data_type: str = UNSET


class TensorAttributes(Struct, frozen=True, forbid_unknown_fields=True):
    uid: int
    name: str = ""
    dims: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    data_type: str = UNSET
    virtual: bool = False
    alignment: int = 16
    is_runtime_pass_by_value: bool = False
    # hipDNN takes these three as set whenever they are present, so they are never written as null.
    value_type: str | msgspec.UnsetType = msgspec.UNSET
    value: bool | int | float | msgspec.UnsetType = msgspec.UNSET
    ragged_offset_tensor_uid: int | msgspec.UnsetType = msgspec.UNSET

    def __str__(self) -> str:
        return f"tensor {self.uid}" + f" ({self.name!r})" * bool(self.name)


class Graph(Struct, frozen=True):
    nodes: tuple[Node, ...]
    tensors: tuple[TensorAttributes, ...]
    name: str = ""
    compute_data_type: str = UNSET
    intermediate_data_type: str = UNSET
    io_data_type: str = UNSET
    preferred_engine_id: int | msgspec.UnsetType = msgspec.UNSET


Description = Graph | Mapping[str, Any] | str | os.PathLike[str]


def node_title(name: Any, place: int) -> str:
    return f"node {name!r}" if name else f"node {place}"


def read(source: Description) -> Graph:
    """A graph from a JSON file, or from the dict that one holds."""
    if isinstance(source, Graph):
        for place, node in enumerate(source.nodes):
            _check_type(node.type, node_title(node.name, place))
        return source
    if not isinstance(source, str | os.PathLike):
        return _convert_graph(source)
    content = read_limited(Path(source), "graph", 16)
    try:
        return _convert_graph(json.loads(content))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not JSON: {error}") from None


def write(graph: Description, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """The graph as hipDNN's JSON, which is also saved if there is a path."""
    # msgspec's own encoder writes an infinity as null, which means that the field is not set.
    text = json.dumps(msgspec.to_builtins(read(graph)), indent=2)
    if path is not None:
        try:
            Path(path).write_text(text + "\n", "ascii")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
    written: dict[str, Any] = json.loads(text)
    return written


def _convert_graph(data: Any) -> Graph:
    nodes = data.get("nodes") if isinstance(data, Mapping) else None
    for place, node in enumerate(nodes if isinstance(nodes, list | tuple) else ()):
        if isinstance(node, Mapping):  # One at a time, so that an error has the node's name.
            title = node_title(node.get("name"), place)
            _check_type(node.get("type", POINTWISE), title)
            _convert(node, Node, title)
    graph: Graph = _convert(data, Graph, "the graph")
    return graph


def _check_type(kind: Any, title: str) -> None:
    if kind != POINTWISE:
        raise InputError(f"{title} has type {kind!r}; only {POINTWISE} is supported")


def _convert(data: Any, kind: type, title: str) -> Any:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{title}: {error}".replace("`$.", "`")) from None
