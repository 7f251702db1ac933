"""Registering an op with `torch.library`.

An op's Python signature is open, and what it changes depends on the call, so each has two fixed schemas: `NAME`
returns new tensors, and `NAME_` declares the tensors that it writes. PyTorch cannot functionalise an op that both
writes and returns a list, so `NAME_` is handed its new tensors to write too.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, count
from keyword import iskeyword
from typing import Any, NamedTuple

import torch

import treadle.ops
from treadle.errors import InputError
from treadle.graph import Compiled
from treadle.manifest import Library
from treadle.torch.effects import FlatOp, map_leaves
from treadle.torch.forms import FlatCall
from treadle.torch.handles import find, with_handles

_FORMS_KEPT = 1024
_PURE = "(Tensor[] tensors, SymInt[] numbers, str call) -> Tensor[]"
_WRITING = "(Tensor(a!)[] written, Tensor[] others, SymInt[] numbers, str call) -> ()"


class _Call(NamedTuple):
    """What the `call` argument spells, as JSON."""

    form: str
    handles: list[str]
    written: list[int]
    tensors: int
    #: PyTorch's compile cache is keyed by the graph's text, which must change if an op's results do.
    results: str


_parsed = lru_cache(maxsize=8 * _FORMS_KEPT)(lambda call: _Call(*json.loads(call)))


class _Registered:
    def __init__(self, name: str, op: Compiled) -> None:
        self.op = op
        self.flat = lru_cache(maxsize=_FORMS_KEPT)(lambda *form: FlatOp(op, *form))
        self.pure = torch.library.custom_op(f"treadle::{name}", self._run, mutates_args=(), schema=_PURE)
        self.pure.register_fake(self._fake)
        self.writing = torch.library.custom_op(
            f"treadle::{name}_", self._run_writing, mutates_args=("written",), schema=_WRITING
        )

    def _prepared(self, numbers: Sequence[Any], call: str) -> tuple[FlatOp, list[Any]]:
        parts = _parsed(call)
        return self.flat(parts.form, parts.tensors, len(numbers)), list(map(find, parts.handles))

    def _run(self, tensors: list[torch.Tensor], numbers: list[int], call: str) -> list[torch.Tensor]:
        flat, things = self._prepared(numbers, call)
        with torch.no_grad():
            return [tensor.contiguous() for tensor in flat.run(*tensors, *numbers, *things)]

    def _fake(self, tensors: list[torch.Tensor], numbers: list[Any], call: str) -> list[torch.Tensor]:
        flat, things = self._prepared(numbers, call)
        return flat.effects(tensors, numbers, things).new_tensors(tensors, numbers)

    def _run_writing(
        self, written: list[torch.Tensor], others: list[torch.Tensor], numbers: list[int], call: str
    ) -> None:
        (flat, things), places, tensors = self._prepared(numbers, call), _parsed(call).written, list(others)
        for place, tensor in zip(places, written):
            tensors.insert(place, tensor)
        with torch.no_grad():
            flat.run(*tensors, *numbers, *things, out=written[len(places) :] or None)


class _NoGradient(torch.autograd.Function):
    """Marks a tensor as made from others in a way that a backward pass cannot follow."""

    @staticmethod
    def forward(ctx: Any, name: str, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.op = name
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise RuntimeError(f"{ctx.op} has no autograd formula: Treadle computes no gradients")


def _bar_gradients(name: str, made: list[torch.Tensor], unseen: list[torch.Tensor]) -> None:
    """PyTorch does this by itself only from a custom op's arguments to what it returns."""
    if torch.is_grad_enabled() and (sources := [tensor for tensor in unseen if tensor.requires_grad]):
        if torch.compiler.is_compiling():
            raise InputError(f"{name}: a tensor requires grad, so compile under torch.no_grad() or use its .detach()")
        for tensor in made:
            _NoGradient.apply(name, tensor, *sources)


_registered: dict[str, _Registered] = {}


@torch.compiler.allow_in_graph
def _dispatch(name: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """Dynamo does not look inside, so Treadle can trace here. What follows Dynamo sees the custom op alone."""
    registered, given = _registered[name], FlatCall(arguments, options)
    tensors, numbers = given.tensors, given.numbers
    if not tensors or "device" in options:
        raise InputError(f"{name}: a custom op runs where its tensors are, so it needs one and takes no device=")
    flat = registered.flat(given.form, len(tensors), len(numbers))
    effects = flat.effects(tensors, numbers, list(map(find, given.handles)))
    results = f"{effects.dtypes} {effects.expression}"
    call = json.dumps(_Call(given.form, given.handles, effects.written, len(tensors), results))
    if effects.written:
        new = effects.new_tensors(tensors, numbers)
        others = [tensor for place, tensor in enumerate(tensors) if place not in effects.written]
        written = [*(tensors[place] for place in effects.written), *new]
        _bar_gradients(name, written, [*tensors, *effects.closed_over])
        registered.writing(written, others, numbers, call)
    else:
        new = registered.pure(tensors, numbers, call)
        _bar_gradients(name, new, effects.closed_over)
    return map_leaves([*tensors, *new].__getitem__, effects.returns)


def custom_op(op: Compiled) -> Callable[..., Any]:
    """Registers an op as `torch.ops.treadle.NAME`, and returns a function with the op's own arguments that calls it.

    If another op has the name, this one's is numbered.
    """
    if not isinstance(op, Compiled):
        raise InputError(f"custom_op takes a function made by treadle.op, not a {type(op).__name__}")
    stem = "_".join(re.findall("[A-Za-z][A-Za-z0-9]*", op.__name__))
    # Generated code spells the name as an attribute of torch.ops.treadle, which has a `name` of its own.
    stem = f"op_{stem}" if iskeyword(stem) or stem in ("", "name") else stem
    names = chain([stem], (f"{stem}_{number}" for number in count(2)))
    name = next(name for name in names if name not in _registered or _registered[name].op is op)
    if name not in _registered:
        _registered[name] = _Registered(name, op)

    def call(*arguments: Any, **options: Any) -> Any:
        return _dispatch(name, with_handles(arguments), {key: with_handles(value) for key, value in options.items()})

    call.__name__, call.__doc__ = op.__name__, op.__doc__
    return call


#: Each of `treadle.ops`.
ops = Library(**{name: custom_op(op) for name, op in vars(treadle.ops).items() if isinstance(op, Compiled)})
