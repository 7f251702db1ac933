"""Names for the arguments that PyTorch's dispatcher cannot carry: weights and motifs.

A name is a constant of the compiled graph, which is guarded on it. A tensor in its place would let a CUDA graph,
which holds one weight's address, be replayed for another weight.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

from treadle.errors import InputError
from treadle.graph import Resident
from treadle.motifs import formats

_named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_serials = itertools.count()


def register[Thing](thing: Thing) -> Thing:
    """Lets a `Weight` or a motif be an argument under `torch.compile`, and returns it. It is not kept alive."""
    if _named.get(getattr(thing, "torch_handle", "")) is not thing:
        name = str(next(_serials))
        try:
            thing.torch_handle, _named[name] = name, thing  # type: ignore[attr-defined]
        except (AttributeError, TypeError):
            raise InputError(f"register takes a Weight or a motif, not a {type(thing).__name__}") from None
    return thing


def quantize(floats: Any, format: str | formats.Format) -> formats.Weight:
    """As `treadle.quantize`, from a tensor on any device. The weight is registered."""
    return register(formats.quantize(floats.detach().cpu() if torch.is_tensor(floats) else floats, format))


def with_handles(value: Any) -> Any:
    """The value with each weight or motif as {"handle": name}. Dynamo traces this."""
    if isinstance(value, (list, tuple)):
        items = [with_handles(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, Resident) and (isinstance(value, (torch.Tensor, type)) or not callable(value)):
        return value
    if not torch.compiler.is_dynamo_compiling():
        register(value)
    return {"handle": getattr(value, "torch_handle", None)}


def find(name: str | None) -> Any:
    if name is None:
        raise InputError("pass each Weight or motif through treadle.torch.register before torch.compile meets it")
    if (thing := _named.get(name)) is None:
        raise InputError("a Weight or motif that this graph was made with no longer exists in this process")
    return thing
