"""The sizes of one convolution, and the padded copy of its input that several kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensmith import te
from tensmith.core import dtypes, symbolic
from tensmith.core.symbolic import Dim, Shape
from tensmith.graph import TensorType
from tensmith.ops.movement import inside, static
from tensmith.ops.products import Conv, arranged, parts
from tensmith.te.expr import Axis, Expr, ExprLike


@dataclass(frozen=True)
class Geometry:
    """`depth` and `filters` count the input and output channels of one group."""

    conv: Conv
    dtype: str
    batch: Dim
    depth: int
    filters: int
    window: tuple[int, ...]
    image: Shape
    result: Shape

    @staticmethod
    def of(conv: Conv, data: TensorType | te.Tensor, weight_shape: Shape) -> "Geometry":
        batch, _, image = parts(data.shape, conv.data_channels_last)
        filters, depth, window = parts(static(weight_shape), False)
        result = conv.sliding.result_shape(image, window)
        return Geometry(
            conv, data.dtype, batch, depth, filters // conv.groups, window, image, result
        )

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.conv.groups * self.filters, self.depth, *self.window)

    @property
    def is_fixed(self) -> bool:
        return not symbolic.symbols_in(self.image)

    @property
    def pixels(self) -> Dim:
        return symbolic.product(self.result)

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.dtype)

    @property
    def is_padded(self) -> bool:
        return any(map(any, self.conv.sliding.pads))

    @property
    def padded_image(self) -> Shape:
        return tuple(
            n + sum(pads) for n, pads in zip(self.image, self.conv.sliding.pads, strict=True)
        )

    @property
    def result_shape(self) -> Shape:
        channels: Dim = self.conv.groups * self.filters
        return arranged(self.batch, channels, self.result, self.conv.result_channels_last)

    def tap_axes(self) -> list[Axis]:
        return [te.reduce_axis((0, size), f"k{axis}") for axis, size in enumerate(self.window)]

    def read_padded(self, data: te.Tensor, batch: Expr, channel: Expr, places: list[Expr]) -> Expr:
        """An element of the input, or zero outside it. `places` count from the unpadded corner."""
        pixel = data[arranged(batch, channel, places, self.conv.data_channels_last)]
        return te.if_then_else(inside(places, self.image), pixel, 0)

    def padded(self, data: te.Tensor, channels_last: bool) -> te.Tensor:
        def element(*index: Axis) -> Expr:
            batch, channel, position = parts(index, channels_last)
            pads = zip(position, self.conv.sliding.pads, strict=True)
            places = [i - before for i, (before, _) in pads]
            pixel = data[arranged(batch, channel, places, self.conv.data_channels_last)]
            return te.if_then_else(self.conv.sliding.within(places, self.image), pixel, 0)

        channels: Dim = self.conv.groups * self.depth
        return te.compute(
            arranged(self.batch, channels, self.padded_image, channels_last), element, "padded"
        )

    def padded_places(self, position: Sequence[ExprLike], taps: list[Axis]) -> list[Expr]:
        sliding = self.conv.sliding
        return [
            i + before
            for i, (before, _) in zip(sliding.places(position, taps), sliding.pads, strict=True)
        ]
