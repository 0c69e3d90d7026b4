"""ONNX's constants, and its operators that reshape, cut and join tensors."""

import itertools
import math

import numpy as np

from tensmith.core.errors import UnsupportedError
from tensmith.core.symbolic import Dim
from tensmith.frontends.onnx.node import CONVERTERS, OnnxNode, converts
from tensmith.graph import Value, constant
from tensmith.ops import arithmetic, shapes
from tensmith.ops.base import normal_axes, normal_axis, require
from tensmith.ops.movement import Iota, static

_CONSTANT_TYPES = {
    "value": None,
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}

CONVERTERS.update(
    {
        "Identity": lambda node: node[0],
        "Flatten": lambda node: shapes.flatten(node[0], node.attribute("axis", 1)),
        "Unsqueeze": lambda node: shapes.unsqueeze(node[0], node.integers("axes", 1, since=13)),
        "Expand": lambda node: shapes.expand(node[0], node.integers("shape", 1, since=0)),
        "Gather": lambda node: shapes.take(node[0], node[1], node.attribute("axis", 0)),
        "Size": lambda node: constant(math.prod(static(node[0].shape)), "int64"),
    }
)


@converts("Constant")
def _constant(node: OnnxNode) -> Value:
    for name, dtype in _CONSTANT_TYPES.items():
        if (value := node.attribute(name, None)) is not None:
            return constant(value, dtype)
    raise UnsupportedError("only dense constants of numbers are supported")


@converts("ConstantOfShape")
def _constant_of_shape(node: OnnxNode) -> Value:
    fill = node.attribute("value", np.float32(0))
    return shapes.expand(constant(fill.reshape(())), node.integers("shape", 0, since=0))


@converts("Range")
def _range(node: OnnxNode) -> Value:
    start, limit, delta = (
        node.known(i, role).item() for i, role in enumerate(("start", "limit", "delta"))
    )
    require(delta != 0, "delta must not be zero")
    steps = arithmetic.cast(Iota(max(int(-((start - limit) // delta)), 0))(), node[0].dtype)
    return arithmetic.add(arithmetic.multiply(steps, delta), start)


@converts("Shape")
def _shape(node: OnnxNode) -> Value:
    return constant(
        static(node[0].shape[node.attribute("start", 0) : node.attribute("end", None)]), "int64"
    )


@converts("Reshape")
def _reshape(node: OnnxNode) -> Value:
    x, wanted = node[0], node.integers("shape", 1, since=5)
    if not node.attribute("allowzero", 0):
        require(0 not in wanted[x.rank :], f"the shape {wanted} copies an axis that {x.type} lacks")
        wanted = [size or x.shape[axis] for axis, size in enumerate(wanted)]
    return shapes.reshape(x, wanted)


@converts("Concat")
def _concat(node: OnnxNode) -> Value:
    axis = node.attribute("axis", 1) if node.opset < 4 else node.attribute("axis")
    return shapes.concat(node.all_inputs(), axis)


@converts("Squeeze")
def _squeeze(node: OnnxNode) -> Value:
    x, axes = node[0], node.integers("axes", 1, since=13, default=None)
    return shapes.squeeze(
        x, [a for a, size in enumerate(static(x.shape)) if size == 1] if axes is None else axes
    )


@converts("Transpose")
def _transpose(node: OnnxNode) -> Value:
    return shapes.transpose(node[0], node.attribute("perm", None) or range(node[0].rank)[::-1])


@converts("Slice")
def _slice(node: OnnxNode) -> Value:
    x = node[0]
    starts, ends = node.integers("starts", 1, since=10), node.integers("ends", 2, since=10)
    axes = node.integers("axes", 3, since=10, default=range(len(starts)))
    steps = node.integers("steps", 4, since=10, default=[1] * len(starts))
    require(
        len(starts) == len(ends) == len(axes) == len(steps),
        "starts, ends, axes and steps differ in length",
    )
    require(0 not in steps, "a step must not be zero")
    normal_axes(axes, x.rank)
    ranges: dict[int, tuple[Dim, int, Dim]] = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        (size,) = static((x.shape[axis],))
        # Unlike Python, ONNX keeps a backward slice that starts before the axis at element 0.
        picked = range(size)[max(start, -size) : end : step]
        ranges[axis % x.rank] = (
            picked.start if picked else 0,
            step if len(picked) > 1 else 1,
            len(picked),
        )
    return shapes.strided(x, ranges)


@converts("Split")
def _split(node: OnnxNode) -> list[Value]:
    x, count = node[0], len(node.proto.output)
    axis = normal_axis(node.attribute("axis", 0), x.rank)
    (size,) = static((x.shape[axis],))
    lengths = node.integers("split", 1, since=13, default=None)
    if not lengths:
        each = -(-size // max(count, 1))
        lengths = [max(min(each, size - each * part), 0) for part in range(count)]
    fits = len(lengths) == count and sum(lengths) == size and min(lengths) >= 0
    require(fits, f"cannot split an axis of {size} into {count} parts of {lengths}")
    starts = itertools.accumulate(lengths, initial=0)
    return [shapes.strided(x, {axis: (at, 1, n)}) for at, n in zip(starts, lengths, strict=False)]


@converts("Pad")
def _pad(node: OnnxNode) -> Value:
    x, amounts = node[0], node.integers("pads", 1, since=11)
    axes = node.integers("axes", 3, since=18, default=range(x.rank))
    require(
        len(amounts) == 2 * len(axes),
        f"{len(axes)} axes need {2 * len(axes)} pads, not {len(amounts)}",
    )
    pads = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        pads[normal_axis(axis, x.rank)] = int(before), int(after)
    fill = node.optional(2) if node.opset >= 11 else constant(node.attribute("value", 0.0), x.dtype)
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    return shapes.pad(x, pads, fill, mode)  # type: ignore[arg-type]


@converts("Tile")
def _tile(node: OnnxNode) -> Value:
    x, repeats = node[0], node.integers("repeats", 1, since=0)
    require(len(repeats) == x.rank, f"{x.type} needs {x.rank} repeats, not {len(repeats)}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = shapes.reshape(x, [size for _, n in pairs for size in (1, n)])
    tiled = shapes.expand(spaced, [size for pair in pairs for size in pair])
    return shapes.reshape(tiled, [count * size for count, size in pairs])


@converts("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: OnnxNode) -> Value:
    x, block = node[0], int(node.attribute("blocksize"))
    require(
        x.rank == 4 and block > 0,
        f"it needs an image and a positive block size, not {x.type} and {block}",
    )
    n, c, h, w = x.shape
    depth_first = node.choice("mode", "DCR", "CRD") == "DCR"
    if node.proto.op_type == "SpaceToDepth":
        cut = shapes.reshape(x, (n, c, h // block, block, w // block, block))
        moved = shapes.transpose(cut, (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4))
        return shapes.reshape(moved, (n, c * block * block, h // block, w // block))
    rest = c // (block * block)
    cut = shapes.reshape(
        x, (n, *((block, block, rest) if depth_first else (rest, block, block)), h, w)
    )
    moved = shapes.transpose(cut, (0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3))
    return shapes.reshape(moved, (n, rest, h * block, w * block))
