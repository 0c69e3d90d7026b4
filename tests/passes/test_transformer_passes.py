"""The rewrites that matter to transformers."""

import math

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import Net, assert_all_close, ints, small_encoder
from pass_listing import after

import tensmith
from tensmith import passes


def kernels(model):
    return [name.removeprefix("fused_") for name in model.lib.signatures]


@pytest.mark.parametrize("shapes", [None, {"ids": (2, 20)}])
def test_an_encoder_has_one_kernel_for_each_step(shapes):
    names = kernels(tensmith.compile(small_encoder(), shapes=shapes))
    assert sum("exp" in name for name in names) == 1
    assert all(name.count("reduce") == 2 for name in names if "reduce" in name)
    assert all("matmul" in name for name in names if "erf" in name)
    assert all("panels" in name for name in names if "transpose" in name)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_is_one_kernel_however_it_is_spelled(net, axis):
    x, axes = net.input(5, 37, 19), ints(axis)
    powers = net.Exp(net.Sub(x, net.ReduceMax(x, axes)))
    for y in (
        net.Div(powers, net.ReduceSum(powers, axes)),
        net.Softmax(x, axis=axis),
        net.LogSoftmax(x, axis=axis),
    ):
        assert len(kernels(net.check(y, levels=[1, 3]))) == 1


def test_a_normalisation_leaves_an_epilogue_with_its_product(net):
    x = net.Relu(net.MatMul(net.input(4, 8), net.noise(8, 8)))
    y = net.Div(x, net.ReduceL2(x, ints(1)))
    assert after(net, y, passes.FuseOps()).split()[0] == "matmul+max"


def test_a_scale_moves_ahead_of_reshapes_and_transposes(net):
    y = net.Mul(net.Transpose(net.Reshape(net.input(4, 6), ints(2, 2, 6))), np.float32(2))
    assert after(net, y, passes.CanonicalizeOps()) == "mul reshape transpose"


def test_parallel_dense_layers_merge_with_their_biases(net):
    x = net.input(2, 3, 10)
    outputs = [net.Add(net.MatMul(x, net.noise(10, n)), net.noise(n)) for n in (8, 9, 30)]
    merged = passes.CombineParallelDense(), passes.FoldConstant()
    assert after(net, outputs, *merged) == "matmul add slice slice slice"
    assert after(net, outputs[:2], passes.DeadCodeElimination(), *merged) == "matmul add matmul add"
    assert (
        after(net, outputs[:2], passes.DeadCodeElimination(), passes.CombineParallelDense(2)).count(
            "matmul"
        )
        == 1
    )
    net.check(*outputs)


def test_parallel_convolutions_merge_only_if_alike(net):
    x = net.input(1, 4, 6, 6)
    outputs = [net.conv(x, 4, 3, bias=False), net.conv(x, 4, 5), net.Relu(net.conv(x, 4, 16))]
    outputs += [
        net.conv(x, 4, 4, size=1),
        net.conv(x, 4, 4, strides=[2, 2]),
        net.conv(x, 4, 4, group=2),
    ]
    assert after(net, outputs, passes.CombineParallelConv2D()).split().count("conv") == 4
    net.check(*outputs)


def test_parallel_batched_products_wait_for_their_operands(net):
    x = net.input(2, 4, 4)
    outputs = [net.MatMul(x, net.input(2, 4, n)) for n in (4, 5, 6)]
    outputs.append(net.MatMul(x, outputs[0]))
    assert after(net, outputs, passes.CombineParallelBatchMatmul()).split().count("matmul") == 2
    net.check(*outputs)


def test_casts_are_shortened_only_where_nothing_is_lost(net):
    def listed(*kinds):
        y = x
        for kind in kinds:
            y = net.Cast(y, to=getattr(TensorProto, kind))
        return after(net, y, passes.CanonicalizeCast())

    x = net.input(value=np.arange(-300, 300, dtype="int16"))
    assert listed("INT32", "INT64", "FLOAT") == "cast"
    assert listed("INT8", "FLOAT") == listed("BOOL", "INT32") == "cast cast"


def test_each_reader_widens_for_itself(net):
    wide = net.Cast(net.input(value=np.arange(100, dtype="int8")), to=TensorProto.FLOAT)
    outputs = [net.Neg(wide), net.Sqrt(wide)]
    assert after(net, outputs, passes.FuseOps()) == "cast neg sqrt"
    assert after(net, outputs, passes.CanonicalizeCast(), passes.FuseOps()) == "cast+neg cast+sqrt"


def test_fast_math_is_on_request_and_keeps_its_bounds():
    net, values = Net(), np.linspace(-87, 88, 400_001, dtype="float32")
    x, wide = net.input(value=values), values.astype("float64")
    proto = net.model(net.Exp(x), net.Tanh(x), net.Erf(x), net.Div(x, np.float32(3)))
    assert not any("fast" in name for name in kernels(tensmith.compile(proto, opt_level=4)))
    with tensmith.PassContext(required_pass=["FastMath"]):
        model = tensmith.compile(proto)
    assert sorted(kernels(model)) == ["fast_erf", "fast_exp", "fast_tanh", "mul"]
    exp, tanh, erf, third = model(values)
    np.testing.assert_allclose(exp, np.exp(wide), rtol=1e-5)
    np.testing.assert_allclose(tanh, np.tanh(wide), rtol=0, atol=2e-6)
    np.testing.assert_allclose(erf, np.vectorize(math.erf)(wide), rtol=0, atol=4e-5)
    assert_all_close([third], [values / 3])
    assert np.isnan(model(np.full_like(values, np.nan))).all()


def test_a_very_deep_product_is_cut_into_blocks(net):
    y = net.MatMul(net.input(3, 4, 1 << 16), net.noise(1 << 16, 5))
    assert after(net, y, passes.AlterOpLayout()).split()[-2] == "reduce"
    net.check(y, levels=[0, 3])
