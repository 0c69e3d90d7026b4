"""Every gradient rule, compiled, against finite differences of the compiled forward graph."""

import os
import random

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import Net, ints

import tensmith
from tensmith import TensmithError

SEEDS = range(int(os.environ.get("TENSMITH_TEST_SEEDS", "16")))
STEP = 1e-6


class Wide(Net):
    """In float64, where differences are accurate."""

    def noise(self, *shape, scale=1.0):
        return self.random.standard_normal(shape) * scale

    def positive(self, *shape):
        return self.input(value=self.random.uniform(1.1, 2, shape))

    def small(self, *shape):
        return self.input(value=self.random.uniform(-0.9, 0.9, shape))


def check(net, *outputs, level=3):
    """Along random directions, with random gradients for the outputs."""
    graph = tensmith.from_onnx(net.model(*outputs))
    forward, names = (
        tensmith.compile(graph),
        [n for n, x in net.feed.items() if x.dtype.kind == "f"],
    )
    seeds = {f"seed{i}": net.noise(*y.shape) for i, y in enumerate(forward(net.feed))}
    backward = tensmith.gradient_graph(graph, names, list(seeds))
    found = tensmith.compile(backward, opt_level=level)(net.feed | seeds)
    for name, gradient in zip(names, found, strict=True):
        assert gradient.shape == net.feed[name].shape
        for direction in (net.noise(*gradient.shape) for _ in range(2)):
            ahead, behind = (
                forward(net.feed | {name: net.feed[name] + sign * STEP * direction})
                for sign in (1, -1)
            )
            change = sum(
                ((a - b) * seed).sum()
                for a, b, seed in zip(ahead, behind, seeds.values(), strict=True)
            )
            assert (gradient * direction).sum() == pytest.approx(
                change / (2 * STEP), rel=1e-5, abs=1e-6
            ), name
    return backward, net.feed | seeds, found


def unary(names, domain):
    return {
        name: lambda n, name=name: getattr(n, name)(getattr(n, domain)(3, 5))
        for name in names.split()
    }


def binary(names):
    return {
        name: lambda n, name=name: getattr(n, name)(n.positive(2, 1, 5), n.positive(3, 1))
        for name in names.split()
    }


CASES = {
    **unary(
        "Neg Abs Exp Tanh Erf Sin Cos Tan Sinh Cosh Atan Asinh Floor Round Relu Sigmoid", "input"
    ),
    **unary("Softplus Softsign Elu Selu Gelu LeakyRelu HardSwish Mish Softmax LogSoftmax", "input"),
    **unary(
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2 ReduceLogSumExp", "input"
    ),
    **unary("Sqrt Log Reciprocal Acosh", "positive"),
    **unary("Asin Acos Atanh", "small"),
    **binary("Add Sub Mul Div Pow Max Min"),
    "fmod": lambda n: n.Mod(n.input(9), n.small(9), fmod=1),
    "square": lambda n: n.Pow(n.input(4), np.float64(2)),
    "one value twice": lambda n: n.Mul(x := n.input(4), n.Max(x, x)),
    "clip": lambda n: n.Clip(n.input(20), np.float64(-0.5), n.input(value=0.7)),
    "where": lambda n: n.Where(n.input(value=n.noise(3, 1) > 0), n.input(4), n.input()),
    "prod with a zero": lambda n: n.ReduceProd(n.input(value=[[2.0, 0, 3], [0, 0, 5]]), ints(1)),
    "transpose": lambda n: n.Reshape(n.Transpose(n.input(2, 3, 4), perm=[1, 2, 0]), ints(6, 4)),
    "expand": lambda n: n.Expand(n.input(3, 1), ints(2, 3, 4)),
    "open expand": lambda n: n.Add(
        n.input(1, 3, declared=["a", 3]), n.input(4, 3, declared=["b", 3])
    ),
    "concat": lambda n: n.Concat(x := n.input(2, 3), n.input(2, 1), x, axis=1),
    "slice": lambda n: n.Slice(n.input(7, 9), ints(1, 7), ints(7, 0), ints(0, 1), ints(2, -3)),
    "empty slice": lambda n: n.Concat(n.Slice(x := n.input(4), ints(2), ints(2)), x, axis=0),
    "pad": lambda n: n.Pad(n.input(3, 4), ints(1, -1, 2, 3), n.input()),
    **{
        f"{mode} pad": lambda n, mode=mode: n.Pad(n.input(3, 4), ints(1, 2, 2, 3), mode=mode)
        for mode in ("edge", "reflect", "wrap")
    },
    "gather": lambda n: n.Gather(n.input(2, 5, 3), ints([1, -1], [1, 0]), axis=1),
    "gather elements": lambda n: n.GatherElements(n.input(3, 4), ints([1, 1], [0, 3]), axis=1),
    "gather nd": lambda n: n.GatherND(n.input(3, 4, 2), ints([1, 1], [0, 3], [1, 1])),
    **{
        f"scatter {kind}": lambda n, kind=kind: n.ScatterElements(
            n.input(3, 4), ints([1, 1], [0, 3]), n.input(2, 2), axis=1, reduction=kind
        )
        for kind in ("none", "add")
    },
    "scatter nd": lambda n: n.ScatterND(n.input(4, 3), ints([2], [0]), n.input(2, 3)),
    "top k": lambda n: n.TopK(n.input(3, 6), ints(2), outputs=2)[0],
    "compress": lambda n: n.Compress(x := n.input(9), n.Greater(x, np.float64(0))),
    "cumsum": lambda n: n.CumSum(n.input(3, 4), np.int64(1), exclusive=1, reverse=1),
    "resize": lambda n: n.Resize(n.input(1, 2, 3, 4), "", "", ints(1, 2, 5, 7), mode="linear"),
    "matmul": lambda n: n.MatMul(n.input(2, 3, 4), n.input(4, 5)),
    "broadcast matmul": lambda n: n.MatMul(n.input(2, 1, 3, 4), n.input(3, 4, 5)),
    "vector matmul": lambda n: n.MatMul(n.input(4), n.input(2, 4, 5)),
    "open matmul": lambda n: n.MatMul(n.input(3, 4, declared=["n", 4]), n.input(4, 5)),
    "gemm": lambda n: n.Gemm(n.input(4, 3), n.input(5, 4), n.input(5), transA=1, transB=1),
    "einsum": lambda n: n.Einsum(n.input(2, 3, 4), n.input(4, 2), equation="abc,ca->b"),
    "open conv": lambda n: n.Conv(
        n.input(2, 2, 7, declared=["n", 2, "w"]), n.input(3, 2, 3), strides=[2], pads=[1, 1]
    ),
    "conv transpose": lambda n: n.ConvTranspose(
        n.input(2, 4, 3, 4), n.input(4, 3, 3, 2), strides=[2, 3], group=2, pads=[1, 0, 0, 1]
    ),
    "batch norm": lambda n: n.BatchNormalization(
        n.input(2, 3, 4), n.input(3), n.input(3), n.input(3), n.positive(3)
    ),
    "layer norm": lambda n: n.LayerNormalization(
        n.input(3, 8), n.input(8), n.input(8), stash_type=TensorProto.DOUBLE
    ),
    "instance norm": lambda n: n.InstanceNormalization(n.input(2, 3, 5), n.input(3), n.input(3)),
    "lrn": lambda n: n.LRN(n.input(1, 5, 2, 2), size=3, alpha=0.5),
    "attention": lambda n: n.MatMul(
        n.Softmax(n.MatMul(n.input(2, 5, 4), n.input(2, 4, 6))), n.input(2, 6, 3)
    ),
    "lstm": lambda n: n.LSTM(
        n.input(4, 2, 3),
        n.input(2, 8, 3),
        n.input(2, 8, 2),
        n.input(2, 16),
        hidden_size=2,
        direction="bidirectional",
    ),
    "open gru": lambda n: n.GRU(
        n.input(4, 2, 3, declared=["t", "n", 3]), n.input(1, 6, 3), n.input(1, 6, 2), hidden_size=2
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    net = Wide()
    check(net, CASES[name](net))


def random_window(rng, rank):
    window = [rng.choice([1, 2, 3, 3, 4]) for _ in range(rank)]
    dilations, strides = ([rng.choice(each) for _ in window] for each in ([1, 1, 2], [1, 1, 2, 3]))
    image = [
        (size - 1) * dilation + rng.randint(1, 6)
        for size, dilation in zip(window, dilations, strict=True)
    ]
    return image, window, {"strides": strides, "dilations": dilations}


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed):
    rng, net = random.Random(seed), Wide(seed)
    image, window, attributes = random_window(rng, 1 + seed % 3)
    groups, depth, filters = rng.choice([(1, 3, 5), (2, 2, 3), (4, 1, 1), (3, 1, 2), (1, 9, 10)])
    x, weight = (
        net.input(rng.randint(1, 3), groups * depth, *image),
        net.input(groups * filters, depth, *window),
    )
    pads = [rng.choice([0, 1, size // 2, size]) for size in window * 2]
    check(
        net,
        net.Conv(x, weight, net.input(groups * filters), group=groups, pads=pads, **attributes),
        level=seed % 2 * 3,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed):
    rng, net = random.Random(seed), Wide(seed)
    image, window, attributes = random_window(rng, rank := 1 + seed % 3)
    x = net.input(2, 3, *image)
    x = net.Conv(x, net.noise(9, 3, *[1] * rank)) if seed % 4 < 2 else x  # to bring channels last
    pads = [rng.randint(0, size // 2) for size in window * 2]
    pool = net.MaxPool if seed % 2 else net.AveragePool
    graph, feed, found = check(net, pool(x, kernel_shape=window, pads=pads, **attributes))
    np.testing.assert_allclose(graph.evaluate(*feed.values())[0], found[0], atol=1e-12)


@pytest.mark.parametrize("taken", [True, False])
def test_a_branch(taken):
    net = Wide()
    x, w = net.input(3), net.input(3)
    then = net.subgraph(lambda inner: [inner.Mul(x, w), inner.Sin(w)])
    otherwise = net.subgraph(lambda inner: [inner.Concat(inner.Exp(x), x, axis=0), w])
    check(net, *net.If(net.input(value=taken), then_branch=then, else_branch=otherwise, outputs=2))


def test_a_loop_that_stops_early():
    net = Wide()
    x, w = net.positive(3), net.positive(3)

    def body(inner, step, go, state):
        state = inner.Mul(state, w)
        return [
            inner.Less(inner.ReduceSum(state, keepdims=0), np.float64(40)),
            state,
            inner.Log(state),
        ]

    check(
        net,
        *net.Loop(
            np.int64(50),
            np.bool_(True),
            x,
            body=net.subgraph(body, "int64", "bool", "float64"),
            outputs=2,
        ),
    )


def test_a_gradient_has_a_gradient():
    net = Wide()
    x = net.input(1, 2, 6, name="x")
    y = net.AveragePool(net.Tanh(net.conv(x, 2, 3, rank=1, strides=[2])), kernel_shape=[2])
    first = tensmith.gradient_graph(tensmith.from_onnx(net.model(y)), ["x"])
    (second,) = tensmith.compile(tensmith.gradient_graph(first, ["x"]))(net.feed)
    model, direction = tensmith.compile(first), net.noise(1, 2, 6)
    ahead, behind = (model(net.feed["x"] + sign * STEP * direction)[0].sum() for sign in (1, -1))
    assert (second * direction).sum() == pytest.approx((ahead - behind) / (2 * STEP), rel=1e-5)


def gradient_at(build, values):
    net = Net()
    graph = tensmith.from_onnx(net.model(build(net, net.input(value=np.float32(values)))))
    return tensmith.compile(tensmith.gradient_graph(graph, ["x0"]))(net.feed)[0].tolist()


def test_kinks_ties_and_saturation():
    assert gradient_at(lambda n, x: n.Relu(x), [-1, 0, 1]) == [0, 0, 1]
    assert gradient_at(lambda n, x: n.Softplus(x), [-200, 0, 200]) == [0, 0.5, 1]
    assert gradient_at(lambda n, x: n.Sigmoid(x), [-200, 0, 200]) == [0, 0.25, 0]
    assert gradient_at(lambda n, x: n.Elu(x), [-200, 200]) == [0, 1]
    assert gradient_at(lambda n, x: n.ReduceMax(x), [3, 1, 3]) == [0.5, 0, 0.5]
    assert gradient_at(lambda n, x: n.MaxPool(x, kernel_shape=[2, 2]), [[[[1, 2], [2, 2]]]]) == [
        [[[0, 1], [0, 0]]]
    ]
    assert gradient_at(lambda n, x: n.Softmax(x), [-np.inf, 0]) == [0, 0]


def test_an_operator_without_a_rule_is_named_only_if_it_is_in_the_way():
    net = Net()
    y = net.Mul(net.Det(net.input(2, 2, name="matrix"), name="volume"), net.input(name="scale"))
    graph = tensmith.from_onnx(net.model(y))
    with pytest.raises(TensmithError, match=r"node 'volume': .*no gradient rule for determinant"):
        tensmith.gradient_graph(graph, ["matrix"])
    (found,) = tensmith.compile(tensmith.gradient_graph(graph, ["scale"]))(net.feed)
    assert found == pytest.approx(np.linalg.det(net.feed["matrix"]), rel=1e-5)
