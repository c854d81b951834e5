"""Loops that wait on memory and write meanwhile: hangs take few trips to find, and others end."""

import contextlib

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.sanitizer import LoopMonitor
from tests.fakegpu.emulator.running import module

# The flag is `x[0]`, and `%r1` counts the trips. `%rd2` points at the thread's own word of `out`.
START = """.shared .b32 s; .local .b32 l; mov.u32 %r1, 0; mov.u32 %r7, %ctaid.x;
    mov.u32 %r6, %ntid.x; mad.lo.u32 %r6, %r7, %r6, %r0; mad.wide.u32 %rd2, %r6, 4, %rd6;
    st.local.u32 [l], 0;"""
POLL = "ld.volatile.global.u32 %r2, [%rd7];"
BROADCAST = """setp.eq.u32 %p1, %r0, 0; bar.sync 0; mov.u32 %r3, 0;
    @%p1 atom.global.add.u32 %r3, [%rd7], 0; @%p1 st.shared.u32 [s], %r3; bar.sync 0;
    ld.shared.u32 %r2, [s];"""
STORE = "st.global.u32 [%rd2], %r1;"


def spin(work, poll=POLL):
    return f"""spin: add.u32 %r1, %r1, 1; {work} {poll} setp.eq.u32 %p0, %r2, 0; @%p0 bra spin;"""


def launch(body, *, grid=1, block=1, collects=False):
    emu, out, x = accy.device("emu"), np.zeros(grid * block + 8, np.uint32), np.zeros(16, np.uint32)
    with emu.collecting() if collects else contextlib.nullcontext():
        emu.run(module(START + body), grid=grid, block=block, args=[out, x])
    return out


@pytest.fixture
def allow_trips(monkeypatch):
    """Fails the test at once if loops make more trips than it allows."""

    def allow(most):
        trip, trips = LoopMonitor.trip, iter(range(most))

        def counted(monitor, view):
            assert next(trips, None) is not None, f"more than {most} trips"
            return trip(monitor, view)

        monkeypatch.setattr(LoopMonitor, "trip", counted)

    return allow


def hangs(body, **options):
    with pytest.raises(accy.AccyError) as caught:
        launch(body, **options)
    return caught.value.kind == "timeout"


HANGS = {
    "a stored count": spin(STORE),
    "a count that is seldom stored": spin(
        f"rem.u32 %r3, %r1, 1000; setp.eq.u32 %p1, %r3, 0; @%p1 {STORE}"
    ),
    "a count in memory": spin("ld.local.u32 %r3, [l]; add.u32 %r3, %r3, 1; st.local.u32 [l], %r3;"),
    "a count beside the flag": spin("atom.global.add.u32 %r3, [%rd7+4], 1;"),
    "an address made in the loop": spin(
        "mad.wide.u32 %rd3, %r6, 4, %rd6; st.global.u32 [%rd3], %r1;"
    ),
    "a ring of counts": spin(
        """and.b32 %r3, %r1, 7; mad.wide.u32 %rd3, %r3, 4, %rd6;
        st.volatile.global.u32 [%rd3], %r1;"""
    ),
    "a scan of many flags": spin(
        STORE,
        """mov.u32 %r2, 0; mov.u64 %rd3, %rd7; add.u64 %rd4, %rd7, 8;
        scan: ld.volatile.global.u32 %r3, [%rd3]; or.b32 %r2, %r2, %r3; add.u64 %rd3, %rd3, 4;
        setp.ne.u64 %p1, %rd3, %rd4; @%p1 bra scan;""",
    ),
    "a lock": spin(STORE, "atom.acquire.gpu.global.cas.b32 %r2, [%rd7], 1, 0;"),
    "a semaphore": spin(
        "",
        "atom.global.add.u32 %r2, [%rd7], -1; max.s32 %r2, %r2, 0; red.global.add.u32 [%rd7], 1;",
    ),
    "a broadcast": spin("", BROADCAST),
    "a broadcast and a count": spin(STORE, BROADCAST),
    "a vote": spin(STORE, f"{POLL} setp.ne.u32 %p1, %r2, 0; vote.sync.ballot.b32 %r2, %p1, -1;"),
}


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_found_in_a_few_trips(name, allow_trips):
    allow_trips(10)
    assert hangs(HANGS[name], block=64)


@pytest.mark.parametrize("poll", ["ld.global.u32 %r2, [%rd7];", "mov.u32 %r2, 0;"])
def test_a_hang_on_a_flag_that_is_not_volatile_is_found_in_every_batch(poll, allow_trips):
    allow_trips(200)
    assert hangs(spin(STORE, poll), grid=33, block=1024)


def test_a_full_gpu_of_threads_that_arrive_and_count_is_found_to_hang(allow_trips):
    allow_trips(400)
    poll = f"{POLL} setp.gt.u32 %p1, %r2, 1000000; selp.u32 %r2, 1, 0, %p1;"
    assert hangs("red.global.add.u32 [%rd7], 1;" + spin(STORE, poll), grid=1000, block=1024)


def test_a_hang_after_a_race_is_found_in_the_replay(allow_trips):
    allow_trips(20)
    assert hangs("st.global.u32 [%rd7+8], %r0;" + spin(STORE), block=64, collects=True)


def test_threads_that_take_turns_to_read_a_flag_under_a_lock_hang(allow_trips):
    allow_trips(300)
    poll = """lock: atom.acquire.gpu.global.cas.b32 %r3, [%rd7+4], 0, 1; setp.ne.u32 %p1, %r3, 0;
        @%p1 bra lock; ld.global.u32 %r2, [%rd7]; st.release.gpu.global.u32 [%rd7+4], 0;"""
    assert hangs(spin("", poll), block=32)


def test_an_accy_kernel_that_counts_its_tries_hangs(allow_trips):
    @k.define(k.buffer(accy.i32), grid=2, block=64)
    def counts(x):
        def trip(tries):
            x[k.global_id() + 1] = tries
            return tries + 1

        k.while_loop(lambda _: k.atomic_load(x, 0, order="acquire") == 0, trip, 0)

    allow_trips(10)
    with pytest.raises(accy.AccyError, match="never leaves the loop"):
        accy.device("emu").run(counts, args=[np.zeros(129, np.int32)])


LATE = "setp.ge.u32 %p1, %r1, 300; selp.u32 %r3, 1, 0, %p1;"
SELF_ENDING = {
    "bounded tries": spin(STORE, f"{POLL} {LATE} or.b32 %r2, %r2, %r3;"),
    "a late store": spin(f"{LATE} @%p1 st.volatile.global.u32 [%rd7], 1;"),
    "a late value": spin(f"{LATE} st.volatile.global.u32 [%rd7], %r3;"),
    "a late byte": spin(f"{LATE} st.volatile.global.u8 [%rd7+3], %r3;"),
    "a wide store": spin(
        f"{LATE} st.volatile.global.v2.u32 [%rd7], {{%r1, %r3}};",
        "ld.volatile.global.u32 %r2, [%rd7+4];",
    ),
    "a late address": spin(
        f"{LATE} mad.wide.s32 %rd3, %r3, -4, %rd7; st.volatile.global.u32 [%rd3+4], 1;"
    ),
    "a late buffer": spin(
        f"{LATE} selp.b64 %rd3, %rd7, %rd6, %p1; st.volatile.global.u32 [%rd3], 1;"
    ),
    "a pointer from memory": "st.global.u64 [%rd7+8], %rd7;"
    + spin(f"{LATE} ld.global.u64 %rd3, [%rd7+8]; st.volatile.global.u32 [%rd3], %r3;"),
    "a chain of stores": spin(
        f"""{LATE} st.local.u32 [l], %r3; ld.local.u32 %r4, [l]; st.shared.u32 [s], %r4;
        ld.shared.u32 %r5, [s]; st.volatile.global.u32 [%rd7], %r5;"""
    ),
}


@pytest.mark.parametrize("name", SELF_ENDING)
def test_a_loop_that_ends_itself_is_no_hang(name):
    assert launch(SELF_ENDING[name] + STORE)[0] == 300


def test_a_loop_that_gives_up_with_a_trap_reaches_it():
    with pytest.raises(accy.AccyError) as caught:
        launch(spin(f"{STORE} {LATE} @%p1 trap;"))
    assert caught.value.kind == "assertion"


def pair(first, second, grid):
    """Thread 0 of the first block and of the last run these, and the first then stores its flag."""
    body = f"""setp.ne.u32 %p0, %r0, 0; @%p0 ret; setp.eq.u32 %p0, %r7, {grid - 1}; @%p0 bra other;
        setp.ne.u32 %p0, %r7, 0; @%p0 ret; {first} st.global.u32 [%rd2], %r2; ret;
        other: {second} st.volatile.global.u32 [%rd7], 5;"""
    return launch(body, grid=grid, block=1024)[0]


BEAT = "st.volatile.global.u32 [%rd7+4], %r1;"
HEAR = "ld.volatile.global.u32 %r4, [%rd7+4]; setp.lt.u32 %p2, %r4, 300;"
PAIRS = {
    "a flag set late": (spin(STORE), f"a: add.u32 %r1, %r1, 1; {LATE} @!%p1 bra a;"),
    "a count that is awaited": (spin(BEAT), f"a: {HEAR} @%p2 bra a;"),
    "each counts": (spin(BEAT), f"a: add.u32 %r1, %r1, 1; {STORE} {HEAR} @%p2 bra a;"),
    "a count that is awaited with a limit": (
        spin(BEAT),
        f"a: add.u32 %r1, %r1, 1; {HEAR} setp.lt.and.u32 %p2, %r1, 1000000000, %p2; @%p2 bra a;",
    ),
    "a value that changes late": (
        spin(f"{LATE} mul.lo.u32 %r3, %r3, 300; st.volatile.global.u32 [%rd7+4], %r3;"),
        f"a: {HEAR} @%p2 bra a;",
    ),
    "requests that are served": (
        spin(
            f"""st.volatile.global.u32 [%rd7+4], 1;
            served: ld.volatile.global.u32 %r4, [%rd7+4]; {POLL} setp.gt.u32 %p2, %r4, %r2;
            @%p2 bra served;"""
        ),
        """a: atom.global.exch.b32 %r4, [%rd7+4], 0; add.u32 %r1, %r1, %r4;
        setp.lt.u32 %p2, %r1, 40; @%p2 bra a;""",
    ),
}


@pytest.mark.parametrize("grid", [2, 40])
@pytest.mark.parametrize("name", PAIRS)
def test_a_loop_that_another_block_ends_is_no_hang(name, grid):
    assert pair(*PAIRS[name], grid) == 5


def test_a_loop_goes_on_meeting_the_warp_that_will_end_it():
    body = f"""setp.ge.u32 %p0, %r0, 32; @%p0 bra other;
        {spin(f"{STORE} barrier.sync 1, 64;", f"{POLL} barrier.sync 2, 64;")} ret;
        other: add.u32 %r1, %r1, 1; setp.eq.u32 %p1, %r1, 40;
        @%p1 st.volatile.global.u32 [%rd7], 1; barrier.sync 1, 64; barrier.sync 2, 64;
        @!%p1 bra other;"""
    assert launch(body, block=64)[0] == 40


MEET = "barrier.sync 1, 64;"
PARTNERS = {
    "in a loop": f"work: {MEET} add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 50; @%p1 bra work;",
    "in a row": MEET * 50,
}


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("partner", PARTNERS.values(), ids=PARTNERS)
def test_a_spinning_warp_keeps_meeting_the_warp_that_will_set_its_flag(partner, is_first):
    warps = [
        f"first: {partner} st.volatile.global.u32 [%rd7], 1; ret;",
        f"second: {spin(MEET)} st.global.u32 [%rd2], %r2; ret;",
    ]
    choice = "setp.lt.u32 %p1, %r0, 32; @%p1 bra first; bra second;"
    out = launch(choice + "".join(warps if is_first else warps[::-1]), block=64)
    assert out[:64].tolist() == [0] * 32 + [1] * 32


def test_two_warps_that_meet_while_both_spin_are_found_in_few_trips(allow_trips):
    allow_trips(100)
    other = spin(MEET).replace("spin", "other")
    assert hangs(f"setp.lt.u32 %p1, %r0, 32; @%p1 bra other; {spin(MEET)} ret; {other}", block=64)


def test_a_counter_that_wraps_round_to_its_bound_is_not_endless(monkeypatch):
    monkeypatch.setenv("ACCY_EMULATOR_ENGINE", "reference")
    loop = f"""again: add.u32 %r1, %r1, 65536; setp.ne.u32 %p0, %r1, 0; @%p0 bra again;
        add.u32 %r1, %r1, 7; {STORE}"""
    assert launch(loop)[0] == 7
