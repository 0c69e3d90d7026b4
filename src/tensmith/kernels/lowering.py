"""Lowers one fused group to a scheduled function."""

from collections.abc import Mapping

from tensmith import te
from tensmith.core import dtypes, symbolic
from tensmith.core.errors import ScheduleError
from tensmith.core.symbolic import Shape
from tensmith.core.target import Target
from tensmith.graph import Graph, Value
from tensmith.kernels.cpu import generic, rows
from tensmith.kernels.template import Template
from tensmith.ops.base import Primitive, Procedure
from tensmith.ops.movement import reshaped
from tensmith.te import loops
from tensmith.te.expr import Reduce
from tensmith.te.lower import Window, lower_kernel
from tensmith.te.tensor import ComputeOp


def lower_group(body: Graph, name: str, target: Target, window: Window | None) -> loops.Function:
    """The function takes the group's inputs, then its result, or the buffer around `window`."""
    inputs = [
        te.placeholder(value.shape, dtypes.storage(value.dtype), f"input{i}")
        for i, value in enumerate(body.inputs)
    ]
    tensors = dict(zip(body.inputs, inputs, strict=True))
    if isinstance(op := (first := body.nodes[0]).op, Procedure):
        outputs = op.lower([tensors[v] for v in first.inputs], [v.type for v in first.outputs])
        s = te.create_schedule(outputs)
        return lower_kernel(s, [*inputs, *outputs], name, {outputs[0]: window} if window else {})

    def tensor_of(value: Value) -> te.Tensor:
        if value.data is None:
            return tensors[value]
        scalar = te.const(value.data.view(stored := dtypes.storage(value.dtype)).item(), stored)
        return te.compute((), lambda: scalar, "scalar")

    for node in body.nodes:
        assert isinstance(node.op, Primitive), node
        tensors[node.outputs[0]] = node.op.lower(*map(tensor_of, node.inputs))
    result = tensors[body.outputs[0]]
    try:
        return _lowered(*_scheduled(body, tensors, target, window), inputs, name, window)
    except ScheduleError:
        if not symbolic.symbols_in(tuple(tensor.shape for tensor in tensors.values())):
            raise
        return _lowered(*plain_schedule(result), inputs, name, window)


def plain_schedule(result: te.Tensor) -> tuple[te.Schedule, te.Tensor]:
    """Slow but always legal: for symbolic sizes that defeat the index algebra."""
    return _inlined(result, result.shape)


def _scheduled(
    body: Graph, tensors: Mapping[Value, te.Tensor], target: Target, window: Window | None
) -> tuple[te.Schedule, te.Tensor]:
    result = tensors[body.outputs[0]]
    template = next((node.op for node in body.nodes if isinstance(node.op, Template)), None)
    if template:
        s, out = _inlined(result, template.iteration_shape(result.shape))
        template.schedule(s, out, target)
    elif rows.has_statistics(body):
        s, out = _inlined(result, result.shape)
        rows.schedule(s, out, body, tensors, target)
    else:
        s, out = _inlined(result, generic.iteration_shape(*_inlined(result, result.shape), window))
        generic.schedule(s, out, target)
    return s, out


def _lowered(
    s: te.Schedule, out: te.Tensor, inputs: list[te.Tensor], name: str, window: Window | None
) -> loops.Function:
    return lower_kernel(s, [*inputs, out], name, {out: window} if window else {})


def _inlined(result: te.Tensor, shape: Shape) -> tuple[te.Schedule, te.Tensor]:
    """A schedule for `result` seen as `shape`, with all but its reductions inlined."""
    out = reshaped(result, shape, "output")
    s = te.create_schedule(out)
    for stage in s.stages:
        op = stage.op
        if isinstance(op, ComputeOp) and not stage.is_output and not isinstance(op.body, Reduce):
            stage.compute_inline()
    return s, out
