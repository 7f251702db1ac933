"""Linear layers with quantised weights."""

from __future__ import annotations

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

import treadle.ops
from treadle.errors import InputError
from treadle.motifs.formats import Format, Weight, find_format
from treadle.torch.custom_ops import ops
from treadle.torch.handles import quantize, register

_STATE_VERSION, _HEADER_BYTES = 2, 256


class _WeightOutline(torch.Tensor):
    """A tensor's shape, type and device, with no values behind them.

    PyTorch's layers leave their fused paths, which read weights directly, when they meet `__torch_function__`.
    """

    _QUESTIONS = frozenset(["__get__", "__len__", "size", "dim", "numel", "element_size", "is_floating_point"])

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the outline of a quantised weight {list(self.shape)}>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function.__name__ not in cls._QUESTIONS:
            cls.__torch_dispatch__(function)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(options or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise InputError(
            f"{function.__name__} needs the values of a QuantizedLinear's .weight, which has only a shape, dtype and "
            "device. Call the layer, use its .quantized, or name it in quantize_linears' skip=."
        )


class QuantizedLinear(torch.nn.Module):
    """`torch.nn.Linear` for inference, with a `Weight` [N, K]. That is packed for whichever device its input is on."""

    def __init__(self, weight: Weight, bias: torch.Tensor | None = None, like: torch.Tensor | None = None) -> None:
        """`.weight` reports the dtype and device of `like`, or else of the bias."""
        super().__init__()
        self.quantized = register(weight)
        self.out_features, self.in_features = weight.shape
        self.register_buffer("bias", None if bias is None else bias.detach())
        like = bias if like is None else like
        self._outline(torch.empty(0) if like is None else like)

    def _outline(self, like: torch.Tensor) -> None:
        shape = self.quantized.shape
        self.weight = torch.Tensor._make_wrapper_subclass(_WeightOutline, shape, dtype=like.dtype, device=like.device)

    def _like(self) -> torch.Tensor:
        return torch.empty(0, dtype=self.weight.dtype, device=self.weight.device)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """`to`, `half`, `cuda` and their kin come here."""
        self._outline(fn(self._like()))
        return super()._apply(fn, recurse)

    def forward(self, x: torch.Tensor) -> Any:
        if torch.compiler.is_compiling() or x.requires_grad:
            return ops.matmul(x, self.quantized, self.bias)
        return treadle.ops.matmul(x, self.quantized, self.bias)  # The dispatcher takes longer than a small product.

    def extra_repr(self) -> str:
        return f"{self.quantized}, bias={self.bias is not None}"

    def _saved(self) -> torch.Tensor:
        """A header of JSON, then ggml's bytes."""
        weight = self.quantized
        header = json.dumps([_STATE_VERSION, *weight.shape, weight.format.name]).encode().ljust(_HEADER_BYTES)
        return torch.from_numpy(np.concatenate([np.frombuffer(header, np.uint8), weight.blocks()]))

    def _restore(self, saved: torch.Tensor) -> None:
        shape = [self.out_features, self.in_features]
        try:
            version, *found, format = json.loads(saved[:_HEADER_BYTES].cpu().numpy().tobytes())
        except (ValueError, TypeError):
            raise InputError("the saved weight is not a QuantizedLinear's; load it before quantize_linears") from None
        if (version, found) != (_STATE_VERSION, shape):
            needed = f"{_STATE_VERSION} and {shape}"
            raise InputError(f"the saved layer has version {version} and shape {found}; this one needs {needed}")
        self.quantized = register(Weight.from_blocks(saved[_HEADER_BYTES:].cpu(), format, shape))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Under `Linear`'s own key, so that an unswapped model refuses the bytes. It could overlook another key."""
        destination[f"{prefix}weight"] = self._saved()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if (key := f"{prefix}weight") in state:
            self._restore(state.pop(key))
        else:
            missing.append(key)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def __getstate__(self) -> dict[str, Any]:
        """A weight's packed forms belong to this process's devices, so copies and pickles take only its bytes."""
        return {**super().__getstate__(), "quantized": self._saved(), "weight": self._like()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restore(state["quantized"])
        self._outline(state["weight"])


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
        layer: QuantizedLinear(quantize(layer.weight, format), layer.bias, like=layer.weight)
        for layer in dict.fromkeys(layers.values())
    }
    for name, layer in layers.items():
        model.set_submodule(name, swapped[layer])
    return model
