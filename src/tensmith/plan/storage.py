"""Decides which block of memory holds each value.

A reshape shares its input's block, and an operand of a concat is written straight into its place
in the result. Where that cannot be arranged, a copy is inserted.
"""

from dataclasses import dataclass

from tensmith.core.symbolic import Dim
from tensmith.graph import Graph, Node, Value, origin
from tensmith.ops.elementwise import Cast
from tensmith.ops.fused import fuse
from tensmith.ops.movement import Concat, Reshape
from tensmith.te.lower import Window


@dataclass(frozen=True)
class Home:
    """`owner` is the value whose block this is. A concat's operand has a `window` in it."""

    owner: Value
    window: Window | None = None


def is_address(node: Node) -> bool:
    """Whether a node needs no kernel."""
    return isinstance(node.op, Reshape | Concat)


def insert_copies(graph: Graph) -> Graph:
    uses = graph.use_counts()
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        inputs = [new.get(value, value) for value in node.inputs]
        if isinstance(node.op, Concat):
            for position, old in enumerate(node.inputs):
                if old.node is None or is_address(old.node) or uses[old] > 1:
                    inputs[position] = _copy(inputs[position], node.origin)
        new.update(zip(node.outputs, node.rebuilt(inputs), strict=True))
    # The caller gives each output a block of its own, which some kernel must fill.
    outputs, taken = [], set()
    for old, name in zip(graph.outputs, graph.output_names, strict=True):
        value = root = new.get(old, old)
        while isinstance(root.op, Reshape):
            root = root.operands[0]
        outputs.append(_copy(value, (name,)) if root.node is None or root in taken else value)
        taken.add(root)
    return graph.with_outputs(outputs)


def _copy(value: Value, names: tuple[str, ...]) -> Value:
    with origin(*names):
        copy = fuse([Node(Cast(value.dtype), [value], [value.type])])
    copy.inherit_name(value)
    return copy


def find_homes(graph: Graph) -> dict[Value, Home]:
    """For a graph that has been through `insert_copies`."""
    homes = {value: Home(value) for value in graph.inputs}
    for node in graph.nodes:
        for value in (*node.inputs, *node.outputs):
            homes.setdefault(value, Home(value))
        result = node.outputs[0]
        if isinstance(node.op, Reshape):
            homes[result] = homes[node.inputs[0]]
        elif isinstance(node.op, Concat):
            corner: list[Dim] = [0] * result.rank
            for operand in node.inputs:
                homes[operand] = Home(result, Window(result.shape, tuple(corner), operand.shape))
                corner[node.op.axis] += operand.shape[node.op.axis]
    return homes
