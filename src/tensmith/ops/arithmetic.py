"""Arithmetic as front ends see it: NumPy's broadcasting, and Python numbers as operands."""

import functools
from collections.abc import Sequence

from tensmith.core import dtypes, symbolic
from tensmith.graph import Value, constant
from tensmith.ops import shapes
from tensmith.ops.base import normal_axes, require
from tensmith.ops.elementwise import Cast, Elementwise
from tensmith.ops.movement import static
from tensmith.ops.products import MatMul
from tensmith.ops.reduction import Reduce

Operand = Value | float


def apply(function: str, *operands: Operand) -> Value:
    typed = [each for each in operands[function == "select" :] if isinstance(each, Value)]
    values = [
        each if isinstance(each, Value) else constant(each, typed[0].dtype) for each in operands
    ]
    rank = max(value.rank for value in values)
    return Elementwise(function)(*[shapes.with_rank(v, rank) if v.rank else v for v in values])


add, subtract, multiply, divide, minimum, maximum, less, select = (
    functools.partial(apply, function)
    for function in ("add", "sub", "mul", "div", "min", "max", "lt", "select")
)


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else Cast(dtypes.canonical(dtype))(x)


def reduce(kind: str, x: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
    """`kind` is ``sum``, ``prod``, ``max``, ``min`` or ``mean``."""
    reduced = normal_axes(axes, x.rank)
    if long := tuple(axis for axis in reduced if x.shape[axis] != 1):
        count = symbolic.product(x.shape[axis] for axis in long)
        x = Reduce("sum" if kind == "mean" else kind, long)(x)
        x = divide(x, *static((count,))) if kind == "mean" else x
    return x if keepdims else shapes.squeeze(x, reduced)


def matmul(a: Value, b: Value) -> Value:
    """NumPy's ``matmul``, vectors and broadcasting included."""
    require(a.rank and b.rank, "a matrix product cannot take a scalar")
    if b.rank == 1:
        return shapes.squeeze(matmul(a, shapes.unsqueeze(b, [1])), [-1])
    if a.rank == 1:
        return shapes.squeeze(matmul(shapes.unsqueeze(a, [0]), b), [-2])
    rank = max(a.rank, b.rank)
    return MatMul()(shapes.with_rank(a, rank), b if b.rank == 2 else shapes.with_rank(b, rank))
