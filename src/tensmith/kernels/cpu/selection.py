"""Picks the template for a convolution or a matrix product."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensmith.core import dtypes, symbolic
from tensmith.core.target import Target
from tensmith.graph import Op, TensorType
from tensmith.kernels.cpu import winograd_costs
from tensmith.kernels.cpu.conv_depthwise import DepthwiseConv
from tensmith.kernels.cpu.conv_geometry import Geometry
from tensmith.kernels.cpu.conv_planar import PlanarConv
from tensmith.kernels.cpu.conv_tiled import TiledConv
from tensmith.kernels.cpu.matmul import TiledMatmul
from tensmith.kernels.cpu.winograd import WinogradConv
from tensmith.kernels.template import Candidate, Template
from tensmith.ops.products import Conv, MatMul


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


@dataclass(frozen=True)
class Workload:
    """A convolution or a matrix product. Winograd needs weights that are constant."""

    op: Conv | MatMul
    data: TensorType
    weight: TensorType
    is_constant: bool


def candidates(workload: Workload, target: Target, winograd: bool) -> Iterator[Candidate]:
    op, data, weight = workload.op, workload.data, workload.weight
    if not isinstance(op, Conv):
        yield from TiledMatmul.candidates(data, weight, target)
        return
    geometry = Geometry.of(op, data, weight.shape)
    if PlanarConv.suits(geometry):
        yield from PlanarConv.candidates(geometry, target)
    elif DepthwiseConv.suits(geometry, target):
        yield from DepthwiseConv.candidates(geometry, target)
    else:
        yield from TiledConv.candidates(geometry, target)
        if winograd and workload.is_constant:
            yield from winograd_costs.candidates(geometry, target)


@functools.lru_cache(maxsize=1024)
def default_template(workload: Workload, target: Target, winograd: bool) -> Template[Any]:
    return min(candidates(workload, target, winograd), key=lambda each: each[0])[1]


def select_template(workload: Workload, target: Target) -> Template[Any]:
    return default_template(workload, target, False)


def select_winograd(workload: Workload, target: Target) -> Template[Any] | None:
    best = default_template(workload, target, True) if isinstance(workload.op, Conv) else None
    return best if isinstance(best, WinogradConv) else None


def prefers_channels_first(conv: Conv, data: TensorType, weight: TensorType) -> bool:
    """Whether a convolution that is handed channels first does best to stay that way."""
    return has_templates(conv, data, weight) and PlanarConv.suits(
        Geometry.of(conv, data, weight.shape)
    )
