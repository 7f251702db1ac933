"""A checkpoint's tensors as weights and device arrays."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.errors import DeviceError, InputError
from treadle.models.checkpoint import Checkpoint
from treadle.models.stored import StoredTensor
from treadle.motifs.formats import FORMATS, Dense, Format, Weight, codec, find_format
from treadle.runtime import Array, Device


class StoredWeight(Weight):
    """It reads its file when it is packed, and keeps nothing of it in memory afterwards."""

    def __init__(self, tensor: StoredTensor, format: Format, packed: Callable[[Weight], None]) -> None:
        try:
            super().__init__(format, tensor.shape)
        except InputError as error:
            raise InputError(f"tensor {tensor.name!r}: {error}") from None
        self._tensor, self._report = tensor, packed

    def blocks(self) -> np.ndarray:
        stored, data = FORMATS[self._tensor.format], self._tensor.data
        if stored is self.format:
            return data
        return codec.encode(
            self.format, data.view(stored.dtype.numpy) if isinstance(stored, Dense) else codec.decode(stored, data)
        )

    def was_packed(self) -> None:
        self._tensor.release()
        self._report(self)


class Part(SimpleNamespace):
    """Tensors by their GGUF names, such as `attn_q` and `attn_q_bias`. One that the model lacks is None."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return None


class Parameters(Part):
    def __init__(
        self, checkpoint: Checkpoint, device: Device | None, quantize: str | None, packed: Callable[[Weight], None]
    ) -> None:
        """With no device the vectors stay on the host, which is enough for planning."""
        self.layers = [Part() for _ in range(checkpoint.config.layers)]
        self.weights: list[Weight] = []
        wanted = None if quantize is None else find_format(quantize)
        for name, tensor in checkpoint.tensors.items():
            if tensor.format not in FORMATS:
                raise InputError(
                    f"tensor {name!r} is {tensor.format}, a format that Treadle lacks. It has: {', '.join(FORMATS)}"
                )
            *place, role, kind = name.split(".")
            stored = FORMATS[tensor.format]
            value: Any
            if len(tensor.shape) == 1:
                value = codec.decode(stored, tensor.data)
                value = value if device is None else Array.of(value, device)
            else:  # Routing is sensitive and its weight is small, so it stays as it is.
                value = StoredWeight(tensor, stored if wanted is None or role == "ffn_gate_inp" else wanted, packed)
                self.weights.append(value)
            setattr(
                self.layers[int(place[1])] if place else self, role if kind == "weight" else f"{role}_{kind}", value
            )
        self.nbytes = sum(weight.nbytes for weight in self.weights)
        if device is not None and self.nbytes > device.memory_bytes:
            raise DeviceError(
                f"the model's weights take {self.nbytes / 1e9:.1f} GB, "
                f"and {device} has {device.memory_bytes / 1e9:.1f} GB. "
                "Quantise it further, or use another device."
            )
