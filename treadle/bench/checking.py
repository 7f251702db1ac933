"""Judging the results of the very call that is timed. A large call is judged on a sample of its tokens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from treadle.manifest import Call
from treadle.manifest.schema import TOKENS
from treadle.runtime import Array
from treadle.suite.judge import WrongResult, compare
from treadle.suite.reference import flatten, from_function, interpret, q8_as_floats

_SAMPLED_TOKENS, _CAUSAL_TOKENS = 24, 4


def _samples(call: Call, results: list[np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """Smaller calls with the same answers: each is the indices that it keeps of some dimensions."""
    tokens, keywords = call.sizes.get(TOKENS, 0), call.keywords()
    writes = any(argument.kind == "destinations" for argument in call.arguments.values())
    shipped = call.entry.table.source.startswith("treadle.ops:")  # Another op's tokens may depend on each other.
    if tokens <= _SAMPLED_TOKENS or writes or not shipped or any(y.shape[:1] != (tokens,) for y in results):
        yield {}
    elif not (keywords.get("causal") or keywords.get("window")):
        yield {TOKENS: np.linspace(0, tokens - 1, _SAMPLED_TOKENS).astype(int)}
    else:  # Queries are the last positions, so the keys after a run of them go too.
        keys = str(call.arguments["k"].shape[0])
        yield {TOKENS: np.arange(tokens - _CAUSAL_TOKENS, tokens)}
        for end in (_CAUSAL_TOKENS, tokens // 2 + 1) if "length" not in keywords and call.sizes[keys] >= tokens else ():
            yield {TOKENS: np.arange(end - _CAUSAL_TOKENS, end), keys: np.arange(call.sizes[keys] - tokens + end)}


def check_call(call: Call, inputs: Mapping[str, Any], placed: Mapping[str, Any], returned: Any) -> None:
    """`placed` holds the device's copies of `inputs`, on which the op has run. Raises WrongResult."""
    new = [y for y in flatten(returned) if isinstance(y, Array) and not any(y is x for x in placed.values())]
    results, op, reference = [array.numpy() for array in new], call.entry.op, call.entry.reference
    q8 = [name for name, a in call.arguments.items() if a.kind == "cache" and inputs[name].dtype == np.uint8]
    for kept in _samples(call, results):

        def sampled(name: str, argument: Any) -> Any:
            value = inputs[name]
            for axis, extent in enumerate(argument.shape):
                value = value.take(kept[extent], axis) if isinstance(extent, str) and extent in kept else value
            return value

        keywords = call.keywords(sampled)
        expected = from_function(reference, op, keywords) if reference else interpret(op, keywords, q8)
        if len(results) != len(expected.results):
            raise WrongResult(f"the op did not return {len(expected.results)} new arrays")
        for number, (actual, (estimate, _)) in enumerate(zip(results, expected.results)):
            compare(f"result {number}", actual[kept[TOKENS]] if kept else actual, estimate)
        for name, estimate in expected.changed.items():
            compare(name, q8_as_floats(placed[name].numpy()) if name in q8 else placed[name].numpy(), estimate)
