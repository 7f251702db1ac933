"""Attention as a motif of the graph: what it accepts, and its launches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import InputError
from treadle.graph import (
    Arguments,
    Core,
    Group,
    IndexCheck,
    Lowering,
    Node,
    Tensor,
    Term,
    apply,
    as_tensor,
    ceil_div,
    current_graph,
    least,
    product,
    size_class,
)
from treadle.graph.sizes import Symbolic
from treadle.lang import DType, boolean, f32, u8
from treadle.motifs.attention.cpu_tiled import CpuTiledAttention
from treadle.motifs.attention.cpu_vector import CpuVectorAttention
from treadle.motifs.attention.gpu_matrix import MatrixAttention
from treadle.motifs.attention.gpu_pipelined import PipelinedAttention
from treadle.motifs.attention.gpu_vector import VectorAttention
from treadle.motifs.attention.routes import ATTENTION, MOST_SPLITS, AttentionProblem, AttentionSetting
from treadle.motifs.attention.scene import Scene
from treadle.motifs.attention.softmax import Partials, Splits
from treadle.motifs.checks import count, flag, float_tensor, number, shaped
from treadle.motifs.maps import map_of
from treadle.motifs.rows.core import launch_map
from treadle.motifs.rows.publish import index_tensor, q8_width
from treadle.runtime import Schedule

MOST_SIZE = 512


@dataclass(frozen=True)
class Attention(Core):
    """Its inputs are q, k and v with a batch axis, and then the tensors named in `optional`."""

    optional: tuple[str, ...]
    scale: float
    softcap: float | None
    causal: bool
    splits: int | None

    def named(self, node: Node) -> dict[str, Tensor]:
        return dict(zip(("q", "k", "v", *self.optional), node.inputs))

    def lower(self, group: Group, plan: Lowering) -> None:
        (node,), (finish,), target = group.cores, group.finishes, plan.target
        q, k, v = node.inputs[:3]
        (sequences, tokens, heads, size), kv_heads = q.shape, int(k.shape[2])
        classes = (
            size_class(sequences, 256),
            size_class(tokens),
            size_class(node.extras["length"] if "length" in node.extras else k.shape[1], 1 << 16),
        )
        exact, types = node.options.precision == "exact", (q.dtype, k.dtype, v.dtype)
        probe = plan.arguments(group)
        copies = target.has("copy_box") and all(_is_boxable(probe, cache, k.dtype) for cache in (k, v))
        problem = AttentionProblem(
            target, *classes, int(heads) // kv_heads, kv_heads, int(size), types, exact, self.splits, copies
        )
        plan.routes.append(route := ATTENTION.route(problem, node.options.route))
        setting: AttentionSetting = route.settings[0]
        rows, arguments = product(q.shape[:-1]), plan.arguments(group)
        partials = plan.scratch(f32, rows, setting.splits, Partials(problem.size).pitch)

        # A GPU's merge is bound by latency, so each thread takes few columns and all their splits at once.
        together = next((count for count in (4, 16) if setting.splits <= count), 32) if target.is_gpu else 4

        def splits(arguments: Arguments) -> Splits:
            return Splits(problem.size, arguments.address(partials), arguments.variable(setting.splits), together)

        merges = len(route.kernels) > 1
        scene = self.scene(node, arguments, splits(arguments) if merges else arguments.sinks(finish.nodes, size))
        scene = scene if merges else replace(scene, cluster=setting.splits)
        schedule: Schedule
        if setting.tiling is not None and setting.tiling.producers:
            maps = tuple(_box_cache(arguments, cache, setting.keys) for cache in (k, v))
            schedule = PipelinedAttention(scene, setting.tiling, problem.operand_type, setting.threads, maps)
        elif setting.tiling is not None:
            schedule = MatrixAttention(scene, setting.tiling, problem.operand_type, setting.threads)
        elif setting.width:
            schedule = CpuTiledAttention(scene, setting.width, setting.rows // setting.width)
        elif not target.is_gpu:
            schedule = CpuVectorAttention(scene, setting.rows)
        else:
            schedule = VectorAttention(scene, setting.rows, setting.keys, setting.threads)
        arguments.launch(
            schedule,
            sequences * ceil_div(tokens * problem.group, setting.rows) * (kv_heads * setting.splits),
            "attention",
        )
        if merges:
            arguments = plan.arguments(group)
            launch_map(
                arguments,
                arguments.sinks(finish.nodes, size),
                rows,
                size,
                splits(arguments),
                "merge",
                32 // together if target.is_gpu else 64,
            )

    def scene(self, node: Node, arguments: Arguments, output: tuple[Term, ...] | Splits) -> Scene:
        tensors = self.named(node)
        strided = {name: arguments.strided(tensor) for name, tensor in tensors.items()}
        (sequences, tokens, heads, size), (_, capacity, kv_heads, _) = tensors["q"].shape, tensors["k"].shape
        return Scene(
            q=strided["q"],
            k=strided["k"],
            v=strided["v"],
            mask=strided.get("mask"),
            sink_logits=strided.get("sinks"),
            length=strided.get("length") or arguments.variable(node.extras["length"]),
            sequences=arguments.variable(sequences),
            tokens=arguments.variable(tokens),
            capacity=arguments.variable(capacity),
            window=arguments.variable(node.extras["window"]) if "window" in node.extras else None,
            heads=int(heads),
            kv_heads=int(kv_heads),
            size=int(size),
            scale=self.scale,
            softcap=self.softcap,
            causal=self.causal,
            output=output,
        )


def _is_boxable(probe: Arguments, cache: Tensor, dtype: DType) -> bool:
    is_aligned = dtype.bits == 16 and probe.strided(cache).copies_as(dtype)
    return is_aligned and all(stride > 0 or extent == 1 for extent, stride in zip(cache.shape, cache.strides))


def _box_cache(arguments: Arguments, cache: Tensor, keys: int) -> str:
    axes = [(cache.shape[axis], cache.strides[axis]) for axis in (3, 1, 2, 0)]
    return map_of(arguments, (cache.source, 2 * cache.offset), 2, axes, (keys, 1))


def _cache(value: Any, name: str, q: Tensor) -> Tensor:
    cache = as_tensor(value, name)
    if cache.dtype is not u8:
        cache = float_tensor(cache, name)
    if (
        cache.ndim != q.ndim
        or cache.shape[:-3] != q.shape[:-3]
        or (q8_width(cache, name) if cache.dtype is u8 else cache.shape[-1]) != q.shape[-1]
    ):
        raise InputError(
            f"q is {q} and {name} is {cache}; they must be [T, H, D] and [S, H_kv, D], with one batch axis or none"
        )
    [int(extent) for extent in cache.shape[-2:]]  # These become constants of the plan.
    return cache


def _mask(value: Any, shape: tuple[Any, ...]) -> Tensor:
    mask = as_tensor(value, "mask")
    try:
        return (mask if mask.dtype is boolean else float_tensor(mask, "mask")).broadcast_to(shape)
    except InputError as error:
        raise InputError(f"mask must be booleans or floats that broadcast to [B, H, T, S]: {error}") from None


def attend(
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    length: Any,
    window: Any,
    mask: Any,
    scale: Any,
    splits: Any,
    softcap: Any,
    sinks: Any,
) -> Tensor:
    given = float_tensor(q, "q", 3, 4)
    q, k, v = (t if t.ndim == 4 else t[None] for t in (given, _cache(k, "k", given), _cache(v, "v", given)))
    (sequences, tokens), heads, size, capacity = q.shape[:2], int(q.shape[2]), int(q.shape[3]), k.shape[1]
    if k.shape[:3] != v.shape[:3] or (heads % k.shape[2] if k.shape[2] else heads):
        raise InputError(f"q has {heads} heads, k is {k} and v is {v}; k and v must match, and their heads divide q's")
    if size > MOST_SIZE or tokens * heads >= 1 << 30 or capacity >= 1 << 30:
        raise InputError(f"q {given} is too large: the head size may be up to {MOST_SIZE}, and T * H and S below 2^30")
    tensors, sizes = {}, {}
    if length is None or isinstance(length, int | Symbolic):
        sizes["length"] = capacity if length is None else count(length, "length", 0)
        if sizes["length"] > capacity:
            raise InputError(f"length is {length}, but k holds {capacity} keys")
    else:
        lengths = index_tensor(length, "length")
        if lengths.ndim > 1 or (lengths.size != sequences and lengths.size != 1):
            raise InputError(f"length is {lengths}; it needs one number, or one for each of {sequences} sequences")
        current_graph().checks.append(IndexCheck("length", lengths, 0, capacity + 1, distinct=False))
        tensors["length"] = lengths.broadcast_to((sequences,))
    if window is not None:
        sizes["window"] = least(count(window, "window"), 1 << 30)
    if mask is not None:
        tensors["mask"] = _mask(mask, (sequences, heads, tokens, capacity))
    if sinks is not None:
        tensors["sinks"] = shaped(sinks, "sinks", (heads,), exactly=True)
    if splits is not None and count(splits, "splits") > MOST_SPLITS:
        raise InputError(f"splits may be up to {MOST_SPLITS}, not {splits}")
    operation = Attention(
        tuple(tensors),
        max(size, 1) ** -0.5 if scale is None else number(scale, "scale"),
        None if softcap is None else number(softcap, "softcap", 0) or None,
        flag(causal, "causal"),
        splits and int(splits),
    )
    return apply(operation, [q, k, v, *tensors.values()], given.shape, f32, **sizes).astype(given.dtype)
