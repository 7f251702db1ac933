"""How a group of hooks alone walks its shape: the order of the axes, and which of them make a row."""

from __future__ import annotations

from treadle.graph import Arguments, Extent, Group, Map, Store, Tensor, example, product, same
from treadle.graph.views import Shape, merged_axes, split_point
from treadle.motifs.rows.repeats import LONGEST, is_repeating
from treadle.runtime.arrays import dense_strides

#: Below this many elements, narrow loads cost less than another kernel's compilation.
_WORTH_WIDENING = 1 << 14


def _operands(group: Group) -> list[Tensor]:
    reads = group.reads
    return [tensor for node in group.nodes for tensor in node.inputs if tensor.source in reads]


def _order_of(tensor: Tensor) -> list[int]:
    """Its axes from the largest stride down. Those that it does not move along keep their places."""
    steps = [abs(example(stride)) * (example(extent) > 1) for extent, stride in zip(tensor.shape, tensor.strides)]
    moving = iter(sorted((axis for axis, step in enumerate(steps) if step), key=lambda axis: -steps[axis]))
    return [next(moving) if step else axis for axis, step in enumerate(steps)]


def _learn_merges(tensor: Tensor) -> None:
    """Comparing a stride with the dense one tells the plan that they are equal, so that the axes merge."""
    dense: Extent = 1
    for extent, stride in zip(reversed(tensor.shape), reversed(tensor.strides)):
        if extent != 1 and not same(stride, 0):
            dense = (dense if stride == dense else stride) * extent


def follow_memory(arguments: Arguments) -> Shape:
    """Takes a map's axes in the order in which its output lies in memory, and returns its shape in that order.

    A new output is laid out like the largest input, where the caller's arrays allow that.
    """
    group, plan = arguments.group, arguments.plan
    shape, operands = group.nodes[-1].output.shape, _operands(group)
    is_map = all(isinstance(node.operation, Map | Store) and node.output.reduced is None for node in group.nodes)
    shapes = [tensor.shape for tensor in operands] + [node.output.shape for node in group.nodes]
    if not is_map or not all(len(other) == len(shape) and all(map(same, other, shape)) for other in shapes):
        return shape
    written = [node.inputs[0] for node in group.nodes if node.operation.writes]
    if not group.stored <= plan.free or not operands:
        return shape
    order = _order_of(max(written or operands, key=lambda tensor: example(product(tensor.source.shape))))
    if order == sorted(order):
        return shape
    arguments.order, ordered = order, tuple(shape[axis] for axis in order)
    for tensor in operands:
        _learn_merges(arguments.in_order(tensor))
    strides = tuple(dense_strides(ordered)[order.index(axis)] for axis in range(len(shape)))
    plan.strides.update(dict.fromkeys(group.stored, strides))
    return ordered


def choose_width(arguments: Arguments, shape: Shape) -> Extent:
    """The widest rows along which every operand has one stride, so that the inner loop divides nothing.

    If those would leave the loads narrow, the whole shape is one row, and only the broadcast operands pay.
    """
    group, target = arguments.group, arguments.plan.target
    tensors = [arguments.in_order(tensor) for tensor in _operands(group)]
    widths = [product(shape[axis:]) for axis in range(len(shape))] if arguments.order else group.widths.values()

    def is_plain(width: Extent) -> bool:
        splits = ((tensor, split_point(tensor.shape, width)) for tensor in tensors)
        return all(len(merged_axes(t.shape[split:], t.strides[split:])) <= 1 for t, split in splits)

    ordered = sorted(widths, key=lambda width: (example(width), len(getattr(width, "atoms", ()))))
    plain, whole = next((width for width in reversed(ordered) if is_plain(width)), ordered[0]), ordered[-1]
    if same(plain, whole) or whole < _WORTH_WIDENING:
        return plain
    if target.is_gpu:
        return whole if plain % 8 != 0 else plain
    if plain >= LONGEST or plain % target.lanes == 0:
        return plain
    merged = (
        merged_axes(t.shape[split_point(t.shape, whole) :], t.strides[split_point(t.shape, whole) :]) for t in tensors
    )
    return whole if plain < target.lanes or all(len(axes) <= 1 or is_repeating(axes) for axes in merged) else plain
