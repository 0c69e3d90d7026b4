"""The candidates for a Winograd convolution, and their estimated cycles."""

import itertools
import math
from collections.abc import Iterator

from tensmith.core.target import Target
from tensmith.kernels.cpu import costs
from tensmith.kernels.cpu.conv_geometry import Geometry
from tensmith.kernels.cpu.loops import vector_lanes
from tensmith.kernels.cpu.tiles import Blocking, Tile
from tensmith.kernels.cpu.winograd import WinogradConv, patch_grid
from tensmith.kernels.cpu.winograd_forms import forms
from tensmith.kernels.template import Candidate
from tensmith.ops.movement import static

# Rounding errors may grow this many times, to about 1e-5 of the largest result.
MAX_AMPLIFICATION = 20
# With fewer channels, the transforms cost more than the products save.
_LEAST_CHANNELS = 8
_SIDES_TRIED, _TILES_TRIED = 4, 3

# Cycles for each vector that a pass writes: a part that is fixed, and one for each input.
_PASS_VECTOR, _PASS_INPUT = 0.5, 0.3
_SPREAD_BYTE, _GATHER_BYTE = 0.095, 0.022  # through the second-level cache
_PATCH_START = 20.0


def legal_sides(geometry: Geometry) -> list[tuple[int, ...]]:
    conv = geometry.conv
    suits = geometry.dtype == "float32" and conv.result_channels_last
    if (
        not suits
        or min(geometry.depth, geometry.filters) < _LEAST_CHANNELS
        or len(geometry.window) > 3
    ):
        return []
    axes = zip(geometry.window, conv.sliding.strides, conv.sliding.dilations, strict=True)
    choices = [
        [(1, 1.0)]
        + [
            (side, form.amplification)
            for side, form in forms(size, stride).items()
            if dilation == 1
        ]
        for size, stride, dilation in axes
    ]
    return [
        tuple(side for side, _ in choice)
        for choice in itertools.product(*choices)
        if math.prod(growth for _, growth in choice) <= MAX_AMPLIFICATION
    ][1:]


def candidates(geometry: Geometry, target: Target) -> Iterator[Candidate]:
    usual = geometry.typical
    plans = [_Plan(usual, sides, target) for sides in legal_sides(geometry)]
    for plan in sorted(plans, key=_Plan.least_cycles)[:_SIDES_TRIED]:
        for tile in costs.good_tiles(plan.product, target, usual != geometry)[:_TILES_TRIED]:
            panels = -(-geometry.filters // tile.lanes)
            for rows in costs.row_blocks(plan.product.rows, tile, target.cores):
                widths = {panels, -(-panels // target.cores)}
                choices = [(width, "task") for width in sorted(widths)] + [(1, "whole")] * (
                    panels > 1
                )
                for width, staging in choices:
                    knobs = plan.sides, tile, Blocking(rows, width), staging
                    template = WinogradConv(geometry.conv, geometry.weight_shape, *knobs)
                    yield plan.cycles(*knobs[1:]), template


class _Plan:
    """One choice of sides. Sizes are those of one group, and transforms those of one patch."""

    def __init__(self, geometry: Geometry, sides: tuple[int, ...], target: Target) -> None:
        self.sides, self._target, self._geometry = sides, target, geometry
        axes = list(zip(sides, geometry.window, geometry.conv.sliding.strides, strict=True))
        along = [forms(size, stride)[side] for side, size, stride in axes if side > 1]
        taps = math.prod(size for side, size, _ in axes if side == 1)
        size, self._lanes = geometry.itemsize, vector_lanes(target, geometry.dtype)
        self._points = math.prod(form.points for form in along)
        row_bytes = taps * geometry.depth * size
        self.product = costs.Product(
            geometry.conv.groups,
            math.prod(static(patch_grid(geometry, sides))),
            (taps, geometry.depth),
            geometry.filters,
            geometry.dtype,
            row_bytes,
            row_bytes,
        )
        self._weights = self._points * row_bytes * geometry.filters
        spread = _pass_cycles([(form.span, form.points) for form in along])
        gather = _pass_cycles([(form.points, form.side) for form in along])
        moved = self._points * target.vector_bytes
        self._spread = (
            taps * -(-geometry.depth // self._lanes) * (spread + moved * _SPREAD_BYTE)
            + _PATCH_START
        )
        self._gather = (
            -(-geometry.filters // self._lanes) * (gather + moved * _GATHER_BYTE) + _PATCH_START
        )

    def least_cycles(self) -> float:
        product = self.product
        compute = self._points * product.rows * product.depth * product.columns / self._lanes / 2
        transforms = product.rows * (self._spread + self._gather)
        return costs.overlapped(compute, self._weights * costs.MEMORY_BYTE) + transforms

    def cycles(self, tile: Tile, blocking: Blocking, staging: str) -> float:
        product, target, geometry = self.product, self._target, self._geometry
        tasks, size = costs.Tasks(product, tile, blocking, target), geometry.itemsize
        patch = self._points * product.row_bytes
        spread, panel = tasks.rows * patch, patch * tile.lanes
        sums = tasks.rows * self._points * tile.lanes * size
        batch, pixels, *image = static((geometry.batch, geometry.pixels, *geometry.image))
        inputs = batch * math.prod(image) * geometry.depth * size
        results = batch * pixels * geometry.filters * size
        missed = costs.misses(spread + sums + panel, target)
        reads = tasks.input_reads(missed, missed)
        shared = results + 2 * missed * product.rows * self._points * product.columns * size
        cycles, before = product.rows * self._gather, 0.0
        if staging == "task":
            shared += inputs * tasks.across + product.rows * patch * missed * (reads + 1)
            cycles += product.rows * self._spread * tasks.across
        else:
            shared += product.rows * patch * reads
            cycles += costs.handed_cycles(product.rows * patch * tasks.sharers() * 2, target)
            spreading = product.rows * self._spread + costs.shared_cycles(
                inputs + product.rows * patch, target
            )
            before = costs.LAUNCH + spreading * product.count / target.cores
        compute = self._points * costs.tile_cycles(product, tile, target)
        cycles += tasks.with_weights(compute, self._weights, spread + sums)
        return before + tasks.elapsed(cycles + costs.shared_cycles(shared, target))


def _pass_cycles(passes: list[tuple[int, int]]) -> float:
    """For one vector. Each pass takes its axis from one length to another."""
    total, vectors = 0.0, float(math.prod(before for before, _ in passes))
    for before, after in passes:
        vectors *= after / before
        total += vectors * (_PASS_VECTOR + _PASS_INPUT * before)
    return total
