"""Runs 3x3, stride-1 convolutions by Winograd's algorithm. It is in no level; require it by name.

    conv(x, const[64, 64, 3, 3])    ->    winograd_conv(x, const[1, 4, 36, 64, 16], side=4)

It multiplies up to four times less. In return, errors grow to about 1e-5 of the largest result,
and a NaN or infinity spreads over its whole tile of results.
"""

from tensmith.core.target import Target, TargetLike
from tensmith.graph import Graph
from tensmith.kernels.cpu.selection import select_winograd
from tensmith.passes.alter_op_layout import use_templates
from tensmith.passes.base import Pass


class Winograd(Pass[Graph]):
    """It takes the convolutions that `ConvertLayout` has made channels last."""

    def __init__(self, target: TargetLike = "llvm") -> None:
        self.target = Target.parse(target)

    def run(self, graph: Graph) -> Graph:
        return use_templates(graph, self.target, select_winograd)
