"""`row_kernel`: a function in the kernel language as a core, which takes part in graphs like any other."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

from treadle.errors import InputError, TraceError
from treadle.graph import Core, Group, Lowering, Map, Tensor, Term, apply, grain_of, product
from treadle.graph.row import InputRow, ResultRow
from treadle.graph.tensor import bind_motif
from treadle.lang import DType, await_predecessor
from treadle.lang.tracing import describe
from treadle.motifs.rows.core import op, team_for
from treadle.runtime.arrays import dtype_of

#: A GPU's thread loads 16 bytes of f32 at once.
_GPU_LANES = 4


@dataclass(frozen=True)
class EachRow:
    """A block takes a row."""

    kernel: Map
    inputs: tuple[tuple[Term, DType], ...]
    sinks: tuple[Term, ...]
    dtype: DType
    width: int
    result_width: int
    lanes: int
    threads: int
    residency = 1

    @property
    def name(self) -> str:
        """PTX takes only ASCII names, and the suffix keeps this one apart from reserved words."""
        return re.sub(r"\W", "_", f"{self.kernel.name}_rows", flags=re.ASCII)

    def body(self) -> None:
        await_predecessor()
        result = ResultRow(self.result_width, self.dtype, self.lanes, self.sinks)
        rows = [InputRow(self.width, dtype, self.lanes, term) for term, dtype in self.inputs]
        replace(self.kernel, function=partial(self.kernel.function, result)).call(rows)
        if not result.is_written:
            code = self.kernel.function.__code__
            line = describe((code.co_filename, code.co_firstlineno))
            raise TraceError(f"{self.kernel.name} never writes its result, which is its first parameter\n  at {line}")


@dataclass(frozen=True)
class CustomCore(Core):
    kernel: Map
    meaning: Callable[..., Any] | None

    @property
    def name(self) -> str:
        return self.kernel.name

    def reference(self, *arrays: Any) -> Any:
        if self.meaning is None:
            raise InputError(f"{self.name} cannot be judged: give row_kernel a reference=, a function of NumPy arrays")
        return replace(self.kernel, function=self.meaning).call(arrays)

    def lower(self, group: Group, plan: Lowering) -> None:
        (node,), (finish,), arguments, target = group.cores, group.finishes, plan.arguments(group), plan.target
        width, result_width = int(node.inputs[0].shape[-1]), int(node.output.shape[-1])
        inputs = tuple((arguments.term(tensor, width), tensor.dtype) for tensor in node.inputs)
        sinks = arguments.sinks(finish.nodes, result_width)
        lanes = grain_of(sinks, _GPU_LANES if target.is_gpu else target.lanes)
        threads = max(team_for(target, max(width, result_width), lanes), target.wave)
        schedule = EachRow(self.kernel, inputs, sinks, node.output.dtype, width, result_width, lanes, threads)
        arguments.launch(schedule, product(node.output.shape[:-1]), self.name)


def row_kernel(
    function: Callable[..., None] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    width: int | None = None,
    dtype: Any = None,
) -> Any:
    """Makes an op of `function(result, *arguments)`, which a block of threads runs for each row of the last axis.

    Arrays broadcast, and arrive as rows. Other arguments are built into the kernel. The result has the inputs' `width`
    and the first one's `dtype` unless those are given, and each of its columns must be written exactly once.
    `reference` takes the same arguments, with float64 arrays, and is what the suite judges by.
    """
    if function is None:
        return partial(row_kernel, reference=reference, width=width, dtype=dtype)
    if width is not None and (not isinstance(width, int) or width < 1):
        raise InputError(f"row_kernel's width must be a whole number of at least 1, not {width!r}")
    result_type = dtype and dtype_of(dtype)

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Tensor:
        kernel, tensors, shape = bind_motif(function, arguments, options)
        if not shape or (width and not shape[-1]):
            raise InputError(f"it needs an array with rows to read, not one of shape {list(shape)}")
        result_shape = (*shape[:-1], width or int(shape[-1]))
        return apply(CustomCore(kernel, reference), tensors, result_shape, result_type or tensors[0].dtype)

    call.__signature__ = inspect.signature(partial(function, None))  # type: ignore[attr-defined]
    return op(call)
