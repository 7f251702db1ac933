"""Rotary position embedding. Angles are taken in f64, so they are accurate at any position."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import InputError, unknown
from treadle.graph import Cursor, Hook, Tensor, Term, apply, as_tensor, constant, elementwise, kept, size_class
from treadle.lang import Value, f32, f64, select
from treadle.lang.math import sin_of_turns
from treadle.motifs.checks import count, float_tensor, number
from treadle.motifs.rows.gather import gather
from treadle.motifs.rows.publish import index_tensor

STYLES = ("neox", "adjacent")


@dataclass(frozen=True)
class Partner(Hook):
    """Swaps each of a head's first `dims` columns with the one that it rotates with."""

    head: int
    dims: int
    adjacent: bool
    local = False

    @property
    def grain(self) -> int:  # type: ignore[override]
        return math.gcd(self.head, self.dims if self.adjacent else self.dims // 2, Hook.grain)

    def column(self, column: Any) -> Any:
        place = column % self.head
        partner = place ^ 1 if self.adjacent else (place + self.dims // 2) % self.dims
        return column + select(place < self.dims, partner - place, 0)

    def value(self, at: Cursor, x: Term) -> Value:
        if self.adjacent and at.lanes > 1:
            return select(at.column % self.head < self.dims, at[x][[lane ^ 1 for lane in range(at.lanes)]], at[x])
        return at.moved(column=self.column(at.column))[x]


def wave(position: Any, turns: Any, phase: Any, factor: Any = 1.0, gain: float = 1.0) -> Any:
    """A column that does not rotate has no turns, and keeps its size."""
    return sin_of_turns(turns * position / factor + phase) * select(turns != 0, gain, 1.0)


def rotate(x: Any, partner: Any, cosine: Any, sine: Any) -> Any:
    return x * cosine + select(sine != 0, partner * sine, 0.0)


def rotary(x: Any, positions: Any, base: float, style: str, dims: Any, factors: Any, gain: float = 1.0) -> Tensor:
    x, positions = float_tensor(x, "x", 3, 4), index_tensor(positions, "positions")
    if style not in STYLES:
        raise unknown("rope style", style, STYLES)
    if positions.shape != x.shape[:-2]:
        raise InputError(f"positions has shape {list(positions.shape)}, but x {x} needs {list(x.shape[:-2])}")
    head = int(x.shape[-1])
    dims = head if dims is None else int(count(dims, "dims", 0))
    if dims % 2 or dims > head:
        raise InputError(f"dims must be even and at most the head size {head}, not {dims}")
    if not dims:
        return x
    columns = np.arange(head)
    pair, second = (
        (columns // 2, columns % 2) if style == "adjacent" else (columns % (dims // 2), columns // (dims // 2))
    )
    pair = np.where(columns < dims, pair, 0)
    turns = np.where(
        columns < dims, np.where(second, 1, -1) * number(base, "base", 1e-30) ** (-2 * pair / dims) / math.tau, 0
    )
    divisors = []
    if factors is not None:
        given = np.array(factors, float) if isinstance(factors, tuple) else as_tensor(factors, "factors")
        if given.shape != (dims // 2,):
            raise InputError(f"factors has shape {list(given.shape)}; it needs one for each of {dims // 2} pairs")
        if isinstance(given, np.ndarray):
            turns /= np.array([number(factor, "each of factors", 1e-30) for factor in factors])[pair]
        else:
            divisors = [gather(given, constant(pair)).astype(f64)]
    phases = constant(np.array([[0.25], [0.0]]))  # The cosine, then the sine.

    def waves(phase: Tensor) -> Tensor:
        places = positions[..., None, None].astype(f64)
        return elementwise(wave, places, constant(turns), phase, *divisors, gain=number(gain, "gain"), result_type=f32)

    if size_class(positions.size, 16) < 16:
        cosine, sine = waves(phases[0]), waves(phases[1])
    else:  # Many tokens: one table, shared by every head and layer.
        table = kept(waves(phases))
        cosine, sine = table[..., :1, :], table[..., 1:, :]
    partner = apply(Partner(head, dims, style == "adjacent"), [x], x.shape, x.dtype)
    return elementwise(rotate, x, partner, cosine, sine, result_type=x.dtype)
