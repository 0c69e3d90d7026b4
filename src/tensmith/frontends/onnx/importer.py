"""Walks an ONNX model and builds its graph."""

import heapq
import operator
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from tensmith.core.errors import InputError, ModelError, UnsupportedError, listing, suggestion
from tensmith.core.symbolic import Dim, Symbol
from tensmith.frontends.onnx import layer_ops, math_ops, shape_ops  # noqa: F401 (they register)
from tensmith.frontends.onnx.files import as_text, dtype_name, read_model, tensor_array
from tensmith.frontends.onnx.node import CONVERTERS, OnnxNode
from tensmith.graph import Graph, Value, constant, origin, variable

Source = str | os.PathLike[str] | onnx.ModelProto
Shapes = Mapping[str, Sequence[int]]
_DEFAULT_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET, _NEWEST_OPSET = 6, 29


def from_onnx(model: Source, shapes: Shapes | None = None) -> Graph:
    """The graph of an ONNX file or ``onnx.ModelProto``. Sizes that `shapes` leaves open are symbols."""
    return import_onnx(model, shapes, fixed_shapes=False)


def import_onnx(model: Source, shapes: Shapes | None, fixed_shapes: bool) -> Graph:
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
    inputs = _declare_inputs(proto.graph, set(importer.stored), shapes or {}, fixed_shapes)
    return importer.run(inputs)


def _opset(model: onnx.ModelProto, path: Path | None) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
    if not model.opset_import:
        raise ModelError(f"{path or 'the model'} names no opset; it may be cut short")
    version = int(max(versions, default=_NEWEST_OPSET))
    if not _OLDEST_OPSET <= version <= _NEWEST_OPSET:
        raise UnsupportedError(
            f"{path or 'the model'} uses opset {version}, and Tensmith reads {_OLDEST_OPSET} to {_NEWEST_OPSET}"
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


def _declare_inputs(
    graph: onnx.GraphProto, stored: set[str], shapes: Shapes, fixed: bool
) -> list[Value]:
    """Older files list their weights among the inputs; those stay weights."""
    infos = [(as_text(info.name), info) for info in graph.input if as_text(info.name) not in stored]
    declared = {name: info.type.tensor_type for name, info in infos}
    if len(declared) < len(infos):
        raise ModelError("the model has two inputs with the same name")
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dictionary from input name to shape, not {shapes!r}")
    given = {name: _given_shape(name, shape, declared) for name, shape in shapes.items()}
    named: dict[str, Dim] = {}
    for name, shape in given.items():
        for dim, size in zip(declared[name].shape.dim, shape, strict=False):
            named.setdefault(as_text(dim.dim_param), size)
    named.pop("", None)

    def size_of(dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        name = as_text(dim.dim_param)
        return named.setdefault(name, Symbol(name)) if name else Symbol("?")

    inputs = []
    for name, info in infos:
        if not info.type.HasField("tensor_type"):
            raise UnsupportedError(f"input {name!r} is not a tensor; only tensors are supported")
        tensor = declared[name]
        sizes = given[name] if name in given else [size_of(dim) for dim in tensor.shape.dim]
        unranked = name not in given and not tensor.HasField("shape")
        if unranked or (fixed and not all(isinstance(size, int) for size in sizes)):
            example = [size if isinstance(size, int) else 1 for size in sizes] or [1, 3, 224, 224]
            raise InputError(
                f"input {name!r} has {'no shape' if unranked else f'the open shape {sizes}'}; fix it, as "
                f'in shapes={{{name!r}: {tuple(example)}}} or --input-shapes "{name}:{example}"'
            )
        try:
            inputs.append(variable(name, sizes, dtype_name(tensor.elem_type)))
        except ModelError as error:
            raise type(error)(f"input {name!r}: {error}") from None
    return inputs


def _given_shape(
    name: str, shape: Sequence[int], declared: Mapping[str, onnx.TypeProto.Tensor]
) -> list[Dim]:
    if name not in declared:
        hint = suggestion(name, declared)
        raise InputError(
            f"a shape is given for {name!r}{hint}, but the inputs are {listing(declared)}"
        )
    try:
        sizes = [operator.index(size) for size in shape]
    except TypeError:
        sizes = [-1]
    if min(sizes, default=0) < 0:
        raise InputError(f"the shape of {name!r} must be a list of fixed sizes, not {shape!r}")
    rank = len(declared[name].shape.dim)
    if declared[name].HasField("shape") and rank != len(sizes):
        raise InputError(f"input {name!r} has {rank} axes, but the shape given is {tuple(sizes)}")
    return list(sizes)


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
