"""The inputs of an ONNX model, and the shapes that the user gives them."""

import operator
from collections.abc import Mapping, Sequence

import onnx

from tensmith.core.errors import InputError, ModelError, UnsupportedError, listing, suggestion
from tensmith.core.symbolic import Dim, Symbol
from tensmith.frontends.onnx.files import as_text, dtype_name
from tensmith.graph import Value, variable

Shapes = Mapping[str, Sequence[int]]
# Each size is a number or a name, which is empty for an unnamed one. None is an unknown rank.
_Declared = list[int | str] | None


def input_names(graph: onnx.GraphProto) -> list[str]:
    """Older files list their weights among the inputs; those stay weights."""
    stored = {tensor.name for tensor in graph.initializer}
    return [as_text(info.name) for info in graph.input if info.name not in stored]


def declare_inputs(graph: onnx.GraphProto, shapes: Shapes, examples: Shapes | None) -> list[Value]:
    names, types = input_names(graph), {as_text(info.name): info.type for info in graph.input}
    if len(set(names)) < len(names):
        raise ModelError("the model has two inputs with the same name")
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dictionary from input name to shape, not {shapes!r}")
    declared = {name: _declared_shape(name, types[name]) for name in names}
    given = {
        name: _filled(declared[name], x) for name, x in (examples or {}).items() if name in declared
    }
    given.update({name: _checked(name, shape, declared) for name, shape in shapes.items()})
    named: dict[int | str, Dim] = {}  # a size that one input fixes holds for the others too
    for name, shape in given.items():
        pairs = zip(declared[name] or (), shape, strict=False)
        named.update({label: size for label, size in pairs if label and isinstance(label, str)})

    def size_of(size: int | str) -> Dim:
        if isinstance(size, int):
            return size
        return named.setdefault(size, Symbol(size)) if size else Symbol("?")

    inputs = []
    for name in names:
        known = given.get(name, declared[name])
        sizes = [size_of(size) for size in known or ()]
        if known is None or (examples is not None and not all(isinstance(n, int) for n in sizes)):
            example = [size if isinstance(size, int) else 1 for size in sizes] or [1, 3, 224, 224]
            found = "no shape" if known is None else f"the open shape {sizes}"
            raise InputError(
                f"input {name!r} has {found}; fix it, as in shapes={{{name!r}: {tuple(example)}}} "
                f'or --input-shapes "{name}:{example}"'
            )
        try:
            inputs.append(variable(name, sizes, dtype_name(types[name].tensor_type.elem_type)))
        except ModelError as error:
            raise type(error)(f"input {name!r}: {error}") from None
    return inputs


def _declared_shape(name: str, kind: onnx.TypeProto) -> _Declared:
    if not kind.HasField("tensor_type"):
        raise UnsupportedError(f"input {name!r} is not a tensor; only tensors are supported")
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else as_text(dim.dim_param)
        for dim in kind.tensor_type.shape.dim
    ]


def _filled(declared: _Declared, example: Sequence[int]) -> list[int]:
    """An example that does not fit is found out when it is fed, with the expected shape named."""
    if declared is None:
        return list(example)
    sizes = example if len(example) == len(declared) else [1] * len(declared)
    return [
        own if isinstance(own, int) else size for own, size in zip(declared, sizes, strict=True)
    ]


def _checked(name: str, shape: Sequence[int], declared: Mapping[str, _Declared]) -> list[int]:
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
    if (own := declared[name]) is not None and len(own) != len(sizes):
        raise InputError(
            f"input {name!r} has {len(own)} axes, {own}, but the shape given is {tuple(sizes)}"
        )
    return sizes
