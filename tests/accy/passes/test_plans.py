import numpy as np
import pytest

import accy
from accy.passes.plan import Loop
from tests.accy.programs import assert_right, compiled_right, floats, product


def layers(x, w):
    for _ in range(8):
        x = product(x, w).rename(n="k")
    return x


def test_dead_buffers_are_reused(device):
    specs = accy.spec(accy.i32, m=6, k=6), accy.spec(accy.i32, k=6, n=6)
    executable = compiled_right(device, layers, *specs)
    assert len(executable.kernels) == 8
    assert len(executable.plan.buffers) == 3 + 2  # the ports, and two that take turns


def test_no_launch_writes_over_its_own_input():
    program = accy.trace(layers, floats(m=6, k=6), floats(k=6, n=6))
    for launch in accy.compile(program).kernels:
        assert set(launch.reads).isdisjoint(launch.writes)


def test_what_a_loop_reads_outlives_all_its_trips(device):
    def loop(x, w):
        fixed = product(x, w).rename(n="k")
        return accy.scan(lambda carry: layers(carry + fixed, w), x, length=3)

    compiled_right(device, loop, accy.spec(accy.i32, m=6, k=6), accy.spec(accy.i32, k=6, n=6))


def test_carries_swap_at_the_same_instant(device):
    program = accy.trace(
        lambda a, b: accy.scan(lambda c: c[::-1], (a, b), length=3), *[floats()] * 2
    )
    executable = accy.compile(program, device)
    assert executable(1.0, 2.0) == (2, 1)
    assert any(isinstance(step, Loop) for step in executable.plan.steps)


@pytest.mark.parametrize(("start", "steps"), [(1, 0), (6, 8), (7, 16)])
def test_loops_and_branches_follow_the_data(device, start, steps):
    def collatz(n):
        def body(carry):
            n, count = carry
            return accy.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return accy.while_loop(lambda carry: carry[0] != 1, body, (n, n * 0))[1]

    assert accy.compile(accy.trace(collatz, accy.spec(accy.i32)), device)(start) == steps


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_reads_and_stacks_a_slice_on_each_trip(device, reverse):
    b = accy.Builder()
    xs, init = b.input(accy.i32, (4, 3)), b.input(accy.i32, (3,))
    results = b.scan(lambda carry, x: (carry * 2 + x, carry), init, xs, reverse=reverse)
    assert_right(accy.compile(b.finish(results), device))


def test_a_plan_prints_its_buffers_and_nested_steps():
    program = accy.trace(lambda x: accy.scan(accy.exp, x, length=3), floats(i=8))
    assert str(accy.compile(program, target="sm_80").plan) == (
        "plan 'lambda' for sm_80\n"
        "  b0: f32[8] 'x'\n"
        "  b1: f32[8] 'result'\n"
        "  b2: f32[8]\n"
        "  b1 = b0\n"
        "  repeat 3 times:\n"
        "    b2 = exp(b1)  # flat, grid (1, 1, 1), block (32, 1, 1)\n"
        "    b1 = b2\n"
    )


def test_empty_tensors_need_no_work(device):
    def empty(x, w):
        return x + 1, x.sum("k"), x.max("k"), product(x, w), x.pad(7.0, k=(1, 1, 0)), x.cumsum("k")

    executable = compiled_right(device, empty, floats(m=3, k=0), floats(k=0, n=2))
    results = executable(np.zeros((3, 0), np.float32), np.zeros((0, 2), np.float32))
    assert [result.shape for result in results] == [(3, 0), (3,), (3,), (3, 2), (3, 2), (3, 0)]
    assert list(results[2]) == [-np.inf] * 3
