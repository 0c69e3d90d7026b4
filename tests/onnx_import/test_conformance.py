"""ONNX's own node tests, for every operator that the importer converts."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import tensmith
from tensmith.core import dtypes
from tensmith.core.errors import UnsupportedError
from tensmith.frontends.onnx.node import CONVERTERS

TYPES = {*dtypes.FLOATS, *dtypes.SIGNED, *dtypes.UNSIGNED, "bool"}
# These ask for training, for a secondary output, or for an average that has no agreed meaning.
REFUSED = ("training", "maxpool_with_argmax", "layer_normalization", "is_1_ceil_mode_is_True")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_covered(case):
    values = [as_array(value) for side in case.data_sets[0] for value in side]
    plain = all(isinstance(v, np.ndarray | np.generic) and v.dtype.name in TYPES for v in values)
    tensors = all(info.type.HasField("tensor_type") for info in case.model.graph.input)
    known = all(node.op_type in CONVERTERS and not node.domain for node in case.model.graph.node)
    return plain and tensors and known


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = [case for case in collect_testcases(None) if is_covered(case)]


def compile_case(case):
    """Inputs are fed at run time, but for those that decide a shape."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    values = [np.asarray(as_array(value)) for value in case.data_sets[0][0]]
    feed = dict(zip([info.name for info in model.graph.input], values, strict=True))
    try:
        return tensmith.compile(model), feed
    except UnsupportedError as error:
        if "must be a constant" not in str(error):
            raise
    for position, (name, value) in enumerate(list(feed.items())):
        if position or value.dtype.kind == "i" or value.ndim == 0:
            model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
    return tensmith.compile(model), feed


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    try:
        model, feed = compile_case(case)
    except UnsupportedError:
        assert any(mark in case.name for mark in REFUSED)
        return
    for got, wanted in zip(model(feed), map(as_array, case.data_sets[0][1]), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=max(case.atol, 1e-6))


def test_every_converter_has_a_node_test():
    assert {node.op_type for case in CASES for node in case.model.graph.node} == set(CONVERTERS)
