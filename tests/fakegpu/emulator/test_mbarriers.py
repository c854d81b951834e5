"""mbarriers, and the clocks that their loops read."""

import numpy as np
import pytest

import accy
from tests.fakegpu.emulator.hopper import Kernel, X, wait

# Each thread passes its word to the thread 32 further on.
EXCHANGE = Kernel(
    f"""@%first mbarrier.init.shared.b64 [bars], 64; // init
    bar.sync 0; // publish
    ld.global.u32 %r1, [%my_x];
    st.shared.u32 [%own], %r1; // write
    mbarrier.arrive.shared.b64 %rd1, [bars]; // arrive
    {wait()} // wait
    xor.b32 %r2, %own, 128;
    ld.shared.u32 %r1, [%r2]; // read
    st.global.u32 [%my_out], %r1;""",
    block=64,
    grid=2,
)
EXCHANGED = X[np.arange(128) ^ 32].tolist()
BY_STATE = "{ again: mbarrier.test_wait.shared.b64 %p1, [bars], %rd1; @!%p1 bra again; }"
RELAXED_ARRIVAL = "mbarrier.arrive.relaxed.cta.shared.b64 _, [bars];"
RELAXED_WAIT = wait().replace(".parity", ".parity.relaxed.cta")
TIMED = """{ mov.u64 %rd2, %globaltimer; again: mbarrier.try_wait.shared.b64 %p1, [bars], %rd1, 20;
    mov.u64 %rd3, %globaltimer; sub.u64 %rd3, %rd3, %rd2; setp.gt.u64 %p2, %rd3, 4000000000;
    @%p2 trap; @!%p1 bra again; }""".replace("\n", "")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"wait": BY_STATE},
        {"wait": TIMED},
        {"arrive": f"fence.acq_rel.cta; {RELAXED_ARRIVAL}"},
        {"wait": f"{RELAXED_WAIT} fence.acq_rel.cta;"},
        {"arrive": "bar.sync 0; @%first mbarrier.arrive.shared.b64 _, [bars], 64;"},
        {"arrive": "cvta.shared.u64 %rd2, bars; mbarrier.arrive.b64 %rd1, [%rd2];"},
    ],
)
def test_a_complete_phase_orders_its_arrivals_before_its_waits(changes):
    assert EXCHANGE.run(**changes).tolist() == EXCHANGED


def test_sm_80_has_mbarriers_but_not_try_wait():
    out, emu = np.zeros(128, np.uint32), accy.device("emu", target="sm_80")
    text = EXCHANGE.text(wait=BY_STATE).replace("sm_90a", "sm_80")
    emu.run(text, grid=2, block=64, args=[out, X])
    assert out.tolist() == EXCHANGED
    with pytest.raises(accy.AccyError, match=r"needs \.target sm_90"):
        emu.load(text.replace("test_wait", "try_wait"))


@pytest.mark.parametrize(
    "changes",
    [
        {"wait": ""},
        {"wait": "mbarrier.try_wait.parity.shared.b64 %p1, [bars], 0;"},
        {"wait": RELAXED_WAIT},
        {"arrive": RELAXED_ARRIVAL},
    ],
)
def test_anything_less_than_an_acquired_phase_is_a_race(changes):
    EXCHANGE.fails("race", "write read", "in a race", **changes)


def test_a_use_must_follow_the_init():
    EXCHANGE.fails("race", "init arrive", "uses an mbarrier", publish="")
    EXCHANGE.fails("uninitialized", "arrive", "mbarrier.init", init="")
    destroy = "@%first mbarrier.inval.shared.b64 [bars]; bar.sync 0;"
    EXCHANGE.fails("uninitialized", "arrive", "holds none", publish=destroy)


@pytest.mark.parametrize("loop", [wait(), TIMED])
def test_too_high_a_count_is_a_deadlock_that_says_who_waits_for_what(loop):
    init = "@%first mbarrier.init.shared.b64 [bars], 65;"
    words = "deadlock. Thread 0 of block 0 waits .* phase 0 has had 64 .* of the 65 arrivals"
    EXCHANGE.fails("timeout", "init arrive wait", words, init=init, wait=loop)


@pytest.mark.parametrize("count", [1, 32, 63])
def test_too_low_a_count_is_named_even_where_no_data_races(count):
    init = f"@%first mbarrier.init.shared.b64 [bars], {count};"
    words = f"too many arrivals.* count of {count} .* too low"
    for read in "ld.shared.u32 %r1, [%r2];", "":
        EXCHANGE.fails("divergent_barrier", "init arrive wait", words, init=init, read=read)


def test_counts_carry_from_phase_to_phase():
    kernel = Kernel(
        """mbarrier.init.shared.b64 [bars], 7;
        mbarrier.arrive_drop.noComplete.shared.b64 %rd1, [bars], 2;
        mbarrier.pending_count.b64 %r1, %rd1; st.global.u32 [%out], %r1;
        mbarrier.expect_tx.relaxed.cta.shared.b64 [bars], 48;
        mbarrier.arrive.shared.b64 %rd1, [bars], 5; // arrive
        mbarrier.test_wait.shared.b64 %p1, [bars], %rd1;
        selp.u32 %r1, 1, 0, %p1; st.global.u32 [%out+4], %r1;
        mbarrier.complete_tx.relaxed.cta.shared.b64 [bars], 48;
        { again: mbarrier.test_wait.shared.b64 %p1, [bars], %rd1; @!%p1 bra again; }
        mbarrier.arrive.noComplete.shared.b64 %rd1, [bars], 1; // last
        mbarrier.pending_count.b64 %r1, %rd1; st.global.u32 [%out+8], %r1;""",
        block=1,
    )
    assert kernel.run(count=3).tolist() == [7, 0, 5]
    many = "mbarrier.arrive.shared.b64 %rd1, [bars], 6;"
    kernel.fails("divergent_barrier", "arrive", "awaits only 5", count=3, arrive=many)
    every = "mbarrier.arrive.noComplete.shared.b64 %rd1, [bars], 5;"
    kernel.fails("divergent_barrier", "last", "noComplete", count=3, last=every)


COPIED = Kernel(
    f"""@%first mbarrier.init.shared.b64 [bars], 64;
    bar.sync 0;
    cp.async.ca.shared.global [%own], [%my_x], 4; // copy
    cp.async.mbarrier.arrive.noinc.shared.b64 [bars]; // track
    {wait()} // wait
    xor.b32 %r2, %own, 128; // partner
    ld.shared.u32 %r1, [%r2]; // read
    st.global.u32 [%my_out], %r1;""",
    block=64,
    grid=2,
)


def test_an_mbarrier_can_track_a_threads_own_copies():
    arrive, own = "mbarrier.arrive.shared.b64 _, [bars];", "mov.u32 %r2, %own;"
    assert COPIED.run().tolist() == EXCHANGED
    track = f"cp.async.mbarrier.arrive.shared.b64 [bars]; {arrive}"
    assert COPIED.run(track=track).tolist() == EXCHANGED
    assert COPIED.run(wait="cp.async.wait_all;", partner=own).tolist() == X[:128].tolist()
    COPIED.fails("race", "copy read", "unfinished", track=arrive)
    COPIED.fails("race", "copy read", "mbarrier.try_wait", wait="", partner=own)


def test_order_passes_between_mbarriers_and_fences():
    """Block 0's thread 32 writes, and its thread 0 tells block 1, whose thread 32 reads."""
    kernel = Kernel(
        f"""@%first mbarrier.init.shared.b64 [bars], 1;
        bar.sync 0;
        mov.u32 %r1, %ctaid.x; setp.eq.u32 %p1, %r1, 0; setp.eq.u32 %p2, %t, 32;
        @!%p1 bra second;
        @%p2 st.global.u32 [%x+4], 7; // write
        @%p2 mbarrier.arrive.shared.b64 _, [bars];
        @!%first ret;
        {wait()} // relay
        st.release.gpu.global.u32 [%x], 0;
        ret;
        second: @%p2 bra reader; @!%first ret;
        poll: ld.acquire.gpu.global.u32 %r1, [%x]; setp.ne.u32 %p3, %r1, 0; @%p3 bra poll;
        mbarrier.arrive.shared.b64 _, [bars];
        ret;
        reader: {wait()}
        ld.global.u32 %r1, [%x+4]; // read
        st.global.u32 [%out], %r1;""",
        block=64,
        grid=2,
    )
    assert kernel.run()[0] == 7
    kernel.fails("race", "write read", "in a race", relay="")


def test_clocks_advance_with_each_read_and_a_loop_can_wait_for_them():
    kernel = Kernel(
        """mov.u32 %r1, %clock; mov.u32 %r2, %clock_hi; mov.u64 %rd1, %clock64;
        spin: mov.u64 %rd2, %clock64; sub.u64 %rd2, %rd2, %rd1;
        setp.lt.u64 %p1, %rd2, 500000; @%p1 bra spin;
        mov.u32 %r3, %globaltimer_lo; sub.u32 %r3, %r3, %r1;
        st.global.v2.u32 [%out], {%r2, %r3};""",
        block=1,
    )
    high, elapsed = first = kernel.run(count=2).tolist()
    assert high == 0
    assert 500_000 < elapsed < 510_000
    assert kernel.run(count=2).tolist() == first


@pytest.mark.parametrize(("block", "shared_bytes", "room"), [(1, 0, 4224), (32, 100_000, 264)])
def test_blocks_that_wait_for_each_other_must_fit_on_the_gpu(block, shared_bytes, room):
    text = Kernel(
        """@%first red.global.add.u32 [%out], 1; mov.u32 %r2, %nctaid.x;
        spin: ld.acquire.gpu.global.u32 %r1, [%out]; setp.lt.u32 %p1, %r1, %r2; @%p1 bra spin;"""
    ).text()

    def count(grid):
        out, shape = np.zeros(1, np.uint32), {"block": block, "shared_bytes": shared_bytes}
        accy.device("emu").run(text, grid=grid, **shape, args=[out, X])
        return out[0]

    assert count(room) == room
    with pytest.raises(accy.AccyError, match="room to start"):
        count(room + 1)
