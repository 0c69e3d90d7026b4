"""Networks from the builder: their results and their gradients, against PyTorch's."""

import numpy as np
import pytest
import sklearn.datasets
import torch
from onnx_models import assert_all_close
from torch.nn import functional as F

import tensmith
from tensmith import nn


def check(output, feed, theirs, level=3):
    """``theirs(tensors)`` takes the inputs and weights by name."""
    shapes, dtypes = {n: x.shape for n, x in feed.items()}, {n: x.dtype for n, x in feed.items()}
    feed = feed | nn.init_params(output, shapes, dtypes)
    random = np.random.default_rng(1)
    names = [name for name, x in feed.items() if x.dtype.kind == "f"]
    feed |= {
        name: feed[name] + random.uniform(0, 0.1, feed[name].shape).astype("f") for name in names
    }
    tensors = {name: torch.tensor(x, requires_grad=name in names) for name, x in feed.items()}
    expected = theirs(tensors)
    seed = random.standard_normal(expected.shape, "f")
    gradients = torch.autograd.grad(expected, [tensors[name] for name in names], torch.tensor(seed))
    both = tensmith.gradient_graph(output, names, ["seed"], keep_outputs=True)
    *found, result = tensmith.compile(both, shapes=shapes, opt_level=level)(feed | {"seed": seed})
    assert_all_close([result], [expected.detach().numpy()])
    largest = max(float(each.abs().max()) for each in gradients)
    for name, ours, wanted in zip(names, found, gradients, strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=0, atol=2e-5 * largest, err_msg=name)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f")


def own(tensors, layer, *roles):
    return [tensors[f"{layer}_{role}"] for role in roles or ("weight", "bias")]


@pytest.mark.parametrize(("layout", "level"), [("NCHW", 0), ("NCHW", 3), ("NHWC", 3)])
def test_a_residual_cnn(layout, level):
    axis, images = layout.index("C"), {"layout": layout}
    x = nn.conv2d(nn.Variable("data"), 16, 5, 2, 2, **images, name="stem")
    x = nn.relu(nn.batch_norm(x, axis, training=True, name="norm"))
    x = nn.max_pool2d(x, 3, 2, 1, **images, ceil_mode=True)
    y = nn.conv2d(x, 16, 3, padding=2, dilation=2, groups=4, **images, name="grouped")
    y = nn.batch_norm(nn.leaky_relu(y, 0.1), axis, name="frozen")
    x = nn.concatenate(x + y, nn.sigmoid(x) * nn.global_max_pool(y, layout), axis=axis)
    x = nn.conv2d_transpose(x, 6, 3, 2, 1, **images, name="rise")
    x = nn.global_avg_pool(nn.tanh(nn.avg_pool2d(x, 3, 2, 1, **images)), layout)
    loss = nn.softmax_cross_entropy(nn.dense(nn.flatten(x), 5, name="head"), nn.Variable("label"))

    def theirs(t):
        x = F.conv2d(t["data"].movedim(axis, 1), *own(t, "stem"), 2, 2)
        x = F.batch_norm(x, None, None, *own(t, "norm", "gamma", "beta"), training=True).relu()
        x = F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        y = F.leaky_relu(F.conv2d(x, *own(t, "grouped"), 1, 2, 2, 4), 0.1)
        roles = "gamma", "beta", "moving_mean", "moving_var"
        gamma, beta, mean, variance = (each[:, None, None] for each in own(t, "frozen", *roles))
        y = (y - mean) / (variance + 1e-5).sqrt() * gamma + beta
        x = torch.cat([x + y, x.sigmoid() * y.amax((2, 3), True)], 1)
        x = F.conv_transpose2d(x, *own(t, "rise"), 2, 1)
        x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False).tanh().mean((2, 3))
        return F.cross_entropy(F.linear(x, *own(t, "head")), t["label"], reduction="none")

    data = np.moveaxis(noise(3, 3, 20, 23), 1, axis).copy()
    check(loss, {"data": data, "label": np.array([4, 0, 2])}, theirs, level)


def test_a_transformer_block():
    x = nn.layer_norm(nn.embedding(nn.Variable("ids"), 11, 24, name="embed"), name="norm")
    mixed = nn.attention(*nn.split(nn.dense(x, 72, name="qkv"), 3, -1), heads=3, causal=True)
    y = nn.log_softmax(nn.dense(nn.gelu(x + mixed), 11, use_bias=False, name="out"))

    def theirs(t):
        x = F.layer_norm(t["embed_weight"][t["ids"]], [24], *own(t, "norm", "gamma", "beta"))
        parts = F.linear(x, *own(t, "qkv")).view(2, 30, 3, 3, 8).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        return F.linear(F.gelu(x + mixed), t["out_weight"]).log_softmax(-1)

    check(y, {"ids": np.arange(60).reshape(2, 30) ** 2 % 11}, theirs)


def test_an_lstm():
    def theirs(t):
        def reordered(x):
            return x.unflatten(0, (4, 5))[[0, 2, 3, 1]].flatten(0, 1)

        weights = map(reordered, own(t, "cell", "weight", "recurrent_weight", "bias"))
        state = dict(zip(["weight_ih_l0", "weight_hh_l0", "bias_ih_l0"], weights, strict=True))
        state["bias_hh_l0"] = torch.zeros(20)
        return torch.func.functional_call(torch.nn.LSTM(4, 5), state, t["data"])[0]

    check(nn.lstm(nn.Variable("data"), 5, name="cell"), {"data": noise(7, 3, 4)}, theirs)


OPERATORS = [
    (lambda x: 2 / (1 + x**2) - -x, lambda x: 2 / (1 + x**2) + x),
    (lambda x: np.float32([1, 2, 3, 4]) * x + 2**x, lambda x: torch.arange(1, 5) * x + 2**x),
    (lambda x: nn.log(nn.sqrt(nn.abs(x)) + nn.exp(x)), lambda x: (x.abs().sqrt() + x.exp()).log()),
    (
        lambda x: nn.clip(x, -0.5, None) + nn.minimum(x, 0.2),
        lambda x: x.clamp(-0.5) + x.clamp(max=0.2),
    ),
    (
        lambda x: nn.max(x, (0, 2)) * nn.min(x) + nn.mean(x),
        lambda x: x.amax((0, 2)) * x.min() + x.mean(),
    ),
    (lambda x: nn.transpose(x, (0, 2, 1)) @ nn.softmax(x, 1), lambda x: x.mT @ x.softmax(1)),
    (lambda x: nn.squeeze(nn.expand_dims(nn.reshape(x, (0, -1)), 1), 1), lambda x: x.flatten(1)),
    (lambda x: nn.pad(x, [(0, 0), (1, 0), (0, 2)], 7), lambda x: F.pad(x, (0, 2, 1, 0), value=7)),
    (lambda x: nn.take(x, nn.full(2, (2,)), 1), lambda x: x[:, [2, 2]]),
    (lambda x: x * nn.block_grad(x) + nn.zeros_like(x), lambda x: x * x.detach()),
    (lambda x: nn.elemwise_div(x, nn.elemwise_sum(x, x, nn.full(9))), lambda x: x / (2 * x + 9)),
    (
        lambda x: nn.avg_pool1d(nn.max_pool1d(x, 2), 2),
        lambda x: F.avg_pool1d(F.max_pool1d(x, 2, 1), 2, 1),
    ),
]


@pytest.mark.parametrize(("ours", "theirs"), OPERATORS)
def test_operators(ours, theirs):
    check(ours(nn.Variable("x")), {"x": noise(2, 3, 4)}, lambda tensors: theirs(tensors["x"]))


def test_the_gradient_at_an_inner_symbol_counts_only_its_own_readers():
    x = nn.Variable("x", (3,))
    same, constant = nn.reshape(x, (3,)), nn.full(2)
    found = tensmith.compile(tensmith.gradients(same * constant + x, [same, x, constant]))(noise(3))
    assert_all_close(found, [np.full(3, 2, "f"), np.full(3, 3, "f"), noise(3)])


def test_a_small_cnn_learns_real_digits_from_compiled_gradients():
    """Alpaydin and Kaynak's handwritten digits, which scikit-learn ships."""
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    images, random = (images.reshape(-1, 1, 8, 8) / 16).astype("f"), np.random.default_rng(0)
    test, train = np.split(random.permutation(len(labels)), [389])
    x = nn.Variable("data", ("batch", 1, 8, 8))
    for number, channels in enumerate((16, 32)):
        x = nn.max_pool2d(nn.relu(nn.conv2d(x, channels, 3, padding=1, name=f"conv{number}")), 2, 2)
    scores = nn.dense(nn.flatten(x), 10, name="dense")
    loss = nn.mean(nn.softmax_cross_entropy(scores, nn.Variable("label")))
    params = nn.init_params(loss, initializer=nn.He())
    step = tensmith.compile(
        tensmith.gradient_graph(loss, list(params)), shapes={"data": (32, 1, 8, 8)}
    )
    for _ in range(40):
        for batch in random.permutation(train).reshape(-1, 32):
            gradients = step(data=images[batch], label=labels[batch], **params)
            for weight, gradient in zip(params.values(), gradients, strict=True):
                weight -= 0.1 * gradient
    (found,) = tensmith.compile(scores, values=params)(images[test])
    assert np.mean(found.argmax(1) == labels[test]) >= 0.97
