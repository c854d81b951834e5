import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends.ptx import BACKEND
from accy.passes.lowering import lower
from tests.fakegpu.emulator.running import fault, run


def test_lanes_meet_again_after_unstructured_branches():
    body = """mov.u32 %r1, 0; mov.u32 %r2, %r0; bra test;
        done: shl.b32 %r1, %r1, 8; st.global.u32 [%rd0], %r1; ret;
        trip: add.u32 %r1, %r1, %r2; sub.u32 %r2, %r2, 1;
        test: setp.ne.u32 %p0, %r2, 0; @%p0 bra trip;
        vote.sync.ballot.b32 %r4, !%p0, 0x1F; add.u32 %r1, %r1, %r4; bra done;"""
    assert run(body, block=5) == [(total + 31) << 8 for total in (0, 1, 3, 6, 10)]


def test_labels_and_registers_belong_to_their_braces():
    scope = "{ .reg .b32 t; mov.u32 t, %r1; bra next; trap; next: add.u32 %r1, t, 1; }"
    assert run(f"mov.u32 %r1, 0; {scope} {scope} st.global.u32 [%rd0], %r1;") == [2]


@k.define(k.buffer(accy.u32), grid=1, block=64)
def skipping(out):
    with k.when(k.thread_id() < 40):
        k.barrier()
        out[k.thread_id()] = 1


def test_exited_threads_count_as_arrived_in_text_but_not_in_a_kernel():
    emu, out = accy.device("emu"), np.zeros(64, np.uint32)
    with pytest.raises(accy.AccyError, match="thread 40 of block 0 does not") as caught:
        emu.run(skipping, args=[out])
    assert caught.value.kind == "divergent_barrier"
    emu.run(lower(skipping, emu.target, BACKEND).text, grid=1, block=64, args=[out])
    assert out.sum() == 40


def test_a_kernel_must_reach_a_barrier_on_the_same_trip():
    @k.define(grid=1, block=2)
    def alternating():
        with k.loop(k.constant(accy.u32, 0), 2) as i, k.when(i == k.thread_id()):
            k.barrier()

    with pytest.raises(accy.AccyError) as caught:
        accy.device("emu").run(alternating)
    assert caught.value.kind == "divergent_barrier"


def test_threads_at_two_barriers_are_both_named():
    error = fault("setp.eq.u32 %p0, %r0, 0;\n@%p0 bar.sync 0;\n@!%p0 bar.sync 0;", block=2)
    assert error.kind == "divergent_barrier"
    assert "<ptx>:11" in error.message
    assert "<ptx>:12" in error.message


def test_lanes_may_meet_at_different_instructions():
    body = """st.global.u32 [%rd1], %r0; setp.eq.u32 %p0, %r0, 0; @%p0 bra other;
        bar.warp.sync 3; ld.global.u32 %r1, [%rd7]; shfl.sync.bfly.b32 %r2, 5, 1, 31, 3; bra end;
        other: bar.warp.sync 3; ld.global.u32 %r3, [%rd7+8]; shfl.sync.bfly.b32 %r2, %r3, 1, 31, 3;
        end: st.global.u32 [%rd0], %r2;"""
    assert run(body, block=2) == [5, 1]
    assert fault(body.replace("bfly", "idx", 1), block=2).kind == "divergent_barrier"


def test_a_lane_must_be_in_its_own_mask():
    assert fault("bar.warp.sync 1;", block=2).kind == "divergent_barrier"


@pytest.mark.parametrize(("distance", "is_race"), [(1, False), (2, True)])
def test_a_warp_barrier_orders_only_its_members(distance, is_race):
    body = f"""st.global.u32 [%rd1], %r0; and.b32 %r1, %r0, 2; shl.b32 %r1, 3, %r1;
        bar.warp.sync %r1;
        xor.b32 %r2, %r0, {distance}; mad.wide.u32 %rd2, %r2, 8, %rd7;
        ld.global.u32 %r3, [%rd2]; st.global.u32 [%rd0], %r3;"""
    if is_race:
        assert fault(body, block=4).kind == "race"
    else:
        assert run(body, block=4) == [1, 0, 3, 2]


def test_threads_of_one_warp_take_turns_at_a_lock():
    body = """spin: atom.acquire.gpu.global.cas.b32 %r1, [%rd7], 0, 1;
        setp.ne.u32 %p0, %r1, 0; @%p0 bra spin;
        ld.global.u32 %r2, [%rd6]; add.u32 %r2, %r2, 1; st.global.u32 [%rd6], %r2;
        st.release.gpu.global.u32 [%rd7], 0;"""
    assert run(body, block=8, grid=2)[0] == 16


def test_a_block_may_wait_for_one_in_a_later_batch():
    body = """mov.u32 %r1, %ctaid.x; setp.ne.u32 %p0, %r0, 0; @%p0 ret;
        setp.eq.u32 %p0, %r1, 99; @%p0 st.relaxed.gpu.global.u32 [%rd7], 5;
        setp.ne.u32 %p0, %r1, 0; @%p0 ret;
        spin: ld.relaxed.gpu.global.u32 %r2, [%rd7]; setp.eq.u32 %p0, %r2, 0; @%p0 bra spin;
        st.global.u32 [%rd0], %r2;"""
    assert run(body, block=1024, grid=100)[0] == 5


def test_no_more_threads_wait_than_a_gpu_could_hold():
    body = "spin: ld.relaxed.gpu.global.u32 %r2, [%rd7]; setp.eq.u32 %p0, %r2, 0; @%p0 bra spin;"
    error = fault(body, block=1024, grid=2**21)
    assert (error.kind, "room to start" in error.message) == ("timeout", True)


@pytest.mark.parametrize(
    "body",
    ["self: bra self;", "a: bra c; b: bra a; c: bra b;", "a: add.u32 %r0, %r0, 1; bra a;"],
)
def test_an_endless_loop_times_out(body):
    assert fault(body).kind == "timeout"


def test_an_inner_loop_that_repeats_itself_is_not_endless():
    body = """mov.u32 %r1, 0;
        outer: mov.u32 %r2, 0;
        inner: add.u32 %r2, %r2, 1; setp.lt.u32 %p0, %r2, 65; @%p0 bra inner;
        add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 9; @%p0 bra outer;
        st.global.u32 [%rd0], %r1;"""
    assert run(body) == [9]


def test_a_race_is_found_through_a_pointer_that_was_kept_in_memory():
    body = """.local .b64 kept; st.local.b64 [kept], %rd7; ld.local.b64 %rd2, [kept];
        st.u32 [%rd2], %r0;"""
    assert fault(body, block=2).kind == "race"


@pytest.mark.parametrize("space", ["global", "shared", "scratch"])
@pytest.mark.parametrize(
    "index", [-1, 2**22, 2**28, 2**29, 2**30, 2**32 - 1, 2**38, 2**46, 2**56, 2**62, -(2**63)]
)
def test_a_stray_index_does_not_land_in_another_buffer(space, index):
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32), k.scalar(accy.i64), grid=1, block=1)
    def stray(first, second, i):
        if space != "global":
            first, second = (getattr(k, space)(accy.f32, 4) for _ in range(2))
        first[i] = 0
        second[0] = 0

    with pytest.raises(accy.AccyError) as caught:
        accy.device("emu").run(stray, args=[*np.zeros((2, 4), np.float32), index])
    assert caught.value.kind == "out_of_bounds"
