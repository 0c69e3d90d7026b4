"""Scalar operations, as scalars and as vectors, against NumPy."""

import itertools
import math
import operator

import numpy as np
import pytest

import tensmith
from tensmith import te
from tensmith.core import dtypes

NUMBERS = (*dtypes.FLOATS, *dtypes.SIGNED, *dtypes.UNSIGNED)


def elementwise(functions, *arrays, target="llvm"):
    """Lanes of 8 leave a remainder that also runs the scalar path."""
    inputs = [te.placeholder(x.shape, x.dtype) for x in arrays]
    outputs = [
        te.compute(arrays[0].shape, lambda i, f=f: f(*[x[i] for x in inputs])) for f in functions
    ]
    s = te.create_schedule(outputs)
    for out in outputs:
        s[out].vectorize(s[out].split(out.op.axis[0], 8)[1])
    results = [np.empty(out.shape, out.dtype) for out in outputs]
    tensmith.build(s, [*inputs, *outputs], target)(*arrays, *results)
    return results


@pytest.mark.parametrize("dtype", NUMBERS)
def test_arithmetic_and_comparisons(dtype):
    if dtypes.is_float(dtype):
        values = [-7.5, -2, -0.0, 0.5, 3, np.inf, np.nan]
    else:
        values = [
            dtypes.lowest(dtype),
            *[-7, -1] * (dtype in dtypes.SIGNED),
            1,
            2,
            7,
            dtypes.highest(dtype),
        ]
    x, y = np.array(list(itertools.product(values, values)), dtype).T.copy()
    shared = [
        operator.add,
        operator.sub,
        operator.mul,
        operator.lt,
        operator.ge,
        operator.eq,
        operator.ne,
    ]
    shared += [lambda a, b: -a, lambda a, b: abs(a)]
    if dtypes.is_float(dtype):
        shared += [operator.truediv, operator.mod]
    else:
        y[y == 0] = 3
        shared += [operator.floordiv, operator.mod, operator.and_, operator.xor, lambda a, b: ~a]
    results = elementwise([*shared, te.min, te.max], x, y)
    with np.errstate(all="ignore"):
        for got, function in zip(results, [*shared, np.minimum, np.maximum], strict=True):
            np.testing.assert_array_equal(got, function(x, y), err_msg=str(function))


@pytest.mark.parametrize("source", [*NUMBERS, "bool"])
def test_casts(source):
    x = np.array([0, 1, 2.75, 100, 127, 0.25, 64, 3, 5], "float64").astype(source)
    if source in dtypes.SIGNED:
        x[-2:] = -1, dtypes.lowest(source)
    targets = [*NUMBERS, "bool"]
    results = elementwise([lambda a, t=t: a.astype(t) for t in targets], x)
    for got, target in zip(results, targets, strict=True):
        np.testing.assert_array_equal(got, x.astype(target), err_msg=target)


def test_integer_division_by_zero_is_an_error_unless_it_is_guarded():
    x, y = np.arange(9, dtype="int32"), np.arange(9, dtype="int32") % 3
    (guarded,) = elementwise([lambda a, b: te.if_then_else(b != 0, a // b, -1)], x, y)
    assert guarded.tolist() == [-1, 1, 1, -1, 4, 2, -1, 7, 4]
    with pytest.raises(tensmith.TensmithError, match="divided by zero"):
        elementwise([operator.mod], x, y)


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=generic"])
@pytest.mark.parametrize(
    ("ours", "exact"), [(te.exp, np.exp), (te.tanh, np.tanh), (te.erf, np.vectorize(math.erf))]
)
def test_float32_functions_are_within_three_units_in_the_last_place(ours, exact, target):
    every_magnitude = np.arange(0, 2**32, 21011, dtype="uint32").view("float32")
    special = np.float32([np.inf, -np.inf, np.nan, 0, -0.0, 88.7, 88.8, -103.9])
    x = np.concatenate([every_magnitude, np.linspace(-6, 6, 200_001, dtype="float32"), special])
    (got,) = elementwise([ours], x, target=target)
    with np.errstate(all="ignore"):
        wanted = exact(x.astype("float64"))
        rounded = wanted.astype("float32")
        finite = np.isfinite(rounded)
        assert (np.abs(got - wanted) / np.spacing(np.abs(rounded)))[finite].max() <= 3
    np.testing.assert_array_equal(got[~finite], rounded[~finite])


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=generic"])
@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_library_functions(dtype, target):
    x = np.array([0.5, 1.5, 2.5, 0.1, 7, 3.3, 1, 20, 4.9], dtype)
    pairs = {te.log: np.log, te.sqrt: np.sqrt, te.sin: np.sin, te.cos: np.cos, te.exp: np.exp}
    pairs |= {te.floor: np.floor, te.ceil: np.ceil, te.round: np.rint, te.tanh: np.tanh}
    pairs |= {
        lambda a: te.power(a, 1.7): lambda a: a**1.7,
        te.sigmoid: lambda a: 1 / (1 + np.exp(-a)),
    }
    for got, exact in zip(elementwise(pairs, x, target=target), pairs.values(), strict=True):
        np.testing.assert_allclose(got, exact(x), rtol=8 * np.finfo(dtype).eps)
