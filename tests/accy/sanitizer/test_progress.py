"""Threads that never meet, loops that never end, and those that only take long."""

import numpy as np
import pytest

import accy
from accy import i32
from accy import kernel as k
from tests.accy.sanitizer.support import fault, gid, run, tid, wait_for

COLLECTIVES = {
    "barrier": lambda out: k.barrier(),
    "warp_barrier": lambda out: k.warp_barrier(),
    "shuffle": lambda out: out.store(tid(), k.shuffle("down", tid(), 1)),
    "ballot": lambda out: out.store(tid(), k.ballot(tid() > 3).astype(i32)),
}


@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize("reached_by", [32, 40])
def test_a_collective_needs_all_of_its_threads(device, name, reached_by):
    def body(out, x):
        with k.when(tid() < reached_by):
            COLLECTIVES[name](out)

    if name != "barrier" and reached_by == 32:
        run(device, body)
    else:
        assert fault(device, body).kind == "divergent_barrier"
    run(device, body, block=reached_by)


def test_barriers_in_two_branches_do_not_meet(device):
    def body(out, x):
        k.cond(tid() < 32, k.barrier, k.barrier)

    assert fault(device, body).kind == "divergent_barrier"


def test_blocks_may_make_different_numbers_of_trips_past_a_barrier(device):
    def body(out, x):
        stage = k.shared(i32, 64)
        with k.loop(0, k.block_id()):
            stage[tid()] = out[gid()] + 1
            k.barrier()
            out[gid()] = stage[63 - tid()]
            k.barrier()

    assert (run(device, body, grid=4)[0] == np.arange(256) // 64).all()


def test_waiting_for_a_flag_that_nobody_sets_times_out(device):
    assert fault(device, lambda out, flags: wait_for(flags, 0), grid=2).kind == "timeout"


def branchy(count):
    return k.for_loop(0, 3, 1, count, lambda _, n: k.cond(n % 2 == 0, lambda: n + 1, lambda: n + 3))


ENDLESS = {
    "a test that never changes": lambda x: (lambda i: x[0] == 0, lambda i: i + 2),
    "branches that do not steer it": lambda x: (lambda i: x[0] == 0, branchy),
    "a missed bound": lambda x: (lambda i: i != 7, lambda i: i + 2),
    "the wrong direction": lambda x: (lambda i: i < 7, lambda i: i - 1),
}


@pytest.mark.parametrize("mistake", ENDLESS)
def test_a_loop_that_counts_for_ever_times_out(device, mistake):
    def body(out, x):
        out[tid()] = k.while_loop(*ENDLESS[mistake](x), 0)

    assert fault(device, body, block=2).kind == "timeout"


HONEST = {
    "closing on its bound": (lambda i: i < 70_000, 70_000),
    "a search": (lambda i: i >> 15 != 2, 65_536),
    "a narrow counter that wraps": (lambda i: (i + 1).astype(accy.u16) != 0, 65_535),
}


@pytest.mark.parametrize("loop", HONEST)
def test_a_long_loop_does_not_time_out(device, loop):
    test, trips = HONEST[loop]

    def body(out, x):
        out[0] = k.while_loop(test, lambda i: i + 1, 0)

    assert run(device, body, block=1)[0][0] == trips


@pytest.mark.slow
def test_a_search_gets_a_long_but_finite_budget(device):
    def search(test):
        return lambda out, x: out.store(0, k.while_loop(test, lambda i: i + 1, 0))

    assert run(device, search(lambda i: i >> 1 < 300_000), block=1)[0][0] == 600_000
    assert fault(device, search(lambda i: i * 2 != 7), block=1).kind == "timeout"


def test_a_branch_that_steers_a_loop_may_end_it(device):
    def body(out, x):
        def trip(carry):
            return k.cond(carry[1] == 999, lambda: False, lambda: True), carry[1] + 1

        _, out[0] = k.while_loop(lambda carry: carry[0], trip, (True, 0))

    assert run(device, body, block=1)[0][0] == 1000


def test_a_loop_may_end_itself_through_memory(device):
    def body(out, x):
        def trip(i):
            x.store(0, 1, mask=i == 999)
            return i + 1

        out[0] = k.while_loop(lambda _: x[0] == 0, trip, 0)

    assert run(device, body, block=1)[0][0] == 1000
