import numpy as np
import pytest
from onnx_models import Net, assert_all_close

import tensmith
from tensmith import TensmithError


def test_every_way_of_calling(cnn):
    model, x, expected = cnn
    for outputs in (
        model(x),
        model(data=x),
        model({"data": x}),
        model(tensmith.nd.array(x)),
        model(x.tolist()),
    ):
        assert type(outputs) is list
        assert_all_close(outputs, expected)
    assert model.inputs == (("data", (1, 3, 21, 18), "float32"),)
    assert model.outputs[0].shape == (1, 10)


def misaligned(x):
    copy = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, "uint8"), offset=1)
    copy[...] = x
    return copy


@pytest.mark.parametrize(
    "laid_out",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: x[:, :, ::-1].copy()[:, :, ::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x.astype(">f4"),
        misaligned,
    ],
    ids=["fortran", "strided", "reversed", "read-only", "big-endian", "misaligned"],
)
def test_inputs_may_lie_any_way_in_memory(cnn, laid_out):
    model, x, _ = cnn
    given = laid_out(x)
    assert_all_close(model(given), model(x), tolerance=0)
    np.testing.assert_array_equal(given, x)


def test_outputs_outlive_the_next_call(cnn):
    model, x, expected = cnn
    first = model(x)
    assert not np.array_equal(model(-x), first)
    assert_all_close(first, expected)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda m, x: m(date=x), r"no input 'date' \(did you mean 'data'\?\); expected 'data'"),
        (lambda m, x: m({"data": x, "more": x}), "no input 'more'"),
        (lambda m, x: m(), r"missing input 'data' \(float32\[1, 3, 21, 18\]\)"),
        (lambda m, x: m(x, x), r"takes 1 input\(s\), 'data', not 2"),
        (lambda m, x: m(x, data=x), "'data' is given twice"),
        (lambda m, x: m(x[0]), r"'data' must have shape \(1, 3, 21, 18\), not \(3, 21, 18\)"),
        (lambda m, x: m(x.astype("float64")), "'data' must have dtype float32, not float64"),
        (lambda m, x: m(None), "'data' must be an array of numbers, not NoneType"),
        (lambda m, x: m([[1], []]), "'data' cannot be read as an array"),
    ],
)
def test_bad_inputs(cnn, call, complaint):
    model, x, expected = cnn
    with pytest.raises(TensmithError, match=complaint):
        call(model, x)
    assert_all_close(model(x), expected)


def test_an_error_in_a_kernel_names_the_node_and_the_model_works_on():
    net = Net()
    table = net.noise(50, 300)
    rows = net.Gather(table, net.input(value=np.zeros(200, "int64")), name="lookup")
    model = tensmith.compile(net.model(net.ReduceMax(net.Softmax(rows), np.array([0]))))
    for bad in (50, -51):
        with pytest.raises(TensmithError, match="an index is out of range in node 'lookup'"):
            model(np.where(np.arange(200) == 170, bad, 0))
    last = np.exp(table[-1:])
    assert_all_close(model(np.full(200, -1)), [last / last.sum()])


def test_weights_cannot_be_changed_by_accident(cnn):
    with pytest.raises(ValueError, match="read-only"):
        cnn[0].params["p0"][...] = 0
