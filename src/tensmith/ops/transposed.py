"""Transposed convolution, and adding overlapping windows back into an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensmith import te
from tensmith.core import symbolic
from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Dim, Shape
from tensmith.graph import TensorType, Value
from tensmith.ops import shapes
from tensmith.ops.base import Fusion, Primitive, require, require_plain
from tensmith.ops.movement import inside, static
from tensmith.ops.products import Conv
from tensmith.ops.reduction import Sliding
from tensmith.te.expr import Axis, Expr


@dataclass(frozen=True)
class OverlapAdd(Primitive):
    """From ``[batch, channel, *window, *positions]``. The result is `image` from `starts` on."""

    image: Shape
    starts: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    fusion = Fusion.WINDOW

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_plain(x.dtype, "adding")
        require(
            x.rank == 2 + 2 * len(self.image), f"{x} does not hold windows of {list(self.image)}"
        )
        return TensorType((*x.shape[:2], *self.image), x.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        (x,), rank = inputs, len(self.image)
        result = np.zeros((*x.shape[:2], *static(self.image)), x.dtype)
        index = np.indices(x.shape[2:])
        moves = zip(
            index, index[rank:], self.dilations, self.strides, static(self.starts), strict=False
        )
        places = [tap * dilation + i * stride - start for tap, i, dilation, stride, start in moves]
        kept = np.all(
            [(i >= 0) & (i < n) for i, n in zip(places, result.shape[2:], strict=True)], 0
        )
        np.add.at(result, (slice(None), slice(None), *[i[kept] for i in places]), x[:, :, kept])  # type: ignore[arg-type]
        return result

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        (x,), rank = inputs, len(self.image)
        taps = [te.reduce_axis((0, size), f"k{a}") for a, size in enumerate(x.shape[2 : 2 + rank])]

        def element(batch: Axis, channel: Axis, *index: Axis) -> Expr:
            moves = zip(index, self.starts, taps, self.dilations, strict=True)
            offsets = [i + start - tap * dilation for i, start, tap, dilation in moves]
            positions = [offset // s for offset, s in zip(offsets, self.strides, strict=True)]
            exact = [offset % s == 0 for offset, s in zip(offsets, self.strides, strict=True)]
            where = te.all(*exact, inside(positions, x.shape[2 + rank :]))
            return te.sum(x[(batch, channel, *taps, *positions)], taps, where=where)

        return te.compute(self.lowered_type(x).shape, element, self.name)


def conv_transpose(
    x: Value,
    weight: Value,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    starts: Sequence[Dim],
    image: Sequence[Dim],
    groups: int,
) -> Value:
    """Weights are ``[in channels, out channels of a group, *window]``.

    The result is `image` from `starts` on, of the whole image that the windows cover.
    """
    channels, filters, *window = static(weight.shape)
    rank = len(window)
    require(groups > 0 and channels % groups == 0, f"{channels} channels make no {groups} groups")
    grouped = shapes.reshape(weight, (groups, channels // groups, filters, *window))
    weight = shapes.move_axis(grouped, 1, -1)
    if all(k % s == 0 and 1 in (s, d) for k, s, d in zip(window, strides, dilations, strict=True)):
        result = _by_phases(x, weight, strides, dilations)
        for axis, (start, size) in enumerate(zip(starts, image, strict=True), 2):
            result = shapes.fit(result, axis, size, start)
        return result
    ones = (1,) * rank
    pointwise = shapes.reshape(weight, (-1, channels // groups, *ones))
    columns = Conv(Sliding(ones, ((0, 0),) * rank, ones), groups)(x, pointwise)
    columns = shapes.reshape(columns, (x.shape[0], groups * filters, *window, *x.shape[2:]))
    return OverlapAdd(tuple(image), tuple(starts), strides, dilations)(columns)


def _by_phases(
    x: Value, weight: Value, strides: Sequence[int], dilations: tuple[int, ...]
) -> Value:
    """Pixels a stride apart use the same taps, so they are one plain convolution's channel."""
    groups, filters, *window, depth = static(weight.shape)
    rank, taps = len(window), [k // s for k, s in zip(window, strides, strict=True)]
    pairs = [size for pair in zip(taps, strides, strict=True) for size in pair]
    tap_axes = range(1, 1 + 2 * rank, 2)
    weight = shapes.flip(shapes.reshape(weight, (groups * filters, *pairs, depth)), tap_axes)
    weight = shapes.transpose(weight, (0, *[a + 1 for a in tap_axes], 1 + 2 * rank, *tap_axes))
    weight = shapes.reshape(weight, (groups * filters * math.prod(strides), depth, *taps))
    pads = tuple(((n - 1) * d,) * 2 for n, d in zip(taps, dilations, strict=True))
    phases = Conv(Sliding((1,) * rank, pads, dilations), groups)(x, weight)
    batch, _, *positions = phases.shape
    phases = shapes.reshape(phases, (batch, groups * filters, *strides, *positions))
    woven = shapes.transpose(
        phases, (0, 1, *[a + i for a in range(2, 2 + rank) for i in (rank, 0)])
    )
    image = [symbolic.product(pair) for pair in zip(positions, strides, strict=True)]
    return shapes.reshape(woven, (batch, groups * filters, *image))
