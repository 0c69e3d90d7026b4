"""One ONNX node as its converter sees it, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from tensmith.core.dtypes import Array
from tensmith.core.errors import ModelError, UnsupportedError
from tensmith.frontends.onnx.files import as_text, tensor_array
from tensmith.graph import Value
from tensmith.graph.graph import constant_value

_REQUIRED: Any = object()
_MAX_LIST_OPERAND = 1 << 16


@dataclass(frozen=True)
class OnnxNode:
    """``node[i]`` is an input that must be there."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Value | None]
    source: Path | None

    def __getitem__(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise ModelError(f"input {position} is missing")
        return value

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def all_inputs(self) -> list[Value]:
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def wants_output(self, position: int) -> bool:
        return any(self.proto.output[position : position + 1])

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                if isinstance(value, onnx.TensorProto):
                    return tensor_array(value, self.source)
                return as_text(value) if isinstance(value, bytes) else value
        if default is _REQUIRED:
            raise ModelError(f"the attribute {name!r} is missing")
        return default

    def choice(self, name: str, *options: str) -> str:
        """A text attribute, whose default is the first option."""
        value = self.attribute(name, "") or options[0]
        if value not in options:
            raise UnsupportedError(
                f"{name} {value!r} is not supported; it can be {', '.join(options)}"
            )
        return str(value)

    def known(self, position: int, role: str) -> Array:
        """An input that decides a shape, so its elements are needed now."""
        value = self[position]
        size = value.type.size
        array = (
            constant_value(value) if isinstance(size, int) and size <= _MAX_LIST_OPERAND else None
        )
        if array is None:
            raise UnsupportedError(
                f"its {role} {value.name!r} must be a constant, not fed at run time"
            )
        return array

    def integers(self, name: str, position: int, since: int, default: Any = _REQUIRED) -> Any:
        """A list that was an attribute until opset `since`, and is an input from then on."""
        if self.opset < since:
            return self.attribute(name, default)
        if self.optional(position) is None and default is not _REQUIRED:
            return default
        array = self.known(position, name)
        if array.dtype.kind not in "iu":
            raise ModelError(f"its {name} must be integers, not {array.dtype}")
        return array.reshape(-1).tolist()


Converter = Callable[[OnnxNode], Value | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register
