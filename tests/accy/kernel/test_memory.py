"""Shared, scratch and module memory; atomics, barriers, fences and asynchronous copies."""

import operator
import re

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends.ptx import BACKEND as PTX
from accy.ir import TARGETS
from accy.passes.lowering import lower
from tests.accy.kernel.running import per_thread, refused, run


@pytest.fixture(params=["interp", "emu"])
def sanitizer(request):
    return accy.device(request.param)


def test_forty_of_sixty_four_threads_reverse_through_shared_memory(device):
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32, 64), k.scalar(accy.u32))
    def reverse(out, x, n):
        i = k.thread_id("x")
        stage = k.shared(accy.f32, 64)
        with k.when(i < n):
            stage[i] = x[i]
        k.barrier()
        with k.when(i < n):
            out[i] = stage[n - 1 - i]

    out = np.full(64, -1, np.float32)
    device.run(reverse, grid=1, block=64, args=[out, np.arange(64, dtype=np.float32), 40])
    assert out.tolist() == [*range(39, -1, -1), *[-1] * 24]


def test_dynamic_shared_memory_is_one_run_of_bytes_apart_from_the_static(device):
    def overlay():
        i = k.thread_id()
        static, words = k.shared(accy.u32, 4), k.dynamic_shared(accy.u32)
        words[i] = 0x04030201 + 0x10101010 * i
        static[i] = 7
        k.barrier()
        return k.dynamic_shared(accy.u8, 6)[i], static[3 - i]

    assert per_thread(device, overlay, block=4, shared_bytes=16) == [[19, 20, 33, 34], [7] * 4]


def test_each_block_has_its_own_shared_memory_and_each_thread_its_own_scratch(device):
    out = np.zeros((3, 33), np.uint32)

    def private(out):
        ours, mine = k.shared(accy.u32, 1), k.scratch(accy.u32, 3)
        with k.loop(0, 3) as i:
            mine[i] = k.thread_id() * 10 + i.astype(accy.u32)
        with k.when(k.thread_id() == 32):
            ours[0] = k.block_id()
        k.barrier()
        out[k.global_id()] = mine[ours[0]]

    run(device, private, out, grid=3, block=33)
    assert out.tolist() == [[10 * thread + block for thread in range(33)] for block in range(3)]


def test_a_module_global_starts_with_its_contents_and_outlasts_launches(device):
    @k.define(grid=1, block=3)
    def double():
        k.module_global("padding", np.ones(1, np.uint8), align=1)
        k.module_global("state", np.array([1, 2, 3.5]), align=256)[k.thread_id()] *= 2

    module = device.load(double)
    state = device.module_global(module, "state")
    assert device.download(state).tolist() == [1, 2, 3.5]
    device.launch(module)
    device.launch(module)
    assert device.download(state).tolist() == [4, 8, 14]
    assert ".align 256" in ptx(double)


def ptx(kernel):
    return lower(kernel, TARGETS["sm_90"], PTX).text


COMBINE = {
    "add": operator.add,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize("name", ["i32", "u64", "i16", "f32", "f64", "f16"])
def test_atomics_lose_no_update(device, space, name):
    format = accy.ir.as_format(name)
    kinds = list(COMBINE)[: 3 if format.is_float else 6]
    x = (np.arange(40) % 11 * 2 + (1 if name == "u64" else -9)).astype(format.dtype)
    out = np.full(len(kinds), 7, format.dtype)

    def update(out, x):
        i = k.thread_id()
        cells = out if space == "global" else k.shared(format, len(kinds))
        cells.store(i, 7, mask=i < len(kinds))
        k.barrier()
        for position, kind in enumerate(kinds):
            k.atomic(kind, cells, position, x[i])
        k.barrier()
        out.store(i, cells.load(i, mask=i < len(kinds)), mask=i < len(kinds))

    run(device, update, out, x, block=40)
    for kind, found in zip(kinds, out.tolist(), strict=True):
        assert found == np.frompyfunc(COMBINE[kind], 2, 1).reduce([7, *x.tolist()]), kind


@pytest.mark.parametrize("dtype", ["i4", "u8", "u2", "f4"])
def test_atomics_give_what_the_element_held(device, dtype):
    cells, seen = np.zeros(3, dtype), np.zeros((70, 3), dtype)

    def contend(cells, seen):
        i = k.global_id()
        mine = (i + 1).astype(cells.format)
        seen[3 * i] = k.atomic("add", cells, 0, 1)
        seen[3 * i + 1] = k.atomic("exchange", cells, 1, mine)
        seen[3 * i + 2] = k.atomic("cas", cells, 2, mine, expected=0)

    run(device, contend, cells, seen, grid=2, block=35)
    tickets, exchanged, compared = seen.T.tolist()
    assert sorted([*tickets, cells[0]]) == sorted([*exchanged, cells[1]]) == list(range(71))
    assert sorted(compared) == [0, *[compared.index(0) + 1] * 69]
    assert cells[2] == compared.index(0) + 1


@pytest.mark.parametrize(
    ("kind", "options", "is_used", "instruction"),
    [
        ("add", {}, False, "red"),
        ("max", {"order": "release"}, False, "red"),
        ("add", {}, True, "atom"),
        ("add", {"order": "acquire"}, False, "atom"),
        ("exchange", {}, False, "atom"),
        ("cas", {"expected": 0}, False, "atom"),
    ],
)
def test_ptx_uses_red_only_where_nothing_waits_for_the_result(kind, options, is_used, instruction):
    @k.define(k.buffer(accy.i32))
    def update(x):
        held = k.atomic(kind, x, 0, 1, **options)
        x[1] = held if is_used else 0

    assert re.findall(r"\b(red|atom)\.", ptx(update)) == [instruction]


def test_barriers_order_the_trips_of_a_loop(device):
    def rotate():
        i, ring = k.thread_id(), k.shared(accy.u32, 45)

        def pass_on(_, value):
            ring[i] = value
            k.barrier()
            value = ring[(i + 1) % 45]
            k.barrier()
            return value

        return [k.for_loop(0, 5, 1, i, pass_on)]

    assert per_thread(device, rotate, block=45) == [[(i + 5) % 45 for i in range(45)]]


def neighbours(distance):
    def exchange():
        i, stage = k.thread_id(), k.shared(accy.u32, 64)
        stage[i] = i
        k.warp_barrier()
        return [stage[i ^ distance]]

    return exchange


def test_a_warp_barrier_orders_the_lanes_of_a_warp(device):
    assert per_thread(device, neighbours(1), block=34) == [[i ^ 1 for i in range(34)]]


def test_a_warp_barrier_does_not_order_two_warps(sanitizer):
    with refused("race"):
        per_thread(sanitizer, neighbours(32), block=64)


def hand_off(scope, grid, block):
    """A launch in which the last thread waits for a flag, and then reads the first's value."""

    def publish(out, data, flag):
        i = k.global_id()
        with k.when(i == 0):
            data[0] = 42
            k.fence(scope)
            k.atomic("exchange", flag, 0, 1)
        with k.when(i == grid * block - 1):
            k.while_loop(lambda _: k.atomic_load(flag, 0) == 0, lambda _: None)
            k.fence(scope)
            out[0] = data[0]

    def launch(device):
        out, data, flag = (np.zeros(1, np.int32) for _ in range(3))
        run(device, publish, out, data, flag, grid=grid, block=block)
        return out[0]

    return launch


@pytest.mark.parametrize(("scope", "grid"), [("block", 1), ("device", 3), ("system", 3)])
def test_fences_and_a_flag_hand_a_value_over(device, scope, grid):
    assert hand_off(scope, grid, 40)(device) == 42


def test_a_block_fence_does_not_reach_another_block(sanitizer):
    with refused("race"):
        hand_off("block", 2, 1)(sanitizer)


def test_two_unordered_writes_race_even_when_their_values_are_equal(sanitizer):
    with refused("race"):
        run(sanitizer, lambda out: out.store(0, 1), np.zeros(1, np.int32), block=2)


@pytest.mark.parametrize("index", [-1, 4, 2**32, -(2**32)])
def test_an_index_never_wraps_or_clamps(sanitizer, index):
    with refused("out_of_bounds"):
        run(sanitizer, lambda out: out.store(index, 1), np.zeros(4, np.int32))


def staged(count, pending):
    def copy(out, x):
        i, stages = k.thread_id(), [k.shared(accy.f32, 8 * count) for _ in range(2)]
        for stage in stages:
            k.copy_async(stage, i * count, x, (7 - i) * count, count, mask=i != 2)
            k.copy_commit()
        k.copy_wait(pending)
        out[i * count] = stages[0].load(i * count, lanes=count)
        k.copy_wait()

    return copy


@pytest.mark.parametrize("count", [1, 2, 4])
def test_an_asynchronous_copy_is_there_after_its_wait_with_zeros_where_masked(device, count):
    x = np.arange(1, 8 * count + 1, dtype=np.float32).reshape(8, count)
    out, expected = np.ones_like(x), x[::-1].copy()
    run(device, staged(count, pending=1), out, x, block=8)
    expected[2] = 0
    assert out.tolist() == expected.tolist()


def test_reading_an_asynchronous_copy_before_its_wait_is_a_race(sanitizer):
    with refused("race"):
        run(sanitizer, staged(1, pending=2), np.ones(8, "f4"), np.ones(8, "f4"), block=8)
