"""`gradient_graph` on imported models, whose weights are stored in them."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx_models import Net, assert_all_close, small_cnn, small_encoder

import tensmith
from tensmith import TensmithError


def with_weights_fed(proto):
    """The same model with its float weights as inputs, and their values."""
    fed = type(proto).FromString(proto.SerializeToString())
    weights = {
        x.name: numpy_helper.to_array(x)
        for x in fed.graph.initializer
        if x.data_type == 1 and x.dims
    }
    kept = [x for x in fed.graph.initializer if x.name not in weights]
    del fed.graph.initializer[:]
    fed.graph.initializer.extend(kept)
    fed.graph.input.extend(helper.make_tensor_value_info(n, 1, x.shape) for n, x in weights.items())
    return fed, weights


def cnn():
    net, y = small_cnn()
    return net.model(net.Log(y)), net.feed


def encoder():
    ids = np.arange(14).reshape(2, 7)
    return small_encoder(), {"ids": ids, "mask": (ids != 6).astype("int64")}


def lstm():
    net = Net()
    weights = net.noise(1, 12, 2), net.noise(1, 12, 3), net.noise(1, 24)
    return net.model(net.LSTM(net.input(5, 2, 2), *weights, hidden_size=3)), net.feed


@pytest.mark.parametrize("build", [cnn, encoder, lstm])
def test_stored_weights_get_the_gradients_that_fed_ones_do(build):
    proto, feed = build()
    fed, weights = with_weights_fed(proto)
    plain = tensmith.compile(tensmith.gradient_graph(tensmith.from_onnx(fed), weights), opt_level=0)
    expected, graph = plain(feed | weights), tensmith.from_onnx(proto)
    stored = tensmith.compile(tensmith.gradient_graph(graph, weights))
    assert stored.output_names == tuple(f"{name}_grad" for name in weights)
    training = tensmith.gradient_graph(graph, weights, feed_weights=True, keep_outputs=True)
    *gradients, output = tensmith.compile(training)(feed | weights)
    largest = max(np.abs(each).max() for each in expected)
    for got, wanted in zip(stored(feed) + gradients, expected * 2, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4 * largest)
    assert_all_close([output], tensmith.compile(proto)(feed))


def two_outputs():
    net = Net()
    x, unused = net.input(3, name="x"), net.input(2, name="unused")
    inner = net.Mul(x, np.float32(3))
    outputs = net.Mul(inner, inner), net.ArgMax(unused), net.Neg(x)
    return tensmith.from_onnx(net.model(*outputs)), net.feed, inner


def test_outputs_are_summed_with_their_own_gradients():
    graph, feed, inner = two_outputs()
    x, seed = feed["x"], np.float32([1, 2, 3])
    ones = tensmith.compile(tensmith.gradient_graph(graph, wrt=["x", "unused", inner, "x"]))(feed)
    assert_all_close(ones, [18 * x - 1, np.zeros(2, "f"), 6 * x, 18 * x - 1])
    weighted = tensmith.gradient_graph(graph, ["x"], ["dy", None, 5])
    assert_all_close(tensmith.compile(weighted)(feed | {"dy": seed}), [18 * x * seed - 5])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_gradient_has_its_tensors_type(dtype):
    net = Net()
    x = net.input(value=np.array([1, -2, 3], dtype))
    graph = tensmith.from_onnx(net.model(net.Mul(x, net.Reshape(x, np.array([3])))))
    (found,) = tensmith.compile(tensmith.gradient_graph(graph, [x]))(net.feed)
    assert (found.dtype.name, found.tolist()) == (dtype, [2, -4, 6])


@pytest.mark.parametrize(
    ("complaint", "arguments"),
    [
        ("no tensor 'unuse' .did you mean 'unused'", (["unuse"],)),
        ("at least one", ([],)),
        ("at least one", (None,)),
        ("only floats have gradients", (["t2.0"],)),
        ("3 output.s., but there are 1 grad_outputs", (["x"], [None])),
        ("does not fit float32.3.", (["x"], [np.ones(2), None, None])),
    ],
)
def test_misuse_is_explained(complaint, arguments):
    with pytest.raises(TensmithError, match=complaint):
        tensmith.gradient_graph(two_outputs()[0], *arguments)
