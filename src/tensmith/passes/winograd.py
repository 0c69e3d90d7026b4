"""Runs convolutions by Winograd's algorithm, wherever the cost model finds that faster.

    conv(x, const[64, 64, 3, 3])    ->    winograd_conv(x, const[1, 4, 36, 64, 16], sides=(4, 4))

It multiplies several times less. In return, errors grow to about 1e-5 of the largest result, and
a NaN or infinity spreads over every box of results whose patch holds it.
"""

from tensmith.graph import Graph
from tensmith.kernels.cpu.selection import select_winograd
from tensmith.passes.alter_op_layout import use_templates
from tensmith.passes.base import TargetedPass


class Winograd(TargetedPass):
    """It takes the convolutions that `ConvertLayout` has made channels last."""

    def run(self, graph: Graph) -> Graph:
        return use_templates(graph, self.target, select_winograd)
