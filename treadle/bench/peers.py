"""The same call in NumPy, PyTorch and onnxruntime, where they are installed and have the op."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from treadle.bench.formulas import IN_NUMPY, IN_ONNX, IN_TORCH, WAITS_FOR_DEVICE, has_formula
from treadle.bench.limits import is_simulated, rotation_bytes
from treadle.manifest import Call
from treadle.motifs.formats import Weight
from treadle.runtime import Device

MOST_COPIES = 256
_FOUR_BIT, _GROUP = ("q4_0", "q4_1", "q4_k", "iq4_nl", "iq4_xs", "mxfp4"), 32


@dataclass(frozen=True)
class Rotation:
    """`run` makes `calls` calls, each on data of its own."""

    run: Callable[[], Any]
    calls: int


def copies_for(device: Device, size: float) -> int:
    return min(max(math.ceil(rotation_bytes(device) / max(size, 1)), 2), MOST_COPIES)


@dataclass(frozen=True)
class _Method:
    device: Device
    #: One plain call on one set of data, in place of a rotation that a GPU replays as a graph.
    eager: bool

    def copies(self, size: float) -> int:
        return 1 if self.eager else copies_for(self.device, size)


def _rotation(method: _Method, function: Callable[..., Any], make: Callable[[], dict[str, Any]]) -> Rotation:
    first = make()
    results = function(**first)
    held = [*first.values(), *(results if isinstance(results, tuple) else [results])]
    sets = [first, *(make() for _ in range(method.copies(sum(getattr(x, "nbytes", 0) for x in held)) - 1))]
    return Rotation(lambda: [function(**arguments) for arguments in sets], len(sets))


def _plain(value: Any) -> Any:
    """Floats as f32, and indices as the int64 that every library takes."""
    if isinstance(value, Weight):
        return value.dequantize()
    return value.astype(
        np.int64 if value.dtype == np.int32 else value.dtype if value.dtype.kind in "iub" else np.float32
    )


def _numpy(function: Callable[..., Any], keywords: Mapping[str, Any], method: _Method) -> Rotation:
    arrays = {name: _plain(value) for name, value in keywords.items() if isinstance(value, Weight | np.ndarray)}
    return _rotation(method, partial(function, np), lambda: {**keywords, **{n: x.copy() for n, x in arrays.items()}})


def _torch(
    method: _Method, function: Callable[..., Any], keywords: Mapping[str, Any], within: AbstractContextManager[Any]
) -> Rotation:
    """On a GPU the calls are replayed as a graph, as ours are."""
    torch = import_module("torch")

    def make() -> dict[str, Any]:
        return {name: value.clone() if torch.is_tensor(value) else value for name, value in keywords.items()}

    with within:
        rotation = _rotation(method, function, make)
        if method.device.is_host or method.eager:
            return rotation
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            results = rotation.run()
    # A graph holds addresses only, so the tensors must be kept alive beside it.
    return Rotation(lambda: (graph.replay(), rotation, results)[2], rotation.calls)


def _place(device: Device) -> str:
    return "cpu" if device.is_host else f"cuda:{device.dlpack[1]}"


def _torch_floats(
    function: Callable[..., Any], keywords: Mapping[str, Any], method: _Method, dtype: str, backend: str | None
) -> Rotation:
    torch = import_module("torch")
    kind = getattr(torch, {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}[dtype])
    given = dict(keywords)
    for name, value in keywords.items():
        if isinstance(value, Weight | np.ndarray):
            tensor = torch.tensor(_plain(value), device=_place(method.device))
            tensor = tensor.to(kind) if tensor.is_floating_point() else tensor
            given[name] = tensor.transpose(0, 1)[None].contiguous() if "q" in keywords else tensor
    attention = import_module("torch.nn.attention")
    within = attention.sdpa_kernel(getattr(attention.SDPBackend, backend)) if backend else nullcontext()
    return _torch(method, partial(function, torch), given, within)


def _torch_int4(method: _Method, m: int, n: int, k: int) -> Rotation:
    """Random weights of the same shape, in PyTorch's own 4-bit layout."""
    torch, place = import_module("torch"), _place(method.device)
    given = {
        "x": torch.randn(m, k, dtype=torch.bfloat16, device=place),
        "w": torch._convert_weight_to_int4pack(torch.randint(0, 255, (n, k // 2), dtype=torch.uint8, device=place), 8),
        "scales": torch.randn(k // _GROUP, n, 2, dtype=torch.bfloat16, device=place),
    }
    return _torch(method, lambda x, w, scales: torch._weight_int4pack_mm(x, w, _GROUP, scales), given, nullcontext())


def _onnxruntime(method: _Method, m: int, n: int, k: int) -> Rotation:
    """MatMulNBits with int8 activations, on random weights of the same shape: a node for each copy."""
    onnx, random = import_module("onnx"), np.random.default_rng(0)
    helper, copies = onnx.helper, method.copies(n * k * 5 // 8 + 4 * m * (n + k))
    settings = {"domain": "com.microsoft", "K": k, "N": n, "bits": 4, "block_size": _GROUP, "accuracy_level": 4}
    nodes, weights, results, feeds = [], [], [], {}
    for copy in range(copies):
        x, codes, scales, y = (f"{name}{copy}" for name in ("x", "codes", "scales", "y"))
        nodes.append(helper.make_node("MatMulNBits", [x, codes, scales], [y], **settings))
        weights.append(onnx.numpy_helper.from_array(random.integers(0, 256, (n, k // _GROUP, 16), np.uint8), codes))
        weights.append(onnx.numpy_helper.from_array(random.standard_normal(n * k // _GROUP, np.float32), scales))
        results.append(helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, [m, n]))
        feeds[x] = random.standard_normal((m, k), np.float32)
    inputs = [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [m, k]) for x in feeds]
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "peer", inputs, results, weights), ir_version=10, opset_imports=sets
    )
    session = _session(model, method.device)
    return Rotation(lambda: session.run(None, feeds), copies)


def _session(model: Any, device: Device) -> Any:
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = device.target.processors
    return runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _onnxruntime_floats(nodes: Callable[..., str], keywords: Mapping[str, Any], device: Device) -> Rotation:
    """Weights are initialisers, which onnxruntime packs ahead as we do."""
    onnx, heading = import_module("onnx"), '<ir_version: 10, opset_import: ["": 23]>'
    model = import_module("onnx.parser").parse_model(f"{heading} peer () => (result) {{ {nodes(None, **keywords)} }}")
    feeds = {name: _plain(value) for name, value in keywords.items() if isinstance(value, np.ndarray)}
    for name, value in keywords.items():
        if isinstance(value, Weight):
            model.graph.initializer.append(onnx.numpy_helper.from_array(_plain(value), name))
        elif name in feeds:
            kind = onnx.helper.np_dtype_to_tensor_dtype(feeds[name].dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, value.shape))
    session = _session(model, device)
    return Rotation(lambda: session.run(None, feeds), 1)


def _taking(function: Callable[..., Any] | None, keywords: Mapping[str, Any]) -> Callable[..., Any] | None:
    try:
        return function if function and inspect.signature(function).bind(None, **keywords) else None
    except TypeError:
        return None


def peers_of(
    call: Call, inputs: Mapping[str, Any], device: Device, eager: bool = False
) -> Iterator[tuple[str, Callable[[], Rotation]]]:
    """Each peer's name, and what prepares it. One without our weight format takes the weights as floats."""
    method = _Method(device, eager)
    module, _, op = call.entry.table.source.partition(":")
    keywords = call.keywords(lambda name, _: inputs[name])
    keywords = {name: value for name, value in keywords.items() if name not in ("route", "precision")}
    if module != "treadle.ops" or is_simulated(device) or not has_formula(op, keywords):
        return
    if op == "attention" and (
        call.format == "q8_0" or ("causal" in keywords and len(inputs["q"]) not in (1, len(inputs["k"])))
    ):
        return  # PyTorch has no quantised cache, and aligns a causal mask to the start.
    four_bit = op == "matmul" and call.format in _FOUR_BIT and len(keywords) == 2
    sizes = (len(inputs["x"]), *inputs["w"].shape) if four_bit else ()
    if device.is_host and (function := _taking(IN_NUMPY.get(op), keywords)):
        yield "numpy f32", partial(_numpy, function, keywords, method)
    if device.is_host and find_spec("onnx") and find_spec("onnxruntime"):
        if four_bit:
            yield "onnxruntime", partial(_onnxruntime, method, *sizes)
        elif eager and (function := _taking(IN_ONNX.get(op), keywords)):
            yield "onnxruntime f32", partial(_onnxruntime_floats, function, keywords, device)
    if op in WAITS_FOR_DEVICE and not (device.is_host or eager):
        return
    if not (function := _taking(IN_TORCH.get(op), keywords)) or not find_spec("torch"):
        return
    torch = import_module("torch")
    if device.is_host:
        torch.set_num_threads(device.target.processors)
    elif torch.cuda.is_available():
        torch.cuda.set_device(_place(device))
    else:
        return
    dtype = call.format if call.format in ("f32", "f16", "bf16") else call.dtype
    if call.format and call.format != "array" and (device.is_host or call.format != dtype):
        dtype = "f32" if device.is_host else "f16"
    backends: Mapping[str, str | None] = {f"torch {dtype}": None}
    if op == "attention" and not (device.is_host or eager) and dtype != "f32":
        backends = {"torch cudnn": "CUDNN_ATTENTION", "torch flash": "FLASH_ATTENTION"}
    for name, backend in backends.items():
        yield name, partial(_torch_floats, function, keywords, method, dtype, backend)
    if four_bit and not device.is_host and sizes[0] <= 64 and sizes[1] % 8 == sizes[2] % 128 == 0:
        yield "torch int4", partial(_torch_int4, method, *sizes)
