"""Moving rows, and rotating them by position."""

from __future__ import annotations

from typing import Any

from treadle.graph import Tensor
from treadle.motifs.rope import rotary
from treadle.motifs.rows import gather, op, publish


@op
def get_rows(table: Any, indices: Any) -> Tensor:
    """table[indices]. The rows of a `Weight` come out as f32."""
    return gather(table, indices)


@op
def set_rows(cache: Any, rows: Any, indices: Any) -> Tensor:
    """cache[indices] = rows, in place. A negative index is padding. A uint8 cache holds Q8_0 blocks."""
    return publish(cache, rows, indices)


@op
def rope(
    x: Any,
    positions: Any,
    base: float = 10000.0,
    style: str = "neox",
    dims: int | None = None,
    factors: Any = None,
    gain: float = 1.0,
) -> Tensor:
    """Rotates the first `dims` columns of each head of x [T, H, D].

    Pair i turns by position * base^(-2i / dims) / factors[i]. `gain` scales the rotated columns, as YaRN does.
    """
    return rotary(x, positions, base, style, dims, factors, gain)


@op
def rope_set_rows(cache: Any, x: Any, positions: Any, indices: Any, **rotation: Any) -> Tensor:
    """set_rows(cache, rope(x, positions, ...), indices), in one pass."""
    return set_rows(cache, rope(x, positions, **rotation), indices)
