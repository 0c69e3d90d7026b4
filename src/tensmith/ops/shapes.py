"""Shape operators as front ends see them. One that changes nothing makes no node."""

from collections.abc import Sequence

from tensmith.core import dtypes, symbolic
from tensmith.core.symbolic import Dim
from tensmith.graph import Value, constant
from tensmith.ops.base import normal_axes, normal_axis, permute, require
from tensmith.ops.elementwise import broadcast_shape
from tensmith.ops.movement import Broadcast, Concat, Gather, Pad, PadMode, Reshape, Slice, Transpose


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be -1, and takes whatever is left."""
    sizes = list(shape)
    complaint = f"cannot reshape {list(x.shape)} to {sizes}"
    if -1 in sizes:
        known = symbolic.product(size for size in sizes if size != -1)
        require(sizes.count(-1) == 1 and known != 0 and x.type.size % known == 0, complaint)
        sizes[sizes.index(-1)] = x.type.size // known
    return x if tuple(sizes) == x.shape else Reshape(tuple(sizes))(x)


def with_rank(x: Value, rank: int) -> Value:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    dropped = normal_axes(axes, x.rank)
    require(
        all(x.shape[a] == 1 for a in dropped),
        f"the axes {list(axes)} of {x.type} are not of size 1",
    )
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = normal_axes(axes, rank)
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def flatten(x: Value, axis: int) -> Value:
    """A matrix whose rows are the axes before `axis`."""
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for a tensor of rank {x.rank}")
    return reshape(x, [symbolic.product(x.shape[:axis]), symbolic.product(x.shape[axis:])])


def transpose(x: Value, order: Sequence[int]) -> Value:
    op = Transpose(tuple(order)).checked(x.rank)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return reshape(x, permute(x.shape, order)) if moved == sorted(moved) else op(x)


def expand(x: Value, shape: Sequence[Dim]) -> Value:
    """Broadcast `x` and `shape` against each other."""
    rank = max(x.rank, len(shape))
    x = with_rank(x, rank) if x.rank else x
    result = broadcast_shape([x.shape, (1,) * (rank - len(shape)) + tuple(shape)])
    return x if result == x.shape else Broadcast(result)(x)


def full(shape: Sequence[Dim], fill: dtypes.Scalar, dtype: str) -> Value:
    return expand(constant(fill, dtype), shape)


def concat(values: Sequence[Value], axis: int) -> Value:
    op = Concat(normal_axis(axis, values[0].rank))
    op.result_types(values)
    filled = [value for value in values if value.shape[op.axis] != 0] or values[:1]
    return filled[0] if len(filled) == 1 else op(*filled)


def take(x: Value, indices: Value, axis: int) -> Value:
    return Gather(normal_axis(axis, x.rank))(x, indices)


def strided(x: Value, ranges: dict[int, tuple[Dim, int, Dim]]) -> Value:
    """`ranges` gives ``(start, step, count)`` for some axes; the others stay whole."""
    picks = [ranges.get(axis, (0, 1, size)) for axis, size in enumerate(x.shape)]
    if picks == [(0, 1, size) for size in x.shape]:
        return x
    return Slice(*zip(*picks, strict=True))(x)


def pad(
    x: Value, pads: Sequence[tuple[int, int]], fill: Value | None = None, mode: PadMode = "constant"
) -> Value:
    """A negative amount crops. Modes that repeat the tensor repeat what is left of it."""
    require(len(pads) == x.rank, f"{2 * len(pads)} pads do not match a tensor of rank {x.rank}")
    added = tuple((max(before, 0), max(after, 0)) for before, after in pads)
    crops = [(max(-before, 0), max(-after, 0)) for before, after in pads]

    def cropped(x: Value) -> Value:
        return strided(x, {a: (crop[0], 1, x.shape[a] - sum(crop)) for a, crop in enumerate(crops)})

    def padded(x: Value) -> Value:
        value = constant(0, x.dtype) if fill is None else reshape(fill, ())
        return Pad(added, mode)(x, value) if any(map(any, added)) else x

    return cropped(padded(x)) if mode == "constant" else padded(cropped(x))
