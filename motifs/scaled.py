"""8-bit operands with scales. Their codes are widened to 16 bits or more before they are multiplied."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from treadle.errors import InputError, unknown
from treadle.graph import Compiled, Extent, Tensor, as_tensor, current_graph, elementwise
from treadle.graph.compiled import check_unrecorded
from treadle.lang import DType, Value, bf16, f16, f32, i8, select, u8, u16
from treadle.motifs.checks import float_tensor
from treadle.motifs.rows.core import lower_rows


def from_int8(code: Value) -> Value:
    return code * 1.0


def from_fp8(code: Value) -> Value:
    """E4M3's bits, moved into an f16, are its value over 256. It has no infinity, and one NaN of each sign."""
    bits = code.to(u16)
    value = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(f16).to(f32) * 256
    return select(bits & 0x7F == 0x7F, float("nan"), value)


def from_bf8(code: Value) -> Value:
    """E5M2 is the upper byte of an f16."""
    return (code.to(u16) << 8).view(f16).to(f32)


#: Every code of each is exact in f16 and in bf16.
BYTE_TYPES: dict[str, Callable[[Value], Value]] = {"int8": from_int8, "fp8": from_fp8, "bf8": from_bf8}
_LIBRARY_NAMES = {"float8_e4m3fn": "fp8", "float8_e5m2": "bf8"}


class _ByteOp(Compiled):
    """The language has no 8-bit floats, so NumPy's and PyTorch's arrive as their bytes and the name of their type."""

    def _call(self, arguments: tuple[Any, ...], options: dict[str, Any], device: Any, now: bool) -> Any:
        if any(_float8_name(value) for value in (*arguments[:2], options.get("a"), options.get("b"))):
            options, arguments = dict(zip(inspect.signature(self.function).parameters, arguments)) | options, ()
            for name in "ab":
                array: Any = options.get(name)
                if kind := _float8_name(array):
                    if options.setdefault(f"{name}_type", kind) != kind:
                        raise self._named(
                            InputError(f"{name} is {kind}, but {name}_type is {options[f'{name}_type']!r}")
                        )
                    check_unrecorded(array)
                    is_torch = str(array.dtype).startswith("torch.")
                    options[name] = array.view(sys.modules["torch"].uint8 if is_torch else u8.numpy)
        return super()._call(arguments, options, device, now)


def _float8_name(array: Any) -> str | None:
    return _LIBRARY_NAMES.get(str(getattr(array, "dtype", "")).removeprefix("torch."))


def byte_op(function: Callable[..., Any]) -> Compiled:
    """As `op`, for a function whose operands `a` and `b` have their types in `a_type` and `b_type`."""
    return _ByteOp(function, lower_rows)


def byte_operand(value: Any, kind: str, name: str) -> tuple[Tensor, Callable[[Value], Value]]:
    if kind not in BYTE_TYPES:
        raise unknown(f"{name}_type", kind, BYTE_TYPES)
    codes = as_tensor(value, name)
    if codes.ndim != 2 or codes.dtype is not (i8 if kind == "int8" else u8):
        wanted = "int8, float8_e4m3fn or float8_e5m2, or of uint8 with"
        raise InputError(f'{name} is {codes} as {kind}; it must be a matrix of {wanted} {name}_type="fp8" or "bf8"')
    return codes, BYTE_TYPES[kind]


def scale_grid(value: Any, codes: Tensor, name: str) -> Tensor | None:
    if value is None:
        return None
    grid = float_tensor(value, name, 2)
    if any(count != extent and (count == 0 or extent % count != 0) for count, extent in zip(grid.shape, codes.shape)):
        raise InputError(f"{name} has shape {list(grid.shape)}; each extent must divide that of {list(codes.shape)}")
    return grid


def spread_rows(grid: Tensor, rows: Extent) -> Tensor:
    """A row of scales for each row of the operand."""
    count, width = grid.shape
    if count == rows or count == 1:
        return grid.broadcast_to((rows, width))
    return grid[:, None].broadcast_to((count, rows // count, width)).reshape(rows, width)


def narrow_type(is_scaled: bool) -> DType:
    """What is multiplied. A CPU multiplies f32 in any case, and a scaled code may be outside f16's range."""
    graph = current_graph()
    return f32 if graph.options.precision == "exact" or not graph.target.is_gpu else bf16 if is_scaled else f16


def block_scaled(codes: Tensor, decode: Callable[[Value], Value], grid: Tensor | None, dtype: DType) -> Tensor:
    """Codes [rows, K] as floats, times the scales of their blocks."""
    if grid is None:
        return elementwise(decode, codes, result_type=dtype)
    (rows, columns), blocks = codes.shape, int(grid.shape[1])
    values = elementwise(decode, codes.reshape(rows, blocks, int(columns) // max(blocks, 1)), result_type=f32)
    return (values * spread_rows(grid, rows)[..., None]).astype(dtype).reshape(rows, columns)
