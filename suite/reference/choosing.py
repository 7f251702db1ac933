"""References for the ops that choose, whose graphs work on bits and so have no meaning in float64."""

from typing import Any

import numpy as np


def argmax(logits: np.ndarray) -> np.ndarray:
    return logits.argmax(-1)


def coldest_sample(logits: np.ndarray, temperature: float, **settings: Any) -> np.ndarray:
    """At a temperature of 0, whatever the seed and the cutoffs."""
    assert temperature == 0
    return logits.argmax(-1)


def top_k(logits: np.ndarray, k: int, normalise: bool = True) -> tuple[np.ndarray, np.ndarray]:
    indices = np.argsort(-logits, -1, kind="stable")[..., :k]
    chosen = np.take_along_axis(np.exp(logits), indices, -1)
    return chosen / (chosen if normalise else np.exp(logits)).sum(-1, keepdims=True), indices
