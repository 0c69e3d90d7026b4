"""float16, bfloat16, and the 8, 6, 4 and 2-bit types."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import np_dtype_to_tensor_dtype
from onnx_models import Net, assert_all_close, ints, onnxruntime_outputs

import tensmith
from tensmith.core import dtypes
from tensmith.ops.casts import bit_width

ROUNDED = [name for name in dtypes.NARROW_FLOATS if name != "float8_e8m0fnu"]


def converted(x, dtype, target="llvm", **options):
    """By generated code, which must agree with the rule that folds constants."""
    net = Net(opset=25)
    y = net.Cast(net.input(value=x), to=np_dtype_to_tensor_dtype(np.dtype(dtype)), **options)
    (got,) = tensmith.compile(net.model(y), target)(x)
    assert_same(got, tensmith.from_onnx(net.model(y)).evaluate(x)[0])
    return got


def assert_same(got, wanted):
    assert got.dtype == wanted.dtype
    with np.errstate(invalid="ignore"):
        got, wanted = got.astype("float64"), wanted.astype("float64")
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


def every_value(dtype):
    return np.arange(1 << bit_width(dtype), dtype=dtypes.storage(dtype)).view(dtype)


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=generic"])
@pytest.mark.parametrize("dtype", dtypes.NARROW)
def test_every_value_widens_exactly(dtype, target):
    assert_same(
        converted(every_value(dtype), "float32", target), every_value(dtype).astype("float32")
    )


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=generic"])
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", ROUNDED)
def test_every_boundary_rounds_to_even(dtype, saturate, target):
    with np.errstate(all="ignore"):
        values = np.unique(every_value(dtype).astype("float32"))
        values = values[np.isfinite(values)]
        middles = np.append(
            values[:-1] / 2 + values[1:] / 2, values[-1] + (values[-1] - values[-2]) / 2
        )
        around = [np.nextafter(middles, np.float32(way)) for way in (-np.inf, np.inf)]
        x = np.concatenate(
            [values, middles, *around, np.float32([np.inf, -np.inf, np.nan, -0.0, 3e38, 1e-45])]
        )
        largest = (
            float(ml_dtypes.finfo(dtype).max) if saturate and dtype in dtypes.FLOAT8 else np.inf
        )
        assert_same(
            converted(x, dtype, target, saturate=saturate), x.clip(-largest, largest).astype(dtype)
        )


def test_float64_is_rounded_only_once():
    x = np.array([1 + 2.0**-11 + 2.0**-40, 2.0**-25 + 2.0**-60, 1e300] * 30)
    assert converted(x, "float16")[:3].tolist() == [1 + 2.0**-10, 2.0**-24, np.inf]


@pytest.mark.parametrize(
    ("rounding", "saturate", "expected"),
    [
        ("up", 1, [1, 2, 2, 2.0**-127, 2.0**127, np.nan]),
        ("down", 1, [1, 1, 1, 2.0**-127, 2.0**127, np.nan]),
        ("nearest", 0, [1, 1, 2, np.nan, np.nan, np.nan]),
    ],
)
def test_rounding_to_powers_of_two(rounding, saturate, expected):
    x = np.float32([1, 1.25, 1.5, 0, np.inf, np.nan])
    got = converted(x, "float8_e8m0fnu", round_mode=rounding, saturate=saturate)
    np.testing.assert_array_equal(got.astype("float64"), expected)


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_a_network_in_half_precision(dtype, tmp_path):
    def network(kind):
        net = Net()

        def weight(*shape):
            return net.noise(*shape, scale=0.3).astype(dtype).astype(kind)

        x = net.Relu(net.Conv(net.input(value=weight(2, 3, 6, 6)), weight(8, 3, 3, 3), weight(8)))
        x = net.Pad(
            net.Reshape(net.MaxPool(x, kernel_shape=[2, 2]), ints(2, 8, 9)), ints(0, 0, 1, 0, 0, 0)
        )
        x = net.LayerNormalization(net.MatMul(x, weight(10, 7)), weight(7))
        return net.model(net.Softmax(net.Concat(x, net.Gelu(x), axis=1))), net.feed

    model, feed = network(dtype)
    tensmith.compile(model).save(tmp_path / "m.tar")
    loaded = tensmith.load(tmp_path / "m.tar")
    executor = tensmith.GraphExecutor(loaded.graph_json, loaded.lib)
    executor.load_params(tensmith.save_params(loaded.params))
    executor.run(**feed)
    (got,) = loaded(feed)
    assert_same(executor.get_output(0).numpy(), got)
    assert got.dtype == dtype
    assert_all_close(
        [got.astype("float32")],
        onnxruntime_outputs(*network("float32")),
        4 * float(ml_dtypes.finfo(dtype).eps),
    )


@pytest.mark.parametrize("dtype", dtypes.NARROW)
def test_narrow_weights_survive_external_data_and_packages(dtype, tmp_path):
    net, table = Net(opset=25), np.resize(every_value(dtype), (33, 3))
    rows = net.input(value=ints(32, 0, 5))
    onnx.save(
        net.model(net.Gather(table, rows)),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        size_threshold=0,
    )
    tensmith.compile(tmp_path / "m.onnx").save(tmp_path / "m.tar")
    assert_same(tensmith.load(tmp_path / "m.tar")(net.feed)[0], table[[32, 0, 5]])
