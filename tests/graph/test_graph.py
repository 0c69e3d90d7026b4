import textwrap

import numpy as np
import pytest
from onnx_models import Net

import tensmith
from tensmith.core.errors import ModelError
from tensmith.core.symbolic import Symbol
from tensmith.graph import Graph, Node, TensorType, constant, origin, variable, verify
from tensmith.ops import arithmetic, layers, shapes
from tensmith.ops.elementwise import Elementwise
from tensmith.ops.reduction import Sliding


def test_printing():
    net = Net()
    x = net.input(2, 300, name="my input\n")
    y = net.Relu(net.Add(x, net.noise(1, 300), name="/fc/Add"), name='say "hi"')
    graph = tensmith.from_onnx(net.model(y))
    assert str(graph) == textwrap.dedent("""\
        graph(%"my input\\n": float32[2, 300]):
            %0: float32[2, 300] = add(%"my input\\n", const[1, 300])  # /fc/Add
            %1: float32[2, 300] = max(%0, 0.0)  # "say \\"hi\\""
            return %1 as "t1.0\"""")
    assert str(tensmith.passes.FuseOps()(graph)).splitlines()[2:5] == [
        "        graph(%in0: float32[2, 300], %in1: float32[1, 300]):",
        "            %0: float32[2, 300] = add(%in0, %in1)",
        "            %1: float32[2, 300] = max(%0, 0.0)",
    ]


def test_sizes_may_be_symbolic():
    n, h = Symbol("n"), Symbol("h")
    x = variable("x", (n, 3, 2 * h, 8))
    y = layers.conv(
        x, constant(np.ones((5, 3, 3, 3), "f")), None, Sliding((2, 1), ((1, 1), (0, 0)), (1, 1))
    )
    assert y.shape == (n, 5, h, 6)
    assert shapes.reshape(shapes.concat([y, y], 2), (n, -1)).shape == (n, 60 * h)
    verify(Graph([x], [y]))


def test_shape_arithmetic_vanishes_on_import():
    net = Net()
    x = net.input(2, 3, 4)
    batch = net.Unsqueeze(net.Gather(net.Shape(x), np.array(0)), np.array([0]))
    graph = tensmith.from_onnx(net.model(net.Reshape(x, net.Concat(batch, np.array([-1]), axis=0))))
    assert [(node.op.name, node.outputs[0].shape) for node in graph.nodes] == [("reshape", (2, 12))]


def test_nodes_are_typed_when_they_are_made():
    with pytest.raises(ModelError, match=r"\[2, 3\] and \[1, 4\] do not broadcast"):
        arithmetic.add(variable("a", (2, 3)), variable("b", (4,)))
    with pytest.raises(ModelError, match="not float32 and int32"):
        arithmetic.add(variable("a", (2,)), variable("b", (2,), "int32"))


def test_the_verifier_finds_broken_graphs():
    x, stray = variable("x", (2,)), variable("stray", (2,))
    with origin("culprit"):
        uses_stray = arithmetic.add(x, stray)
        (mistyped,) = Node(Elementwise("neg"), [x], [TensorType((3,), "float32")]).outputs
    broken = {
        "'culprit' .* reads 'stray', which nothing before it defines": Graph([x], [uses_stray]),
        r"'culprit' .* is typed float32\[3\], but gives float32\[2\]": Graph([x], [mistyped]),
        "more than one input named 'x'": Graph([x, variable("x", (1,))], [x]),
        "must be a variable": Graph([constant(1.0)], [constant(1.0)]),
    }
    for complaint, graph in broken.items():
        with pytest.raises(ModelError, match=complaint):
            verify(graph)
