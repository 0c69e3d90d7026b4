"""Walks an ONNX model and builds its graph."""

import heapq
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from tensmith.core.errors import ModelError, UnsupportedError, listing
from tensmith.frontends.onnx import layer_ops, math_ops, shape_ops  # noqa: F401 (they register)
from tensmith.frontends.onnx.files import as_text, read_model, tensor_array
from tensmith.frontends.onnx.inputs import Shapes, declare_inputs
from tensmith.frontends.onnx.node import CONVERTERS, OnnxNode
from tensmith.graph import Graph, Value, constant, origin

Source = str | os.PathLike[str] | onnx.ModelProto
_DEFAULT_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET, _NEWEST_OPSET = 1, 29


def from_onnx(model: Source, shapes: Shapes | None = None) -> Graph:
    """The graph of an ONNX file or ``onnx.ModelProto``. Sizes left open become symbols."""
    return import_onnx(model, shapes, examples=None)


def import_onnx(model: Source, shapes: Shapes | None, examples: Shapes | None) -> Graph:
    """Unless `examples` is None, every size must end up fixed; examples only fill in open ones."""
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise ModelError(
            f"expected an ONNX file's path or an onnx.ModelProto, not {type(model).__name__}"
        )
    path = None if isinstance(model, onnx.ModelProto) else Path(model)
    proto = model if isinstance(model, onnx.ModelProto) else read_model(model)
    if not proto.graph.output:
        raise ModelError(f"{path or 'the model'} has no outputs")
    opset = _opset(proto, path)
    _refuse_unsupported(proto.graph)
    importer = _Importer(proto.graph, opset, path)
    inputs = declare_inputs(proto.graph, {} if shapes is None else shapes, examples)
    return importer.run(inputs)


def _opset(model: onnx.ModelProto, path: Path | None) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
    if not model.opset_import:
        raise ModelError(f"{path or 'the model'} names no opset; it may be cut short")
    version = int(max(versions, default=_NEWEST_OPSET))
    if not _OLDEST_OPSET <= version <= _NEWEST_OPSET:
        raise UnsupportedError(
            f"{path or 'the model'} uses opset {version}, "
            f"and Tensmith reads {_OLDEST_OPSET} to {_NEWEST_OPSET}"
        )
    return version


def _label(node: onnx.NodeProto) -> str:
    return as_text(node.name or next(filter(None, node.output), node.op_type))


def _refuse_unsupported(graph: onnx.GraphProto) -> None:
    users: dict[str, list[str]] = defaultdict(list)
    pending = [graph]
    while pending:
        for node in pending.pop().node:
            domain = "" if node.domain in _DEFAULT_DOMAINS else f"{as_text(node.domain)}."
            if domain or node.op_type not in CONVERTERS:
                users[domain + as_text(node.op_type)].append(_label(node))
            pending += [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]
    if users:
        lines = [
            f"  {op} (node {listing(labels, limit=3)})" for op, labels in sorted(users.items())
        ]
        raise UnsupportedError(
            "\n".join(["the model uses operators that are not supported:", *lines])
        )


class _Importer:
    def __init__(self, graph: onnx.GraphProto, opset: int, path: Path | None) -> None:
        if graph.sparse_initializer:
            names = listing(as_text(each.values.name) for each in graph.sparse_initializer)
            raise UnsupportedError(f"sparse initializers are not supported: {names}")
        self.graph, self.opset, self.path = graph, opset, path
        self.stored = {as_text(tensor.name): tensor for tensor in graph.initializer}
        self.values: dict[str, Value] = {}

    def run(self, inputs: list[Value]) -> Graph:
        self.values.update({value.name or "": value for value in inputs})
        for node in _in_dependency_order(self.graph.node):
            try:
                self._convert(node)
            except ModelError as error:
                raise type(error)(f"node {_label(node)!r} ({node.op_type}): {error}") from None
            except (TypeError, ValueError, IndexError, OverflowError, AttributeError) as error:
                # Attributes of the wrong kind or length surface as Python's own complaints.
                raise ModelError(
                    f"node {_label(node)!r} ({node.op_type}) is malformed: {error}"
                ) from error
        names = [as_text(info.name) for info in self.graph.output]
        return Graph(inputs, [self._value(name) for name in names], names, self.values.values())

    def _convert(self, node: onnx.NodeProto) -> None:
        inputs = [self._value(as_text(name)) if name else None for name in node.input]
        with origin(_label(node)):
            converted = CONVERTERS[node.op_type](OnnxNode(node, self.opset, inputs, self.path))
        results = [converted] if isinstance(converted, Value) else converted
        if extra := [as_text(name) for name in node.output[len(results) :] if name]:
            raise UnsupportedError(f"its further output {listing(extra)} is not supported")
        for name, value in zip(map(as_text, node.output), results, strict=False):
            if name in self.values or name in self.stored:
                raise ModelError(f"the tensor {name!r} is defined twice")
            if name:
                self.values[name] = value
                value.name = value.name or name

    def _value(self, name: str) -> Value:
        if name not in self.values:
            if name not in self.stored:
                raise ModelError(f"nothing in the model defines the tensor {name!r}")
            array = tensor_array(self.stored[name], self.path)
            try:
                self.values[name] = constant(np.asarray(array))
            except ModelError as error:
                raise type(error)(f"tensor {name!r}: {error}") from None
            self.values[name].name = name
        return self.values[name]


def _in_dependency_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The file's own order where it works; some tools write nodes before their inputs."""
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    readers: dict[int, list[int]] = defaultdict(list)
    waiting = []
    for i, node in enumerate(nodes):
        sources = {producers[name] for name in node.input if name in producers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(i)
    ready, order = [i for i, count in enumerate(waiting) if count == 0], []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if waiting[reader] == 0:
                heapq.heappush(ready, reader)
    if stuck := [_label(nodes[i]) for i, count in enumerate(waiting) if count]:
        raise ModelError(f"the graph has a cycle, which these nodes depend on: {listing(stuck, 5)}")
    return [nodes[i] for i in order]
