"""Elementwise primitives. Operands have the result's rank, or are scalars; size 1 broadcasts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensmith import te
from tensmith.core import dtypes
from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Shape
from tensmith.graph import TensorType
from tensmith.ops.base import Fusion, Order, Primitive, require, require_one_dtype
from tensmith.te.expr import COMPARISONS, FLOAT_FUNCTIONS, Axis, Expr, call


def _checked_divisor(y: Array) -> Array:
    require(y.dtype.kind == "f" or y.all(), "an integer is divided by zero")
    return y


def _divide(x: Array, y: Array) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, _checked_divisor(y))) // y


# Keyed by the scalar operation that each one lowers to.
_NUMPY_RULES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": lambda x, y: np.fmod(x, _checked_divisor(y)),
    "floormod": lambda x, y: np.mod(x, _checked_divisor(y)),
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "select": np.where,
}
_BITWISE = ("and", "or", "xor", "not")


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    ranked = [shape for shape in shapes if shape]
    complaint = f"the shapes {' and '.join(str(list(shape)) for shape in ranked)} do not broadcast"
    require(len(set(map(len, ranked))) <= 1, complaint)
    choices = [set(sizes) - {1} for sizes in zip(*ranked, strict=True)]
    require(all(len(sizes) <= 1 for sizes in choices), complaint)
    return tuple([sizes.pop() if sizes else 1 for sizes in choices])


def broadcast_read(tensor: te.Tensor, index: Sequence[Axis]) -> Expr:
    return tensor[[0 if size == 1 else i for i, size in zip(index, tensor.shape, strict=False)]]


class Pointwise(Primitive):
    fusion = Fusion.ELEMENTWISE

    def element(self, *operands: Expr) -> Expr:
        raise NotImplementedError

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        def element(*index: Axis) -> Expr:
            return self.element(*[broadcast_read(tensor, index) for tensor in inputs])

        return te.compute(self.lowered_type(*inputs).shape, element, self.name)

    def permuted(self, order: Order) -> Primitive:
        return self


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """``div`` and ``rem`` round toward zero; ``min`` and ``max`` give NaN if either side is NaN."""

    function: str = field(repr=False)

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *inputs: TensorType) -> TensorType:
        function, chooses = self.function, self.function == "select"
        require(not chooses or inputs[0].dtype == "bool", "a condition must be bool")
        dtype = require_one_dtype(*inputs[chooses:])
        if dtypes.is_float(dtype):
            require(function not in _BITWISE, f"{function} is not defined for {dtype}")
        else:
            on_bool = function in (*_BITWISE, *COMPARISONS, "min", "max", "select")
            defined = on_bool if dtype == "bool" else function not in FLOAT_FUNCTIONS
            require(defined, f"{function} is not defined for {dtype}")
        shape = broadcast_shape([each.shape for each in inputs])
        return TensorType(shape, "bool" if function in COMPARISONS else dtype)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(_NUMPY_RULES[self.function](*inputs))

    def element(self, *operands: Expr) -> Expr:
        return call(self.function, *operands)


@dataclass(frozen=True)
class Cast(Pointwise):
    """To its own type, it is a plain copy."""

    dtype: str

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].shape, self.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].astype(self.dtype)

    def element(self, *operands: Expr) -> Expr:
        return operands[0].astype(self.dtype)
