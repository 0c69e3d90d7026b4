"""Primitives that move elements without changing them."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensmith import te
from tensmith.core import dtypes, symbolic
from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Dim, Shape
from tensmith.graph import TensorType
from tensmith.ops.base import (
    Fusion,
    Order,
    Primitive,
    inverse,
    permute,
    require,
    require_one_dtype,
)
from tensmith.ops.elementwise import broadcast_read, broadcast_shape
from tensmith.te.algebra import ravel, unravel
from tensmith.te.expr import Axis, Expr, ExprLike

Pads = tuple[tuple[int, int], ...]
PadMode = Literal["constant", "edge", "reflect", "wrap"]


def reshaped(tensor: te.Tensor, shape: Shape, name: str = "reshape") -> te.Tensor:
    def element(*index: Axis) -> Expr:
        return tensor[unravel(ravel([axis.value for axis in index], shape), tensor.shape)]

    return te.compute(shape, element, name)


def static(shape: Shape) -> tuple[int, ...]:
    sizes = tuple([size for size in shape if isinstance(size, int)])
    require(len(sizes) == len(shape), f"the shape {list(shape)} must be known when compiling")
    return sizes


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, 2, ... as int64."""

    size: Dim

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType((self.size,), "int64")

    def evaluate(self, *inputs: Array) -> Array:
        return np.arange(*static((self.size,)), dtype="int64")

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        return te.compute((self.size,), lambda i: i, self.name)


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: Shape

    def infer(self, *inputs: TensorType) -> TensorType:
        result = TensorType(self.shape, inputs[0].dtype)
        complaint = f"cannot reshape {list(inputs[0].shape)} to {list(self.shape)}"
        require(result.size == inputs[0].size, complaint)
        return result

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].reshape(static(self.shape))

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        return reshaped(inputs[0], self.shape)


@dataclass(frozen=True)
class Transpose(Primitive):
    order: Order

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        return TensorType(permute(x.shape, self.checked(x.rank).order), x.dtype)

    def checked(self, rank: int) -> "Transpose":
        complaint = f"{list(self.order)} is not an order of {rank} axes"
        require(sorted(self.order) == list(range(rank)), complaint)
        return self

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.order)

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        (x,), back = inputs, inverse(self.order)
        return te.compute(permute(x.shape, self.order), lambda *i: x[permute(i, back)], self.name)


@dataclass(frozen=True)
class Broadcast(Primitive):
    shape: Shape
    fusion = Fusion.ELEMENTWISE

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        complaint = f"cannot broadcast {list(x.shape)} to {list(self.shape)}"
        require(broadcast_shape([x.shape, self.shape]) == self.shape, complaint)
        return TensorType(self.shape, x.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], static(self.shape))

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        return te.compute(self.shape, lambda *index: broadcast_read(inputs[0], index), self.name)

    def permuted(self, order: Order) -> Primitive:
        return Broadcast(permute(self.shape, order))


@dataclass(frozen=True)
class Slice(Primitive):
    """Along each axis, ``shape`` elements from ``starts``, ``steps`` apart."""

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require(len(self.starts) == len(self.steps) == len(self.shape) == x.rank, "wrong rank")
        for start, step, count, size in zip(
            self.starts, self.steps, self.shape, x.shape, strict=True
        ):
            for end in (start, start + (count - 1) * step):
                outside = symbolic.highest(end) < 0 or symbolic.lowest(end - size) >= 0
                require(count == 0 or not outside, f"a slice leaves the shape {list(x.shape)}")
        return TensorType(self.shape, x.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        ranges = zip(static(self.starts), self.steps, strict=True)
        rest = np.asarray(inputs[0][tuple(slice(start, None, step) for start, step in ranges)])
        return np.asarray(rest[tuple(map(slice, static(self.shape)))])

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        def element(*index: Axis) -> Expr:
            steps = zip(index, self.steps, self.starts, strict=True)
            return inputs[0][[i * step + start for i, step, start in steps]]

        return te.compute(self.shape, element, self.name)

    def permuted(self, order: Order) -> Primitive:
        return Slice(
            permute(self.starts, order), permute(self.steps, order), permute(self.shape, order)
        )


@dataclass(frozen=True)
class Pad(Primitive):
    """Takes the tensor and a scalar, which only the ``constant`` mode uses."""

    pads: Pads
    mode: PadMode = "constant"

    def infer(self, *inputs: TensorType) -> TensorType:
        x, fill = inputs
        require(len(self.pads) == x.rank and fill.rank == 0, "pads do not match the tensor's rank")
        for pads, size in zip(self.pads, x.shape, strict=True):
            require(min(pads) >= 0, "pads must not be negative")
            fits = self.mode == "constant" or size != 0 or not any(pads)
            require(fits, f"an empty axis cannot be padded in {self.mode} mode")
        shape = tuple(size + sum(pads) for size, pads in zip(x.shape, self.pads, strict=True))
        return TensorType(shape, require_one_dtype(x, fill))

    def evaluate(self, *inputs: Array) -> Array:
        if self.mode == "constant":
            return np.pad(inputs[0], self.pads, constant_values=inputs[1])
        return np.pad(inputs[0], self.pads, self.mode)

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        x, fill = inputs

        def element(*index: Axis) -> Expr:
            places = [i - before for i, (before, _) in zip(index, self.pads, strict=True)]
            if self.mode == "constant":
                return te.if_then_else(inside(places, x.shape), x[places], fill[()])
            return x[[self._source(i, size) for i, size in zip(places, x.shape, strict=True)]]

        return te.compute(self.lowered_type(*inputs).shape, element, self.name)

    def _source(self, place: Expr, size: Dim) -> ExprLike:
        if size in (0, 1):
            return 0
        if self.mode == "edge":
            return te.min(te.max(place, 0), size - 1)
        if self.mode == "wrap":
            return place % size
        phase = place % (2 * size - 2)
        return te.min(phase, 2 * size - 2 - phase)

    def permuted(self, order: Order) -> Primitive:
        return dataclasses.replace(self, pads=permute(self.pads, order))


def inside(index: list[Expr], shape: Shape) -> Expr:
    return te.all(*[te.all(i >= 0, i < size) for i, size in zip(index, shape, strict=True)])


@dataclass(frozen=True)
class Concat(Primitive):
    """It has no kernel: each operand is written straight into its place in the result."""

    axis: int
    fusion = Fusion.OPAQUE

    def infer(self, *inputs: TensorType) -> TensorType:
        axis, first = self.axis, inputs[0].shape
        for each in inputs:
            alike = each.shape[:axis] + each.shape[axis + 1 :] == first[:axis] + first[axis + 1 :]
            complaint = f"cannot join {list(first)} and {list(each.shape)} along axis {axis}"
            require(alike and len(first) == each.rank > axis, complaint)
        length = symbolic.weighted_sum((each.shape[axis], 1) for each in inputs)
        return TensorType((*first[:axis], length, *first[axis + 1 :]), require_one_dtype(*inputs))

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def permuted(self, order: Order) -> Primitive:
        return Concat(order.index(self.axis))


@dataclass(frozen=True)
class Gather(Primitive):
    """NumPy's ``take``: negative indices count from the end, and others out of range are errors."""

    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        x, indices = inputs
        require(indices.dtype in dtypes.SIGNED, f"indices must be integers, not {indices.dtype}")
        return TensorType(
            (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]), x.dtype
        )

    def evaluate(self, *inputs: Array) -> Array:
        x, indices = inputs
        size = x.shape[self.axis]
        within = (indices >= -size) & (indices < size)
        require(within.all(), f"an index is out of range for an axis of size {size}")
        return np.take(x, indices, self.axis)

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        x, indices = inputs
        first, last = self.axis, self.axis + indices.ndim

        def element(*index: Axis) -> Expr:
            chosen = indices[index[first:last]].astype("int64")
            chosen = chosen + (chosen < 0).astype("int64") * x.shape[first]
            return x[(*index[:first], chosen, *index[last:])]

        return te.compute(self.lowered_type(*inputs).shape, element, self.name)
