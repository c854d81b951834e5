"""Fences and atomics that order two threads, and those that fall short."""

import pytest

import accy
from accy import i32
from accy import kernel as k
from tests.accy.sanitizer.support import fault, gid, run, tid, wait_for


def hand_off(reader, writer, release="device", acquire="device"):
    def body(out, x, flags):
        def read():
            wait_for(flags, 0, "acquire" if acquire == "order" else "relaxed")
            if acquire in ("block", "device"):
                k.fence(acquire)
            out[0] = x[0]

        def write():
            with k.when(gid() == writer):
                x[0] = 42
                if release in ("block", "device"):
                    k.fence(release)
                order = "release" if release == "order" else "relaxed"
                k.atomic("exchange", flags, 0, 1, order=order)

        k.cond(gid() == reader, read, write)

    return body


@pytest.mark.parametrize(("reader", "writer"), [(0, 1), (0, 40), (0, 64), (64, 0), (0, 100_000)])
@pytest.mark.parametrize("how", ["device", "order"])
def test_a_fence_and_a_flag_hand_data_over(device, reader, writer, how):
    grid = max(reader, writer) // 64 + 1
    assert run(device, hand_off(reader, writer, how, how), grid=grid, buffers=3)[0][0] == 42


@pytest.mark.parametrize(
    ("release", "acquire"),
    [(None, "device"), ("device", None), ("block", "device"), ("device", "block")],
)
def test_a_hand_off_between_blocks_needs_two_device_fences(device, release, acquire):
    assert fault(device, hand_off(0, 64, release, acquire), grid=2, buffers=3).kind == "race"


def test_block_fences_are_enough_within_a_block(device):
    assert run(device, hand_off(0, 40, "block", "block"), buffers=3)[0][0] == 42


def test_a_write_after_the_fence_is_not_handed_over(device):
    def body(out, x, flags):
        with k.when(gid() == 0):
            k.fence()
            x[0] = 1
            k.atomic("exchange", flags, 0, 1)
        with k.when(gid() == 64):
            wait_for(flags, 0, "acquire")
            out[0] = x[0]

    assert fault(device, body, grid=2, buffers=3).kind == "race"


@pytest.mark.parametrize("silent", [None, 0, 1, 2])
def test_a_write_must_wait_for_every_reader(device, silent):
    def body(out, x, flags):
        with k.when(gid() < 3):
            out[gid()] = x[0]
            k.atomic("exchange", flags, gid(), 1, order="release")
        with k.when(gid() == 3):
            for reader in {0, 1, 2} - {silent}:
                wait_for(flags, reader, "acquire")
            x[0] = 1

    if silent is None:
        run(device, body, grid=4, block=1, buffers=3)
    else:
        assert f"block {silent} reads" in str(fault(device, body, grid=4, block=1, buffers=3))


def test_hand_offs_are_transitive_through_barriers(device):
    def body(out, x, flags):
        block = k.block_id().astype(i32)
        with k.when((tid() == 0) & (block < 4)):
            wait_for(flags, block + 1)
            k.fence()
        k.barrier()
        with k.when(block == 4):
            x[tid()] = tid()
        with k.when(block == 0):
            out[tid()] = x[63 - tid()]
        k.barrier()
        with k.when(tid() == 5):
            k.fence()
            k.atomic("exchange", flags, block, 1)

    assert run(device, body, grid=5, buffers=3)[0][:64].tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize("is_fenced", [True, False])
def test_the_last_block_done_may_read_all_partial_sums(device, is_fenced):
    blocks = 600

    def body(out, partial, count):
        is_last = k.shared(i32, 1)
        with k.when(tid() == 0):
            partial[k.block_id()] = 2
            if is_fenced:
                k.fence()
            is_last[0] = (k.atomic("add", count, 0, 1) == blocks - 1).astype(i32)
            k.fence()
        k.barrier()
        with k.when(is_last[0] == 1), k.loop(tid(), blocks, 64) as i:
            k.atomic("add", out, 0, partial[i])

    if is_fenced:
        assert run(device, body, grid=blocks, buffers=3)[0][0] == 2 * blocks
    else:
        assert fault(device, body, grid=blocks, buffers=3).kind == "race"


@pytest.mark.parametrize("is_late", [False, True])
def test_a_whole_block_may_fence_for_one_threads_flag(device, is_late):
    blocks = 70

    def body(out, x, count):
        x[gid()] = 1
        k.fence()
        if is_late:
            x[gid()] = 2
        k.barrier()
        with k.when(tid() == 0):
            k.atomic("add", count, 0, 1)
            k.while_loop(lambda _: k.atomic_load(count, 0) < blocks, lambda _: None)
        k.barrier()
        k.fence()
        out[gid()] = x[256 * blocks - 1 - gid()]

    if is_late:
        assert fault(device, body, grid=blocks, block=256, buffers=3).kind == "race"
    else:
        assert run(device, body, grid=blocks, block=256, buffers=3)[0].all()


def test_a_spin_lock_guards_a_plain_update_and_lanes_meet_again(device):
    def body(out, total, lock):
        k.while_loop(lambda _: k.atomic("cas", lock, 0, 1, expected=0) != 0, lambda _: None)
        k.fence()
        total[0] += 1
        k.fence()
        k.atomic("exchange", lock, 0, 0)
        k.barrier()
        out[gid()] = k.warp_reduce("add", tid())

    out, total, _ = run(device, body, grid=2, block=40, buffers=3)
    assert total[0] == 80
    assert out.tolist() == ([sum(range(32))] * 32 + [sum(range(32, 40))] * 8) * 2


def test_a_look_back_scan_is_silent(device):
    blocks, aggregate, prefix = 150, 1, 2

    def body(out, sums, prefixes, status):
        block, before = k.block_id().astype(i32), k.shared(i32, 1)

        def look_back(carry):
            at, total = carry
            wait_for(status, at)
            is_prefix = k.atomic_load(status, at, order="acquire") == prefix
            value = k.cond(is_prefix, lambda: prefixes[at], lambda: sums[at])
            return accy.select(is_prefix, -1, at - 1), total + value

        with k.when(tid() == 0):
            sums[block] = block
            k.atomic("exchange", status, block, aggregate, order="release")
            _, total = k.while_loop(lambda carry: carry[0] >= 0, look_back, (block - 1, 0))
            prefixes[block] = total + block
            k.atomic("exchange", status, block, prefix, order="release")
            before[0] = total
        k.barrier()
        out[gid()] = before[0]

    out = run(device, body, grid=blocks, block=256, buffers=4)[0]
    assert out[::256].tolist() == [sum(range(block)) for block in range(blocks)]


def test_spinning_on_a_plain_load_is_a_race(device):
    def body(out, flags):
        with k.when(tid() == 0):
            k.while_loop(lambda _: flags[0] == 0, lambda _: None)
        with k.when(tid() == 40):
            flags[0] = 1

    assert fault(device, body).kind == "race"
