"""Loops, branches and custom calls, on every device."""

import numpy as np
import pytest

import accy
from accy import kernel as k
from tests.accy.tensor.support import assert_tensor, counting, op_names, vector


@pytest.mark.parametrize(("length", "expected"), [(0, [1, 2]), (1, [2, 4]), (5, [32, 64])])
def test_scan_has_a_fixed_length(run, length, expected):
    doubled = run(lambda x: accy.scan(lambda c: c + c, x, length=length), vector([1, 2]))
    assert_tensor(doubled, expected, "i")


def test_scan_is_one_op_with_a_body():
    program = accy.trace(lambda x: accy.scan(lambda c: c + c, x, length=1000), accy.spec("f32"))
    assert op_names(program) == ["scan", "add"]


def test_a_carry_comes_back_in_its_own_form(run):
    def body(carry):
        a, b = carry["pair"]
        return {"list": [carry["list"][0] + 1], "pair": (b, a + b)}

    found = run(lambda: accy.scan(body, {"pair": (0.0, 1.0), "list": [0]}, length=10))
    assert (list(found), type(found["pair"]), type(found["list"])) == (
        ["pair", "list"],
        tuple,
        list,
    )
    assert [float(x) for x in found["pair"]] == [55, 89]
    assert (found["list"][0].format, int(found["list"][0])) == (accy.i32, 10)


def test_a_carry_keeps_the_order_of_its_init(run):
    x, y = counting(row=2, col=3), counting(col=3, row=2)
    found = run(lambda x, y: accy.scan(lambda c: y + c, x, length=2), x, y)
    assert_tensor(found, x.numpy() + 2 * y.numpy().T, "row", "col")


def test_a_number_may_be_the_next_carry_or_a_result(run):
    last, ys = run(
        lambda x: accy.scan(lambda c, _: (3, True), x, x, axis="i"), vector([1, 2], accy.f16)
    )
    assert (last.format, ys.format) == (accy.f16, accy.i1)
    assert_tensor(last, [3, 3], "i")
    assert_tensor(ys, [1, 1], "i")


@pytest.mark.parametrize(
    ("reverse", "sums"), [(False, [[0, 3], [1, 7], [3, 12]]), (True, [[3, 12], [3, 9], [2, 5]])]
)
def test_scan_slices_along_an_axis_and_stacks_on_it(run, reverse, sums):
    def running(xs):
        init = accy.full(accy.f32, 0, i=2)
        return accy.scan(
            lambda c, x: (c + x, {"sum": c + x}), init, xs, axis="time", reverse=reverse
        )

    last, ys = run(running, counting(i=2, time=3))
    assert_tensor(last, [3, 12], "i")
    assert_tensor(ys["sum"], sums, "time", "i")


def test_bodies_nest_and_use_values_from_outside(run):
    def nested(x, step):
        return accy.scan(lambda a: accy.scan(lambda b: b + a + step, a, length=2), x, length=2)

    assert_tensor(run(nested, vector([0, 1]), np.float32(10)), [80, 89], "i")


def test_iterate_is_a_do_while_for_each_element(run):
    x = vector([0, 3.5, 4.5, 7, -100])
    found = run(lambda x: accy.iterate(lambda c: (c + 1, c + 1 < 5), x, max_steps=10), x)
    assert_tensor(found, [5, 5.5, 5.5, 8, -90], "i")


def test_iterate_aligns_its_carries_and_what_it_captures(run):
    def climb(x, steps, limits):
        def body(carry):
            height, count = carry
            height = steps * 2 + height
            return (height, count + 1), limits - limits.min() > height

        return accy.iterate(body, (x, 0), max_steps=9)

    x = accy.tensor(np.zeros((2, 2), np.float32), "row", "col")
    steps = accy.tensor([[1.0, 2.0], [3.0, 4.0]], "col", "row")
    heights, counts = run(climb, x, steps, vector([1, 10], axis="row"))
    assert_tensor(heights, [[2, 6], [12, 16]], "row", "col")
    assert_tensor(counts, [[1, 1], [3, 2]], "row", "col")


def test_iterate_hoists_what_does_not_depend_on_the_carry():
    def loop(x, y):
        return accy.iterate(lambda c: (c * accy.exp(y).sum(), True), x, max_steps=3)

    program = accy.trace(loop, accy.spec("f32", i=4), accy.spec("f32", j=2))
    (body,) = program.body.ops[-1].regions
    assert sorted(op.name for op in body.ops) == ["constant", "mul"]


def test_while_loop_runs_until_its_test_fails(run):
    def halve(x, limit):
        return accy.while_loop(lambda c: c[0].max() > limit, lambda c: (c[0] / 2, c[1] + 1), (x, 0))

    x, steps = run(halve, vector([8, 20]), np.float32(3))
    assert_tensor(x, [1, 2.5], "i")
    assert int(steps) == 3


@pytest.mark.parametrize(
    ("flag", "expected"), [(True, [[0, 0], [1, 2]]), (False, [[2, 4], [7, 7]])]
)
def test_cond_runs_one_branch_and_numbers_take_the_others_type(run, flag, expected):
    found = run(
        lambda p, x: accy.cond(p, lambda: (0, x), lambda: (x + x, 7)),
        np.bool_(flag),
        vector([1, 2]),
    )
    for actual, values in zip(found, expected, strict=True):
        assert_tensor(actual, values, "i")


def test_numbers_from_both_branches_share_a_format(run):
    found = run(lambda p: accy.cond(p, lambda: 1, lambda: 2.5), np.True_)
    assert (found.format, float(found)) == (accy.f32, 1)


@k.define(k.buffer(accy.f32, 3), k.buffer(accy.f32, 3), grid=1, block=3)
def mirror(x, out):
    i = k.thread_id("x")
    out[i] = x[2 - i]


def test_custom_call_runs_the_registered_kernel(run):
    accy.register_custom_call("mirror", 2, mirror)
    found = run(
        lambda x: accy.custom_call("mirror", 2, [x + 1], accy.spec("f32", j=3)) * 2,
        vector([1, 2, 3]),
    )
    assert_tensor(found, [8, 6, 4], "j")
