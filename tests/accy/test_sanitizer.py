"""What the sanitizing devices report, and the correct kernels on which they stay silent."""

import inspect

import numpy as np
import pytest

import accy
from accy import f32, i32, u8, u32
from accy import kernel as k


@pytest.fixture(params=["interp", "emu"])
def device(request):
    return accy.device(request.param)


def run(device, body, *, grid=1, block=64, size=None, buffers=2, shared_bytes=0):
    """Run `body` on zeroed i32 buffers, and give their contents."""
    kernel = k.define(*[k.buffer(i32)] * buffers)(body)
    arrays = [np.zeros(size or grid * block, np.int32) for _ in range(buffers)]
    device.run(kernel, grid=grid, block=block, args=arrays, shared_bytes=shared_bytes)
    return arrays


def fault(device, body, **options):
    with pytest.raises(accy.AccyError) as caught:
        run(device, body, **options)
    return caught.value


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_sanitizer.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


def tid():
    return k.thread_id().astype(i32)


def gid():
    return k.global_id().astype(i32)


def wait_for(flags, index, order="relaxed"):
    k.while_loop(lambda _: k.atomic_load(flags, index, order=order) == 0, lambda _: None)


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


@pytest.mark.parametrize("space", ["global", "shared", "scratch"])
@pytest.mark.parametrize("index", [-1, 64, 2**31 - 1])
@pytest.mark.parametrize("access", ["load", "store"])
def test_an_index_outside_its_buffer_is_reported(device, space, index, access):
    def body(out, x):
        cells = x if space == "global" else getattr(k, space)(i32, 64)
        at = accy.select(tid() == 9, index, tid())
        if access == "load":
            cells[tid()] = 0
            out[tid()] = cells[at]
        else:
            cells[at] = 1

    error = fault(device, body)
    assert error.kind == "out_of_bounds"
    assert "thread 9 " in str(error)


def test_a_vector_may_overhang_only_where_it_is_masked(device):
    def body(out, x, is_masked=True):
        inside = k.constant(i32, [0, 1, 2, 3]) + 4 * tid() < k.splat(k.constant(i32, 6), 4)
        mask = inside if is_masked else None
        out.store(4 * tid(), x.load(4 * tid(), lanes=4, mask=inside) + 1, mask=mask)

    assert run(device, body, block=3, size=6)[0].tolist() == [1] * 6
    error = fault(device, lambda out, x: body(out, x, False), block=2, size=6)
    assert error.kind == "out_of_bounds"
    assert "out[6]" in str(error)


def test_a_broken_promise_of_alignment_is_reported(device):
    def body(out, x):
        out[tid()] = x.load(2 * tid(), lanes=4, aligned=True)[0]

    assert fault(device, body, block=2, size=8).kind == "misaligned"


def test_a_vector_needs_its_memory_declared_with_its_alignment(device):
    def body(out, x):
        k.shared(i32, 4, align=4).store(0, k.splat(tid(), 4), aligned=True)

    assert "align=4" in str(fault(device, body, block=1))


USES = {
    "store": lambda out, value: out.store(tid(), value * 2),
    "address": lambda out, value: out.store(tid(), out[value & 1]),
    "branch": lambda out, value: k.cond(value > 0, lambda: out.store(tid(), 1)),
    "loop": lambda out, value: k.for_loop(0, value, 1, None, lambda i, _: out.store(tid(), i)),
    "atomic": lambda out, value: k.atomic("add", out, 0, value),
    "shuffle": lambda out, value: out.store(tid(), k.shuffle("xor", value, 1), mask=tid() == 62),
}


@pytest.mark.parametrize("use", USES)
def test_an_uninitialised_value_is_reported_where_it_is_used(device, use):
    def body(out, x):
        stage = k.shared(i32, 64, name="stage")
        stage.store(tid(), 1, mask=tid() < 63)
        USES[use](out, stage[tid()])

    error = fault(device, body)
    assert error.kind == "uninitialized"
    assert "stage[63]" in str(error)
    assert line_of(body, "USES[use]") in str(error)


def test_an_uninitialised_value_may_be_discarded(device):
    def body(out, x):
        cells = k.scratch(i32, 2)
        cells[0] = 5
        both = cells.load(0, lanes=2) + 1
        out[tid()] = accy.select(tid() < 64, both[0], both[1]) + cells.load(1, mask=tid() > 64)
        with k.when((tid() > 64) & (both[1] > 0)):
            out[tid()] = 0

    assert (run(device, body)[0] == 6).all()


def test_fresh_memory_is_uninitialised_and_a_copy_keeps_it_so(device):
    @k.define(k.buffer(f32), k.buffer(f32), grid=1)
    def move(out, x):
        out[tid()] = x[tid()]

    fresh, known, out = (device.alloc(f32, 4) for _ in range(3))
    device.upload(known, np.ones(4, np.float32))
    device.copy(known, fresh, 1, at=3)
    module = device.load(move)
    device.launch(module, block=3, args=[out, known])
    with pytest.raises(accy.AccyError, match=r"x\[3\]") as caught:  # noqa: PT012
        device.launch(module, block=4, args=[out, known])
        device.synchronize()
    assert caught.value.kind == "uninitialized"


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


def test_a_failed_assertion_names_its_thread_and_leaves_the_device_usable(device):
    def body(out, x):
        k.assert_(gid() != 70, "not seventy")
        out[gid()] = 1

    error = fault(device, body, grid=2)
    assert error.kind == "assertion"
    for part in ("not seventy", "thread 6 of block 1", line_of(body, "assert_")):
        assert part in str(error)
    assert run(device, body)[0].all()


def test_print_writes_a_line_for_each_thread(device, capfd):
    def body(out, x):
        with k.when(tid() < 2):
            k.print("{}% is {} of {}", tid() - 1, tid().astype(f32) / 10, k.constant(u32, 2**31))

    run(device, body)
    lines = ["-1% is 0 of 2147483648", "0% is 0.100000001 of 2147483648"]
    assert capfd.readouterr().out.splitlines() == lines
