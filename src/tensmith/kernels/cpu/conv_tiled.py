"""Direct convolution in register tiles: rows are output pixels, lanes are a group's filters."""

import math
from dataclasses import dataclass

import numpy as np

from tensmith import te
from tensmith.core import symbolic
from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Shape
from tensmith.core.target import Target
from tensmith.graph import Value
from tensmith.kernels.cpu import generic, tiles
from tensmith.kernels.cpu.conv_geometry import Geometry
from tensmith.kernels.template import Template, stage_tensor
from tensmith.ops import shapes
from tensmith.ops.movement import reshaped, static
from tensmith.ops.products import Conv, arranged, parts
from tensmith.te.algebra import unravel
from tensmith.te.expr import Axis, Expr

# With this few channels, as in a network's first layer, the input is best read as it lies.
_FEW_CHANNELS = 8


def pack_filters(weight: Value, groups: int, lanes: int) -> Value:
    """``[group, panel, *window, input channel, lane]``"""
    grouped = shapes.reshape(weight, (groups, -1, *weight.shape[1:]))
    return tiles.pack_panels(
        shapes.transpose(grouped, (0, 1, *range(3, grouped.rank), 2)), 1, lanes
    )


def unpack_filters(packed: Array, shape: Shape) -> Array:
    weight_shape = static(shape)
    grouped = tiles.unpack_panels(packed, 1, weight_shape[0] // len(packed))
    return np.moveaxis(grouped, -1, 2).reshape(weight_shape)


@dataclass(frozen=True)
class TiledConv(Template[Conv]):
    """`staging` is where the input is first copied, to pad it or bring its channels last:
    nowhere (``none``), in each ``task``, or once for the ``whole`` kernel.
    """

    tile: tiles.Tile
    blocking: tiles.Blocking
    staging: str

    @staticmethod
    def chosen(geometry: Geometry, target: Target) -> "TiledConv":
        conv, filters = geometry.conv, geometry.filters
        tile = tiles.best_tile(geometry.pixels, filters, geometry.dtype, target)
        channel_bytes = geometry.depth * geometry.itemsize
        # Neighbouring pixels share most of their windows.
        row_bytes = channel_bytes * math.prod(map(min, conv.sliding.strides, geometry.window))
        panel_bytes = channel_bytes * geometry.taps * tile.lanes
        blocking = tiles.best_blocking(
            tile, geometry.pixels, filters, row_bytes, panel_bytes, target
        )
        copies = geometry.is_padded or _reads_channels_last(geometry) != conv.data_channels_last
        return TiledConv(conv, geometry.weight_shape, tile, blocking, "whole" if copies else "none")

    def pack(self, weight: Value) -> Value:
        return pack_filters(weight, self.plain.groups, self.tile.lanes)

    def unpack(self, packed: Array) -> Array:
        return unpack_filters(packed, self.weight_shape)

    def iteration_shape(self, result: Shape) -> Shape:
        batch, channels, image = parts(result, self.plain.result_channels_last)
        pixels, groups = symbolic.product(image), self.plain.groups
        if self.plain.result_channels_last:
            return batch, pixels, groups, channels // groups
        return batch, groups, channels // groups, pixels

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        data, packed = inputs
        geometry, lanes = Geometry.of(self.plain, data, self.weight_shape), self.tile.lanes
        channels_last = _reads_channels_last(geometry)
        source = geometry.padded(data, channels_last)
        taps, c = geometry.tap_axes(), te.reduce_axis((0, geometry.depth), "c")

        def total(batch: Axis, group: Axis, pixel: Axis, column: Axis) -> Expr:
            places = geometry.padded_places(unravel(pixel.value, geometry.result), taps)
            element = source[arranged(batch, group * geometry.depth + c, places, channels_last)]
            return te.sum(
                element * packed[(group, column // lanes, *taps, c, column % lanes)], [*taps, c]
            )

        sums = te.compute(
            (geometry.batch, self.plain.groups, geometry.pixels, geometry.filters), total, "sums"
        )
        shape = self.iteration_shape(geometry.result_shape)
        if self.plain.result_channels_last:
            result = te.compute(shape, lambda b, pixel, g, column: sums[b, g, pixel, column])
        else:
            result = te.compute(shape, lambda b, g, column, pixel: sums[b, g, pixel, column])
        return reshaped(result, geometry.result_shape)

    def schedule(self, s: te.Schedule, out: te.Tensor, target: Target) -> None:
        if self.plain.result_channels_last:
            batch, pixels, groups, columns = s[out].leaf_axes
        else:
            batch, groups, columns, pixels = s[out].leaf_axes
        axes = [batch, groups, pixels, columns]
        tiles.schedule_tiles(s, out, stage_tensor(s, "sums"), axes, self.tile, self.blocking)
        if self.staging != "none":
            padded = s[stage_tensor(s, "padded")]
            padded.compute_root()
            generic.schedule_map(s, padded, target)


def _reads_channels_last(geometry: Geometry) -> bool:
    return geometry.conv.data_channels_last or geometry.depth >= _FEW_CHANNELS
