"""The ways to stretch rope over a longer context, each reduced to one divisor per frequency and a gain."""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError, unknown
from treadle.models.settings import Base, Count, NonNegative, Positive


class RopeScaling(msgspec.Struct):
    """The settings, under the names that transformers gives them."""

    rope_type: str | None = None
    type: str = "default"  # the older name of rope_type
    rope_theta: Base | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: NonNegative | None = None
    beta_slow: NonNegative | None = None
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None

    def resolve(self, base: float, dims: int, context: int) -> tuple[tuple[float, ...] | None, float, int]:
        """The divisors (None when there is no scaling), the gain, and the context that the model then covers."""
        kind, factor = self.rope_type or self.type, self.factor
        if kind == "default":
            return None, 1.0, context
        if kind not in ("linear", "llama3", "yarn"):
            raise unknown("rope scaling", kind, ["default", "linear", "llama3", "yarn"])
        if factor is None:
            raise InputError(f"the model's {kind} rope scaling lacks its factor")
        trained, gain = self.original_max_position_embeddings or context, 1.0
        if kind == "linear":
            slowed: NDArray[np.float64] = np.ones(dims // 2)
        elif kind == "llama3":
            slowed = self._llama3_ramp(base, dims, trained)
        else:
            slowed, gain = self._yarn_ramp(base, dims, trained), self._yarn_gain(factor)
            # Qwen's instructions add YaRN to a config and leave its stated length as it was.
            context = max(context, int(trained * factor))
        return tuple((1 / (1 - slowed + slowed / factor)).tolist()), gain, context

    def _llama3_ramp(self, base: float, dims: int, trained: int) -> NDArray[np.float64]:
        """How far each frequency moves to its slowed value: linear in its turns over the trained context."""
        few, many = self.low_freq_factor, self.high_freq_factor
        if few is None or many is None or few > many:
            raise InputError("llama3 rope scaling needs a low_freq_factor, and a high_freq_factor at least as large")
        turns = trained / math.tau * base ** (-2 * np.arange(dims // 2) / dims)
        return np.clip((many - turns) / (many - few or 1e-9), 0, 1)

    def _yarn_ramp(self, base: float, dims: int, trained: int) -> NDArray[np.float64]:
        """The same for YaRN: linear in the index, between the pairs that make beta_fast and beta_slow turns."""
        first, last = (
            dims / 2 * (math.log(trained / math.tau, base) - math.log(turns, base))
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dims - 1)
        return np.clip((np.arange(dims // 2, dtype=np.float64) - first) / (last - first or 1e-3), 0, 1)

    def _yarn_gain(self, factor: float) -> float:
        growth = 0.1 * math.log(max(factor, 1))
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth
