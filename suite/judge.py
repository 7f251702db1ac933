"""Running one call on a device, and deciding whether it was right."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import TreadleError
from treadle.manifest import Call
from treadle.runtime import Device
from treadle.suite.guarded import Guarded
from treadle.suite.inputs import random_inputs
from treadle.suite.reference import SPREAD, Estimate, Expected, flatten, from_function, interpret, q8_as_floats


class WrongResult(TreadleError):
    """A kernel broke a promise."""


@dataclass(frozen=True, order=True)
class Verdict:
    """The relative L2 error, and the most that it may be."""

    error: float = 0.0
    limit: float = 0.0


@np.errstate(all="ignore")
def compare(name: str, actual: np.ndarray, expected: Estimate) -> Verdict:
    """Each element must be within its own bound, and the whole within the promised relative L2 error.

    The promise is for one operation on many values. Where the permitted rounding itself comes to more, as for a
    gated pair of products or a handful of values that happen to be small, that amount is the limit.
    """
    __tracebackhide__ = True
    if actual.shape != expected.value.shape:
        raise WrongResult(f"{name} has shape {list(actual.shape)}, not {list(expected.value.shape)}")
    actual, value = actual.astype(float), expected.value.astype(float)
    finite = np.isfinite(value)
    error = np.where((actual == value) | (np.isnan(actual) & np.isnan(value)), 0, abs(actual - value))
    noise = np.where(finite, expected.noise, 0)
    if (wrong := ~(error <= SPREAD * noise)).any():
        place = np.unravel_index(np.argmax(np.nan_to_num(error, nan=math.inf) * wrong), wrong.shape)
        raise WrongResult(
            f"{name} is out of bounds in {wrong.sum()} of {wrong.size} elements: at {list(map(int, place))} it is "
            f"{actual[place]:.7g}, and must be within {SPREAD * noise[place]:.2g} of {value[place]:.7g}"
        )
    size, variance = float(np.linalg.norm(value[finite])), float((noise**2).sum())
    if not size or not variance:
        return Verdict(0.0, expected.promise)
    chance = 1 + 4.5 * math.sqrt(float(((noise**2 / variance) ** 2).sum()))
    verdict = Verdict(float(np.linalg.norm(error)) / size, max(expected.promise, chance * math.sqrt(variance) / size))
    if verdict.error > verdict.limit:
        raise WrongResult(f"{name} has a relative L2 error of {verdict.error:.3g}; the limit is {verdict.limit:.3g}")
    return verdict


def judge(call: Call, device: Device, seed: int, layout: str = "dense") -> Verdict:
    """Runs the call twice between guards. Returns the verdict on its least accurate result, or raises WrongResult."""
    __tracebackhide__ = True
    inputs = random_inputs(call, seed)
    keywords = call.keywords(lambda name, _: inputs[name])
    q8 = [name for name, a in call.arguments.items() if a.kind == "cache" and inputs[name].dtype == np.uint8]
    op, reference = call.entry.op, call.entry.reference
    expected = from_function(reference, op, keywords) if reference else interpret(op, keywords, q8)
    first, second = (_run(call, keywords, expected, device, layout, q8) for _ in range(2))
    if len(first) != sum(isinstance(value, np.ndarray) for value in inputs.values()) + len(expected.results):
        raise WrongResult(f"the op did not return {len(expected.results)} new arrays")
    verdicts = [Verdict()]
    for name, actual in first.items():
        if isinstance(name, int):
            verdicts.append(compare(f"result {name}", actual, expected.results[name][0]))
        elif name in expected.changed:
            verdicts.append(compare(name, q8_as_floats(actual) if name in q8 else actual, expected.changed[name]))
        elif actual.tobytes() != inputs[name].tobytes():
            raise WrongResult(f"the input {name} was changed")
    if any(first[name].tobytes() != second[name].tobytes() for name in first):
        raise WrongResult("two runs on the same inputs gave different bits")
    return max(verdicts)


def _run(
    call: Call, keywords: dict[str, Any], expected: Expected, device: Device, layout: str, q8: list[str]
) -> dict[str | int, np.ndarray]:
    """Every array argument afterwards by its name, and each new result by its number."""
    __tracebackhide__ = True
    arrays = {
        name: Guarded.of(device, name, value, "padded" if name in q8 and layout == "spaced" else layout)
        for name, value in keywords.items()
        if isinstance(value, np.ndarray)
    }
    options: dict[str, Any] = {**keywords, **arrays, "device": device}
    if layout != "dense" and expected.takes_out:
        out = [Guarded(device, "out", result.value.shape, dtype, layout) for result, dtype in expected.results]
        options["out"] = out if expected.returns_several else out[0]
    returned = flatten(call.entry.op(**options))
    device.synchronize()
    results = [array for array in returned if array is not None and array not in arrays.values()]
    contents = {}
    for array in dict.fromkeys([*arrays.values(), *results, *(made for a in arrays.values() for made in a.made)]):
        contents[array], intact = array.read()
        if not intact:
            raise WrongResult(f"memory outside {array.name} was written")
    named: dict[str | int, Guarded] = dict([*arrays.items(), *enumerate(results)])
    return {name: contents[array] for name, array in named.items()}
