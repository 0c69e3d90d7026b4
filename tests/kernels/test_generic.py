"""Maps, moves, reductions and pooling, at sizes large enough to be blocked and threaded."""

import itertools

import numpy as np
import pytest
from onnx_models import Net, assert_all_close

import tensmith


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[1:])
def test_transpose(order):
    net = Net()
    net.check(net.Neg(net.Transpose(net.input(37, 21, 50), perm=order)), levels=[3], tolerance=0)


@pytest.mark.parametrize("kind", ["ReduceSum", "ReduceMax", "ReduceMean"])
@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [1, 2], [0, 1, 2]])
def test_reduction(kind, axes):
    net = Net()
    y = getattr(net, kind)(net.Abs(net.input(5, 70, 301)), np.array(axes), keepdims=len(axes) % 2)
    net.check(net.Sqrt(y), levels=[3])


@pytest.mark.parametrize("after_conv", [False, True])
@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": 1},
        {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 0, 0, 2]},
        {"kernel_shape": [4, 4], "strides": [3, 3], "auto_pad": "SAME_LOWER"},
    ],
)
def test_pooling(kind, window, after_conv):
    net = Net()
    x = net.input(2, 44, 23, 26)
    net.check(getattr(net, kind)(net.conv(x, 44, 44, 1) if after_conv else x, **window), levels=[3])


def test_nan_wins_in_min_max_relu_clip_pooling_and_reductions():
    net = Net()
    values, other = net.noise(1, 2, 4, 40), net.noise(1, 2, 4, 40)
    values[0, 0, 1, 7] = other[0, 1, 2, 33] = np.nan
    x, y = net.input(value=values), net.input(value=other)
    outputs = {
        net.Max(x, y): np.maximum(values, other),
        net.Min(x, y): np.minimum(values, other),
        net.Relu(x): np.maximum(values, 0),
        net.Clip(x, np.float32(-1), np.float32(1)): np.clip(values, -1, 1),
        net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]): values.reshape(1, 2, 2, 2, 20, 2).max(
            (3, 5)
        ),
        net.ReduceMin(x, np.array([3])): values.min(3, keepdims=True),
    }
    for level in (0, 3):
        got = tensmith.compile(net.model(*outputs), opt_level=level)(net.feed)
        assert_all_close(got, list(outputs.values()), tolerance=0)


def test_activations_do_not_overflow():
    net = Net()
    values = np.array([-1e30, -200, -90, -20, -1e-3, 0, 1e-3, 20, 90, 200, 1e30], "float32")
    x = net.input(value=values)
    model = tensmith.compile(net.model(net.Softplus(x), net.Sigmoid(x), net.Softmax(x)))
    softplus, sigmoid, softmax = model(values)
    np.testing.assert_allclose(
        softplus, np.logaddexp(0, values.astype(float)), rtol=1e-6, atol=1e-38
    )
    np.testing.assert_allclose(
        sigmoid, np.exp(-np.logaddexp(0, -values.astype(float))), rtol=1e-6, atol=1e-38
    )
    assert softmax.tolist() == [0] * 10 + [1]


def test_empty_and_scalar_tensors():
    net = Net()
    empty, scalar = net.input(2, 0, 3), net.input()
    joined = net.Concat(net.Relu(empty), net.input(2, 1, 3), axis=1)
    net.check(net.Exp(empty), net.ReduceSum(empty, np.array([1])), net.Mul(scalar, scalar), joined)


def test_outputs_that_need_no_arithmetic():
    net = Net()
    x = net.input(2, 6)
    y = net.Relu(x)
    outputs = [x, net.Identity(x), net.Reshape(x, np.array([3, 4])), y, net.Identity(y)]
    outputs += [net.Flatten(y, axis=0), net.Identity(net.noise(100)), net.Concat(y, y, x, axis=0)]
    results = net.check(*outputs)(net.feed)
    for first, second in itertools.combinations([*results, *net.feed.values()], 2):
        assert not np.shares_memory(first, second)
