"""Random legal schedules keep the result, and stay inside their buffers."""

import os
import random

import numpy as np
import pytest
from guarded_memory import guarded

import tensmith
from tensmith import te
from tensmith.core.errors import ScheduleError

SEEDS = range(int(os.environ.get("TENSMITH_TEST_SEEDS", "250")))


def size(rng, low=1, high=13):
    """A value, and either that value or a variable that will take it."""
    value = rng.randint(low, high)
    return value, te.var(f"n{value}") if rng.random() < 0.25 else value


def matmul_relu(rng):
    (m, M), (n, N), (k, K) = size(rng), size(rng), size(rng)
    a, b = te.placeholder((M, K), name="a"), te.placeholder((K, N), name="b")
    r = te.reduce_axis((0, K), "r")
    c = te.compute((M, N), lambda i, j: te.sum(a[i, r] * b[r, j], r), "c")
    d = te.compute((M, N), lambda i, j: te.max(c[i, j], 0) + 1, "d")
    return [a, b, d], [(m, k), (k, n)], lambda a, b: np.maximum(a @ b, 0) + 1


def padded_convolution(rng):
    (h, H), (w, W), stride = size(rng, 2), size(rng, 2), rng.randint(1, 2)
    x, f = te.placeholder((H, W), name="x"), te.placeholder((3, 3), name="f")
    twice = te.compute((H, W), lambda i, j: x[i, j] * 2, "twice")
    padded = te.compute(
        (H + 2, W + 2),
        lambda i, j: te.if_then_else(
            te.all(i >= 1, i <= H, j >= 1, j <= W), twice[i - 1, j - 1], 0
        ),
        "padded",
    )
    p, q = te.reduce_axis((0, 3), "p"), te.reduce_axis((0, 3), "q")
    y = te.compute(
        ((H - 1) // stride + 1, (W - 1) // stride + 1),
        lambda i, j: te.sum(padded[i * stride + p, j * stride + q] * f[p, q], [p, q]),
        "y",
    )

    def expected(x, f):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x * 2, 1), (3, 3))
        return np.einsum("ijpq,pq->ij", windows[::stride, ::stride], f)

    return [x, f, y], [(h, w), (3, 3)], expected


def two_readers(rng):
    (h, H), (w, W) = size(rng), size(rng)
    x = te.placeholder((H, W), name="x")
    shifted = te.compute((H, W), lambda i, j: x[i, j] + j, "shifted")
    r = te.reduce_axis((0, W), "r")
    top = te.compute((H,), lambda i: te.max(shifted[i, r], axis=r), "top")
    y = te.compute((H, W), lambda i, j: shifted[i, W - 1 - j] - top[i], "y")

    def expected(x):
        shifted = x + np.arange(w)
        return shifted[:, ::-1] - shifted.max(1, keepdims=True)

    return [x, y], [(h, w)], expected


def reshaped_stencil(rng):
    (h, H), (w, W) = size(rng, 3), size(rng, 2)
    x = te.placeholder((H, W), name="x")
    turned = te.compute((W, H), lambda i, j: x[j, i] - 1, "turned")
    blur = te.compute((W, H - 2), lambda i, j: turned[i, j] + turned[i, j + 2], "blur")
    y = te.compute((W * (H - 2),), lambda i: blur[i // (H - 2), i % (H - 2)] * 3, "y")
    return [x, y], [(h, w)], lambda x: ((x.T[:, :-2] + x.T[:, 2:] - 2) * 3).ravel()


def running_sum_and_lookup(rng):
    (n, N), (w, W) = size(rng), size(rng)
    x, picks = te.placeholder((N, W), name="x"), te.placeholder((N,), name="picks")
    r = te.reduce_axis((1, N + 1), "r")
    sums = te.compute((N, W), lambda i, j: te.sum(x[r - 1, j], r, where=r <= i + 1), "sums")
    y = te.compute((N, W), lambda i, j: sums[picks[i].astype("int32") % N, j], "y")
    return [x, picks, y], [(n, w), (n,)], lambda x, picks: x.cumsum(0)[picks.astype(int) % n]


PROGRAMS = [matmul_relu, padded_convolution, two_readers, reshaped_stencil, running_sum_and_lookup]


def random_step(rng, schedule):
    """Take one random scheduling step and describe it. An illegal one raises."""
    stage = rng.choice([each for each in schedule.stages if each.leaf_axes])
    tensor, leaves = stage.outputs[0], stage.leaf_axes
    axis, source = rng.choice(leaves), rng.choice(stage.op.input_tensors)
    first = rng.randrange(len(leaves))
    steps = [
        (stage.split, axis, rng.randint(1, 6)),
        (stage.split, axis, rng.randint(2, 4)),
        (stage.split, axis, None, rng.randint(1, 4)),
        (stage.tile, axis, rng.choice(leaves), rng.randint(1, 4), rng.randint(1, 5)),
        (stage.fuse, *leaves[first : first + 2]),
        (stage.reorder, *rng.sample(leaves, len(leaves))),
        (stage.vectorize, axis),
        (stage.vectorize, leaves[-1]),
        (stage.unroll, axis),
        (stage.parallel, axis),
        (stage.partition, axis),
        (schedule[source].compute_at, stage, axis),
        (schedule[source].compute_at, stage, axis),
        (rng.choice(schedule.stages).compute_at, stage, axis),
        (stage.compute_inline,),
        (stage.prefetch, source, axis, rng.randint(1, 3)),
        (schedule.cache_read, source, "local", [tensor]),
        (schedule.cache_write, tensor, "local"),
        (schedule.rfactor, tensor, axis, rng.randint(0, tensor.ndim)),
    ]
    step, *args = rng.choice(steps)
    step(*args)
    return step.__name__


def random_schedule(rng, args):
    """Steps that are refused, at once or when lowered, are left out."""
    seeds, names = [], []

    def replay(chosen):
        schedule = te.create_schedule(args[-1].op)
        return schedule, [random_step(random.Random(seed), schedule) for seed in chosen]

    for _ in range(rng.randint(4, 20)):
        seed = rng.random()
        try:
            schedule, taken = replay([*seeds, seed])
            tensmith.lower(schedule, args)
        except ScheduleError:
            continue
        seeds, names = [*seeds, seed], taken
    return replay(seeds)[0], names


@pytest.mark.parametrize("seed", SEEDS)
def test_random_schedule_keeps_the_result(seed):
    rng = random.Random(seed)
    args, shapes, reference = PROGRAMS[seed % len(PROGRAMS)](rng)
    schedule, _ = random_schedule(rng, args)
    numbers = np.random.default_rng(seed)
    # Small whole numbers make every order of summation exact.
    inputs = [numbers.integers(-9, 10, shape).astype("float32") for shape in shapes]
    expected = reference(*inputs)
    function = tensmith.build(schedule, args)
    for at_end in (True, False):
        arrays = [guarded(x, at_end) for x in (*inputs, np.full(expected.shape, np.nan, "float32"))]
        function(*arrays)
        assert np.array_equal(arrays[-1], expected), tensmith.lower(schedule, args)


def test_the_random_schedules_use_every_step():
    used = set()
    for seed in range(60):
        rng = random.Random(seed)
        used.update(random_schedule(rng, PROGRAMS[seed % len(PROGRAMS)](rng)[0])[1])
    assert used == {
        *("split", "tile", "fuse", "reorder", "vectorize", "unroll", "parallel", "compute_at"),
        *("compute_inline", "prefetch", "cache_read", "cache_write", "rfactor", "partition"),
    }
