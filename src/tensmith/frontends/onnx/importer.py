"""Builds the graph of an ONNX model."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path

import onnx

from tensmith.core import dtypes, symbolic
from tensmith.core.errors import ModelError, NotConstantError, listing
from tensmith.frontends.onnx.catalog import Catalog
from tensmith.frontends.onnx.files import as_text, read_model
from tensmith.frontends.onnx.inputs import Shapes, Values, declare_inputs, describe, input_names
from tensmith.frontends.onnx.node import Item
from tensmith.frontends.onnx.scope import Context, Scope
from tensmith.graph import Graph, Value
from tensmith.graph.nodes import recording_bindings
from tensmith.runtime.model import TensorInfo
from tensmith.runtime.plan import Group
from tensmith.runtime.specialised import MAX_FIXED_ELEMENTS

Source = str | os.PathLike[str] | onnx.ModelProto


def from_onnx(model: Source, shapes: Shapes | None = None, values: Values | None = None) -> Graph:
    """The graph of an ONNX file or ``onnx.ModelProto``. Sizes left open become symbols.

    `values` turns inputs into constants. A sequence becomes one input or output for each element.
    """
    try:
        return OnnxModel(model).convert(shapes, values).graph
    except NotConstantError as need:
        wanted = (("values", need.values), ("shapes", need.shapes))
        hints = [f"; give {flag}= for {listing(sorted(names))}" for flag, names in wanted if names]
        raise NotConstantError(f"{need}{''.join(hints)}", need.values, need.shapes) from None


@dataclass(frozen=True)
class Converted:
    """There are groups only if some input or output is not a plain tensor."""

    graph: Graph
    groups: tuple[tuple[Group, ...], tuple[Group, ...]]  # of the inputs, and of the outputs


class OnnxModel:
    def __init__(self, model: Source) -> None:
        if not isinstance(model, str | os.PathLike | onnx.ModelProto):
            given = type(model).__name__
            raise ModelError(f"expected an ONNX file's path or an onnx.ModelProto, not {given}")
        self._path = None if isinstance(model, onnx.ModelProto) else Path(model)
        self.proto = model if isinstance(model, onnx.ModelProto) else read_model(model)
        if not self.proto.graph.output:
            raise ModelError(f"{self._path or 'the model'} has no outputs")
        self.catalog = Catalog(self.proto, str(self._path or "the model"))

    @property
    def inputs(self) -> list[TensorInfo]:
        names = set(input_names(self.proto.graph))
        return [describe(info) for info in self.proto.graph.input if as_text(info.name) in names]

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(map(describe, self.proto.graph.output))

    def detach(self) -> None:
        """Keep a copy of the model, which its owner may change before it is converted."""
        if self._path is None:
            self.proto = copy.deepcopy(self.proto)
            self.catalog = Catalog(self.proto, "the model")
        else:
            self._path = self._path.absolute()

    def convert(self, shapes: Shapes | None = None, values: Values | None = None) -> Converted:
        """Raises `NotConstantError`, with what would help, if an axis or a rank is not known."""
        self.catalog.refuse_unsupported()
        graph, values = self.proto.graph, {} if values is None else values
        items = declare_inputs(graph, {} if shapes is None else shapes, values)
        fed = {name: item for name, item in items.items() if name not in values}
        tensors = {item: name for name, item in fed.items() if isinstance(item, Value)}
        small = {
            value: name
            for value, name in tensors.items()
            if symbolic.lowest(value.type.size) <= MAX_FIXED_ELEMENTS and value.dtype != "string"
        }
        scope = Scope(Context(self.catalog, self._path, small), self.catalog.opsets)
        try:
            with recording_bindings() as bindings:
                results = scope.run(graph, items)
        except NotConstantError as need:
            if not need.values:
                need.shapes = frozenset(
                    n for v, n in tensors.items() if symbolic.symbols_in(v.shape)
                )
            if not need.values and not need.shapes:  # a size may have been read from one of these
                need.values = frozenset(n for v, n in small.items() if not dtypes.is_float(v.dtype))
            raise
        inputs, _, input_groups = _flattened(list(fed.items()))
        names = [as_text(info.name) for info in graph.output]
        outputs, output_names, output_groups = _flattened(list(zip(names, results, strict=True)))
        unused = [item for item in scope.items.values() if isinstance(item, Value)]
        return Converted(
            Graph(inputs, outputs, output_names, [*unused, *bindings]),
            (input_groups, output_groups),
        )


def _flattened(items: list[tuple[str, Item]]) -> tuple[list[Value], list[str], tuple[Group, ...]]:
    named, groups = [], []
    for name, item in items:
        if isinstance(item, Value):
            named.append((name, item))
            groups.append(Group(name, "tensor", 1))
        elif isinstance(item, list):
            named += [(f"{name}[{position}]", value) for position, value in enumerate(item)]
            groups.append(Group(name, "sequence", len(item)))
        else:
            groups.append(Group(name, "none", 0))
    plain = all(group.kind == "tensor" for group in groups)
    return (
        [value for _, value in named],
        [name for name, _ in named],
        () if plain else tuple(groups),
    )
