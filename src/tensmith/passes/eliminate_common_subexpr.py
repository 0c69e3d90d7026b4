"""Computes once what the graph computes twice.

a = exp(x); b = exp(x); add(a, b)    ->    a = exp(x); add(a, a)
"""

from collections.abc import Hashable

from tensmith.graph import Graph, Node, Value
from tensmith.passes.base import Pass

# Larger constants are equal only if they are the same tensor: comparing weights is not worth it.
_MAX_COMPARED_BYTES = 1024


class EliminateCommonSubexpr(Pass[Graph]):
    def run(self, graph: Graph) -> Graph:
        seen: dict[Hashable, tuple[Value, ...]] = {}

        def reuse(node: Node, inputs: list[Value]) -> tuple[Value, ...]:
            key = node.op, tuple(map(_identity, inputs))
            if key not in seen:
                seen[key] = node.op.apply(inputs)
            return seen[key]

        return graph.rewrite(reuse)


def _identity(value: Value) -> Hashable:
    if value.data is None or value.data.nbytes > _MAX_COMPARED_BYTES:
        return value
    return value.type, value.data.tobytes()
