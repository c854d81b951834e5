"""Ctrl-C stops a kernel, wherever it spends its time."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.ir import i8, u32, u64
from tests.accy.backends.cpu.support import run_script

# Each runs for hours or for ever. The script is a process of its own, so that a failure is a
# timeout and not a test run that cannot be stopped.
ENDLESS = """
    import contextlib, io, signal

    def wait(x, tail=lambda _: None):
        k.while_loop(lambda _: x[0] == 0, tail)

    def nest(x, depth):
        if depth:
            k.for_loop(0, 100, 1, None, lambda i, _: nest(x, depth - 1))
        else:
            x[1] += 1

    def only_in(block, x):
        with k.when(k.block_id("x") == block):
            wait(x)

    def add(x):
        return lambda i, _: x.store(1, x[1] + 1)

    lane = lambda: k.thread_id("x")
    huge = lambda x: x[0] + 2**60
    spin = lambda x: k.while_loop(lambda _: k.atomic_load(x, 0) == 0, lambda _: None)
    cases = [
        (wait, 1, 1),
        (lambda x: only_in(0, x), 2, 1),
        (lambda x: only_in(63, x), 64, 1),
        (lambda x: k.for_loop(0, huge(x), 1, None, add(x)), 8, 1),
        (lambda x: k.for_loop(lane().astype(accy.u64), huge(x), 1, None, add(x)), 1, 32),
        (lambda x: k.while_loop(lambda _: x[lane() * 0] == 0, lambda _: None), 1, 32),
        (lambda x: nest(x, 8), 1, 1024),
        (lambda x: x.store(1, x[1] + 1), (2**31 - 1, 65535), 1),
        (lambda x: wait(x, lambda _: k.barrier()), 2, 64),
        (spin, 4, 32),
        (lambda x: wait(x, lambda _: k.print("again")), 1, 1),
    ]

    @k.define(k.buffer(accy.u32))
    def count(total):
        k.atomic("add", total, 0, 1)

    def interrupted(work):
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            work()
        except KeyboardInterrupt:
            return True

    cpu = accy.device("cpu")
    counter = cpu.load(count)
    for body, grid, block in cases:
        module = cpu.load(k.define(k.buffer(accy.u64))(lambda x: body(x) and None))
        x, total = np.zeros(2, np.uint64), np.zeros(1, np.uint32)
        assert interrupted(lambda: cpu.run(module, grid=grid, block=block, args=[x]))
        cpu.run(counter, grid=100, block=3, args=[total])
        assert (x.tolist(), total[0]) == ([0, 0], 300)

    def forever(x):
        return accy.iterate(lambda y: (y + 1, y >= 0), x, max_steps=2**31 - 1)

    executable = accy.compile(accy.trace(forever, accy.spec(accy.f32, n=4096)))
    assert (executable(np.full(4096, -2, np.float32)) == -1).all()
    assert interrupted(lambda: executable(np.zeros(4096, np.float32)))
    print("stopped")
"""


def test_ctrl_c_stops_any_kernel_and_leaves_the_pool_usable():
    assert "stopped" in run_script(ENDLESS, ACCY_NUM_THREADS="3")


@contextmanager
def ticking(handler):
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_a_handler_that_returns_lets_the_kernel_go_on_and_may_launch_another():
    @k.define(k.buffer(u32), grid=1, block=1)
    def keep(x):
        kept = k.shared(u32, 1)
        kept[0] = x[1]
        x[2] = 1
        k.for_loop(0, x[3], 1, None, lambda i, _: k.fence())
        x[1] = kept[0]
        x[2] = 0

    cpu = accy.device("cpu")
    module, seen = cpu.load(keep), []
    x = np.array([0, 7, 0, 2**22], np.uint32)

    def handler(*_):
        if x[2]:
            cpu.run(module, args=[np.array([0, 9, 0, 0], np.uint32)])
            seen.append(True)

    with ticking(handler):
        while not seen and x[3] < 2**30:
            cpu.launch(module, args=[cpu.wrap(x)])
            x[3] *= 2
    assert seen
    assert x[1] == 7


@pytest.mark.parametrize(
    ("format", "lower", "upper", "step"),
    [(u32, 5, 3_000_001, 3), (u32, 2**32 - 2_000_000, 2**32 - 1, 7), (i8, -128, 127, 1)],
)
def test_a_loop_that_runs_in_strips_makes_each_trip_once(format, lower, upper, step):
    @k.define(k.buffer(u64), *[k.scalar(format)] * 3, grid=1, block=1)
    def total(out, lower, upper, step):
        out[0] = k.for_loop(lower, upper, step, out[0], lambda i, sum: sum * 3 + i.astype(u64))

    out, expected = np.zeros(1, np.uint64), 0
    accy.device("cpu").run(total, args=[out, lower, upper, step])
    for i in range(lower, upper, step):
        expected = (expected * 3 + i) % 2**64
    assert out[0] == expected
