"""Attention."""

from __future__ import annotations

from typing import Any

from treadle.graph import Tensor
from treadle.motifs.attention import attend
from treadle.motifs.rows import op


@op
def attention(
    q: Any, k: Any, v: Any, causal: bool = False, length: Any = None, window: int | None = None, mask: Any = None,
    scale: float | None = None, splits: int | None = None, softcap: float | None = None, sinks: Any = None,
) -> Tensor:  # fmt: skip
    """softmax(scale * q k^T + mask) v, for q [T, H, D] and k, v [S, H_kv, D], with one more leading axis for a batch.

    Only the first `length` keys are used: a number, or an array with one for each sequence. The queries are the
    last T of those positions, for `causal` and for `window`, which counts the query's own key. A boolean mask
    keeps the keys where it is true. A query that sees no key gives zeros. A uint8 cache holds Q8_0 blocks.
    """
    return attend(q, k, v, causal, length, window, mask, scale, splits, softcap, sinks)
