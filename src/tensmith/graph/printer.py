"""Prints a graph, one node to a line.

graph(%data: float32[1, 3, 8, 8]):
    %0: float32[1, 4, 6, 6] = conv(%data, const[4, 3, 3, 3], ...)  # stem
    return %0 as "y"
"""

import dataclasses
import json
import re
from collections.abc import Iterator

from tensmith.graph.graph import Graph
from tensmith.graph.nodes import Op, Value


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, ""))


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_/][\w./]*", name) else json.dumps(name)


def _lines(graph: Graph, indent: str) -> Iterator[str]:
    names = {value: f"%{_quoted(value.name or f'in{i}')}" for i, value in enumerate(graph.inputs)}

    def spell(value: Value) -> str:
        if value.data is None:
            return names.get(value, "%undefined")
        return str(value.data) if value.rank == 0 else f"const{list(value.shape)}"

    yield f"{indent}graph({', '.join(f'{names[value]}: {value.type}' for value in graph.inputs)}):"
    for node in graph.nodes:
        for value in node.outputs:
            names[value] = f"%{len(names) - len(graph.inputs)}"
        attributes = _attributes(node.op)
        plain = [f"{key}={value}" for key, value in attributes if not isinstance(value, Graph)]
        results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
        comment = (
            f"  # {', '.join(map(_quoted, node.origin))}" if node.origin and not indent else ""
        )
        arguments = ", ".join([*map(spell, node.inputs), *plain])
        yield f"{indent}    {results} = {node.op.name}({arguments}){comment}"
        for _, region in attributes:
            if isinstance(region, Graph):
                yield from _lines(region, indent + "        ")
    labels = ["" if indent else f" as {json.dumps(name)}" for name in graph.output_names]
    returned = [spell(value) + label for value, label in zip(graph.outputs, labels, strict=True)]
    yield f"{indent}    return {', '.join(returned)}"


def _attributes(op: Op) -> list[tuple[str, object]]:
    """An operator's fields, less those at their defaults."""
    fields = dataclasses.fields(op)  # type: ignore[arg-type]
    values = [(field, getattr(op, field.name)) for field in fields if field.repr]
    found = [(field.name, value) for field, value in values if value != field.default]
    regions = [("region", region) for region in getattr(op, "regions", ())]
    return [each for each in found if each[0] != "regions"] + regions
