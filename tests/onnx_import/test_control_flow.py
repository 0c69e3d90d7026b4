"""If, Loop, Scan and functions."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper
from onnx_models import LEVELS, Net, assert_all_close, floats, ints, onnxruntime_outputs

import tensmith
from tensmith import TensmithError

STEP = ("int64", "bool")


def agree(net, outputs, *changes, tmp_path=None):
    """At every level, from one package, for each change to the inputs."""
    proto = net.model(*outputs)
    for level in LEVELS:
        model = tensmith.compile(proto, opt_level=level)
        model.save(tmp_path / "m.tar")
        model = tensmith.load(tmp_path / "m.tar")
        for change in ({}, *changes):
            feed = net.feed | {name: np.asarray(value) for name, value in change.items()}
            assert_all_close(model(feed), onnxruntime_outputs(proto, feed))


def test_branches_of_different_sizes(tmp_path):
    net = Net()
    x, weight = net.input(3, 4, name="x", declared=["n", 4]), net.constant(net.noise(4, 20))
    outer = net.Relu(x)
    then = net.subgraph(lambda inner: [inner.MatMul(outer, weight), x, inner.NonZero(outer)])
    otherwise = net.subgraph(
        lambda inner: [
            inner.Concat(x, x, axis=0),
            inner.constant(floats([1])),
            inner.constant(ints([2], [3])),
        ]
    )
    results = net.If(
        net.input(value=True, name="c"), then_branch=then, else_branch=otherwise, outputs=3
    )
    joined = net.Concat(net.Neg(results[0]), results[0], axis=1)
    agree(net, [joined, *results, outer], {"c": False}, {"x": net.noise(30, 4)}, tmp_path=tmp_path)


def test_a_branch_that_is_not_taken_cannot_fail():
    net = Net()
    x, index = net.input(3), net.input(value=7)
    then = net.subgraph(lambda inner: [inner.Gather(x, index, name="look")])
    otherwise = net.subgraph(lambda inner: [inner.ReduceSum(x, keepdims=0)])
    model = tensmith.compile(
        net.model(net.If(net.input(value=True), then_branch=then, else_branch=otherwise))
    )
    with pytest.raises(TensmithError, match="index is out of range in node 'look'"):
        model(floats(1, 2, 3), 7, True)
    assert model(floats(1, 2, 3), 7, False)[0] == 6


def test_a_loop_that_stops_early_and_grows_its_state(tmp_path):
    net = Net()
    limit = net.input(value=np.float32(40), name="limit")

    def body(inner, step, go, seen, a, b):
        total = inner.Add(a, b)
        longer = inner.Concat(seen, inner.Unsqueeze(total, ints(0)), axis=0)
        return [
            inner.Less(total, limit),
            longer,
            b,
            total,
            inner.Mul(inner.Cast(step, to=1), floats(1, 2)),
        ]

    trips, start = net.input(value=1000, name="trips"), net.input(value=True, name="go")
    graph = net.subgraph(body, *STEP, *["float32"] * 3)
    results = net.Loop(trips, start, floats(), np.float32(0), np.float32(1), body=graph, outputs=4)
    agree(
        net,
        [*results, net.ReduceSum(results[0])],
        {"trips": 1},
        {"trips": 3},
        {"limit": np.float32(1e30)},
        tmp_path=tmp_path,
    )
    for change in ({"trips": 0}, {"trips": -3}, {"go": False}):
        seen, a, b, stacked, _ = tensmith.load(tmp_path / "m.tar")(net.feed | change)
        assert (seen.shape, a, b, stacked.shape) == ((0,), 0, 1, (0, 2))


def test_nested_loops_and_branches(tmp_path):
    net = Net()
    x, weight = (
        net.input(5, 8, name="x", declared=["n", 8]),
        net.Transpose(net.noise(8, 8, scale=0.3)),
    )

    def outer_body(outer, i, go, state):
        def inner_body(inner, j, go, row):
            then = inner.subgraph(lambda side: [side.Tanh(side.MatMul(row, weight))])
            otherwise = inner.subgraph(lambda side: [side.Add(row, side.Gather(x, j))])
            return [
                go,
                inner.If(
                    inner.Equal(inner.Mod(inner.Add(i, j), np.int64(2)), np.int64(0)),
                    then_branch=then,
                    else_branch=otherwise,
                ),
            ]

        result = outer.Loop(i, np.True_, state, body=outer.subgraph(inner_body, *STEP, "float32"))
        return [go, result, result]

    rows = net.Gather(net.Shape(x), np.int64(0))
    results = net.Loop(
        rows, "", net.noise(8), body=net.subgraph(outer_body, *STEP, "float32"), outputs=2
    )
    agree(net, results, {"x": net.noise(1, 8)}, {"x": net.noise(12, 8)}, tmp_path=tmp_path)


def test_scan_with_directions_and_axes(tmp_path):
    net = Net()
    a, b = (
        net.input(2, 5, name="a", declared=[2, "t"]),
        net.input(5, 2, name="b", declared=["t", 2]),
    )

    def body(inner, state, x, y):
        following = inner.Add(inner.Mul(state, x), y)
        return [following, following, inner.Unsqueeze(x, ints(0))]

    options = {
        "scan_input_axes": [1, 0],
        "scan_input_directions": [0, 1],
        "scan_output_axes": [-1, 1],
        "scan_output_directions": [1, 0],
    }
    results = net.Scan(
        floats(1, 2),
        a,
        b,
        num_scan_inputs=2,
        body=net.subgraph(body, *["float32"] * 3),
        outputs=3,
        **options,
    )
    agree(net, results, {"a": net.noise(2, 1), "b": net.noise(1, 2)}, tmp_path=tmp_path)


def test_stacked_results_must_keep_their_shape():
    net = Net()
    x = net.input(4)
    body = net.subgraph(
        lambda inner, i, go: [go, inner.Slice(x, ints(0), inner.Unsqueeze(i, ints(0)))], *STEP
    )
    model = tensmith.compile(net.model(net.Loop(net.input(value=3), "", body=body, name="gather")))
    with pytest.raises(TensmithError, match="'gather': a stacked result changes its shape"):
        model(net.feed)


def test_a_loop_that_cannot_end_is_refused():
    net = Net()
    body = net.subgraph(lambda inner, i, go, x: [go, x], *STEP, "float32")
    with pytest.raises(TensmithError, match="neither a trip count nor a condition"):
        tensmith.compile(net.model(net.Loop("", "", net.input(1), body=body)))


def function(name, nodes, **options):
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, ["x"], ["y"], nodes, opsets, **options)


def calling(functions, *calls):
    net = Net()
    x = net.input(2, 3)
    outputs = [
        getattr(net, name)(x, domain="own", name=f"call{i}", **options)
        for i, (name, options) in enumerate(calls)
    ]
    model = net.model(*outputs)
    model.functions.extend(functions)
    model.opset_import.append(helper.make_opsetid("own", 1))
    return model, net.feed


def test_functions_with_attributes_and_defaults():
    leak, inner = (
        helper.make_node("LeakyRelu", ["x"], ["y"]),
        helper.make_node("Leak", ["x"], ["t"], domain="own"),
    )
    leak.attribute.append(
        helper.make_attribute_ref("alpha", AttributeProto.FLOAT, ref_attr_name="slope")
    )
    inner.attribute.append(
        helper.make_attribute_ref("slope", AttributeProto.FLOAT, ref_attr_name="rate")
    )
    functions = [
        function("Leak", [leak], attribute_protos=[helper.make_attribute("slope", 0.5)]),
        function("Twice", [inner, helper.make_node("Add", ["t", "t"], ["y"])], attributes=["rate"]),
    ]
    model, feed = calling(
        functions, ("Leak", {}), ("Leak", {"slope": 0.1}), ("Twice", {"rate": 0.3})
    )
    x = feed["x0"]
    expected = [
        np.where(x < 0, x * np.float32(slope), x) * scale
        for slope, scale in ((0.5, 1), (0.1, 1), (0.3, 2))
    ]
    assert_all_close(tensmith.compile(model)(feed), expected)


def test_errors_inside_functions_name_the_call_and_the_node():
    model, _ = calling(
        [function("Bad", [helper.make_node("MatMul", ["x", "x"], ["y"], "square")])], ("Bad", {})
    )
    with pytest.raises(
        TensmithError, match=r"node 'call0' \(Bad\): node 'square' \(MatMul\): cannot multiply"
    ):
        tensmith.compile(model)


def test_recursive_and_exploding_functions_are_refused_at_once():
    def call(name, source="x", result="y"):
        return helper.make_node(name, [source], [result], domain="own")

    with pytest.raises(TensmithError, match="recursive, or nested over 32 deep"):
        tensmith.compile(calling([function("Self", [call("Self")])], ("Self", {}))[0])
    doubling = [
        function(f"F{n}", [call(f"F{n + 1}", "x", "t"), call(f"F{n + 1}", "t")]) for n in range(28)
    ]
    last = function("F28", [helper.make_node("Neg", ["x"], ["y"])])
    with pytest.raises(TensmithError, match="over 1,000,000 nodes"):
        tensmith.compile(calling([*doubling, last], ("F0", {}))[0])


def test_sparse_initializers():
    net = Net()
    model = net.model(net.Add(net.input(2, 3), "sparse"))
    values = helper.make_tensor("sparse", TensorProto.FLOAT, [2], [5, 7])
    places = helper.make_tensor("places", TensorProto.INT64, [2, 2], [0, 1, 1, 2])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert_all_close(
        tensmith.compile(model)(net.feed), [net.feed["x0"] + floats([0, 5, 0], [0, 0, 7])]
    )
