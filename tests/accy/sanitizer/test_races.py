"""Accesses that barriers order, and those that race."""

import numpy as np
import pytest

import accy
from accy import i32, u8
from accy import kernel as k
from tests.accy.sanitizer.support import fault, gid, line_of, run, tid


def test_a_race_report_names_everything(device):
    def reverse(out, x):
        stage = k.shared(i32, 64, name="stage")
        with k.when(tid() < 40):
            stage[tid()] = x[tid()]
        with k.when(tid() == 3):
            out[tid()] = stage[39 - tid()]

    error = fault(device, reverse)
    assert error.kind == "race"
    lines = line_of(reverse, "stage[tid()] ="), line_of(reverse, "out[tid()] =")
    for part in ("reverse", "stage[36]", "thread 3 ", "thread 36 ", *lines):
        assert part in str(error)


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize("other", [1, 32], ids=["within a warp", "between warps"])
@pytest.mark.parametrize("accesses", ["wr", "rw", "ww", "aw", "wa", "ar", "ra", "lw", "wl"])
@pytest.mark.parametrize("between", [None, k.warp_barrier, k.barrier, k.fence])
def test_only_a_barrier_over_both_threads_orders_them(device, space, other, accesses, between):
    def body(out, x):
        cells = k.shared(i32, 64) if space == "shared" else x
        cells[tid()] = 0
        k.barrier()
        for thread, access in zip((0, other), accesses, strict=True):
            with k.when(tid() == thread):
                if access == "w":
                    cells[5] = 0
                elif access == "a":
                    k.atomic("add", cells, 5, 1)
                else:
                    out[tid()] = cells[5] if access == "r" else k.atomic_load(cells, 5)
            if between and not thread:
                between()

    if between is k.barrier or (between is k.warp_barrier and other < 32):
        run(device, body)
    else:
        assert fault(device, body).kind == "race"


@pytest.mark.parametrize("grid", [2, 3000])
def test_a_barrier_does_not_order_blocks(device, grid):
    def body(out, x):
        x[gid()] = 1
        k.barrier()
        with k.when(k.block_id() == grid - 1):
            out[gid()] = x[tid()]

    error = fault(device, body, grid=grid)
    assert error.kind == "race"
    assert f"block {grid - 1}" in str(error)


def test_equal_values_race(device):
    def body(out, x):
        out[0] = 7

    assert fault(device, body, block=2).kind == "race"
    assert fault(device, body, grid=2, block=1).kind == "race"


@pytest.mark.parametrize("writer", [0, 17, 63])
@pytest.mark.parametrize("between", [lambda: None, k.warp_barrier])
def test_a_write_races_with_any_of_many_readers(device, writer, between):
    def body(out, x):
        out[tid()] = x[0]
        between()
        with k.when(tid() == writer):
            x[0] = x[0] + 1

    assert fault(device, body).kind == "race"


def test_one_buffer_passed_twice_races_with_itself(device):
    @k.define(k.buffer(i32), k.buffer(i32))
    def reverse(out, x):
        out[tid()] = x[7 - tid()]

    x = np.arange(8, dtype=np.int32)
    with pytest.raises(accy.AccyError, match="race"):
        device.run(reverse, grid=1, block=8, args=[x, x])


@pytest.mark.parametrize("has_barrier", [False, True])
def test_two_views_of_dynamic_shared_memory_overlap(device, has_barrier):
    def body(out, x):
        words, octets = k.dynamic_shared(i32), k.dynamic_shared(u8, offset=4)
        words[tid()] = tid() << 8
        if has_barrier:
            k.barrier()
        with k.when(tid() < 63):
            out[tid()] = octets[4 * tid() + 1].astype(i32)

    if has_barrier:
        assert run(device, body, shared_bytes=256)[0].tolist() == [*range(1, 64), 0]
    else:
        assert fault(device, body, shared_bytes=256).kind == "race"


def test_neighbouring_bytes_do_not_race(device):
    def body(out, x):
        words, octets = k.dynamic_shared(i32), k.dynamic_shared(u8)
        with k.when(tid() < 16):
            words[tid()] = 0
        k.barrier()
        octets[tid()] = 1
        k.barrier()
        out[tid()] = words[tid() % 16]

    assert (run(device, body, shared_bytes=64)[0] == 0x01010101).all()


@pytest.mark.parametrize(
    ("steps", "read", "is_race"),
    [
        ("commit wait0", "own", False),
        ("commit wait0 barrier", "other", False),
        ("commit commit wait1 barrier", "other", False),
        ("commit", "own", True),
        ("wait0", "own", True),
        ("commit wait1 barrier", "own", True),
        ("commit wait0", "other", True),
        ("commit barrier wait0", "other", True),
    ],
)
def test_an_asynchronous_copy_is_readable_only_after_its_wait(device, steps, read, is_race):
    actions = {
        "commit": k.copy_commit,
        "barrier": k.barrier,
        "wait0": k.copy_wait,
        "wait1": lambda: k.copy_wait(1),
    }

    def body(out, x):
        stage = k.shared(i32, 64)
        x[tid()] = 3
        k.copy_async(stage, tid(), x, tid(), mask=tid() % 2 == 0)
        for step in steps.split():
            actions[step]()
        out[tid()] = stage[tid() if read == "own" else tid() ^ 32]

    if is_race:
        assert fault(device, body).kind == "race"
    else:
        assert run(device, body)[0].tolist() == [3, 0] * 32


@pytest.mark.parametrize("reads_own_last", [False, True])
def test_an_update_in_place_does_not_hide_a_read_by_a_neighbour(device, reads_own_last):
    def body(out, x):
        value = out[tid() ^ 1]
        out[tid()] = value + (out[tid()] if reads_own_last else 1)

    assert fault(device, body).kind == "race"
