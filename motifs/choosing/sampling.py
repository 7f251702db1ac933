"""Argmax, and sampling as the argmax of logits with Gumbel noise."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.graph import Tensor, Term, apply, constant, elementwise, row_max
from treadle.graph.sizes import Symbolic
from treadle.graph.tensor import reduce_rows
from treadle.lang import (
    DType,
    Value,
    across_threads,
    as_value,
    f32,
    fold,
    i32,
    larger,
    log,
    log1p,
    motif,
    select,
    u32,
    u64,
    variable,
    zeros,
)
from treadle.lang import constant as constant_of
from treadle.motifs.checks import count, float_tensor, number
from treadle.motifs.choosing.cutoff import Cutoff
from treadle.motifs.choosing.order import index_in, ranked
from treadle.motifs.rows.publish import index_tensor
from treadle.motifs.rows.sweep import Sweep

_MULTIPLIERS = (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0x9E3779B1, 0x85EBCA77)


def _columns(logits: Tensor) -> Tensor:
    if not 0 < int(logits.shape[-1]) < 1 << 24:
        raise InputError(f"logits is {logits}; its last axis must hold 1 to 2^24 - 1 values")
    return constant(np.arange(int(logits.shape[-1]), dtype=np.int32))


def _highest_rank(sweep: Sweep, scores: Term, columns: Term) -> Value:
    """Each lane keeps its best score and where it met it, so that only those few become 64-bit ranks."""
    best, place = variable(constant_of([math.nan] * sweep.run, f32)), variable(zeros(i32, sweep.run))
    for run in sweep.runs():
        values = run.gather(lambda at: at[scores], math.nan)
        is_better = ~(values <= best) & (values == values)
        best.set(select(is_better, values, best))
        place.set(select(is_better, as_value(run.column).to(i32), place))
    first = sweep.start.moved(column=0, lanes=1)[columns]
    ranks = ranked(best.get(), first + place + constant_of(range(sweep.run), i32))
    return across_threads(fold(ranks, larger), larger, sweep.team)


def best_index(scores: Tensor) -> Tensor:
    """A long row is cut into parts, which are searched side by side."""
    columns, leading = _columns(scores), scores.shape[:-1]
    width = columns.shape[0]
    parts = max(parts for parts in range(1, 65) if width % parts == 0 and (parts == 1 or width // parts >= 2048))
    cut = scores.reshape(*leading, parts, width // parts), columns.reshape(parts, -1)
    best = reduce_rows(larger, -math.inf, ranked, *cut, fixed=True, shortcut=_highest_rank)
    best = row_max(best.reshape(*leading, parts)) if parts > 1 else best
    return elementwise(index_in, best, result_type=i32).reshape(leading)


def _as(values: Any, dtype: DType) -> Any:
    return values.to(dtype) if isinstance(values, Value) else values.astype(dtype.numpy)


@motif
def uniform(seed: Any, index: Any) -> Any:
    """A number between 0 and 1 that depends on nothing but its arguments. The small ones, which decide, are dense."""
    state = (_as(seed, u64) + 1) * _MULTIPLIERS[0]
    state = (state ^ state >> 32) * _MULTIPLIERS[1]
    bits = _as(index, u32) + _as(state, u32)
    for key, multiplier in zip((_as(state >> 32, u32), 0, 0), (*_MULTIPLIERS[2:], _MULTIPLIERS[2])):
        bits = (bits ^ bits >> 16 ^ key) * multiplier
    return (_as(_as((bits ^ bits >> 15) >> 1, i32), f32) + 0.5) * (2.0**-31 * (1 - 2.0**-23))


@motif
def perturbed(logit: Any, index: Any, seed: Any, temperature: Any, cutoff: Any = -math.inf) -> Any:
    return select(logit >= cutoff, logit - temperature * log(-log1p(-uniform(seed, index))), math.nan)


def _for_each_row(value: Any, name: str, logits: Tensor, dtype: DType, high: float = math.inf) -> Tensor:
    """A number becomes a table, so that a new one compiles nothing."""
    if isinstance(value, int | float | Symbolic):
        given = number(value, name, 0) if dtype.is_float else int(count(value, name, 0))
        if given > high:
            raise InputError(f"{name} may be at most {high}, not {value}")
        value = constant(np.array([given], dtype.numpy))
    tensor = float_tensor(value, name) if dtype.is_float else index_tensor(value, name)
    try:
        return tensor[..., None].broadcast_to((*logits.shape[:-1], 1)) if logits.ndim > 1 else tensor.reshape(1)
    except InputError:
        raise InputError(f"{name} is {tensor}; it needs one number, or one for each row of logits {logits}") from None


def draw(logits: Any, seed: Any, temperature: Any, top_k: Any, top_p: Any) -> Tensor:
    logits = float_tensor(logits, "logits")
    is_greedy = isinstance(temperature, int | float | Symbolic) and temperature == 0
    columns, temperature = _columns(logits), _for_each_row(temperature, "temperature", logits, f32)
    seeds = _for_each_row(seed, "seed", logits, u64, 2**63 - 1)
    cutoffs = []
    if top_k is not None or top_p is not None:
        k = _for_each_row(0 if top_k is None else top_k, "top_k", logits, i32, 2**31 - 1)
        p = _for_each_row(1.0 if top_p is None else top_p, "top_p", logits, f32, 1)
        cutoffs = [apply(Cutoff(), [logits, temperature, k, p], k.shape, f32)]
    if is_greedy:
        return best_index(logits)
    return best_index(elementwise(perturbed, logits, columns, seeds, temperature, *cutoffs, result_type=f32))
