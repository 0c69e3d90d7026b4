"""Picks the template for a convolution or a matrix product."""

from typing import Any

from tensmith.core import dtypes, symbolic
from tensmith.core.target import Target
from tensmith.graph import Op, TensorType
from tensmith.kernels.cpu.conv_depthwise import DepthwiseConv
from tensmith.kernels.cpu.conv_geometry import Geometry
from tensmith.kernels.cpu.conv_planar import PlanarConv
from tensmith.kernels.cpu.conv_tiled import TiledConv
from tensmith.kernels.cpu.matmul import TiledMatmul
from tensmith.kernels.cpu.winograd import WinogradConv
from tensmith.kernels.template import Template
from tensmith.ops.movement import static
from tensmith.ops.products import Conv, MatMul

# With fewer channels, the transforms cost more than the products save.
_WINOGRAD_CHANNELS = 16
# On smaller images, F(4,3)'s fourfold weights take longer to read than to multiply.
_LARGE_PATCH_PIXELS = 12


def has_templates(op: Op, data: TensorType, weight: TensorType, is_constant: bool = True) -> bool:
    """Integers and empty tensors are left to the generic schedule.

    So is a single row times a matrix that changes, which is quicker read once than packed.
    """
    if not dtypes.is_float(data.dtype) or 0 in (data.size, weight.size):
        return False
    if isinstance(op, Conv):
        return not symbolic.symbols_in(weight.shape)
    rows = data.shape[-2] if weight.rank > 2 else symbolic.product(data.shape[:-1])
    return isinstance(op, MatMul) and (is_constant or rows != 1)


def select_template(op: Op, data: TensorType, weight: TensorType, target: Target) -> Template[Any]:
    if not isinstance(op, Conv):
        return TiledMatmul.chosen(data, weight, target)
    geometry = Geometry.of(op, data, weight.shape)
    if PlanarConv.suits(geometry):
        return PlanarConv.chosen(geometry, target)
    if DepthwiseConv.suits(geometry, target):
        return DepthwiseConv.chosen(geometry, target)
    return TiledConv.chosen(geometry, target)


def select_winograd(
    op: Op, data: TensorType, weight: TensorType, target: Target
) -> WinogradConv | None:
    if not isinstance(op, Conv):
        return None
    geometry = Geometry.of(op, data, weight.shape)
    wide = min(geometry.depth, geometry.filters) >= _WINOGRAD_CHANNELS
    if not wide or not WinogradConv.suits(geometry):
        return None
    return WinogradConv.chosen(
        geometry, 4 if min(static(geometry.result)) >= _LARGE_PATCH_PIXELS else 2, target
    )


def prefers_channels_first(conv: Conv, data: TensorType, weight: TensorType) -> bool:
    """Whether a convolution that is handed channels first does best to stay that way."""
    return has_templates(conv, data, weight) and PlanarConv.suits(
        Geometry.of(conv, data, weight.shape)
    )
