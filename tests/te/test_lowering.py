"""What `tensmith.lower` prints, and users' passes over it."""

import dataclasses
import textwrap

import numpy as np
import pytest
from onnx_models import Net

import tensmith
from tensmith import te


def listing(text):
    return textwrap.dedent(text).strip()


def doubled(size):
    a = te.placeholder((size,), name="a")
    b = te.compute((size,), lambda i: a[i] * 2, "b")
    return a, b, te.create_schedule(b.op)


def test_a_remainder_gets_a_smaller_vector():
    a, b, s = doubled(19)
    s[b].vectorize(s[b].split(b.op.axis[0], 8)[1])
    assert str(tensmith.lower(s, [a, b])) == listing("""
        def main(a: float32[19], b: float32[19]):
            for i.outer in range(2):
                for i.inner in vectorized(8):
                    b[i.outer * 8 + i.inner] = a[i.outer * 8 + i.inner] * 2.0
            for i.inner in vectorized(3):
                b[i.inner + 16] = a[i.inner + 16] * 2.0
    """)


def test_compute_at_allocates_just_the_overlapping_window():
    a, b, _ = doubled(18)
    c = te.compute((16,), lambda j: b[j] + b[j + 2], "c")
    s = te.create_schedule(c.op)
    outer, _ = s[c].split(c.op.axis[0], 4)
    s[c].parallel(outer)
    s[c].prefetch(a, outer, 1)
    s[b].compute_at(s[c], outer)
    assert str(tensmith.lower(s, [a, c])) == listing("""
        def main(a: float32[18], c: float32[16]):
            for j.outer in parallel(4):
                prefetch(a[j.outer * 4 + 4])
                allocate b: float32[6]
                for i in range(6):
                    b[i] = a[j.outer * 4 + i] * 2.0
                for j.inner in range(4):
                    c[j.outer * 4 + j.inner] = b[j.inner] + b[j.inner + 2]
    """)


def test_partition_takes_border_tests_out_of_the_middle():
    a = te.placeholder((8,), name="a")
    b = te.compute((10,), lambda i: te.if_then_else(te.all(i >= 1, i < 9), a[i - 1], 0), "b")
    s = te.create_schedule(b.op)
    s[b].partition(b.op.axis[0])
    assert str(tensmith.lower(s, [a, b])) == listing("""
        def main(a: float32[8], b: float32[10]):
            b[0] = 0.0
            for i in range(8):
                b[i + 1] = a[i]
            b[9] = 0.0
    """)


def test_one_element_can_be_prefetched():
    a, b, s = doubled(64)
    outer, _ = s[b].split(b.op.axis[0], 16)
    s[b].prefetch(a[outer * 16 + 1000], outer)
    assert "prefetch(a[i.outer * 16 + 1000])" in str(tensmith.lower(s, [a, b]))
    assert "@llvm.prefetch" in tensmith.build(s, [a, b]).get_source("ll")


def test_scheduling_leaves_the_expressions_free_for_another_schedule():
    a, b, s = doubled(8)
    plain = str(tensmith.lower(s, [a, b]))
    s.cache_read(a, "local", [s.cache_write(b, "local")])
    assert "a.local" in str(tensmith.lower(s, [a, b]))
    assert str(tensmith.lower(te.create_schedule(b.op), [a, b])) == plain


def test_shared_subexpressions_stay_shared():
    x = a = te.placeholder((4,), name="a")
    for _ in range(40):
        x = te.compute((4,), lambda i, x=x: x[i] + x[i], "x")
    s = te.create_schedule(x.op)
    for stage in s.stages[1:-1]:
        stage.compute_inline()
    assert len(str(tensmith.lower(s, [a, x]))) < 2000
    tensmith.build(s, [a, x])(np.ones(4, "float32"), out := np.empty(4, "float32"))
    assert out.tolist() == [2.0**40] * 4


def add_one(function):
    def change(stmt):
        if isinstance(stmt, te.loops.Store):
            return dataclasses.replace(stmt, value=stmt.value + 1)
        return stmt

    return function.with_body(te.loops.transform(function.body, change))


@pytest.mark.parametrize("phase", range(5))
def test_a_users_loop_pass_changes_a_models_kernels(phase):
    net = Net()
    model = net.model(net.Neg(net.input(3, 5)))
    tensmith.compile(model)  # a cached kernel must not hide the pass
    with tensmith.PassContext(config={"tir.add_lower_pass": [(phase, add_one)]}):
        changed = tensmith.compile(model)
    np.testing.assert_array_equal(changed(net.feed)[0], 1 - net.feed["x0"])


def test_phases_run_in_order_and_see_each_form():
    a = te.placeholder((2, 11), name="a")
    b = te.compute((2, 11), lambda i, j: a[i, j], "b")
    s = te.create_schedule(b.op)
    s[b].vectorize(s[b].split(b.op.axis[1], 4)[1])
    seen = []

    def watch(phase):
        return phase, lambda function: seen.append((phase, str(function))) or function

    with tensmith.PassContext(config={"tir.add_lower_pass": [watch(2), watch(0), watch(1)]}):
        tensmith.lower(s, [a, b])
    forms = [(phase, "float32[2, 11]" in text, "min(" in text) for phase, text in seen]
    assert forms == [(0, True, True), (1, False, True), (2, False, False)]


def test_a_loop_pass_must_return_a_function():
    a, b, s = doubled(4)
    context = tensmith.PassContext(config={"tir.add_lower_pass": [(1, lambda function: None)]})
    with context, pytest.raises(tensmith.TensmithError, match="must return a function"):
        tensmith.lower(s, [a, b])


def test_vectorizing_can_be_turned_off():
    a, b, s = doubled(8)
    s[b].vectorize(b.op.axis[0])
    with tensmith.PassContext(config={"tir.disable_vectorize": True}):
        assert "for i in range(8)" in str(tensmith.lower(s, [a, b]))


def test_an_aligned_extent_is_rounded_up_as_far_as_the_tensor_reaches():
    a, b, _ = doubled(30)
    c = te.compute((27,), lambda i: b[i] + 1, "c")
    s = te.create_schedule(c.op)
    s[b].compute_at(s[c], s[c].split(c.op.axis[0], 11)[0])
    s[b].align_extent(b.op.axis[0], 4)
    assert "allocate b: float32[12]" in str(tensmith.lower(s, [a, c]))
    tensmith.build(s, [a, c])(x := np.arange(30, dtype="f"), out := np.empty(27, "f"))
    np.testing.assert_array_equal(out, x[:27] * 2 + 1)
    with pytest.raises(tensmith.TensmithError, match="not an axis of 'b'"):
        s[b].align_extent(c.op.axis[0], 4)
