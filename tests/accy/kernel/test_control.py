"""Branches, loops, assert and print."""

import numpy as np
import pytest

import accy
from accy import kernel as k
from tests.accy.kernel.running import per_thread, refused, run


def test_branches_with_and_without_results_nest(device):
    out = np.full(40, -1, np.int32)

    def classify(out):
        i = k.thread_id().astype(accy.i32)
        a, b = k.cond(
            i % 2 == 0, lambda: (i, 1), lambda: k.cond(i < 9, lambda: (0, 2), lambda: (-i, 3))
        )
        with k.when(i != 4), k.when(i < 35):
            out[i] = 10 * a + b

    run(device, classify, out, block=40)
    expected = [10 * i + 1 if i % 2 == 0 else 2 if i < 9 else 3 - 10 * i for i in range(35)]
    assert out.tolist() == [*expected[:4], -1, *expected[5:], *[-1] * 5]


def test_each_thread_leaves_a_while_loop_in_its_own_time(device):
    def collatz(start):
        def step(carry):
            n, steps = carry
            return k.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return k.while_loop(lambda carry: carry[0] != 1, step, (start, 0))[1:]

    assert per_thread(device, collatz, np.arange(1, 9, dtype="u4")) == [[0, 1, 7, 2, 5, 8, 16, 3]]


def test_a_test_region_runs_once_more_than_its_body(device):
    out = np.zeros(2, np.int32)

    def count(out):
        def test(_):
            out[0] += 1
            return out[0] < 4

        def body(_):
            with k.loop(0, out[0]):
                out[1] += 1

        k.while_loop(test, body)

    run(device, count, out)
    assert out.tolist() == [4, 1 + 2 + 3]


@pytest.mark.parametrize("format", [accy.i32, accy.u32, accy.i64, accy.u64, accy.i8], ids=str)
def test_counters_keep_their_width_and_sign_and_never_wrap(device, format):
    starts = [format.min, *(edge - 3 for edge in (0, 2**31, 2**32, 2**63))]
    starts += [format.max - back for back in range(13)]
    loops = [
        (lower, min(max(lower + span, format.min), format.max), step)
        for lower in starts
        for step in (1, 2, 3)
        for span in (-5, 0, 1, step + 1, 3 * step, 4 * step - 1, 4 * step)
        if format.min <= lower <= format.max
    ]
    loops += [(format.max, format.min, 1)]

    def count(lower, upper, step):
        def outer(i, carry):
            trips, inner, _ = carry
            return trips + 1, k.for_loop(i, upper, 3, inner, lambda _, n: n + 1), i

        return k.for_loop(lower, upper, step, (0, 0, lower), outer)

    ranges = [range(*bounds) for bounds in loops]
    trips, inner, last = per_thread(device, count, *np.array(loops, format.dtype).T.copy())
    assert trips == [len(each) for each in ranges]
    assert inner == [sum(len(range(i, each.stop, 3)) for i in each) for each in ranges]
    assert last == [each[-1] if each else each.start for each in ranges]


@pytest.mark.parametrize("format", [accy.i32, accy.u32, accy.i64, accy.u64], ids=str)
def test_constant_bounds_at_the_extremes_make_the_same_trips(device, format):
    least, most = format.min, format.max
    loops = [(most - 4, most, 3), (least, least + 4, 1), (least, most, most), (most, least, 2)]

    def count():
        bounds = [[k.constant(format, bound) for bound in each] for each in loops]
        return [k.for_loop(*each, 0, lambda _, trips: trips + 1) for each in bounds]

    assert per_thread(device, count, block=1) == [[len(range(*each))] for each in loops]


def test_a_step_that_is_not_positive_at_run_time_makes_no_trips(device):
    def count(step):
        return [k.for_loop(a, b, step, 0, lambda _, n: n + 1) for a, b in ((0, 4), (4, 0))]

    assert per_thread(device, count, np.array([0, -1, 2], "i4")) == [[0, 0, 2], [0, 0, 0]]


def test_python_bounds_beyond_i32_count_in_i64(device):
    def last():
        return [k.for_loop(2**40, 2**40 + 3, 1, k.constant(accy.i64, 0), lambda i, _: i)]

    assert per_thread(device, last, block=1) == [[2**40 + 2]]


def test_carries_swap_at_the_same_instant(device):
    def swap(trips):
        counted = k.for_loop(0, trips, 1, (1.0, 2.0), lambda _, pair: pair[::-1])
        tested = k.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[2], c[1]), (trips, 1, 2))
        return *counted, *tested[1:]

    assert per_thread(device, swap, np.arange(4, dtype="i4")) == [[1, 2, 1, 2], [2, 1, 2, 1]] * 2


def test_a_carry_may_be_a_dict_of_vectors(device):
    def fibonacci():
        init = {"a": k.constant(accy.i32, [0, 2]), "b": k.constant(accy.i32, [1, 1])}
        return [*k.for_loop(0, 6, 1, init, lambda _, c: {"b": c["a"] + c["b"], "a": c["b"]})["a"]]

    assert per_thread(device, fibonacci, block=1) == [[8], [18]]


def test_an_assertion_stops_the_launch_only_where_it_is_reached_and_false(device):
    def guarded(limit):
        with k.when(k.thread_id() < 10):
            k.assert_(k.thread_id() < limit, 'too "far": 100%')

    run(device, guarded, np.uint32(10), block=40)
    if device.name.startswith("cuda"):
        pytest.skip("a failed assertion poisons the process's CUDA context")
    with refused("assertion", 'too "far": 100%'):
        run(device, guarded, np.uint32(9), block=40)


def test_print_writes_a_line_from_each_thread_that_reaches_it(device, capfd):
    def report(x, big):
        with k.when(k.thread_id() != 1):
            k.print("{}: 5%d {} {} {}", k.thread_id(), x, big, x.astype(accy.i8) - 3)

    run(device, report, np.float32(0.1), np.uint64(2**64 - 1), block=3)
    lines = sorted(capfd.readouterr().out.splitlines())
    assert lines == [f"{i}: 5%d 0.100000001 18446744073709551615 -3" for i in (0, 2)]


@pytest.mark.parametrize("dtype", [np.uint32, np.int64, np.float16, np.float64])
def test_a_number_in_a_carry_takes_the_format_that_it_meets(device, dtype):
    def body(out, x, n):
        out[0] = k.for_loop(0, n, 1, 0, lambda i, total: total + x[i])
        count, out[1] = k.while_loop(
            lambda carry: carry[0] < n,
            lambda carry: (carry[0] + 1, accy.select(carry[0] == 2, x[2], carry[1])),
            (0, 0),
        )
        assert count.format is accy.u32

    out = np.zeros(2, dtype)
    run(device, body, out, np.array([1, 2, 3, 4], dtype), np.uint32(4))
    assert out.tolist() == [10, 3]


def test_a_jump_is_refused_at_any_depth_unless_its_loop_is_inside():
    def leaves(is_done=True):
        with k.when(k.thread_id() > 3):
            if is_done:
                return

    def stays():
        with k.when(k.thread_id() > 3):
            for _ in range(2):
                break

    k.define()(stays)
    with refused("traced_jump"):
        k.define()(leaves)
