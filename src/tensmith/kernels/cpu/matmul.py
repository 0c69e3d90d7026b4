"""The matrix product in register tiles, over a packed right operand."""

from dataclasses import dataclass

import numpy as np

from tensmith import te
from tensmith.core import dtypes, symbolic
from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Shape
from tensmith.core.target import Target
from tensmith.graph import TensorType, Value
from tensmith.kernels.cpu import tiles
from tensmith.kernels.template import Template, stage_tensor
from tensmith.ops import shapes
from tensmith.ops.movement import reshaped, static
from tensmith.ops.products import MatMul, batch_index
from tensmith.te.expr import Axis, Expr


@dataclass(frozen=True)
class TiledMatmul(Template[MatMul]):
    """The number of rows may be symbolic."""

    tile: tiles.Tile
    blocking: tiles.Blocking

    @staticmethod
    def chosen(data: TensorType, weight: TensorType, target: Target) -> "TiledMatmul":
        *batch, depth, columns = shape = static(weight.shape)
        rows = data.shape[-2] if batch else symbolic.product(data.shape[:-1])
        tile = tiles.best_tile(rows, columns, data.dtype, target)
        row_bytes = depth * dtypes.itemsize(data.dtype)
        blocking = tiles.best_blocking(
            tile, rows, columns, row_bytes, row_bytes * tile.lanes, target
        )
        return TiledMatmul(MatMul(), shape, tile, blocking)

    def pack(self, weight: Value) -> Value:
        """``[..., panel, depth, lane]``"""
        *batch, depth, columns = range(weight.rank)
        return tiles.pack_panels(
            shapes.transpose(weight, (*batch, columns, depth)), depth, self.tile.lanes
        )

    def unpack(self, packed: Array) -> Array:
        return np.swapaxes(
            tiles.unpack_panels(packed, packed.ndim - 3, self.weight_shape[-1]), -1, -2
        )

    def iteration_shape(self, result: Shape) -> Shape:
        """With one weight matrix for the whole batch, the batch is just more rows."""
        return result if len(self.weight_shape) > 2 else (symbolic.product(result[:-1]), result[-1])

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        data, packed = inputs
        shape, lanes = self.lowered_type(*inputs).shape, self.tile.lanes
        rows = reshaped(data, self.iteration_shape(data.shape))
        k = te.reduce_axis((0, data.shape[-1]), "k")

        def element(*index: Axis) -> Expr:
            *batch, row, column = index
            matrix = [0 if size == 1 else i for i, size in zip(batch, packed.shape, strict=False)]
            weight = packed[(*matrix, column // lanes, k, column % lanes)]
            return te.sum(rows[(*batch_index(rows, batch), row, k)] * weight, k)

        return reshaped(te.compute(self.iteration_shape(shape), element, "sums"), shape)

    def schedule(self, s: te.Schedule, out: te.Tensor, target: Target) -> None:
        axes = list(s[out].leaf_axes)
        tiles.schedule_tiles(s, out, stage_tensor(s, "sums"), axes, self.tile, self.blocking)
