"""The register tile: the one multiply-accumulate behind matmul, convolution and Winograd.

A tile keeps ``rows x lanes`` sums in registers. Each step of the reduction loads one row of a
weight panel and multiplies it by one broadcast scalar per row. Weights are packed panel by
panel, so that the tile reads them as a single stream.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith import te
from tensmith.core import dtypes, symbolic
from tensmith.core.abi import ALIGNMENT
from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Dim
from tensmith.core.target import Target
from tensmith.graph import Value
from tensmith.kernels.cpu.loops import (
    even_step,
    largest_divisor,
    share_among_threads,
    typical,
    vector_lanes,
)
from tensmith.ops import shapes
from tensmith.te.algebra import ravel
from tensmith.te.expr import Axis, Load, loads

_UNROLLED_STEPS = 4
# Each row may need an address register of its own.
_MAX_ROWS = 8
_MAX_VECTORS = 8
# Two multiply-adds and two loads a cycle, four cycles of latency: most cores since 2013.
_PER_CYCLE, _LATENCY = 2, 4
_LEAST_TASKS = 16


@dataclass(frozen=True)
class Tile:
    rows: int
    lanes: int

    def __repr__(self) -> str:
        return f"{self.rows}x{self.lanes}"


@dataclass(frozen=True)
class Blocking:
    """One task: `rows` rows against `panels` panels, one panel at a time."""

    rows: int
    panels: int

    def __repr__(self) -> str:
        return f"{self.rows}x{self.panels}"


def candidate_tiles(target: Target, dtype: str) -> Iterator[Tile]:
    spare = 1 if target.has_fused_multiply_add else 3  # the broadcast, and bare products
    for vectors in range(1, _MAX_VECTORS + 1):
        for rows in range(1, _MAX_ROWS + 1):
            held = vectors if rows > 1 else 1
            if rows * vectors + held + spare <= target.vector_registers:
                yield Tile(rows, vectors * vector_lanes(target, dtype))


def tile_cycles(tile: Tile, rows: Dim, columns: int, lanes: int) -> float:
    """Estimated cycles for one reduction step over a whole ``rows x columns`` result."""

    def pieces(total: int, step: int) -> list[tuple[int, int]]:
        return [(total // step, step), (int(total % step > 0), total % step)]

    def step_cycles(rows: int, vectors: int) -> float:
        reads = rows + vectors
        # Vectors come from the second-level cache, so they weigh more than broadcasts.
        traffic = (rows + 2 * vectors) / 32
        return max(rows * vectors / _PER_CYCLE, reads / _PER_CYCLE, _LATENCY) + traffic

    return sum(
        across * down * step_cycles(height, -(-width // lanes))
        for down, height in pieces(typical(rows), tile.rows)
        for across, width in pieces(columns, tile.lanes)
    )


def best_tile(rows: Dim, columns: int, dtype: str, target: Target) -> Tile:
    lanes = vector_lanes(target, dtype)
    return min(
        candidate_tiles(target, dtype),
        key=lambda t: (tile_cycles(t, rows, columns, lanes), t.lanes),
    )


def best_blocking(
    tile: Tile, rows: Dim, columns: Dim, row_bytes: int, panel_bytes: int, target: Target
) -> Blocking:
    """Keep whichever operand is reused in the second-level cache, and stream the other."""
    panels, tiles = -(-typical(columns) // tile.lanes), symbolic.ceil_div(rows, tile.rows)
    typical_tiles = -(-typical(rows) // tile.rows)
    budget = target.l2_bytes // 2
    if panels * panel_bytes <= budget and typical_tiles >= _LEAST_TASKS:
        in_first_level = target.l1_bytes // 2 // (row_bytes * tile.rows)
        return Blocking(
            tile.rows * max(min(in_first_level, typical_tiles // _LEAST_TASKS, 4), 1), panels
        )
    return Blocking(tile.rows * even_step(tiles, budget // (row_bytes * tile.rows)), 1)


def pack_panels(weight: Value, axis: int, lanes: int) -> Value:
    """Cut `axis` into panels of `lanes`, padded with zeros, and move the lanes to the end."""
    size = weight.shape[axis]
    assert isinstance(size, int)
    padded = shapes.pad(
        weight, [(0, -size % lanes if a == axis else 0) for a in range(weight.rank)]
    )
    cut = shapes.reshape(
        padded, (*weight.shape[:axis], -(-size // lanes), lanes, *weight.shape[axis + 1 :])
    )
    return shapes.transpose(cut, [a for a in range(cut.rank) if a != axis + 1] + [axis + 1])


def unpack_panels(packed: Array, axis: int, size: int) -> Array:
    cut = np.moveaxis(packed, -1, axis + 1)
    return cut.reshape(*cut.shape[:axis], -1, *cut.shape[axis + 2 :]).take(range(size), axis)


def accumulate_in_registers(stage: te.Stage, row: Axis, column: Axis) -> Axis:
    """Make `stage`, computed a tile at a time, the register tile. Returns its innermost loop."""
    others = [a for a in stage.leaf_axes if not a.reduces and a is not row and a is not column]
    *outer, depth = [axis for axis in stage.leaf_axes if axis.reduces]
    unrolled = largest_divisor(depth.extent, _UNROLLED_STEPS)
    unrolled = unrolled if unrolled > 1 else _UNROLLED_STEPS
    # A symbolic remainder would multiply the code by the remainders of rows and columns.
    steps, step = stage.split(depth, unrolled if isinstance(depth.extent, int) else 1)
    stage.reorder(*others, *outer, steps, step, row, column)
    stage.unroll(step)
    stage.unroll(row)
    stage.vectorize(column)
    return steps


def schedule_tiles(
    s: te.Schedule,
    out: te.Tensor,
    sums: te.Tensor,
    axes: Sequence[Axis],
    tile: Tile,
    blocking: Blocking,
) -> Axis:
    """Cover `out` with tiles of `sums`, whose last two axes are rows and columns.

    `axes` are those of `out`, ending in its rows and columns. Returns the loop over tasks.
    """
    stage = s[out]
    *batch, rows, columns = axes
    row_blocks, row_block = stage.split(rows, blocking.rows)
    tiles, row = stage.split(row_block, tile.rows)
    column_blocks, column_block = stage.split(columns, blocking.panels * tile.lanes)
    panels, lane = stage.split(column_block, tile.lanes)
    stage.reorder(*batch, row_blocks, column_blocks, panels, tiles, row, lane)
    stage.unroll(row)
    stage.vectorize(lane)
    op = s[sums].require_compute("tile")
    depth = symbolic.product(axis.extent for axis in op.reduce_axis)
    work = symbolic.product(out.shape) * depth // 8
    task = share_among_threads(stage, [*batch, row_blocks, column_blocks], work)
    s[sums].compute_at(stage, tiles)
    steps = accumulate_in_registers(s[sums], *op.axis[-2:])
    if blocking.panels == 1 and isinstance(depth, int) and column_blocks.extent != 1:
        _prefetch_next_panel(s[sums], steps, tile, blocking)
    return task


def _prefetch_next_panel(stage: te.Stage, steps: Axis, tile: Tile, blocking: Blocking) -> None:
    """Each tile fetches its share, so weights arrive from memory while this panel is multiplied."""
    op = stage.require_compute("prefetch")
    (*_, row, column), count = op.axis, blocking.rows // tile.rows
    share = -(-tile.lanes // count)
    if share * _UNROLLED_STEPS * dtypes.itemsize(op.body.dtype) > ALIGNMENT:
        return  # with so few tiles, the processor's own prefetching does as well
    (weights,) = [x for x in loads(op.body) if column.symbol in symbolic.symbols_in(x.indices)]
    sizes = [axis.extent for axis in op.reduce_axis]
    depth, position = symbolic.product(sizes), ravel([a.value for a in op.reduce_axis], sizes)
    first = {axis.symbol: 0 for axis in op.reduce_axis}
    *panel, _ = (symbolic.substitute(index, first) for index in weights.indices)
    ahead = depth * tile.lanes + (row.value % blocking.rows // tile.rows * depth + position) * share
    stage.prefetch(Load(weights.buffer, (*panel, ahead)), steps)
