"""Fusion: dividing a graph into groups, each of which is one core with the hooks that run inside it.

A forward pass gives each core the hooks that can finish its results where they are made. A backward pass
moves each remaining hook into the first group that reads it, or else starts a group of hooks alone.
Last, groups of hooks alone that cover one shape are merged. Only the first of them may hold a reduction.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from treadle.graph.nodes import Graph, Node, Source
from treadle.graph.operations import Core, Hook, Map, Reduce, Store
from treadle.graph.sizes import Size, product, text
from treadle.graph.tensor import Tensor


@dataclass(eq=False)
class Finish:
    """Cores and the epilogue hooks that join their results."""

    nodes: list[Node]
    width: Size

    @property
    def cores(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.operation, Core)]


@dataclass(eq=False)
class Group:
    #: Groups run in the order of these.
    order: tuple[int, int]
    finishes: list[Finish] = field(default_factory=list)
    #: Hooks that are computed where they are read.
    inlined: list[Node] = field(default_factory=list)
    #: With no core: the row widths that suit every hook, by their text.
    widths: dict[str, Size] = field(default_factory=dict)
    #: Results that must reach memory.
    stored: set[Source] = field(default_factory=set)
    #: The groups that must finish before it starts.
    follows: set[Group] = field(default_factory=set)

    @property
    def cores(self) -> list[Node]:
        return sorted((core for finish in self.finishes for core in finish.cores), key=lambda node: node.index)

    @property
    def nodes(self) -> list[Node]:
        return sorted([*self.inlined, *(n for finish in self.finishes for n in finish.nodes)], key=lambda n: n.index)

    @property
    def reads(self) -> set[Source]:
        """What it takes from outside itself."""
        nodes = self.nodes
        return {tensor.source for node in nodes for tensor in node.inputs} - {node.output for node in nodes}

    def leaves_memory(self, nodes: Sequence[Node]) -> list[Node]:
        return [node for node in nodes if node.operation.writes or node.output in self.stored]


def _widths(node: Node) -> dict[str, Size]:
    """The row widths in which a hook can run."""
    needed = node.output.reduced if node.output.reduced is not None else node.operation.row_width(node)
    shape, first = node.output.shape, node.operation.outer_axes
    widths = [needed] if needed is not None else [product(shape[a:]) for a in range(first, max(len(shape), first + 1))]
    return {text(width): width for width in widths}


def is_per_row(node: Node) -> bool:
    """Whether it reads its inputs once a row, and not at every column."""
    return node.output.reduced is not None and not isinstance(node.operation, Reduce)


def _computable_in_place(node: Node, place: int) -> bool:
    """Whether `node` can get an input without going through memory."""
    tensor = node.inputs[place]
    if node.operation.in_memory(place):
        return False
    if tensor.source.reduced is None:
        return tensor.covers() and not is_per_row(node)
    return tensor.covers() if is_per_row(node) else tensor.spreads_rows()


def _producers(node: Node) -> Iterator[tuple[int, Node]]:
    return ((place, tensor.source.node) for place, tensor in enumerate(node.inputs) if tensor.source.node)


def live_nodes(graph: Graph, results: Sequence[Tensor]) -> list[Node]:
    live = {tensor.source.node for tensor in results} | {node for node in graph.nodes if node.operation.writes}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(producer for _, producer in _producers(node))
    return [node for node in graph.nodes if node in live]


class _Fuser:
    def __init__(self, graph: Graph, results: Sequence[Tensor]) -> None:
        self.graph, self.nodes = graph, live_nodes(graph, results)
        self.results = {tensor.source for tensor in results}
        self.groups: list[Group] = []
        self.group: dict[Node, Group] = {}
        self.finish: dict[Node, Finish] = {}
        #: The last core group that a node needs.
        self.level: dict[Node, int] = {}
        self.siblings: dict[Hashable, Group] = {}
        self.readers: dict[Node, list[tuple[Node, int]]] = {node: [] for node in self.nodes}
        self.successors: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        #: The row widths in which an inlined hook is computed, if a core's group fixes them.
        self.context: dict[Node, str] = {}
        for node in self.nodes:
            for place, producer in _producers(node):
                self.readers[producer].append((node, place))
            for earlier in self.waits_for(node):
                self.successors[earlier].append(node)

    def waits_for(self, node: Node) -> list[Node]:
        return [earlier for earlier in node.after if earlier in self.readers]

    def needs(self, node: Node) -> list[Node]:
        return [*(producer for _, producer in _producers(node)), *self.waits_for(node)]

    def run(self) -> list[Group]:
        for node in self.nodes:
            self.level[node] = max((self.level[need] for need in self.needs(node)), default=-1)
            if isinstance(node.operation, Core):
                self.place_core(node, node.operation)
            elif self.level[node] >= 0:
                self.try_epilogue(node, self.groups[self.level[node]])
        for node in reversed(self.nodes):
            if node not in self.group and not self.try_inlining(node):
                self.group[node] = Group((self.level[node], node.index), inlined=[node], widths=_widths(node))
                self.groups.append(self.group[node])
        self.merge_maps()
        for group in self.groups:
            group.follows = self.needed_by(group)
        for node in self.nodes:
            if self.is_needed_outside(node, self.group[node]):
                self.group[node].stored.add(node.output)
        return self.groups

    def needed_by(self, group: Group) -> set[Group]:
        needs = (need for node in group.nodes for need in self.needs(node))
        return {self.group[need] for need in needs} - {group}

    def merge_maps(self) -> None:
        """Puts the groups in order. Each joins an earlier one that it can, without passing any that it needs."""
        groups, self.groups = sorted(self.groups, key=lambda group: group.order), []
        for group in groups:
            needed = self.needed_by(group)
            last = max((place for place, earlier in enumerate(self.groups) if earlier in needed), default=0)
            if not any(self.try_merging(group, earlier) for earlier in self.groups[last:]):
                self.groups.append(group)

    def try_merging(self, group: Group, earlier: Group) -> bool:
        widths = {name: width for name, width in group.widths.items() if name in earlier.widths}
        if not widths:
            return False
        nodes = [*earlier.inlined, *group.inlined]
        shapes = {tuple(map(text, part.nodes[-1].output.shape)) for part in (group, earlier)}
        if len(shapes) > 1 or any(node.output.reduced is not None for node in group.inlined):
            return False
        if earlier.nodes[-1].output.reduced is not None:  # Its shape is that of the totals, and not of its rows.
            return False
        if any(node.output.reduced is not None for node in nodes) and any(node.operation.writes for node in nodes):
            return False
        reads = [(n, place) for n in group.inlined for place, p in _producers(n) if self.group[p] is earlier]
        hazards = [(first, n) for n in nodes for first in self.waits_for(n) if self.group[first] in (group, earlier)]
        if not all(_computable_in_place(*read) for read in reads):
            return False
        if not all(self.may_share(*hazard, nodes) for hazard in hazards):
            return False
        earlier.inlined, earlier.widths = nodes, widths
        self.group.update(dict.fromkeys(nodes, earlier))
        return True

    def is_needed_outside(self, node: Node, group: Group) -> bool:
        return node.output in self.results or any(self.group[reader] is not group for reader, _ in self.readers[node])

    def place_core(self, node: Node, core: Core) -> None:
        key = core.sibling_key(node)
        group = self.siblings.get((key, node.options)) if key is not None else None
        if group is None or self.level[node] >= group.order[0]:
            group = self.siblings[key, node.options] = Group((len(self.groups), -1))
            self.groups.append(group)
        self.group[node], self.level[node] = group, group.order[0]
        self.finish[node] = Finish([node], core.row_width(node))
        self.context[node] = text(node.inputs[0].shape[-1])
        group.finishes.append(self.finish[node])

    def try_epilogue(self, node: Node, group: Group) -> None:
        level = self.level[node]
        recent = [(place, producer) for place, producer in _producers(node) if self.level[producer] == level]
        if node.output.reduced is not None or not recent:
            return
        if not all(producer in self.finish and _computable_in_place(node, place) for place, producer in recent):
            return
        joined = [finish for finish in group.finishes if any(self.finish[p] is finish for _, p in recent)]
        widths = {text(finish.width) for finish in joined}
        merged = Finish(sorted([node, *(n for f in joined for n in f.nodes)], key=lambda n: n.index), joined[0].width)
        hazards = [(earlier, n) for n in merged.nodes for earlier in self.waits_for(n) if self.level[earlier] == level]
        if not all(earlier in merged.nodes and self.may_share(earlier, n, merged.nodes) for earlier, n in hazards):
            return
        core = group.cores[0].operation
        assert isinstance(core, Core)
        if len(widths) == 1 and widths <= _widths(node).keys() and core.can_finish(merged.nodes):
            group.finishes = [merged if f is joined[0] else f for f in group.finishes if f not in joined[1:]]
            self.finish.update(dict.fromkeys(merged.nodes, merged))
            self.group[node], self.context[node] = group, widths.pop()

    def try_inlining(self, node: Node) -> bool:
        if not self.readers[node] or node.operation.writes:
            return False
        group = min((self.group[reader] for reader, _ in self.readers[node]), key=lambda group: group.order)
        reads = [(reader, place) for reader, place in self.readers[node] if self.group[reader] is group]
        if not all(_computable_in_place(*read) for read in reads):
            return False
        for later in (later for later in self.successors[node] if self.group[later].order <= group.order):
            if group.finishes or self.group[later] is not group or not self.may_share(node, later, group.inlined):
                return False
        if group.finishes:
            contexts = {self.context[reader] for reader, _ in reads}
            in_epilogue = any(self.is_in_epilogue(reader) for reader, _ in reads)
            if self.is_needed_outside(node, group) or len(contexts) > 1 or not contexts <= _widths(node).keys():
                return False
            if in_epilogue and node.output.reduced is not None:
                return False
            self.context[node] = contexts.pop()
        else:
            widths = {name: width for name, width in group.widths.items() if name in _widths(node)}
            if not widths:
                return False
            group.widths = widths
        group.inlined.append(node)
        self.group[node] = group
        return True

    def may_share(self, reader: Node, writer: Node, beside: Sequence[Node]) -> bool:
        """Whether one kernel may read an array and overwrite it: so it may if each place reads only itself."""
        destination = writer.inputs[0]
        aliases = (tensor for tensor in reader.inputs if self.graph.may_alias(tensor, destination))
        return (
            isinstance(reader.operation, Map | Reduce)
            and isinstance(writer.operation, Store)
            and all(tensor.key == destination.key for tensor in aliases)
            and all(node.operation.local for node in beside if isinstance(node.operation, Hook))
        )

    def is_in_epilogue(self, node: Node) -> bool:
        if node in self.finish:
            return not isinstance(node.operation, Core)
        return any(self.is_in_epilogue(reader) for reader, _ in self.readers[node])


def fuse(graph: Graph, results: Sequence[Tensor]) -> list[Group]:
    """The groups that compute the results and make the graph's writes, in the order in which they run."""
    return _Fuser(graph, results).run()
