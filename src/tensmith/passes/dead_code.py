"""Removes nodes that no output depends on. Unused inputs stay, since callers feed them.

a = exp(x); b = neg(x); return b    ->    b = neg(x); return b
"""

from tensmith.graph import Graph
from tensmith.passes.base import Pass


class DeadCodeElimination(Pass[Graph]):
    def run(self, graph: Graph) -> Graph:
        return graph.with_outputs(graph.outputs)
