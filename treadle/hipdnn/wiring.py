"""A graph's nodes in an order in which they can run, and the roles of its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter

import msgspec

from treadle.errors import InputError, unknown
from treadle.graph.views import overlaps_itself
from treadle.hipdnn.schema import UNSET, Graph, TensorAttributes, node_title
from treadle.lang import DType, bf16, boolean, f16, f32, f64, i8, i32, i64, u8
from treadle.motifs.pointwise.applying import check_count

DATA_TYPES = {"float": f32, "half": f16, "bfloat16": bf16, "double": f64, "boolean": boolean}
DATA_TYPES |= {"int8": i8, "uint8": u8, "int32": i32, "int64": i64}

#: NumPy's limit.
_MOST_AXES = 64


def data_type(*names: str) -> DType | None:
    """The first that is set."""
    name = next((name for name in names if name != UNSET), None)
    if name is not None and name not in DATA_TYPES:
        raise unknown("data type", name, DATA_TYPES)
    return None if name is None else DATA_TYPES[name]


class Wiring:
    """Nodes are known by their places in the graph's list."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.tensors = graph, {tensor.uid: tensor for tensor in graph.tensors}
        for tensor in graph.tensors:
            if self.tensors[tensor.uid] is not tensor:
                raise InputError(f"two tensors have uid {tensor.uid}")
        self.writer: dict[int, int] = {}
        for place, node in enumerate(graph.nodes):
            with self.naming(place):
                self._check_output(self._tensor(node.outputs.out_0_tensor_uid))
                self.writer[node.outputs.out_0_tensor_uid] = place
        #: The first node that reads each tensor that no node writes.
        self.reader: dict[int, int] = {}
        for place, node in enumerate(graph.nodes):
            with self.naming(place):
                for slot, uid in enumerate(node.inputs.uids):
                    if uid is None:
                        raise InputError(f"in_{slot}_tensor_uid is missing")
                    if uid not in self.writer:
                        self._check_input(self._tensor(uid))
                        self.reader.setdefault(uid, place)
        self.order = self._sorted()
        self.outputs = sorted(uid for uid in self.writer if not self.tensors[uid].virtual)
        if not self.outputs:
            raise InputError("the graph has no output: no node writes a tensor that is not virtual")

    def title(self, place: int) -> str:
        return node_title(self.graph.nodes[place].name, place)

    @contextmanager
    def naming(self, place: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.title(place)}: {error}") from None

    def dtype(self, uid: int) -> DType | None:
        tensor, graph = self.tensors[uid], self.graph
        return data_type(tensor.data_type, graph.intermediate_data_type if tensor.virtual else graph.io_data_type)

    def _tensor(self, uid: int) -> TensorAttributes:
        if uid not in self.tensors:
            raise InputError(f"tensor {uid} is missing from the graph's tensors")
        tensor = self.tensors[uid]
        if len(tensor.dims) > _MOST_AXES:
            raise InputError(f"{tensor} has {len(tensor.dims)} dims, and an array has at most {_MOST_AXES}")
        if min(tensor.dims, default=0) < 0:
            raise InputError(f"{tensor} has a negative extent in {list(tensor.dims)}")
        if tensor.strides and len(tensor.strides) != len(tensor.dims):
            raise InputError(f"{tensor} has {len(tensor.dims)} dims but {len(tensor.strides)} strides")
        if not all(0 <= stride < 2**60 for stride in tensor.strides) or span(tensor) >= 2**60:
            raise InputError(f"{tensor} has strides {list(tensor.strides)}, which are negative or overflow")
        if tensor.ragged_offset_tensor_uid is not msgspec.UNSET:
            raise InputError(f"{tensor} is ragged, which is not supported")
        check_count(tensor.dims, str(tensor))
        return tensor

    def _check_input(self, tensor: TensorAttributes) -> None:
        if tensor.virtual and tensor.value is msgspec.UNSET:
            raise InputError(f"{tensor} is virtual, and no node writes it")
        is_constant = tensor.value_type not in (msgspec.UNSET, "NONE") and not tensor.is_runtime_pass_by_value
        if is_constant and tensor.value is msgspec.UNSET:
            raise InputError(f"{tensor} has a value_type but no value")
        if self.dtype(tensor.uid) is None:
            raise InputError(f"{tensor} has no data_type, and the graph has no io_data_type")

    def _check_output(self, tensor: TensorAttributes) -> None:
        if tensor.uid in self.writer:
            raise InputError(f"{tensor} is already written by {self.title(self.writer[tensor.uid])}")
        if tensor.value is not msgspec.UNSET or tensor.is_runtime_pass_by_value:
            raise InputError(f"{tensor} is passed by value, so it cannot be written")
        if not tensor.virtual and overlaps_itself(tensor.dims, tensor.strides):
            raise InputError(f"{tensor} overlaps itself: dims {list(tensor.dims)}, strides {list(tensor.strides)}")

    def _sorted(self) -> list[int]:
        needs = [[self.writer[uid] for uid in node.inputs.uids if uid in self.writer] for node in self.graph.nodes]
        try:
            return list(TopologicalSorter(dict(enumerate(needs))).static_order())
        except CycleError as error:
            cycle = " -> ".join(map(self.title, error.args[1]))
            raise InputError(f"the graph has a cycle: {cycle}. To work in place, pass one array for two uids") from None


def span(tensor: TensorAttributes) -> int:
    """The elements of memory from its first to its last, if it has strides."""
    return all(tensor.dims) * (1 + sum((extent - 1) * stride for extent, stride in zip(tensor.dims, tensor.strides)))
