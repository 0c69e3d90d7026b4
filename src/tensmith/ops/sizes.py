"""Sizes as tensors, and tensors as sizes.

Shape arithmetic on symbolic sizes folds at once, like that on constants. What cannot be folded
runs as a kernel, and its result is read back as a new symbol.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith import te
from tensmith.core import symbolic
from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Dim, Symbol
from tensmith.graph import Op, TensorType, Value, constant
from tensmith.ops.base import Primitive, require
from tensmith.te.algebra import ravel
from tensmith.te.expr import Axis, Expr, Index


@dataclass(frozen=True)
class Sizes(Primitive):
    """An int64 tensor of `dims`. Unless `signed`, the symbolic ones are never negative."""

    dims: tuple[Dim, ...]
    shape: tuple[int, ...]
    signed: bool = False

    @property
    def elements(self) -> Array | None:
        return None if self.signed else np.array(self.dims, object).reshape(self.shape)

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.shape, "int64")

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        def element(*index: Axis) -> Expr:
            position = Index(ravel([axis.value for axis in index], self.shape))
            result: Expr = Index(self.dims[-1])
            for at, dim in enumerate(self.dims[:-1]):
                result = te.if_then_else(position == at, dim, result)
            return result

        return te.compute(self.shape, element, self.name)


@dataclass(frozen=True)
class ReadSize(Op):
    """Binds `symbol` to an int64 scalar, and passes the scalar on. A negative one is an error."""

    symbol: Symbol

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)

    def infer(self, *inputs: TensorType) -> TensorType:
        require(inputs[0] == TensorType((), "int64"), f"a size cannot be {inputs[0]}")
        return inputs[0]


class Move(Primitive):
    """A primitive that only moves elements, so it can move symbolic sizes too."""

    def fold_sizes(self, *inputs: Array) -> Value | None:
        return sizes_tensor(self.results([each.astype(object) for each in inputs])[0])


def sizes_tensor(sizes: Dim | Sequence[Dim] | Array, signed: bool = False) -> Value:
    array = np.array(sizes, object)
    dims = tuple(dim if isinstance(dim, symbolic.Sym) else int(dim) for dim in array.flat)
    if not symbolic.symbols_in(dims):
        return constant(array, "int64")
    return Sizes(dims, array.shape, signed)()


def fold_arithmetic(function: str, *operands: Array) -> Value | None:
    """An elementwise function of sizes, unless that hangs on their values or may be negative."""
    if function not in _RULES:
        return None
    results = np.array(np.frompyfunc(_RULES[function], len(operands), 1)(*map(_boxed, operands)))
    if any(each is None for each in results.flat):
        return None
    if function in ("lt", "le", "eq", "ne"):
        return constant(results, "bool")
    in_range = all(not isinstance(n, int) or abs(n) < 1 << 63 for n in results.astype(object).flat)
    return sizes_tensor(results) if in_range else None


def _boxed(array: Array) -> Array:
    return array.astype(object)


def _counts(*dims: Dim) -> bool:
    return all(dim >= 0 for dim in dims if isinstance(dim, int))


def _arithmetic(rule: Callable[[Any, Any], Dim], keeps_sign: bool) -> Callable[..., Dim | None]:
    def apply(x: Dim, y: Dim) -> Dim | None:
        result = rule(x, y)
        known = isinstance(result, int) or result.lo >= 0 or (keeps_sign and _counts(x, y))
        return result if known else None

    return apply


def _division(rule: Callable[[Any, Any], Dim]) -> Callable[..., Dim | None]:
    return lambda x, y: rule(x, y) if _counts(x, y) and y != 0 else None


def _at_most(x: Dim, y: Dim) -> bool | None:
    least = [dim if isinstance(dim, int) else max(dim.lo, 0) for dim in (x, y)]
    if symbolic.highest(x - y) <= 0 or symbolic.highest(x) <= least[1]:
        return True
    return False if symbolic.lowest(x - y) > 0 or least[0] > symbolic.highest(y) else None


def _less(x: Dim, y: Dim) -> bool | None:
    return None if (opposite := _at_most(y, x)) is None else not opposite


def _equal(x: Dim, y: Dim) -> bool | None:
    return True if x == y else False if _less(x, y) or _less(y, x) else None


_RULES: dict[str, Callable[..., Any]] = {
    "add": _arithmetic(lambda x, y: x + y, keeps_sign=True),
    "sub": _arithmetic(lambda x, y: x - y, keeps_sign=False),
    "mul": _arithmetic(lambda x, y: x * y, keeps_sign=True),
    "min": _arithmetic(symbolic.minimum, keeps_sign=True),
    "max": lambda x, y: x if _at_most(y, x) else y if _at_most(x, y) else symbolic.maximum(x, y),
    **dict.fromkeys(("div", "floordiv"), _division(lambda x, y: x // y)),
    **dict.fromkeys(("rem", "floormod"), _division(lambda x, y: x % y)),
    "abs": lambda x: abs(x) if isinstance(x, int) else x,
    "le": _at_most,
    "lt": _less,
    "eq": _equal,
    "ne": lambda x, y: None if (same := _equal(x, y)) is None else not same,
    "select": lambda condition, x, y: x if condition else y,
}
