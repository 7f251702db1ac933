"""Choosing along the last axis. Indices are int32. The first of equal values wins, and a NaN never does."""

from __future__ import annotations

from typing import Any

from treadle.graph import Tensor
from treadle.motifs.checks import float_tensor
from treadle.motifs.choosing import best_index, choose_top, draw
from treadle.motifs.rows import op


@op
def argmax(logits: Any) -> Tensor:
    return best_index(float_tensor(logits, "logits"))


@op
def sample(logits: Any, seed: Any, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None) -> Tensor:
    """One index from softmax(logits / temperature), kept to the `top_k` largest and then to their `top_p` share.

    Each setting is a number, or an array with one for each row. A row's draw depends only on its seed and its
    logits, so give rows and steps different seeds. Logits equal to the last one kept are kept too.
    """
    return draw(logits, seed, temperature, top_k, top_p)


@op
def top_k(logits: Any, k: int, normalise: bool = True) -> tuple[Tensor, Tensor]:
    """(weights, indices) of the k largest logits, largest first, for `matmul_id`.

    The f32 weights are the softmax of the chosen logits, or without `normalise`, their share of the softmax of all.
    """
    return choose_top(logits, k, normalise)
