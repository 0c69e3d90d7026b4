"""Blocked Winograd convolution, F(4,3) and F(2,3), for 3x3 windows at stride 1.

The image is cut into overlapping patches. Each is transformed, multiplied point by point with
transformed weights, and transformed back into a square of results. The products are 36 (or 16)
matrix products on the register tile, with 4 (or 2.25) times fewer multiplications than a direct
convolution. The transformed patches and the sums of a block meet in per-thread scratch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith import te
from tensmith.core import symbolic
from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Shape
from tensmith.core.target import Target
from tensmith.graph import Value, constant
from tensmith.kernels.cpu import generic, tiles
from tensmith.kernels.cpu.conv_geometry import Geometry
from tensmith.kernels.cpu.loops import even_step, share_among_threads, vector_lanes
from tensmith.kernels.template import Template, stage_tensor
from tensmith.ops import arithmetic, shapes
from tensmith.ops.movement import reshaped, static
from tensmith.ops.products import Conv
from tensmith.te.expr import Axis, Expr

Transform = Callable[[Sequence[Expr]], list[Expr]]
_LEAST_TASKS = 8


def _spread_4(d: Sequence[Expr]) -> list[Expr]:
    even_1, odd_1 = d[4] - d[2] * 4, d[3] - d[1] * 4
    even_2, odd_2 = d[4] - d[2], d[3] - d[1]
    first, last = (d[0] - d[2]) * 4 + even_2, (d[5] - d[3]) - odd_2 * 4
    return [first, even_1 + odd_1, even_1 - odd_1, even_2 + odd_2 * 2, even_2 - odd_2 * 2, last]


def _gather_4(m: Sequence[Expr]) -> list[Expr]:
    even_1, odd_1, even_2, odd_2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_1 + even_2,
        odd_1 + odd_2 * 2,
        even_1 + even_2 * 4,
        odd_1 + odd_2 * 8 + m[5],
    ]


def _spread_2(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]


def _gather_2(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]


@dataclass(frozen=True)
class _Form:
    """Polynomials are evaluated at `points` and at infinity. `scales` spare the inputs a factor."""

    points: tuple[int, ...]
    scales: tuple[float, ...]
    spread: Transform
    gather: Transform

    def weight_matrix(self) -> Array:
        """From a 3x3 window, flattened, to a transformed patch, flattened."""
        rows = [
            [scale, scale * x, scale * x * x]
            for x, scale in zip(self.points, self.scales, strict=True)
        ]
        along_one_axis = np.array([*rows, [0, 0, 1]])
        return np.kron(along_one_axis, along_one_axis)


_FORMS = {
    4: _Form((0, 1, -1, 2, -2), (1 / 4, -1 / 6, -1 / 6, 1 / 24, 1 / 24), _spread_4, _gather_4),
    2: _Form((0, 1, -1), (1, 1 / 2, 1 / 2), _spread_2, _gather_2),
}


def _pick(index: Expr, choices: list[Expr]) -> Expr:
    """Once the loop over `index` is unrolled, only the chosen expression is left."""
    result = choices[-1]
    for position in reversed(range(len(choices) - 1)):
        result = te.if_then_else(index == position, choices[position], result)
    return result


@dataclass(frozen=True)
class WinogradConv(Template[Conv]):
    """`side` is 4 or 2. The rows of `tile` and `blocking` are patches."""

    side: int
    tile: tiles.Tile
    blocking: tiles.Blocking

    @staticmethod
    def suits(geometry: Geometry) -> bool:
        sliding = geometry.conv.sliding
        plain = geometry.window == (3, 3) and sliding.strides == sliding.dilations == (1, 1)
        return (
            plain
            and geometry.is_fixed
            and geometry.conv.result_channels_last
            and geometry.dtype == "float32"
        )

    @staticmethod
    def chosen(geometry: Geometry, side: int, target: Target) -> "WinogradConv":
        down, across = _patch_counts(geometry, side)
        patches, points = down * across, (side + 2) ** 2
        tile = tiles.best_tile(patches, geometry.filters, geometry.dtype, target)
        runs, panels = -(-patches // tile.rows), -(-geometry.filters // tile.lanes)
        run_bytes = points * tile.rows * geometry.depth * geometry.itemsize
        fitting = target.l2_bytes // 4 // run_bytes
        if fitting >= 2 and runs * geometry.conv.groups >= 2 * _LEAST_TASKS:
            blocking = tiles.Blocking(tile.rows * 2, panels)
        else:
            blocking = tiles.Blocking(tile.rows * even_step(runs, 12), 1)
        return WinogradConv(geometry.conv, geometry.weight_shape, side, tile, blocking)

    def pack(self, weight: Value) -> Value:
        """``[group, panel, point, input channel, lane]``"""
        matrix = constant(_FORMS[self.side].weight_matrix().T, weight.dtype)
        points = arithmetic.matmul(shapes.reshape(weight, (-1, 9)), matrix)
        grouped = shapes.reshape(points, (self.plain.groups, -1, weight.shape[1], matrix.shape[1]))
        return tiles.pack_panels(shapes.transpose(grouped, (0, 1, 3, 2)), 1, self.tile.lanes)

    def unpack(self, packed: Array) -> Array:
        shape = static(self.weight_shape)
        points = tiles.unpack_panels(packed, 1, shape[0] // len(packed)).swapaxes(2, 3)
        weight = points @ np.linalg.pinv(_FORMS[self.side].weight_matrix()).T
        return np.asarray(weight, packed.dtype).reshape(shape)

    def iteration_shape(self, result: Shape) -> Shape:
        return (*result[:-1], self.plain.groups, result[-1] // self.plain.groups)

    def lower(self, *inputs: te.Tensor) -> te.Tensor:
        data, packed = inputs
        geometry = Geometry.of(self.plain, data, self.weight_shape)
        form, side, span, lanes = _FORMS[self.side], self.side, self.side + 2, self.tile.lanes
        down, across = _patch_counts(geometry, side)
        (top, _), (left, _) = self.plain.sliding.pads
        depth, filters = geometry.depth, geometry.filters
        grouped, patches = (geometry.batch, self.plain.groups), down * across

        padded = te.compute(
            (*grouped, down * side + 2, across * side + 2, depth),
            lambda b, g, y, x, c: geometry.read_padded(data, b, g * depth + c, [y - top, x - left]),
            "padded",
        )

        def spread_down(b: Axis, g: Axis, t: Axis, i: Axis, j: Axis, c: Axis) -> Expr:
            y, x = t // across * side, t % across * side
            return _pick(i, form.spread([padded[b, g, y + r, x + j, c] for r in range(span)]))

        half_spread = te.compute((*grouped, patches, span, span, depth), spread_down, "half_spread")

        def spread_across(b: Axis, g: Axis, t: Axis, i: Axis, j: Axis, c: Axis) -> Expr:
            return _pick(j, form.spread([half_spread[b, g, t, i, r, c] for r in range(span)]))

        spread = te.compute(half_spread.shape, spread_across, "spread")
        k = te.reduce_axis((0, depth), "k")

        def total(b: Axis, g: Axis, t: Axis, i: Axis, j: Axis, n: Axis) -> Expr:
            return te.sum(
                spread[b, g, t, i, j, k] * packed[g, n // lanes, i * span + j, k, n % lanes], k
            )

        sums = te.compute((*grouped, patches, span, span, filters), total, "sums")

        def gather_down(b: Axis, g: Axis, t: Axis, i: Axis, j: Axis, n: Axis) -> Expr:
            return _pick(i, form.gather([sums[b, g, t, r, j, n] for r in range(span)]))

        half_gathered = te.compute(
            (*grouped, patches, side, span, filters), gather_down, "half_gathered"
        )

        def gather_across(b: Axis, g: Axis, t: Axis, i: Axis, j: Axis, n: Axis) -> Expr:
            return _pick(j, form.gather([half_gathered[b, g, t, i, r, n] for r in range(span)]))

        gathered = te.compute((*grouped, patches, side, side, filters), gather_across, "gathered")

        def result(b: Axis, y: Axis, x: Axis, g: Axis, n: Axis) -> Expr:
            return gathered[b, g, y // side * across + x // side, y % side, x % side, n]

        shape = geometry.result_shape
        return reshaped(te.compute(self.iteration_shape(shape), result), shape)

    def schedule(self, s: te.Schedule, out: te.Tensor, target: Target) -> None:
        stage, lanes = s[out], vector_lanes(target, out.dtype)
        batch, y, x, group, filters = stage.leaf_axes
        down, across, i, j = stage.tile(y, x, self.side, self.side)
        blocks, patch = stage.split(stage.fuse(down, across), self.blocking.rows)
        filter_blocks, filter_block = stage.split(filters, self.blocking.panels * self.tile.lanes)
        vectors, lane = stage.split(filter_block, lanes)
        stage.reorder(batch, group, blocks, filter_blocks, patch, vectors, i, j, lane)
        stage.unroll(j)
        stage.vectorize(lane)
        work = symbolic.product([*out.shape, self.weight_shape[1]])
        task = share_among_threads(stage, [batch, group, blocks, filter_blocks], work)
        _place_first_pass(s[stage_tensor(s, "half_gathered")], stage, vectors)
        self._schedule_products(s, stage, task)

        spread, padded = s[stage_tensor(s, "spread")], s[stage_tensor(s, "padded")]
        *outer, i, j, channels = spread.leaf_axes
        vectors, lane = spread.split(channels, lanes)
        spread.reorder(vectors, i, j, lane)
        spread.unroll(j)
        spread.vectorize(lane)
        _place_first_pass(s[stage_tensor(s, "half_spread")], spread, vectors)
        whole_rows = filter_blocks.extent == 1
        if whole_rows:
            spread.compute_at(stage, task)
        else:  # tasks that split the filters share one transformed input
            spread.compute_root()
            outer[-1] = share_among_threads(spread, outer, work)
        padded.compute_at(spread, outer[-1])
        generic.schedule_map(s, padded, target, threads=False)

    def _schedule_products(self, s: te.Schedule, host: te.Stage, task: Axis) -> None:
        sums = stage_tensor(s, "sums")
        registers, stage = s[s.cache_write(sums, "local")], s[sums]
        *_, patches, i, j, filters = stage.leaf_axes
        runs, panels, row, lane = stage.tile(patches, filters, self.tile.rows, self.tile.lanes)
        stage.reorder(panels, i, j, runs, row, lane)
        stage.unroll(row)
        stage.vectorize(lane)
        stage.compute_at(host, task)
        registers.compute_at(stage, runs)
        *_, patches, _, _, filters = registers.require_compute("tile").axis
        tiles.accumulate_in_registers(registers, patches, filters)


def _place_first_pass(stage: te.Stage, host: te.Stage, vectors: Axis) -> None:
    """One vector of one patch, a column at a time, so that a column's results share their sums."""
    *_, i, j, lane = stage.leaf_axes
    stage.compute_at(host, vectors)
    stage.reorder(j, i)
    stage.unroll(i)
    stage.vectorize(lane)


def _patch_counts(geometry: Geometry, side: int) -> tuple[int, int]:
    height, width = static(geometry.result)
    return -(-height // side), -(-width // side)
