"""Picks the kernel for each convolution and matrix product, and packs its weights for it.

    conv(x, const[64, 3, 7, 7])    ->    tiled_conv(x, const[1, 4, 7, 7, 3, 16], tile=6x16)

Packing is made of ordinary nodes. Those on constant weights are evaluated here, at every level;
weights that are fed at run time are packed at run time.
"""

from collections.abc import Callable
from typing import Any

from tensmith.core.target import Target, TargetLike
from tensmith.graph import Graph, Node, Op, TensorType, Value, constant
from tensmith.graph.graph import constant_value
from tensmith.kernels.cpu.selection import has_templates, select_template
from tensmith.kernels.template import Template
from tensmith.ops.products import Conv, MatMul
from tensmith.passes.base import Pass

Chooser = Callable[[Op, TensorType, TensorType, Target], Template[Any] | None]


class AlterOpLayout(Pass[Graph]):
    def __init__(self, target: TargetLike = "llvm") -> None:
        self.target = Target.parse(target)

    def run(self, graph: Graph) -> Graph:
        return use_templates(graph, self.target)


def use_templates(
    graph: Graph, target: Target, choose: Chooser = select_template, prepack: bool = True
) -> Graph:
    variable = set(graph.inputs)
    packed: dict[tuple[Value, Op], Value] = {}

    def alter(node: Node, inputs: list[Value]) -> Value | None:
        if not variable.isdisjoint(node.inputs):
            variable.update(node.outputs)
        if not isinstance(node.op, Conv | MatMul):
            return None
        data, weight = inputs
        if not has_templates(node.op, data.type, weight.type):
            return None
        template = choose(node.op, data.type, weight.type, target)
        if template is None:
            return None
        if (weight, template) not in packed:
            value = template.pack(weight)
            if prepack and node.inputs[1] not in variable:
                value = constant(constant_value(value))  # type: ignore[arg-type]
                value.name = weight.name
            packed[weight, template] = value
        return template(data, packed[weight, template])

    return graph.rewrite(alter)
