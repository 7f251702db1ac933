"""Finding the first op of a function whose output departs from its reference.

Each op runs alone, on what the device made of the ops before it, so an error is laid at the op that makes it and not
at those that carry it on. Last, the fused plan is judged as a whole.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle import ops
from treadle.errors import InputError
from treadle.graph import Compiled, Resident, Tensor, example, product
from treadle.graph.copies import Snapshot, arrays_in, device_of, map_arrays, view_of
from treadle.graph.nodes import Source
from treadle.graph.signature import leaves
from treadle.graph.sizes import Symbolic
from treadle.lang import u8
from treadle.motifs.attention.core import Attention
from treadle.motifs.rows import op as make_op
from treadle.motifs.rows.publish import PublishQ8
from treadle.runtime import Device
from treadle.runtime.libraries import host_view
from treadle.suite.judge import Verdict, WrongResult, compare
from treadle.suite.reference import Expected, choosing, flatten, from_function, interpret, q8_as_floats
from treadle.suite.stages import Stage, Stages

Reference = Callable[..., Any]
_PASSED = (Tensor, np.ndarray, Resident)
#: Their graphs work on bits, and have no meaning in float64.
_CHOOSING: dict[Any, Reference | None] = {ops.argmax: choosing.argmax, ops.top_k: choosing.top_k, ops.sample: None}


@dataclass(frozen=True)
class Finding:
    op: str
    line: str
    #: One of these is set: its error within the limit, how it departs, or why it could not be judged.
    verdict: Verdict | None = None
    departure: str | None = None
    unjudged: str | None = None

    def __str__(self) -> str:
        if self.verdict:
            return f"{self.op}: relative L2 error {self.verdict.error:.1e}, limit {self.verdict.limit:.1e}"
        if self.unjudged:
            return f"{self.op}: not judged: {self.unjudged}"
        return f"{self.op} departs from its reference: {self.departure}" + f"\n  at {self.line}" * bool(self.line)


@dataclass(frozen=True)
class Comparison:
    #: In the function's order, up to the first that departs.
    findings: list[Finding]

    @property
    def first_departure(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.departure), None)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class _Alone:
    """A stage as an op of its own, whose arguments are flat, as the references need."""

    def __init__(self, stage: Stage, concrete: Callable[[Any], Any]) -> None:
        values = flatten([stage.arguments, list(stage.keywords.values())])
        self.stage, self.given = stage, [value for value in values if isinstance(value, _PASSED)]
        self.keywords = {f"argument {place}": concrete(value) for place, value in enumerate(self.given)}
        self.keywords |= {"route": stage.options.route, "precision": stage.options.precision}
        self.op = make_op(self.calling(stage.function))

    def calling(self, function: Callable[..., Any], leaving: Sequence[str] = ()) -> Callable[..., Any]:
        def call(**flat: Any) -> Any:
            remaining = iter(flat.values())

            def filled(value: Any) -> Any:
                if isinstance(value, list | tuple):
                    return (list if isinstance(value, list) else tuple)(map(filled, value))
                if isinstance(value, _PASSED):
                    return next(remaining)
                return example(value) if isinstance(value, Symbolic) else value

            arguments, keywords = filled(self.stage.arguments), {n: filled(v) for n, v in self.stage.keywords.items()}
            return function(*arguments, **{name: value for name, value in keywords.items() if name not in leaving})

        return call


class _Run:
    def __init__(self, graph: Stages, given: Sequence[Any], device: Device, references: Mapping[Any, Any]) -> None:
        self.graph, self.device, self.references = graph, device, references
        self.arrays = [array.copy() for array in arrays_in(given)]
        self.residents = [value for value in leaves(given) if isinstance(value, Resident)]
        self.memory: dict[Source, np.ndarray] = {}
        self.q8 = {
            tensor.source
            for node in graph.nodes
            for tensor in node.inputs[: 3 if isinstance(node.operation, Attention) else 1]
            if isinstance(node.operation, Attention | PublishQ8) and tensor.dtype is u8
        }

    def concrete(self, value: Any) -> Any:
        if isinstance(value, Resident):
            return self.residents[self.graph.residents[id(value)]] if id(value) in self.graph.residents else value
        if not isinstance(value, Tensor):
            return value
        source = value.source
        if source not in self.memory and source.node:  # An op made it on the way to its result.
            self.execute(_Alone(Stage.of_node(source.node), self.concrete))
        elif source not in self.memory:
            held = source.constant if source.argument is None else self.arrays[source.argument]
            held = np.arange(example(source.shape[0])) if source.counts else held
            self.memory[source] = (host_view(source.captured) if held is None else held).flatten()
        return view_of(self.memory[source], value)

    def execute(self, alone: _Alone) -> list[np.ndarray]:
        """Returns the new results."""
        returned = [x for x in flatten(alone.op(**alone.keywords, device=self.device)) if x is not None]
        for tensor, values in zip(alone.stage.results, returned):
            source = tensor.source
            if source.node and example(product(source.shape)) == values.size and source not in self.memory:
                self.memory[source] = np.empty(values.size, source.dtype.numpy)
                view_of(self.memory[source], tensor)[...] = values
        return [x for x in returned if not any(x is argument for argument in alone.keywords.values())]

    def expected(self, alone: _Alone, q8: Sequence[str]) -> Expected:
        """A reference of the caller's gives the values, and the op's graph the rounding that they may have."""
        function = alone.stage.function
        reference = self.references.get(function)
        if function in self.references and reference is None:
            raise InputError("it has no reference")
        own = reference and from_function(alone.calling(reference, ("route", "precision")), alone.op, alone.keywords)
        if own and function in _CHOOSING:
            return own
        try:
            traced = interpret(alone.op, alone.keywords, q8)
        except InputError:
            if own:
                return own
            raise
        pairs = zip(traced.results, own.results if own else traced.results)
        return replace(traced, results=[(replace(a, value=b.value), dtype) for (a, dtype), (b, _) in pairs])

    def judge(self, stage: Stage, is_q8: Callable[[Any], bool]) -> Finding:
        alone, finding = _Alone(stage, self.concrete), Finding(stage.name, stage.line)
        q8 = [name for name, value in zip(alone.keywords, alone.given) if is_q8(value)]
        try:
            expected = self.expected(alone, q8)
        except InputError as error:
            self.execute(alone)
            return replace(finding, unjudged=str(error))
        results, verdicts = self.execute(alone), [Verdict()]
        try:
            for number, (actual, (estimate, _)) in enumerate(zip(results, expected.results)):
                verdicts.append(compare(f"result {number}" if len(results) > 1 else "the result", actual, estimate))
            for name, estimate in expected.changed.items():
                actual = alone.keywords[name]
                verdicts.append(compare("what it writes", q8_as_floats(actual) if name in q8 else actual, estimate))
        except WrongResult as wrong:
            return replace(finding, departure=str(wrong))
        return replace(finding, verdict=max(verdicts))


def compare_ops(
    op: Compiled,
    /,
    *arguments: Any,
    device: str | Device | None = None,
    references: Mapping[Compiled, Reference] | None = None,
    **options: Any,
) -> Comparison:
    """Judges each op of a call in turn against float64, and stops at the first that departs. No argument is changed.

    `references` gives ops of your own a function of float64 arrays to be judged by.
    """
    if not isinstance(op, Compiled):
        raise InputError(f"compare_ops takes a function made by treadle.op, not a {type(op).__name__}")
    chosen, known = device_of([*arguments, *options.values()], device), _CHOOSING | dict(references or {})
    given = [map_arrays(lambda array: Snapshot(array).dense(), value) for value in [*arguments, *options.values()]]
    positional, options = given[: len(arguments)], dict(zip(options, given[len(arguments) :]))
    graph, findings = Stages(op, positional, options, known), []
    run = _Run(graph, given, chosen, known)
    for stage in graph.stages:
        findings.append(run.judge(stage, lambda value: isinstance(value, Tensor) and value.source in run.q8))
        if findings[-1].departure:
            return Comparison(findings)
    name = f"the fused plan of {op.__name__}"
    if any(finding.unjudged for finding in findings) or any(stage.function in _CHOOSING for stage in graph.stages):
        return Comparison([*findings, Finding(name, "", unjudged="a choice or an op with no reference is part of it")])
    if any(node.operation.writes and node.inputs[0].source.argument is None for node in graph.nodes):
        return Comparison([*findings, Finding(name, "", unjudged="it changes an array that it closes over")])
    caches = [arrays_in(given)[source.argument] for source in run.q8 if source.argument is not None]
    whole = Stage(name, "", op, positional, options, graph.options, [])
    return Comparison([*findings, run.judge(whole, lambda value: any(value is cache for cache in caches))])
