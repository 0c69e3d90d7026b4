"""Calling what `tensmith.build` returns, `te.extern` included."""

import numpy as np
import pytest
from guarded_memory import guarded

import tensmith
from tensmith import TensmithError, te


def built(*args, **options):
    return tensmith.build(te.create_schedule(args[-1].op), args, **options)


@pytest.fixture(scope="module")
def differences():
    n = te.var("n")
    a = te.placeholder((2 * n + 1,), name="a")
    return built(a, te.compute((n,), lambda i: a[2 * i + 2] - a[2 * i], "b"), name='my "add"\n')


def test_sizes_come_from_the_arguments(differences):
    for n in (0, 1, 5):
        a, out = np.arange(2 * n + 1, dtype="float32") ** 2, tensmith.nd.empty((n,))
        differences['my "add"\n'](tensmith.nd.array(a), out)
        np.testing.assert_array_equal(out.numpy(), np.diff(a[::2]))


def test_an_output_may_overlap_an_input(differences):
    a = np.arange(21, dtype="float32") ** 2
    expected = np.diff(a[::2])
    differences(a, a[11:])
    np.testing.assert_array_equal(a[11:], expected)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ([np.zeros(5, "f")], "takes 2 arrays"),
        ([np.zeros(5, "f"), np.zeros(3, "f")], r"'b' .*must have shape \(2,\), not \(3,\)"),
        ([np.zeros(4, "f"), np.zeros(1, "f")], r"'a' .*must have shape \(3,\), not \(4,\)"),
        ([np.zeros((5, 1), "f"), np.zeros(2, "f")], "must have shape"),
        ([np.zeros(5, "d"), np.zeros(2, "f")], "must have dtype float32, not float64"),
        ([np.zeros(5, "f"), np.zeros(4, "f")[::2]], "writable, C-contiguous"),
        ([np.zeros(5, "f"), [0.0, 0.0]], "writable, C-contiguous"),
    ],
)
def test_bad_arguments(differences, args, complaint):
    with pytest.raises(TensmithError, match=f"(?s){complaint}"):
        differences(*args)


def test_sizes_that_would_read_out_of_bounds_are_refused_at_the_call():
    a = te.placeholder((te.var("n"),), name="a")
    function = built(a, te.compute((te.var("m"),), lambda i: a[i], "b"))
    function(np.ones(3, "f"), out := np.zeros(2, "f"))
    assert out.tolist() == [1, 1]
    with pytest.raises(TensmithError, match=r"'b' reads a\[i\], outside a"):
        function(np.ones(3, "f"), np.zeros(4, "f"))


def test_a_size_must_show_in_some_shape():
    with pytest.raises(TensmithError, match="'n' cannot be found from the shapes"):
        built(te.compute((2,), lambda i: i + te.var("n")))


def test_a_library_is_saved_loaded_and_timed(differences, tmp_path):
    differences.export_library(tmp_path / "lib.tar")
    loaded = tensmith.load_module(tmp_path / "lib.tar")
    a, out = np.arange(7, dtype="float32"), np.zeros(3, "f")
    timing = loaded.time_evaluator(loaded.entry_name, tensmith.cpu(), number=2, repeat=3)(a, out)
    assert out.tolist() == [2, 2, 2]
    assert len(timing.results) == 3


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_an_index_from_data_is_checked(vectorized, bad):
    table, picks = te.placeholder((5,)), te.placeholder((11,), "int64")
    out = te.compute((11,), lambda i: table[picks[i]])
    s = te.create_schedule(out.op)
    (s[out].vectorize if vectorized else s[out].parallel)(out.op.axis[0])
    function = tensmith.build(s, [table, picks, out])
    values, indices, result = guarded(np.arange(5, dtype="f")), np.arange(11) % 5, np.zeros(11, "f")
    with pytest.raises(TensmithError, match="an index is out of range"):
        function(values, np.where(np.arange(11) == 7, bad, indices), result)
    function(values, indices, result)
    assert result.tolist() == indices.tolist()


def test_extern_sorts_rows_between_scheduled_stages():
    rows, columns = te.var("rows"), te.var("columns")
    a = te.placeholder((rows, columns), name="a")
    negated = te.compute(a.shape, lambda i, j: -a[i, j])

    def insertion_sort(b, ins, outs):
        (source,), (out,) = ins, outs
        with b.for_range(0, rows, "row", "parallel") as row:
            hole = b.allocate("int64")
            with b.for_range(0, columns, "column") as column:
                b.store(hole, (), column)
                value = source[row, column]
                with b.while_loop(
                    te.if_then_else(hole[()] > 0, out[row, hole[()] - 1] > value, False)
                ):
                    b.store(out, (row, hole[()]), out[row, hole[()] - 1])
                    b.store(hole, (), hole[()] - 1)
                b.store(out, (row, hole[()]), value)

    ordered = te.extern(a.shape, [negated], insertion_sort, "sort")
    function = built(a, te.compute(a.shape, lambda i, j: -ordered[i, j]))
    x = np.random.default_rng(0).standard_normal((40, 23), "float32")
    function(x, out := np.empty_like(x))
    np.testing.assert_array_equal(out, np.sort(x)[:, ::-1])


def test_extern_with_several_outputs_branches_and_limits_from_data():
    values, limits = te.placeholder((8,), "int32"), te.placeholder((2,), "int32")

    def histogram(b, ins, outs):
        counts, negatives = outs
        b.store(negatives, (), 0)
        with b.for_range(0, 4, kind="vectorized") as i:
            b.store(counts, i, 0)
        with b.for_range(limits[0], limits[1]) as i:
            with b.if_scope(values[i] < 0):
                b.store(negatives, (), negatives[()] + 1)
            with b.else_scope():
                b.store(counts, values[i], counts[values[i]] + 1)

    outputs = te.extern([(4,), ()], [values, limits], histogram, dtype="int32")
    function = built(values, limits, *outputs)
    x, counts, negatives = (
        guarded(np.int32([9, 1, -3, 1, 3, -1, 0, 9])),
        np.int32([7] * 4),
        np.array(7, "int32"),
    )
    function(x, np.int32([1, 7]), counts, negatives)
    assert (counts.tolist(), negatives) == ([1, 2, 0, 1], 2)
    for bad_limits in ([0, 7], [8, 5000]):
        with pytest.raises(TensmithError, match="an index is out of range"):
            function(x, np.int32(bad_limits), counts, negatives)


def test_extern_cannot_write_its_inputs():
    a = te.placeholder((2,), name="a")
    with pytest.raises(TensmithError, match="'a' is not an output"):
        te.extern((2,), [a], lambda b, ins, outs: b.store(ins[0], 0, 1.0))
