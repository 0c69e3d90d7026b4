"""Models whose inputs decide an axis, a rank or a sequence's length; and strings."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import Net, assert_all_close, floats, ints

import tensmith
from tensmith import TensmithError, onnx_backend
from tensmith.runtime import specialised


@pytest.fixture
def summing():
    net = Net()
    x = net.input(2, 3, name="x", declared=["n", 3])
    return net.model(
        net.ReduceSum(x, net.input(value=ints(0), name="axes"), keepdims=0, name="total")
    )


def test_each_value_is_compiled_once(summing, monkeypatch):
    monkeypatch.setattr(specialised, "KEPT_BUILDS", 2)
    compiles = []
    with tensmith.PassContext(
        trace=lambda graph, info, before: compiles.append(before and info.name == "PlanMemory")
    ):
        model = tensmith.compile(summing)
    summing.Clear()
    for rows, axis, expected in [
        (2, 0, 1),
        (5, 0, 1),
        (2, 1, 2),
        (4, 0, 2),
        (2, -1, 3),
        (2, 0, 3),
        (2, 1, 4),
    ]:
        x = Net().noise(rows, 3)
        assert_all_close(model(x=x, axes=ints(axis)), [x.sum(axis)])
        assert sum(compiles) == expected
    with pytest.raises(TensmithError, match=r"'total' \(ReduceSum\): axis 5 is out of range"):
        model(x, ints(5))
    with pytest.raises(TensmithError, match="'axes' must have dtype int64"):
        model(x, floats(1))


def test_saving_asks_for_the_value(summing, tmp_path):
    with pytest.raises(
        TensmithError, match=r"'total'.*'axes' must be known.* values= .* for 'axes'"
    ):
        tensmith.compile(summing).save(tmp_path / "m.tar")
    with pytest.raises(TensmithError, match="give values= for 'axes'"):
        tensmith.from_onnx(summing)
    assert not list(tmp_path.iterdir())
    tensmith.compile(summing, values={"axes": [1]}).save(tmp_path / "m.tar")
    assert tensmith.load(tmp_path / "m.tar")(floats([1, 2, 3]))[0].tolist() == [6]


def test_an_axis_that_large_data_decides_is_refused():
    net = Net()
    x = net.input(30, 30)
    with pytest.raises(TensmithError, match=r"'flat' \(Unsqueeze\): its axes .* must be known"):
        tensmith.compile(
            net.model(
                net.Unsqueeze(x, net.ArgMax(net.ReduceMax(x, ints(0), keepdims=0)), name="flat")
            )
        )


def test_ranks_that_sizes_decide():
    """PyTorch exports ``squeeze(1)`` as a branch on the size."""
    net = Net()
    x = net.input(2, 1, declared=[2, "n"])
    is_one = net.Equal(net.Gather(net.Shape(x), ints(1)), ints(1))
    sides = {
        "then_branch": net.subgraph(lambda inner: [inner.Squeeze(x, ints(1))]),
        "else_branch": net.subgraph(lambda inner: [x]),
    }
    model = tensmith.compile(net.model(net.If(is_one, **sides), net.Squeeze(x)))
    for width in (1, 3, 1):
        value = net.noise(2, width)
        assert_all_close(model(value), [value.squeeze()] * 2)


def test_an_input_with_no_shape():
    net = Net()
    y = net.Softmax(net.input(2))
    net.declared[0].type.tensor_type.ClearField("shape")
    model = tensmith.compile(net.model(y))
    assert [model(np.zeros(shape, "float32"))[0].max() for shape in ((4,), (3, 1, 2))] == [
        0.25,
        0.5,
    ]


def test_sequences_and_optionals_in_and_out(tmp_path):
    net = Net()
    kind = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    net.declared += [helper.make_value_info("rows", helper.make_sequence_type_proto(kind))]
    net.declared += [helper.make_value_info("extra", helper.make_optional_type_proto(kind))]
    sides = {
        "then_branch": net.subgraph(
            lambda inner: [
                inner.SequenceInsert("rows", inner.OptionalGetElement("extra"), np.int64(0))
            ]
        ),
        "else_branch": net.subgraph(lambda inner: [inner.SequenceErase("rows")]),
    }
    changed = net.If(net.OptionalHasElement("extra"), **sides)
    proto = net.model(changed, net.ConcatFromSequence(changed, axis=0), net.Identity("extra"))
    model, rows = tensmith.compile(proto), [floats(1), floats(2, 3)]
    listed, joined, extra = model(rows, floats(9))
    assert ([x.tolist() for x in listed], joined.tolist(), extra.tolist()) == (
        [[9], [1], [2, 3]],
        [9, 1, 2, 3],
        [9],
    )

    tensmith.compile(proto, shapes={"rows": [(1,), (2,)], "extra": None}).save(tmp_path / "m.tar")
    for each in (model, loaded := tensmith.load(tmp_path / "m.tar")):
        assert each(rows=rows, extra=None) == [[floats(1)], floats(1), None]
    with pytest.raises(TensmithError, match="'rows' must be a list of 2 array"):
        loaded(rows[:1], None)


def test_strings_pass_through_kernels_and_host_operators(tmp_path):
    net = Net()
    text = net.input(value=np.array(["a"], object), name="text", declared=["n"])
    words, counts = net.StringSplit(text, outputs=2, name="split")
    firsts = net.Gather(words, np.int64(0), axis=1)
    marked = net.Where(net.Equal(firsts, np.array("é", object)), np.array("?", object), firsts)
    labels = net.StringConcat(
        marked, net.Cast(net.Mul(counts, counts), to=TensorProto.STRING, name="print"), name="join"
    )
    numbers = net.Cast(net.Gather(words, np.int64(1), axis=1), to=TensorProto.FLOAT, name="parse")
    tensmith.compile(net.model(labels, numbers, net.Unique(firsts))).save(tmp_path / "m.tar")
    model = tensmith.load(tmp_path / "m.tar")
    assert set(model.host_nodes) >= {"split", "print", "join", "parse"}
    with pytest.raises(TensmithError, match=r"node 'parse': .*'many'"):
        model(["x many"])
    with pytest.raises(TensmithError, match="'text' must hold strings, not int"):
        model([1])
    results = model(np.array(["é 1.5", "b -INF x", "b 1e3"]))
    assert [y.tolist() for y in results] == [["?4", "b9", "b4"], [1.5, -np.inf, 1000], ["b", "é"]]


def test_the_onnx_backend(summing):
    x = floats([1, 2, 3], [4, 5, 6])
    prepared = onnx_backend.prepare(summing, "CPU", opt_level=1)
    assert prepared.run([x, ints(1)])[0].tolist() == [6, 15]
    assert prepared.run({"x": x, "axes": ints(0)})[summing.graph.output[0].name].tolist() == [
        5,
        7,
        9,
    ]
    (y,) = onnx_backend.run_node(
        helper.make_node("Clip", ["x", "", "high"], ["y"]), [x, np.float32(2)]
    )
    assert y.tolist() == [[1, 2, 2], [2, 2, 2]]
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    assert onnx_backend.is_compatible(summing)
    summing.graph.node[0].op_type = "Frobnicate"
    assert not onnx_backend.is_compatible(summing)
    draw = helper.make_node("RandomUniformLike", ["x"], ["y"])
    assert onnx_backend.run_node(draw, [x], allow_random=True)[0].max() < 1
