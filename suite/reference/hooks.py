"""The meaning of each hook. An elementwise motif is its own: on arrays, the language's functions are NumPy's."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from treadle.graph import Map, Node, Reduce, Store
from treadle.lang import f64
from treadle.motifs.rope import Partner
from treadle.motifs.rows.gather import Gather
from treadle.motifs.rows.publish import Publish, PublishQ8
from treadle.suite.reference.estimate import F32_PROMISE, F32_ROUNDING, SPREAD, Estimate, spread_q8, widened

#: The error of a motif's own f32 arithmetic, as noise on what goes in and on what comes out.
_ARITHMETIC = 2 * F32_ROUNDING


def through(function: Callable[[list[np.ndarray]], Any], node: Node, inputs: list[Estimate]) -> Estimate:
    """Moves each input by its largest error, one at a time, and then all at once for the terms that need two."""
    values = [estimate.value for estimate in inputs]
    value = widened(np.asarray(function(values)))
    variance, separately, shifted = np.zeros(value.shape), value.astype(float), list(values)
    for place, (estimate, tensor) in enumerate(zip(inputs, node.inputs)):
        if tensor.dtype.is_float and tensor.dtype is not f64:
            error = SPREAD * np.nan_to_num(np.hypot(estimate.noise, _ARITHMETIC * estimate.value), posinf=0)
            shifted[place] = values[place] + error
            up, down = (
                function([*values[:place], moved, *values[place + 1 :]]) - value.astype(float)
                for moved in (shifted[place], values[place] - error)
            )
            variance, separately = variance + np.fmax(up * up, down * down), separately + up
    variance = variance + (function(shifted) - separately) ** 2
    noise = np.hypot(np.sqrt(np.nan_to_num(variance)) / SPREAD, _ARITHMETIC * value * (value.dtype == float))
    return Estimate(value, noise, max((estimate.promise for estimate in inputs), default=F32_PROMISE))


def _map(operation: Map, node: Node, *inputs: Estimate) -> Estimate:
    return through(operation.call, node, list(inputs)).rounded(node.output.dtype)


def _reduce(operation: Reduce, node: Node, *inputs: Estimate) -> Estimate:
    """The noise is that of a sum taken in order, which bounds that of a tree or a maximum."""
    parts = through(operation.part.call, node, list(inputs))
    total = reduce(operation.combine, np.moveaxis(parts.value, -1, 0), np.float64(operation.identity))
    sizes = np.nan_to_num(parts.value, neginf=0)
    variance = (parts.noise**2).sum(-1) + sizes.shape[-1] * F32_ROUNDING**2 * ((sizes**2).sum(-1) + total**2) / 9
    return Estimate(np.asarray(total)[..., None], np.sqrt(variance)[..., None], parts.promise)


def _partner(operation: Partner, node: Node, x: Estimate) -> Estimate:
    order, dims = np.arange(operation.head), operation.dims
    order[:dims] = (
        order[:dims].reshape(-1, 2)[:, ::-1].ravel() if operation.adjacent else np.roll(order[:dims], dims // 2)
    )
    return x.moved(lambda values: values[..., order])


def _leading(places: Estimate, axes: int) -> np.ndarray:
    """Indices come broadcast along the rows that they name."""
    return places.value.max(tuple(range(axes, places.value.ndim)), initial=-1)


def _gather(operation: Gather, node: Node, table: Estimate, places: Estimate) -> Estimate:
    indices = _leading(places, operation.leading)
    return table.moved(lambda values: values[indices])


def _write(destination: Estimate, where: Any, rows: Estimate) -> Estimate:
    destination.value[where], destination.noise[where] = rows.value, rows.noise
    return rows


def _store(operation: Store, node: Node, destination: Estimate, source: Estimate) -> Estimate:
    return _write(destination, ..., source)


def _publish(operation: Publish, node: Node, cache: Estimate, rows: Estimate, places: Estimate) -> Estimate:
    indices = _leading(places, 1)
    if isinstance(operation, PublishQ8):
        rows = rows.as_bytes(32).moved(spread_q8)
    elif node.inputs[0].dtype is not node.inputs[1].dtype:
        rows = rows.rounded(node.inputs[0].dtype)
    return _write(cache, indices[indices >= 0], rows.moved(lambda values: values[indices >= 0]))


HOOKS: dict[type, Callable[..., Estimate]] = {
    Map: _map,
    Reduce: _reduce,
    Store: _store,
    Partner: _partner,
    Gather: _gather,
    Publish: _publish,
    PublishQ8: _publish,
}
