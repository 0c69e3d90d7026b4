"""The graph IR: typed values, the nodes that make them, and tools to print, check and rebuild."""

from tensmith.graph.graph import Graph
from tensmith.graph.nodes import Node, Op, TensorType, Value, constant, origin, variable
from tensmith.graph.verifier import verify

__all__ = ["Graph", "Node", "Op", "TensorType", "Value", "constant", "origin", "variable", "verify"]
