"""The GEMM family, as CK Tile has it: A is [M, K] and B is [K, N], in any layout. See docs/gemm.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import InputError, TraceError, unknown
from treadle.graph import Tensor, as_tensor, ceil_div, elementwise, product
from treadle.lang import bf16, f16, f32
from treadle.motifs.checks import count, flag, float_tensor, number, shaped
from treadle.motifs.formats import Weight
from treadle.motifs.gemm import GROUP_OPS, add_scale, multi_d_add, multi_d_multiply, pass_through
from treadle.motifs.matmul import project, project_batches, project_each
from treadle.motifs.rows import op
from treadle.motifs.scaled import block_scaled, byte_op, byte_operand, narrow_type, scale_grid, spread_rows
from treadle.runtime.arrays import dtype_of

GroupOp = str | Callable[..., Any]
#: Each matrix of a stack is traced by itself.
_MOST_STACKED = 4096


def _turned(tensor: Tensor, wanted: Any = True) -> Tensor:
    return tensor.transpose(*range(tensor.ndim - 2), -1, -2) if wanted else tensor


def _is_empty_list(value: Any, name: str) -> bool:
    """One arrives as an empty array."""
    return value is None or as_tensor(value, name).shape == (0,)


def _matrices(group: Any, name: str) -> list[Tensor]:
    """A list of matrices, or an array that stacks them."""
    if isinstance(group, list | tuple):
        return [float_tensor(matrix, f"{name}[{place}]", 2) for place, matrix in enumerate(group)]
    if _is_empty_list(group, name):
        return []
    stack = float_tensor(group, name, 2, 3)
    if stack.ndim == 3 and int(stack.shape[0]) > _MOST_STACKED:
        raise InputError(f"{name} stacks {int(stack.shape[0])} matrices, and the limit is {_MOST_STACKED}")
    return [stack] if stack.ndim == 2 else [float_tensor(stack[i], name, 2) for i in range(int(stack.shape[0]))]


def _alike(tensors: Sequence[Tensor], name: str) -> Sequence[Tensor]:
    if not tensors:
        raise InputError(f"{name} needs at least one matrix")
    if any(tensor.shape != tensors[0].shape or tensor.dtype is not tensors[0].dtype for tensor in tensors):
        raise InputError(f"the matrices of {name} are {list(tensors)}; they must have one shape and one dtype")
    return tensors


def _collapse(tensors: Sequence[Tensor], how: GroupOp, scale: Any, name: str) -> Tensor:
    """Combines a group in f32, and rounds the result to the type of its first tensor."""
    function = how if callable(how) else GROUP_OPS.get(how)
    if function is None:
        raise unknown(f"{name}_op", how, GROUP_OPS)
    if scale is not None and function is not add_scale:
        raise InputError(f'{name}_scale needs {name}_op="AddScale"')
    if function is pass_through or (len(tensors) == 1 and function in (multi_d_add, multi_d_multiply)):
        return tensors[0]
    options = {"scale": number(1 if scale is None else scale, f"{name}_scale")} if function is add_scale else {}
    try:
        return elementwise(function, *tensors, result_type=tensors[0].dtype, **options)
    except (TypeError, AttributeError, TraceError) as error:
        given = "C and each matrix of d" if name == "cde" else f"each matrix of {name}"
        raise InputError(
            f"{name}_op must take one value for {given}, {len(tensors)} in all, and return one, made with operators "
            f"and treadle.lang's functions. It failed with: {error}"
        ) from error


def _check_pair(a: Tensor, b: Tensor | Weight) -> None:
    """`b` is [..., N, K] by now."""
    if a.shape[-1] != b.shape[-1]:
        raise InputError(f"a has K = {a.shape[-1]} and b has K = {b.shape[-1]}; a is [M, K] and b is [K, N]")
    if isinstance(b, Tensor) and a.dtype is not b.dtype:
        raise InputError(f"a is {a.dtype} and b is {b.dtype}; they must have one dtype")


@op
def gemm_multi_abd(
    a: Any, b: Any, d: Any = (),
    a_op: GroupOp = "MultiDAdd", b_op: GroupOp = "MultiDAdd", cde_op: GroupOp = "MultiDAdd",
    a_scale: float | None = None, b_scale: float | None = None, cde_scale: float | None = None,
    transpose_a: bool = False, transpose_b: bool = False,
) -> Tensor:  # fmt: skip
    """cde_op(a_op(*a) @ b_op(*b), *d), for lists of [M, K], [K, N] and [M, N]. `b` may be one `Weight` [N, K]."""
    x = _collapse(
        [_turned(each, flag(transpose_a, "transpose_a")) for each in _alike(_matrices(a, "a"), "a")], a_op, a_scale, "a"
    )
    weights = [each for each in (b if isinstance(b, list | tuple) else [b]) if isinstance(each, Weight)]
    if not weights:
        turned = [_turned(each, not flag(transpose_b, "transpose_b")) for each in _alike(_matrices(b, "b"), "b")]
        w: Tensor | Weight = _collapse(turned, b_op, b_scale, "b")
    elif (b is weights[0] or len(b) == 1) and b_op in GROUP_OPS.keys() - {"AddScale"} and b_scale is None:
        w = weights[0]
    else:
        raise InputError("a Weight is already packed, so it must be the only b and take no b_op: combine b first")
    _check_pair(x, w)
    c = project(x, w, name="b")
    addends = [shaped(each, "d", c.shape) for each in _matrices(d, "d")]
    return _collapse([c, *addends], cde_op, cde_scale, "cde").astype(x.dtype)


def _split(a: Tensor, b: Tensor, splits: int) -> Tensor:
    """Equal stretches of K become one more batch axis. What they leave over is a product of its own."""
    columns = int(a.shape[-1])
    depth = ceil_div(columns, 8 * splits) * 8
    whole = columns // depth if depth else 0
    if whole < 2 and depth >= columns:
        return project_batches(a, b)
    parts = project_batches(
        *(x[..., : whole * depth].reshape(*x.shape[:-1], whole, depth).transpose(2, 0, 1, 3) for x in (a, b))
    )
    rest = [project_batches(a[..., whole * depth :], b[..., whole * depth :])] if columns % depth else []
    return elementwise(multi_d_add, *(parts[index] for index in range(whole)), *rest)


@op
def gemm_batched(a: Any, b: Any, splits: int = 1, transpose_b: bool = False) -> Tensor:
    """a [G, M, K] @ b [G, K, N], where either G may be 1. `b` may be a `Weight` [G, N, K]."""
    a, splits = float_tensor(a, "a", 3), int(count(splits, "splits"))
    b = b if isinstance(b, Weight) else _turned(float_tensor(b, "b", 3), not flag(transpose_b, "transpose_b"))
    _check_pair(a, b)
    if len(b.shape) != 3 or (a.shape[0] != b.shape[0] and a.shape[0] != 1 and b.shape[0] != 1):
        raise InputError(f"a is {a} and b is {b}; they must have three axes and the same number of matrices")
    batches = a.shape[0] if b.shape[0] == 1 else b.shape[0]
    a = a.broadcast_to((batches, *a.shape[1:]))
    if isinstance(b, Tensor):
        return _split(a, b.broadcast_to((batches, *b.shape[1:])), splits).astype(a.dtype)
    if splits > 1 or batches != b.shape[0]:
        raise InputError("a Weight is packed whole, so it takes no splits and must hold a matrix for each of a's")
    return project_batches(a, b).astype(a.dtype)


@op
def gemm_contraction(
    a: Any,
    b: Any,
    d: Any = (),
    batch_axes: int = 1,
    k_axes: int = 1,
    cde_op: GroupOp = "MultiDAdd",
    cde_scale: float | None = None,
) -> Tensor:
    """E[G.., M.., N..] = cde_op(sum over K.. of a[G.., M.., K..] * b[G.., N.., K..], *d)."""
    a, b = float_tensor(a, "a"), float_tensor(b, "b")
    g, k = int(count(batch_axes, "batch_axes", 0)), int(count(k_axes, "k_axes"))
    if min(a.ndim, b.ndim) < g + k or a.shape[:g] != b.shape[:g] or a.shape[-k:] != b.shape[-k:]:
        raise InputError(f"a is {a} and b is {b}; their first {g} and last {k} axes must match, and not overlap")
    x, w = (t.reshape(product(t.shape[:g]), product(t.shape[g:-k]), product(t.shape[-k:])) for t in (a, b))
    _check_pair(x, w)
    c = project_batches(x, w).reshape(*a.shape[:-k], *b.shape[g:-k])
    listed = d if isinstance(d, list | tuple) else [] if _is_empty_list(d, "d") else [d]
    return _collapse([c, *(shaped(each, "d", c.shape) for each in listed)], cde_op, cde_scale, "cde").astype(a.dtype)


@op
def gemm_grouped(a: Any, b: Any, transpose_b: bool = False) -> list[Tensor]:
    """[a[i] @ b[i] for each i], for lists of [M_i, K_i] and [K_i, N_i]. The products share a launch."""
    xs, ws = _matrices(a, "a"), [_turned(each, not flag(transpose_b, "transpose_b")) for each in _matrices(b, "b")]
    if len(xs) != len(ws) or len({x.dtype for x in xs}) > 1:
        raise InputError(f"a holds {len(xs)} matrices and b {len(ws)}; they must hold equally many, of one dtype")
    for x, w in zip(xs, ws):
        _check_pair(x, w)
    return [project_each(x, w).astype(x.dtype) for x, w in zip(xs, ws)]


@byte_op
def gemm_scaled(
    a: Any, b: Any, a_scale: Any = None, b_scale: Any = None, a_type: str = "int8", b_type: str = "int8",
    dtype: Any = "f32", transpose_b: bool = False,
) -> Tensor:  # fmt: skip
    """(a * a_scale) @ (b * b_scale), for 8-bit a [M, K] and b [K, N]. A scale covers a block of its operand."""
    turn = not flag(transpose_b, "transpose_b")
    (x, from_a), (w, from_b) = byte_operand(a, a_type, "a"), byte_operand(b, b_type, "b")
    grids = scale_grid(a_scale, x, "a_scale"), scale_grid(b_scale, w, "b_scale")
    w, grids = _turned(w, turn), (grids[0], None if grids[1] is None else _turned(grids[1], turn))
    along_k = [grid is not None and grid.shape[1] != 1 for grid in grids]
    narrow = narrow_type(any(along_k))
    x, w = (
        block_scaled(codes, decode, grid if inside else None, narrow)
        for codes, decode, grid, inside in zip((x, w), (from_a, from_b), grids, along_k)
    )
    _check_pair(x, w)
    c = project(x, w, name="b")
    for axis, (grid, inside) in enumerate(zip(grids, along_k)):
        if grid is not None and not inside:
            c = c * _turned(spread_rows(grid, c.shape[axis]), axis)
    if dtype_of(dtype) not in (f32, f16, bf16):
        raise InputError(f"dtype is {dtype}; the result must be float32, float16 or bfloat16")
    return c.astype(dtype)
