"""Authored kernels: threads as SIMD lanes, and threads that wait for each other."""

from dataclasses import replace

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy import limits
from accy.backends.cpu.toolchain import host_target
from accy.ir import FORMATS, bf16, f16, f32, i8, i32, i64, u8, u32
from accy.kernel.values import thread_rank
from properties import values
from tests.accy.backends.cpu.support import assert_matches_interpreter

BLOCKS = [1, 37, 64, (5, 7), (20, 3, 2)]


def fault_of(device, kernel, **launch):
    with pytest.raises(accy.AccyError) as caught:
        device.run(kernel, **launch)
    return caught.value


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_masked_lanes_touch_no_memory_and_the_rest_keep_every_bit(cpu, format):
    @k.define(k.buffer(format), k.buffer(format), k.buffer(i64), k.scalar(i32))
    def kernel(out, x, places, n):
        flags = k.constant(i32, range(8)) < k.splat(n, 8)
        index = places.load(0, lanes=8)
        out.store(0, x.load(0, lanes=8, mask=flags, other=1))
        out.store(8, x.load(index, mask=flags))
        out.store(16, x.load(index[7], lanes=8, mask=n > 7))
        out.store(index + 24, out.load(0, lanes=8), mask=flags)
        out.store(29, out.load(0, lanes=8), mask=flags)

    x = values.mixed(np.random.default_rng(0), format, 5)
    places = np.array([4, 0, 4, 2, 1, -(2**40), 2**40, 2**50])
    args = [np.zeros(34, format.dtype), x, places, 5]
    assert_matches_interpreter(cpu, kernel, args, grid=1, block=1)


@pytest.mark.parametrize("format", [u8, i8, u32, i32], ids=str)
def test_an_index_that_wraps_between_neighbours_is_not_read_as_adjacent(cpu, format):
    @k.define(k.buffer(i32), k.buffer(i32), k.scalar(format))
    def kernel(out, x, shift):
        i = k.thread_id()
        index = i.astype(format) + shift
        wide = index.astype(i64) - format.min
        out[i] = x.load(index, mask=(index >= 0) & (index < 100), other=-1)
        out[i + 40] = x.load(wide, mask=wide < 256, other=-1)

    x = np.arange(256, dtype=np.int32)
    for shift in (format.max - 2, format.min, -3 if format.is_signed else 0):
        assert_matches_interpreter(
            cpu, kernel, [np.zeros(80, np.int32), x, shift], grid=1, block=40
        )


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_lanes_leave_branches_and_loops_at_their_own_times(cpu, block):
    @k.define(k.buffer(u32), k.buffer(u32))
    def kernel(out, x):
        i, own = thread_rank(), k.scratch(u32, 3)
        with k.loop(i.full(0), 3) as j:
            own[j] = i * j

        def collatz(carry):
            n, steps = carry
            return k.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + own[n % 3]

        _, steps = k.while_loop(lambda carry: carry[0] != 1, collatz, (i + 1, i.full(0)))
        strided = k.for_loop(i, 200, 7, (i, steps), lambda j, pair: (pair[1] + x[j], pair[0]))
        near_top = k.for_loop(u32.max - i, u32.max, i % 4, i, lambda j, total: total * 3 + j)
        out[i] = k.for_loop(0, i % 5, 1, strided[0] ^ near_top, lambda j, total: total + x[j])

    args = [np.zeros(120, np.uint32), np.arange(200, dtype=np.uint32) ** 2]
    assert_matches_interpreter(cpu, kernel, args, grid=1, block=block)


@pytest.mark.parametrize("uses_vectors", [False, True])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_values_outlive_barriers_in_nested_control_flow(cpu, block, uses_vectors):
    @k.define(k.buffer(u32), k.scalar(u32))
    def kernel(out, threads):
        i, stage, own = thread_rank(), k.dynamic_shared(u32, 8), k.scratch(u32, 1)
        own[0] = i + 5
        is_odd = k.splat(i % 2 == 1, 3) if uses_vectors else i % 2 == 1

        def rotate(x):
            stage[i] = x
            k.barrier()
            x = stage[(i + 1) % threads]
            k.barrier()
            return x + k.warp_reduce("add", x)

        def trip(j, pair):
            return k.cond(j % 3 != 1, lambda: rotate(pair[1]), lambda: pair[1] + j), pair[0]

        a, b = k.for_loop(i.full(0), 5, 1, (i * i, i + k.block_id()), trip)
        flag = is_odd[2] if uses_vectors else is_odd
        out[k.block_id() * threads + i] = accy.select(flag, a, b) + own[0] + k.ballot(a > b)

    threads = int(np.prod(block))
    args = [np.zeros(3 * threads, np.uint32), threads]
    assert_matches_interpreter(cpu, kernel, args, grid=3, block=block, shared_bytes=8 + 4 * threads)


def test_the_active_mask_follows_each_trip_of_a_loop(cpu):
    @k.define(k.buffer(u32))
    def kernel(out):
        i = k.thread_id()
        with k.loop(0, i % 4) as trip, k.when((i + trip) % 2 == 0):
            out[4 * i + trip] = k.active_mask()
        out[4 * i + 3] = k.active_mask()

    out = np.zeros((40, 4), np.uint32)
    cpu.run(kernel, grid=1, block=40, args=[out])
    assert out[2].tolist() == [0x44444444, 0, 0, 0xFFFFFFFF]
    assert out[35].tolist() == [0, 0x88, 0, 0xFF]


def test_a_thread_can_wait_for_a_later_one_of_its_block(cpu):
    @k.define(k.buffer(u32))
    def countdown(turn):
        mine = k.block_size() - 1 - k.thread_id()
        k.while_loop(lambda _: k.atomic_load(turn, 0) != mine, lambda _: None)
        k.atomic("add", turn, 0, 1)

    turn = np.zeros(1, np.uint32)
    cpu.run(countdown, grid=1, block=70, args=[turn])
    assert turn[0] == 70


def chain(failing_block):
    @k.define(k.buffer(u32))
    def kernel(totals):
        block = k.block_id()
        k.assert_(block != failing_block, "broken link")
        before = k.while_loop(
            lambda seen: seen == 0, lambda _: k.atomic_load(totals, block), block.full(0)
        )
        k.atomic("exchange", totals, block + 1, before + block)

    return kernel


def test_a_block_can_wait_for_the_one_before(cpu):
    totals = np.zeros(301, np.uint32)
    totals[0] = 1
    cpu.run(chain(failing_block=999), grid=300, block=1, args=[totals])
    assert totals[1:].tolist() == (1 + np.arange(300).cumsum()).tolist()


def test_blocks_stop_waiting_for_one_that_has_failed(cpu):
    totals = np.array([1] + [0] * 300, np.uint32)
    fault = fault_of(cpu, chain(failing_block=100), grid=300, block=1, args=[totals])
    assert "block 100 fails an assertion: broken link" in str(fault)


def test_an_assertion_names_the_first_block_its_thread_and_its_line(cpu):
    @k.define()
    def kernel():
        is_chosen = (k.thread_id("x") == 19) & (k.thread_id("y") == 1)
        k.assert_(~is_chosen | (k.block_id() < 700), "too far")

    fault = fault_of(cpu, kernel, grid=5000, block=(20, 2))
    (op,) = (op for op in kernel.body.ops if op.name == "assert")
    assert (fault.kind, fault.source) == ("assertion", op.source)
    assert "thread (19, 1, 0) of block 700 fails an assertion: too far" in fault.message


@pytest.mark.parametrize("reached_by", [1, 16, 32, 40])
@pytest.mark.parametrize("wait", [k.barrier, k.warp_barrier, lambda: k.ballot(True)])
def test_a_barrier_that_some_threads_skip_is_reported(cpu, wait, reached_by):
    @k.define()
    def kernel():
        with k.when(k.thread_id() >= 64 - reached_by):
            wait()

    if wait is not k.barrier and reached_by == 32:
        cpu.run(kernel, grid=2, block=64)
    else:
        fault = fault_of(cpu, kernel, grid=2, block=64)
        assert fault.kind == "divergent_barrier"
        assert f"thread {64 - reached_by} of block 0" in fault.message


def test_two_barriers_are_not_one(cpu):
    @k.define()
    def kernel():
        k.cond(k.thread_id() < 32, k.barrier, k.barrier)

    assert fault_of(cpu, kernel, grid=1, block=64).kind == "divergent_barrier"


def test_lines_are_printed_in_the_order_of_their_blocks(cpu, capsys):
    @k.define(k.scalar(accy.u64), k.scalar(i8), k.scalar(f32), k.scalar(accy.f64))
    def kernel(*numbers):
        with k.when(k.thread_id() == 1):
            k.print("{}: {} {} 100% {} {}", k.block_id(), *numbers)

    cpu.run(kernel, grid=200, block=3, args=[2**64 - 1, -128, 0.1, 0.1])
    rest = "18446744073709551615 -128 100% 0.100000001 0.10000000000000001"
    assert capsys.readouterr().out.splitlines() == [f"{block}: {rest}" for block in range(200)]


def matrix_product(factors, sums):
    @k.define(k.buffer(factors), k.buffer(factors), k.buffer(sums))
    def kernel(a, b, c):
        i, lanes = k.global_id(), 16 // factors.nbytes
        fragments = a.load(i * lanes, lanes=lanes), b.load(i * lanes, lanes=lanes // 2)
        c[4 * i] = k.mma(*fragments, c.load(4 * i, lanes=4))

    return kernel


@pytest.mark.parametrize(("factors", "sums"), [(f16, f16), (f16, f32), (bf16, f32), (f32, f32)])
@pytest.mark.parametrize("model", ["sm_80", "sm_90"])
def test_mma_follows_the_tensor_core_model_on_any_values(factors, sums, model):
    core = accy.ir.TARGETS[model].tensor_core
    cpu = accy.device("cpu", target=replace(host_target(), tensor_core=core))
    rng = np.random.default_rng(0)

    def fill(format, count):
        recipes = values.full_precision, values.tiny, values.huge, values.mixed
        zeros = np.full(count, -0.0).astype(format.dtype)
        return np.concatenate([*(recipe(rng, format, count) for recipe in recipes), zeros])

    a, b = (fill(factors, 64 * 16 // factors.nbytes) for _ in range(2))
    args = [a, abs(b), fill(sums, 64 * 4)]
    assert_matches_interpreter(cpu, matrix_product(factors, sums), args, grid=5, block=64)


def test_mma_needs_a_whole_warp(cpu):
    args = [np.ones(256, np.float32) for _ in range(3)]
    fault = fault_of(cpu, matrix_product(f32, f32), grid=1, block=33, args=args)
    assert fault.kind == "divergent_barrier"


def test_regions_nest_as_deeply_as_the_language_allows(cpu):
    @k.define(k.buffer(u32))
    def kernel(out):
        i = k.thread_id()

        def nest(depth):
            if depth == limits.NESTING:
                return i + 100
            return k.cond(i > depth, lambda: nest(depth + 1), lambda: i)

        out[i] = nest(0)

    out = np.zeros(40, np.uint32)
    cpu.run(kernel, grid=1, block=40, args=[out])
    assert out.tolist() == [*range(limits.NESTING), *range(100 + limits.NESTING, 140)]
