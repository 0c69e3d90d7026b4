"""Groups nodes into kernels, so that values between them never reach memory.

    a = conv(x, w); b = add(a, bias); max(b, 0)    ->    fused(x, w, bias)

Going from the outputs back, a node joins a group when every one of its readers is in that group
and nothing would be computed twice. A group holds at most one node that reduces, its anchor;
all that follows the anchor is elementwise, so it can be done on the anchor's register tile.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from tensmith.core.options import MAX_FUSED_OPERATORS, PassContext
from tensmith.graph import Graph, Node, Value
from tensmith.ops.base import Fusion, Primitive
from tensmith.ops.fused import fuse
from tensmith.ops.movement import Gather, Reshape
from tensmith.passes.base import Pass

_ANCHORS = (Fusion.REDUCTION, Fusion.WINDOW)


class FuseOps(Pass[Graph]):
    def run(self, graph: Graph) -> Graph:
        limit = PassContext.current().config["relay.FuseOps.max_depth"]
        return group_nodes(graph, min(limit, MAX_FUSED_OPERATORS))


@dataclass(eq=False)
class _Group:
    nodes: list[Node] = field(default_factory=list)  # last first
    has_anchor: bool = False


@dataclass(frozen=True)
class _Place:
    """Where in a group a value is read: `behind` is the nearest reader that moves or reduces."""

    group: _Group
    behind: Node | None = None


def group_nodes(graph: Graph, limit: int) -> Graph:
    """Every primitive ends up in a `Fused` node, but for those that are only addresses."""
    groups = _find_groups(graph, limit)
    new: dict[Value, Value] = {}

    def renamed(value: Value) -> Value:
        return new.get(value, value)

    inside = {node for group in groups.values() for node in group.nodes[1:]}
    for node in graph.nodes:
        if node in groups:
            new[node.outputs[0]] = fuse(groups[node].nodes[::-1], renamed)
        elif node not in inside:
            new.update(zip(node.outputs, node.rebuilt(map(renamed, node.inputs)), strict=True))
    return graph.with_outputs([renamed(value) for value in graph.outputs])


def _find_groups(graph: Graph, limit: int) -> dict[Node, _Group]:
    epilogues = _epilogues(graph)
    reads: dict[Value, set[_Place | None]] = defaultdict(set)  # None: it must be in memory
    for value in graph.outputs:
        reads[value].add(None)
    groups: dict[Node, _Group] = {}
    for node in reversed(graph.nodes):
        fusion, places = _fusion(node), reads[node.outputs[0]]
        place = next(iter(places)) if len(places) == 1 else None
        if place is not None and not _may_join(node, place, node in epilogues, limit):
            place = None
        if place is None and fusion is not Fusion.OPAQUE and not isinstance(node.op, Reshape):
            place = _Place(groups.setdefault(node, _Group()))
        if place is not None:
            place.group.nodes.append(node)
            place.group.has_anchor |= fusion in _ANCHORS
        for value in node.inputs:
            reads[value].add(None if place is None else _place_of_input(node, value, place))
    return groups


def _may_join(node: Node, place: _Place, is_epilogue: bool, limit: int) -> bool:
    fusion = _fusion(node)
    if fusion is Fusion.OPAQUE or len(place.group.nodes) >= limit:
        return False
    if fusion in _ANCHORS:
        return place.behind is None and not place.group.has_anchor
    # An epilogue is free where it is, and would strand its anchor if it moved behind a reader.
    return place.behind is None or not is_epilogue


def _place_of_input(node: Node, value: Value, place: _Place) -> _Place | None:
    fusion = _fusion(node)
    if fusion is Fusion.ELEMENTWISE:
        return place if value.shape == node.outputs[0].shape else None
    if fusion is Fusion.WINDOW or isinstance(node.op, Gather):
        return None
    return _Place(place.group, node)


def _epilogues(graph: Graph) -> set[Node]:
    """Elementwise nodes that can run on the result of an anchor."""
    found: set[Node] = set()
    for node in graph.nodes:
        if _fusion(node) is Fusion.ELEMENTWISE:
            sources = [value.node for value in node.inputs if value.shape == node.outputs[0].shape]
            anchors = [each for each in sources if each and _fusion(each) in _ANCHORS]
            if found.intersection(sources) or anchors:
                found.add(node)
    return found


def _fusion(node: Node) -> Fusion:
    return node.op.fusion if isinstance(node.op, Primitive) else Fusion.OPAQUE
