"""A decoder in float64, written from its formulas.

Values are [trial, row, ...]. Trial 0 is exact, and the others add random errors of the sizes that the ops' promises
allow, so that their distance from it shows how far this model carries such errors. A row is a token under one choice
of experts: where the router is near a tie, a token has a row for each choice that rounding could lead to.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations, islice
from typing import Any

import numpy as np

from treadle.lang import f32
from treadle.models.config import Config
from treadle.models.parameters import Parameters, Part
from treadle.motifs.formats import Dense, Weight
from treadle.runtime.arrays import dtype_of
from treadle.suite.reference.cores import decoded
from treadle.suite.reference.estimate import F32_ROUNDING, SPREAD, Estimate

_TRIALS = 5
#: Weights are decoded this many at a time.
_SLICE = 1 << 22
#: Only a router whose experts are nearly all alike has more choices to look at.
_MOST_CHOICES = 1024


def slack(logits: np.ndarray) -> np.ndarray:
    """For each row, the gap between two logits that permitted errors could close."""
    return SPREAD * np.sqrt(2 * ((logits[1:] - logits[0]) ** 2).mean((0, 2)))


def _choices(logits: np.ndarray, count: int, gap: float) -> Iterator[list[int]]:
    """Each set of `count` experts that no other expert beats by more than the gap, the exact one first."""
    order = np.argsort(-logits, kind="stable")
    ranked = np.append(logits[order], -np.inf)
    sure, possible = int((ranked > ranked[count] + gap).sum()), int((ranked >= ranked[count - 1] - gap).sum())
    for rest in islice(combinations(range(sure, possible), count - sure), _MOST_CHOICES):
        places = [*range(sure), *rest]
        if ranked[places].min() >= np.delete(ranked, places).max() - gap:
            yield order[places].tolist()


def _softmax(logits: np.ndarray) -> np.ndarray:
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


class Decoder:
    def __init__(self, config: Config, model: Parameters, random: np.random.Generator) -> None:
        self.config, self.model, self.random = config, model, random
        self._bytes = cache(lambda weight: weight.blocks().reshape(-1, weight.format.row_bytes(weight.shape[-1])))

    def trials(self, values: np.ndarray) -> np.ndarray:
        return np.stack([values.astype(float)] * _TRIALS)

    def hidden(
        self, tokens: np.ndarray, length: int, caches: list[np.ndarray], settle: Callable[..., np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The last token's rows after the last layer, and their positions. The tokens end a text of `length`.

        `caches` are the device's own afterwards, [S, H_kv, D]. `settle(layer, keys and values, positions)` judges
        them and names each token's row. Attention then reads them, so no token's errors or experts reach another.
        """
        config, positions = self.config, np.arange(length - len(tokens), length)
        x = self.trials(np.concatenate([self._rows(self.model.token_embd, slice(t, t + 1)) for t in tokens]))
        for number, (layer, window) in enumerate(zip(self.model.layers, config.windows)):
            keys, values = caches[2 * number : 2 * number + 2]
            normed = self._norm(x, layer.attn_norm)
            k = self._rope(self._heads(normed, layer.attn_k, layer.attn_k_bias, layer.attn_k_norm), positions)
            v = self._heads(normed, layer.attn_v, layer.attn_v_bias, None)
            kept = settle(number, [self._rounded(each, dtype_of(keys.dtype)) for each in (k, v)], positions)
            kept = kept[-1:] if number == config.layers - 1 else kept
            x, normed, positions = x[:, kept], normed[:, kept], positions[kept]
            q = self._rope(self._heads(normed, layer.attn_q, layer.attn_q_bias, layer.attn_q_norm), positions)
            mixed = self._attention(q, keys[:length], values[:length], positions, window or length)
            x = x + self._product(mixed, layer.attn_output, layer.attn_output_bias)
            normed = self._norm(x, layer.ffn_norm)
            if config.experts:
                rows, added = self._mixture(layer, normed)
                x, positions = x[:, rows] + added, positions[rows]
            else:
                x = x + self._feed_forward(layer, normed)
        return x, positions

    def logits(self, x: np.ndarray) -> np.ndarray:
        return self._product(self._norm(x, self.model.output_norm), self.model.output or self.model.token_embd)

    def _noisy(self, values: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        """`deviation` is that of one trial."""
        return np.concatenate([values[:1], values[1:] + deviation * self.random.standard_normal(values[1:].shape)])

    def _rounded(self, values: np.ndarray, dtype: Any) -> np.ndarray:
        return self._noisy(values, Estimate.exact(values[0]).rounded(dtype).noise)

    def _rows(self, weight: Weight, rows: slice) -> np.ndarray:
        data = self._bytes(weight)[rows]
        return decoded(Weight(weight.format, (len(data), weight.shape[-1]), data.ravel()))

    def _product(self, x: np.ndarray, weight: Weight, bias: np.ndarray | None = None, expert: int = 0) -> np.ndarray:
        if isinstance(weight.format, Dense):
            x = self._rounded(x, weight.format.dtype)
        else:
            x = self._noisy(x, Estimate.exact(x[0]).as_bytes(max(32, weight.format.block)).noise)
        n, k = weight.shape[-2:]
        step, end, flat = max(_SLICE // k, 1), (expert + 1) * n, x.reshape(-1, k)
        parts = [flat @ self._rows(weight, slice(row, min(row + step, end))).T for row in range(end - n, end, step)]
        y = np.concatenate(parts, -1).reshape(*x.shape[:-1], n)
        y = self._noisy(y, F32_ROUNDING * np.sqrt(k * (y[0] ** 2 / 3 + (y[0] ** 2).mean(-1, keepdims=True))))
        return y if bias is None else y + bias

    def _norm(self, x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config.eps) * gain

    def _heads(self, x: np.ndarray, weight: Weight, bias: np.ndarray | None, gain: np.ndarray | None) -> np.ndarray:
        heads = self._product(x, weight, bias).reshape(*x.shape[:2], -1, self.config.head_dim)
        return heads if gain is None else self._norm(heads, gain)

    def _rope(self, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
        config, pairs = self.config, np.arange(self.config.rope_dims // 2)
        rates = config.rope_base ** (-pairs / len(pairs)) / np.array(config.rope_factors or 1.0)
        angles = self._rounded(self._rounded(self.trials(positions[:, None, None] * rates), f32), f32)
        real, imaginary = (2 * pairs, 2 * pairs + 1) if config.rope_style == "adjacent" else (pairs, pairs + len(pairs))
        turned, x = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles) * config.rope_gain, x.copy()
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    def _attention(
        self, q: np.ndarray, keys: np.ndarray, values: np.ndarray, positions: np.ndarray, window: int
    ) -> np.ndarray:
        narrow, age = dtype_of(keys.dtype), positions[:, None] - np.arange(len(keys))
        q, heads = self._rounded(q, narrow), []
        for head in range(self.config.heads):
            own = head * self.config.kv_heads // self.config.heads
            logits = q[:, :, head] @ keys[:, own].astype(float).T / np.sqrt(self.config.head_dim)
            logits = self._noisy(logits, F32_ROUNDING * np.sqrt(self.config.head_dim) * abs(logits[0]))
            shares = _softmax(np.where((age >= 0) & (age < window), logits, -np.inf))
            heads.append(self._rounded(shares, narrow) @ values[:, own].astype(float))
        return np.concatenate(heads, -1)

    def _feed_forward(self, layer: Part, x: np.ndarray, expert: int = 0) -> np.ndarray:
        gate = self._product(x, layer.ffn_gate or layer.ffn_gate_exps, layer.ffn_gate_bias, expert)
        up = self._product(x, layer.ffn_up or layer.ffn_up_exps, layer.ffn_up_bias, expert)
        gated = gate * (1 + np.tanh(gate / 2)) / 2 * up
        return self._product(gated, layer.ffn_down or layer.ffn_down_exps, layer.ffn_down_bias, expert)

    def _mixture(self, layer: Part, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each choice of experts: the row of x that may make it, and the weighted sum of those experts."""
        logits, count = self._product(x, layer.ffn_gate_inp), self.config.experts_used
        choices = [(row, ids) for row, gap in enumerate(slack(logits)) for ids in _choices(logits[0, row], count, gap)]
        rows, ids = map(np.array, zip(*choices))
        shares = _softmax(logits)[:, rows[:, None], ids]
        shares = shares / shares.sum(-1, keepdims=True) if self.config.normalize_top_k else shares
        total = np.zeros((_TRIALS, len(rows), x.shape[-1]))
        for expert in np.unique(ids).tolist():
            users, places = np.nonzero(ids == expert)
            distinct, back = np.unique(rows[users], return_inverse=True)
            outputs = self._feed_forward(layer, x[:, distinct], expert)
            total[:, users] += shares[:, users, places, None] * outputs[:, back]
        return rows, total
