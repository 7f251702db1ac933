"""Plans: a graph as one function of motifs, which the fuser makes into one kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from treadle.errors import InputError
from treadle.graph import Plan as Launches
from treadle.graph import Spec, Store, Tensor, apply, constant, example
from treadle.graph.signature import Layout
from treadle.graph.views import broadcast_shape, overlaps_itself
from treadle.hipdnn.schema import Description, Graph, Node, read
from treadle.hipdnn.wiring import Wiring, data_type, span
from treadle.lang import boolean
from treadle.motifs.pointwise import apply_mode
from treadle.motifs.pointwise.applying import as_operand, computed_as, rounded
from treadle.motifs.rows import op
from treadle.runtime import Device, open_device
from treadle.runtime.arrays import dense_strides
from treadle.runtime.libraries import library_of


@dataclass(frozen=True)
class Support:
    """True if the graph can be planned. Otherwise `reason` says why not."""

    reason: str | None

    def __bool__(self) -> bool:
        return self.reason is None


class Plan:
    """A checked graph. Its kernel is compiled by the first `execute`."""

    def __init__(self, graph: Graph, device: str | Device | None = None) -> None:
        self.graph, self._wiring = graph, Wiring(graph)
        self.device = None if device is None else open_device(device)
        tensors = self._wiring.tensors
        self._values = {
            uid: tensors[uid].value for uid in self._wiring.reader if tensors[uid].value is not msgspec.UNSET
        }
        #: The uids that `execute` needs, and those that it returns.
        self.inputs = sorted(
            u for u in self._wiring.reader if u not in self._values or tensors[u].is_runtime_pass_by_value
        )
        self.outputs = self._wiring.outputs
        #: The shape and type of every tensor, as the nodes give them.
        self.specs = {uid: Spec(tensors[uid].dims, self._wiring.dtype(uid)) for uid in self._wiring.reader}
        self._op = op(self._run)
        self._op.__name__ = graph.name or "hipdnn"
        self.launches("portable")

    def launches(self, target: str | None = None) -> Launches:
        """What runs on a target, by default the plan's own, when no arrays overlap."""
        chip = target or open_device(self.device or "cpu").target
        return self._op.plan(tuple(map(str, self.inputs)), *(self.specs[uid] for uid in self.inputs), target=chip)

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch memory that a run takes, which it finds for itself."""
        shapes = (self.specs[uid].shape for uid in self.inputs)
        launches = self.launches()
        sizes = launches.evaluate(*(extent for shape in shapes for extent in reversed(shape)))
        return sum(max(sizes[size] for size in members) for members in launches.bins)

    def execute(self, arrays: Mapping[int, Any]) -> dict[int, Any]:
        """The outputs, by uid. One that is among the arrays is written there."""
        wiring = self._wiring
        if not isinstance(arrays, Mapping):
            raise InputError(f"execute takes a dict of arrays by uid, not a {type(arrays).__name__}")
        given = {uid: self._values[uid] for uid in self.inputs if uid in self._values} | dict(arrays)
        for uid in self.inputs:
            if uid not in given:
                raise InputError(f"{wiring.title(wiring.reader[uid])}: no array was given for {wiring.tensors[uid]}")
        for uid, array in given.items():
            if uid not in self.inputs and uid not in self.outputs:
                place = wiring.writer.get(uid, wiring.reader.get(uid))
                where = "" if place is None else f"{wiring.title(place)}: "
                raise InputError(
                    f"{where}uid {uid!r} is extra: the inputs are {self.inputs}, the outputs {self.outputs}"
                )
            if uid in self.outputs:
                with wiring.naming(wiring.writer[uid]):
                    _check_writable(array, str(wiring.tensors[uid]))
        given |= self._strided_outputs(given)
        # The uids go as text, since an op takes an int for a size.
        uids = tuple(str(int(uid)) for uid in given)
        return dict(zip(self.outputs, self._op(uids, *given.values(), device=self.device)))

    def _strided_outputs(self, given: Mapping[int, Any]) -> dict[int, Any]:
        """New arrays with the graph's strides, if the inputs' library has such arrays."""
        like = next((array for array in given.values() if library_of(type(array))), np.empty(0))
        wiring, library, made = self._wiring, library_of(type(like)), {}
        wanted = [wiring.tensors[uid] for uid in self.outputs if uid not in given and wiring.tensors[uid].strides]
        if library is None or not library.makes_views or not wanted:
            return {}
        # An op's own results are dense, unless they can follow a transposed argument, which another output may be.
        if all(t.strides == dense_strides(t.dims) for t in wanted) and not any(map(_is_transposed, given.values())):
            return {}
        for tensor in wanted:
            dtype = self.specs[tensor.uid].dtype
            with wiring.naming(wiring.writer[tensor.uid]):
                home = open_device(_layout(like).home)
                if span(tensor) * dtype.size > home.memory_bytes:
                    raise InputError(f"{tensor} spans {span(tensor):,} elements, which is too large for {home}")
            memory, _ = library.empty(like, (span(tensor),), dtype, home)
            made[tensor.uid] = library.with_strides(memory, tensor.dims, tensor.strides)
        return made

    def _run(self, uids: tuple[str, ...], *arrays: Any) -> list[Tensor]:
        wiring, given = self._wiring, dict(zip(map(int, uids), arrays))
        values: dict[int, Tensor] = {}
        for uid, place in wiring.reader.items():
            with wiring.naming(place):
                values[uid] = self._view(uid, given[uid] if uid in given else self._values[uid])
        for place in wiring.order:
            with wiring.naming(place):
                node = self.graph.nodes[place]
                values[node.outputs.out_0_tensor_uid] = self._node(node, values)
        for uid in self.outputs:  # After every read, so that an output may be an input's array.
            if uid in given:
                with wiring.naming(wiring.writer[uid]):
                    out = self._view(uid, given[uid])
                    apply(Store(), [out, values[uid]], broadcast_shape([out.shape, values[uid].shape]), out.dtype)
        return [given.get(uid, values[uid]) for uid in self.outputs]

    def _view(self, uid: int, given: Any) -> Tensor:
        """An array of the tensor's shape has its own strides. A flat one is memory, to which the graph's apply."""
        tensor, spec = self._wiring.tensors[uid], self.specs[uid]
        if not isinstance(given, Tensor):
            if math.prod(spec.shape) != 1:
                raise InputError(f"{tensor} needs an array of shape {list(spec.shape)}, not {type(given).__name__}")
            return constant(rounded(as_operand(given, str(tensor)), spec.dtype).reshape(spec.shape))
        if given.dtype is spec.dtype and _has_shape(given, spec.shape):
            return given
        memory = given.reshape(1) if given.ndim == 0 else given
        # Without strides there is no padding, so more elements than the tensor has are a mistake.
        fits = memory.shape[0] >= span(tensor) if tensor.strides else _has_shape(memory, (math.prod(spec.shape),))
        if memory.dtype is not spec.dtype or memory.ndim != 1 or not fits:
            raise InputError(f"{tensor} is {spec.dtype}{list(spec.shape)}, but its array is {given}")
        strides = tuple(stride * memory.strides[0] for stride in tensor.strides or dense_strides(spec.shape))
        return replace(memory, shape=spec.shape, strides=strides)

    def _node(self, node: Node, values: Mapping[int, Tensor]) -> Tensor:
        name, uid = node.inputs.operation, node.outputs.out_0_tensor_uid
        inputs = [values[uid] for uid in node.inputs.uids if uid is not None]
        compute = data_type(node.compute_data_type, self.graph.compute_data_type)
        if compute is not None and compute is not boolean and name not in _UNCONVERTED:
            inputs = [computed_as(x, compute) for x in inputs]
        result = apply_mode(name, inputs, node.inputs.parameters, self._wiring.dtype(uid))
        tensor = self._wiring.tensors[uid]
        if tensor.dims and not _has_shape(result, tensor.dims):
            result = result.broadcast_to(tensor.dims)
        self.specs.setdefault(uid, Spec(tuple(map(example, result.shape)), result.dtype))
        return result


#: These move values or test them, so the node's compute type could only lose bits.
_UNCONVERTED = ("identity", "binary_select", "gen_index", "logical_not", "logical_and", "logical_or")


def _has_shape(x: Tensor, shape: tuple[int, ...]) -> bool:
    """Bounding an extent, unlike equating it, keeps it out of the kernel, so graphs of other sizes share that."""
    return x.ndim == len(shape) and all(a == 1 if b == 1 else b <= a <= b for a, b in zip(x.shape, shape))


def _layout(array: Any) -> Layout:
    library = library_of(type(array))
    assert library is not None
    return Layout(*library.explain(library.look(array, [])[1]), aligned=False)


def _is_transposed(value: Any) -> bool:
    return library_of(type(value)) is not None and _layout(value).is_transposed


def _check_writable(array: Any, title: str) -> None:
    if (library := library_of(type(array))) is None:
        raise InputError(f"{title} is an output, so it needs an array, not {type(array).__name__}")
    if overlaps_itself((layout := _layout(array)).shape, layout.strides):
        raise InputError(f"the array for {title} overlaps itself: its strides are {list(layout.strides)}")
    if not library.is_writable(array):
        raise InputError(f"{title} is an output, but its array is read-only")


def plan(graph: Description, device: str | Device | None = None) -> Plan:
    """Checks a JSON file or a dict. Without a device, the plan runs where its arrays are."""
    return Plan(read(graph), device)


def support(graph: Description) -> Support:
    try:
        plan(graph)
    except InputError as error:
        return Support(str(error))
    return Support(None)
