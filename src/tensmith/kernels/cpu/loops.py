"""Scheduling steps that every CPU kernel shares."""

from collections.abc import Sequence

from tensmith import te
from tensmith.core import dtypes, symbolic
from tensmith.core.symbolic import Dim
from tensmith.core.target import Target
from tensmith.te.expr import Axis

# Below this many element steps, waking other threads costs more than it saves.
_PARALLEL_WORK = 1 << 14
_ENOUGH_TASKS = 256
_TYPICAL_SIZE = 192  # most tiles divide it


def vector_lanes(target: Target, dtype: str) -> int:
    return target.vector_bytes // dtypes.itemsize(dtype)


def share_among_threads(stage: te.Stage, axes: Sequence[Axis], work: Dim) -> Axis:
    """Make one parallel loop of as many of the outer `axes` as give enough tasks.

    Returns the loop that now stands where the last of `axes` stood.
    """
    shared_already = stage.attachment or "parallel" in stage.kinds.values()
    if shared_already or symbolic.highest(work) < _PARALLEL_WORK:
        return axes[-1]
    count = 1
    while count < len(axes) and _steps(axes[:count]) < _ENOUGH_TASKS:
        count += 1
    tasks = stage.fuse(*axes[:count])
    stage.parallel(tasks)
    return tasks if count == len(axes) else axes[-1]


def _steps(axes: Sequence[Axis]) -> float:
    return symbolic.lowest(symbolic.product(axis.extent for axis in axes))


def typical(size: Dim) -> int:
    """What to plan for when a size is symbolic."""
    return size if isinstance(size, int) else int(min(size.hi, _TYPICAL_SIZE))


def guessed(size: Dim, each_symbol: int) -> int:
    """A size if all its symbols had one value, which follows an image down through its strides."""
    values = dict.fromkeys(symbolic.symbols_of(size), each_symbol)
    return max(symbolic.constant_of(symbolic.substitute(size, values)), 1)


def largest_divisor(count: Dim, limit: int) -> int:
    """The largest divisor of `count` up to `limit`; `limit` itself for a symbolic count."""
    if not isinstance(count, int):
        return limit
    return next(divisor for divisor in range(max(limit, 1), 0, -1) if count % divisor == 0)


def even_step(count: Dim, limit: int) -> int:
    """A step of at most `limit` that covers `count` in as few steps as `limit`, most evenly."""
    limit = max(limit, 1)
    return -(-count // -(-count // limit)) if isinstance(count, int) else limit
