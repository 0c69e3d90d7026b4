"""Shapes, types and folding, after the scripts that NNVM's users wrote."""

import tracemalloc

import numpy as np
import pytest
from onnx_models import assert_all_close

import tensmith
from tensmith import TensmithError, nn, passes, zoo


def test_a_shape_needs_no_type_and_a_type_no_shape():
    y = nn.Variable("x") * 2
    assert nn.infer_shape(y, x=(10, 20), other=(1,)) == ([[10, 20]], [[10, 20]])
    assert nn.infer_dtype(y, x="float64") == (["float64"], ["float64"])
    assert nn.infer_dtype(nn.cast(y, "int32") + nn.Variable("n")) == (
        ["float32", "int32"],
        ["int32"],
    )


def test_several_losses():
    data1, data2 = nn.Variable("data1", (1000, 100), dtype=0), nn.Variable("data2", (1000,), 0)
    square_loss = nn.sum(nn.elemwise_sub(data1, nn.full(fill_value=3)) ** 2, axis=1)
    total = nn.elemwise_sum(nn.block_grad(nn.sqrt(data2)), square_loss)
    grads = tensmith.gradients([total, nn.relu(data1)], total.list_input_variables())
    assert nn.infer_shape(grads)[1] == [[1000], [1000, 100]]
    assert nn.infer_dtype(grads)[1] == ["float32", "float32"]
    x = np.random.default_rng(0).standard_normal((1000, 100), "f")
    found = tensmith.compile(grads)(data1=x, data2=np.ones(1000, "f"))
    assert_all_close(found, [np.zeros(1000, "f"), 2 * (x - 3) + (x > 0)])


def test_a_large_cnn_and_its_gradients_allocate_no_tensors():
    tracemalloc.start()
    data = nn.Variable("data", (1000, 3, 128, 128), dtype=0)
    weight, bias = nn.Variable("conv_w", (64, 3, 32, 32)), nn.Variable("conv_b", (64,))
    x = nn.relu(nn.conv2d(data=data, weight=weight, bias=bias, channels=64, kernel_size=(32, 32)))
    x = nn.flatten(nn.max_pool2d(x, pool_size=(2, 2)))
    x = nn.dense(nn.relu(nn.dense(x, units=100, name="dense1")), units=10, name="dense2")
    label = nn.full_like(nn.softmax(x), fill_value=1)
    loss = nn.sum(nn.elemwise_mul(nn.log_softmax(x), label), axis=1, keepdims=True)
    names = [
        "data",
        "conv_w",
        "conv_b",
        "dense1_weight",
        "dense1_bias",
        "dense2_weight",
        "dense2_bias",
    ]
    grads = tensmith.gradient_graph(loss, names)
    inputs, outputs = nn.infer_shape(grads)
    graph = nn.to_graph(grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert grads.list_input_names() == loss.list_input_names() == names
    assert inputs[3:] == [[100, 96 * 96 * 64], [100], [10, 100], [10]]
    assert inputs == outputs
    assert nn.infer_shape(graph) == (inputs, outputs)
    assert nn.infer_dtype(grads)[1] == ["float32"] * 7
    assert peak < 5e6


def test_shapes_and_types_flow_backwards():
    a, b, c = map(nn.Variable, "abc")
    joined = nn.concatenate(nn.exp(nn.transpose(a)), nn.Variable("known", (2, 3)))
    y = nn.elemwise_add(joined, nn.Variable("x", (2, 8), "float64"))
    y = nn.elemwise_mul((y + b) @ c, nn.Variable("z", (2, 4)))
    assert nn.infer_shape(y)[0] == [[5, 2], [2, 3], [2, 8], [2, 8], [8, 4], [2, 4]]
    assert set(nn.infer_dtype(y)[0]) == {"float64"}


def test_certain_knowledge_comes_before_a_guess():
    x, shift = nn.Variable("x", (4, 3)), nn.Variable("shift")
    outputs = [x + shift, nn.dense(x, 3, bias=shift, name="d")]
    assert nn.infer_shape(outputs)[0] == [[4, 3], [3], [3, 3]]


def test_several_outputs_from_a_reloaded_package(tmp_path):
    a, b = nn.Variable("a", ("n", 4)), nn.Variable("b")
    net = nn.Group([nn.elemwise_add(a, b, name="add"), nn.split(a, [1], name="cut")])
    assert net.list_output_names() == ["add_output", "cut_output0", "cut_output1"]
    tensmith.compile(net).save(tmp_path / "m.tar")
    model, x = tensmith.load(tmp_path / "m.tar"), np.arange(8, dtype="f").reshape(2, 4)
    assert nn.infer_shape(model)[1] == nn.infer_shape(net)[1] == [["n", 4], ["n", 1], ["n", 3]]
    assert nn.infer_shape(model, a=(2, 4))[1] == [[2, 4], [2, 1], [2, 3]]
    assert nn.infer_dtype(model) == (["float32"] * 2, ["float32"] * 3)
    assert_all_close(model(x, x), [2 * x, x[:, :1], x[:, 1:]])
    with pytest.raises(TensmithError, match="input 'b' has the shape"):
        nn.infer_shape(model, a=(2, 4), b=(3, 4))


def test_a_long_chain_needs_no_recursion():
    y = x = nn.Variable("x")
    for _ in range(3000):
        y = nn.relu(y)
    assert nn.infer_shape([nn.elemwise_add(y, nn.Variable("z", (2,))), x])[1] == [[2], [2]]


X = nn.Variable("x", (2, 3, 8, 8))


@pytest.mark.parametrize(
    ("complaint", "build"),
    [
        (
            "shape of 'u', which node 'n' reads, cannot be inferred",
            lambda: nn.dense(nn.Variable("u"), 3, name="n"),
        ),
        ("shape of 'n' cannot be inferred", lambda: nn.full(1, name="n")),
        (
            r"node 'n': 'w' has the shape \[4, 4\], where \[4, 8\]",
            lambda: nn.dense(X, 4, weight=nn.Variable("w", (4, 4)), name="n"),
        ),
        (
            "node 'n': 'n_weight' has the shape",
            lambda: nn.dense(nn.dense(X, 4, name="n"), 4, name="n"),
        ),
        (
            "node 'n': 'v' has the shape",
            lambda: nn.elemwise_add(X, nn.Variable("v", (8,)), name="n"),
        ),
        ("node 'n': .* do not broadcast", lambda: nn.maximum(X, nn.Variable("v", (5,)), name="n")),
        (
            "node 'n': 'i' is int32, where float64",
            lambda: nn.elemwise_add(nn.cast(X, "float64"), nn.Variable("i", dtype=4), name="n"),
        ),
        (
            "node 'n': 3 and 4 channels cannot be split",
            lambda: nn.conv2d(X, 4, 3, groups=2, name="n"),
        ),
        ("node 'n': .*window does not fit", lambda: nn.conv2d(X, 4, 9, name="n")),
        ("node 'n': kernel_size needs 2", lambda: nn.conv2d(X, 4, (3,), name="n")),
        ("node 'n': units must be a positive", lambda: nn.dense(X, 2.5, name="n")),
        ("node 'n': expected 5 axes", lambda: nn.max_pool3d(X, 2, name="n")),
        ("node 'n': cannot reshape", lambda: nn.reshape(X, (5, -1), name="n")),
        ("node 'n': axis 7", lambda: nn.softmax(X, 7, name="n")),
        ("0.5 does not fit in int32", lambda: nn.cast(X, "int32") * 0.5),
        (
            "node 'n' takes symbols of one output each, not ndarray",
            lambda: nn.relu(np.ones(2), name="n"),
        ),
        ("layout must be NCHW or NHWC", lambda: nn.conv2d(X, 4, 3, layout="HWCN")),
        ("shape of 'v' must be a tuple", lambda: nn.Variable("v", (-1, 2))),
        ("'v' cannot have the data type", lambda: nn.Variable("v", dtype="complex64")),
    ],
)
def test_mistakes_name_their_node(complaint, build):
    with pytest.raises(TensmithError, match=complaint):
        nn.infer_shape(build())


def test_values_must_fit_an_input():
    with pytest.raises(TensmithError, match=r"no input 'd_wieght' .did you mean 'd_weight'"):
        tensmith.compile(nn.dense(X, 2, name="d"), values={"d_wieght": np.ones((2, 8), "f")})


def test_initialisers_are_seeded_by_name():
    x = nn.batch_norm(nn.dense(nn.Variable("data"), 300, name="a"), name="norm")
    y = nn.dense(x, 300, name="b") * nn.Variable("gain", (), init=nn.Constant(7))
    first, again, other = (nn.init_params(y, {"data": (1, 300)}, seed=seed) for seed in (1, 1, 2))
    assert list(first) == y.list_input_names()[1:]
    assert all(np.array_equal(first[name], again[name]) for name in first)
    assert not np.array_equal(first["a_weight"], other["a_weight"])
    assert not np.array_equal(first["a_weight"], first["b_weight"])
    assert np.array_equal(
        nn.init_params(x, {"data": (5, 300)}, seed=1)["a_weight"], first["a_weight"]
    )
    assert (first["a_bias"].max(), first["norm_gamma"].min(), first["gain"]) == (0, 1, 7)
    assert first["a_weight"].var() == pytest.approx(1 / 300, rel=0.05)
    by_he = nn.init_params(x, {"data": (1, 300)}, {"data": "float64"}, nn.He())["a_weight"]
    assert (by_he.dtype, by_he.var()) == ("float64", pytest.approx(2 / 300, rel=0.05))


def test_pruning_leaves_only_what_depends_on_the_data():
    w = nn.Variable("w")
    net = nn.Group([nn.Variable("x") * nn.exp(w + 1, name="scale") + w, nn.sqrt(w, name="root")])
    params, x = {"w": np.float32([1, 4])}, np.float32([2, 3])
    graph, pruned = nn.precompute_prune(net, params, {"x": (2,)})
    assert ([node.op.name for node in graph.nodes], list(pruned)) == (
        ["mul", "add"],
        ["scale", "w", "root"],
    )
    assert_all_close(
        tensmith.compile(graph)(x=x, **pruned),
        tensmith.compile(net, shapes={"x": (2,)}, values=params)(x),
    )


def test_a_pruned_resnet_gives_the_same_answer_at_levels_0_and_3():
    net, params = zoo.get_workload("resnet-18", shape=(1, 3, 32, 32))
    whole, x = (
        passes.SimplifyInference()(nn.to_graph(net)),
        np.random.default_rng(0).random((1, 3, 32, 32), "f"),
    )
    graph, pruned = nn.precompute_prune(whole, params)
    assert len(graph.nodes) < len(whole.nodes) / 2
    expected = whole.evaluate(x, *params.values())
    assert_all_close(tensmith.compile(graph, opt_level=0)(data=x, **pruned), expected)
    assert_all_close(tensmith.compile(graph, values=pruned)(x), expected)
