"""Linear layers with quantised weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch

import treadle.ops
from treadle.errors import InputError
from treadle.motifs.formats import Format, Weight, find_format
from treadle.torch.custom_ops import ops
from treadle.torch.handles import quantize, register

_STATE_VERSION = 1


class QuantizedLinear(torch.nn.Module):
    """`torch.nn.Linear` for inference, with a `Weight` [N, K]. That is packed for whichever device its input is on."""

    def __init__(self, weight: Weight, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.quantized = register(weight)
        self.out_features, self.in_features = weight.shape
        self.register_buffer("bias", None if bias is None else bias.detach())

    def forward(self, x: torch.Tensor) -> Any:
        if torch.compiler.is_compiling() or x.requires_grad:
            return ops.matmul(x, self.quantized, self.bias)
        return treadle.ops.matmul(x, self.quantized, self.bias)  # The dispatcher takes longer than a small product.

    def extra_repr(self) -> str:
        return f"{self.quantized}, bias={self.bias is not None}"

    def get_extra_state(self) -> dict[str, Any]:
        weight = self.quantized
        blocks = torch.from_numpy(weight.blocks().copy())
        return {"version": _STATE_VERSION, "format": weight.format.name, "shape": list(weight.shape), "blocks": blocks}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        shape = [self.out_features, self.in_features]
        if state.get("version") != _STATE_VERSION or state["shape"] != shape:
            found = f"version {state.get('version')} and shape {state.get('shape')}"
            raise InputError(f"the saved layer has {found}; this one needs {_STATE_VERSION} and {shape}")
        self.quantized = register(Weight.from_blocks(state["blocks"].cpu(), state["format"], shape))

    def __getstate__(self) -> dict[str, Any]:
        """A weight's packed forms belong to this process's devices, so copies and pickles take only its bytes."""
        return {**super().__getstate__(), "quantized": self.get_extra_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.set_extra_state(state["quantized"])


def quantize_linears(model: torch.nn.Module, format: str | Format, skip: Iterable[str] = ()) -> torch.nn.Module:
    """Swaps each `torch.nn.Linear` inside a model for a `QuantizedLinear`, in place, and returns the model.

    `skip` holds patterns for the names of layers to leave, such as "lm_head" or "*.down_proj". If any layer cannot be
    converted, none is. Subclasses of `Linear` are left, since they may compute something else.
    """
    format, patterns = find_format(format), [skip] if isinstance(skip, str) else list(skip)
    layers: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if name and type(layer) is torch.nn.Linear
    }
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise InputError(f"skip={pattern!r} matches no linear layer; they have names like {list(layers)[-3:]}")
    layers = {name: layer for name, layer in layers.items() if not any(fnmatchcase(name, p) for p in patterns)}
    if not layers:
        raise InputError(f"this {type(model).__name__} holds no torch.nn.Linear to convert")
    for name, layer in layers.items():
        if layer.weight.is_meta:
            raise InputError(f"{name} is on the meta device, and has no values to convert: load it first")
        try:
            Weight(format, layer.weight.shape)
        except InputError as error:
            raise InputError(f"{name}: {error}. Choose another format, or name the layer in skip=.") from None
    swapped = {
        layer: QuantizedLinear(quantize(layer.weight, format), layer.bias) for layer in dict.fromkeys(layers.values())
    }
    for name, layer in layers.items():
        model.set_submodule(name, swapped[layer])
    return model
