"""Runs passes on a model, checks the answer by NumPy, and lists what is left."""

from onnx_models import assert_all_close, onnxruntime_outputs

import tensmith
from tensmith.graph import verify
from tensmith.ops.fused import Fused


def after(net, outputs, *steps):
    """The operators that are left, with a fused group as ``a+b``."""
    model = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    graph = tensmith.from_onnx(model)
    for step in steps:
        before = str(graph)
        changed = step(graph)
        assert str(graph) == before
        verify(graph := changed)
    assert_all_close(graph.evaluate(*net.feed.values()), onnxruntime_outputs(model, net.feed))
    groups = [node.op.body.nodes if isinstance(node.op, Fused) else [node] for node in graph.nodes]
    return " ".join("+".join(node.op.name for node in group) for group in groups)
