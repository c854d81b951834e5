"""Kernels at the edge of what the native engine may finish."""

import numpy as np
import pytest

from accy.host.memory import LAZY_BYTES
from fakegpu.emulator.native import workers
from fakegpu.emulator.native.state import TIME_BITS, Status
from tests.fakegpu.emulator.hopper import X
from tests.fakegpu.emulator.native.launches import Uninitialized, agreed, using
from tests.fakegpu.emulator.running import module, run
from tests.fakegpu.emulator.test_wgmma import COMMIT, FENCE, ONES, WAIT

TILE = ".shared .align 16 .b8 tile[1024];"
OWN = "mov.u32 %r1, tile; mad.lo.u32 %r1, %r0, 4, %r1;"


def verdict(body, *, declarations=TILE, block=64, grid=1, out=None, **options):
    """The kind of the first finding, or else which engine finished."""
    args = [out or Uninitialized(8 * np.prod(block)), np.arange(1024, dtype=np.uint64)]
    findings, is_native = agreed(
        module(body, declarations), args, block=block, grid=grid, **options
    )
    return findings[0].partition(":")[0] if findings else "native" if is_native else "reference"


@pytest.mark.parametrize("line", ["membar.gl;", "nanosleep.u32 1;", "prefetch.global.L2 [%rd1];"])
def test_the_guard_of_an_instruction_with_no_effect_must_be_initialised(line):
    assert verdict(f"setp.eq.u32 %p1, %r0, 0; @%p1 {line}") == "native"
    assert verdict(f"setp.eq.u32 %p1, %r5, 0; @%p1 {line}") == "uninitialized"


@pytest.mark.parametrize(("mask", "expected"), [(7, "native"), (2, "uninitialized")])
def test_a_lane_whose_members_have_come_does_not_wait_for_others(mask, expected):
    """Lane 0 reads lane 1, and also waits for lane 2, which is late."""
    body = f"""setp.eq.u32 %p1, %r0, 1; selp.b32 %r2, {mask}, 7, %p1;
        setp.eq.u32 %p2, %r0, 2; @%p2 bra late;
        back: shfl.sync.idx.b32 %r3, %r0, 1, 31, %r2; st.global.u32 [%rd0], %r3; ret;
        late: bra back;"""
    assert verdict(body, block=3) == expected


def test_a_race_is_found_when_the_time_has_outgrown_a_cell(monkeypatch):
    start = workers._Worker.__init__

    def start_late(self, run):
        start(self, run)
        self._state["now"] = 2**TIME_BITS - 8

    monkeypatch.setattr(workers._Worker, "__init__", start_late)
    race = f"{OWN} st.shared.u32 [%r1], 1; ld.shared.u32 %r2, [tile]; st.global.u32 [%rd0], %r2;"
    assert verdict("bar.warp.sync -1;" * 2 + race.replace("ld.", "bar.sync 0; ld.")) == "native"
    assert verdict("bar.warp.sync -1;" * 16 + race) == "race"


FIRST, SAME_WARP, OTHER_WARP, OTHER_BLOCK = 0, 1, 32, 64
WARP_SYNC, BLOCK_SYNC = "bar.warp.sync -1;", "bar.sync 0;"


@pytest.mark.parametrize("place", ["%rd7", "tile"])
@pytest.mark.parametrize(
    ("steps", "is_race"),
    [
        ([("st", FIRST), WARP_SYNC, ("ld", SAME_WARP), ("st", SAME_WARP)], False),
        ([("st", FIRST), WARP_SYNC, ("ld", SAME_WARP), ("st", FIRST)], True),
        ([("st", FIRST), WARP_SYNC, ("ld", SAME_WARP), ("ld", OTHER_WARP)], True),
        ([("st", FIRST), BLOCK_SYNC, ("ld", SAME_WARP), ("ld", OTHER_WARP)], False),
        ([("ld", OTHER_WARP), ("ld", FIRST), WARP_SYNC, ("st", FIRST)], True),
        ([("ld", OTHER_WARP), ("ld", FIRST), BLOCK_SYNC, ("st", SAME_WARP)], False),
        ([("ld", SAME_WARP), ("ld", FIRST), ("ld", FIRST), ("st", FIRST)], True),
        ([("st", FIRST), ("ld", FIRST), ("ld", SAME_WARP)], True),
    ],
)
def test_one_cell_remembers_accesses_before_the_latest(place, steps, is_race):
    start = ["mov.u32 %r2, 0;", ("st", FIRST), BLOCK_SYNC]
    assert verdict(accesses(place, [*start, *steps])) == ("race" if is_race else "native")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("ld", FIRST), BLOCK_SYNC, ("ld", OTHER_BLOCK)], "native"),
        ([("ld", FIRST), ("ld", OTHER_BLOCK), BLOCK_SYNC, ("st", OTHER_BLOCK)], "race"),
        ([("st", FIRST), BLOCK_SYNC, ("ld", OTHER_WARP), ("ld", OTHER_BLOCK)], "race"),
        ([("ld.global.nc", FIRST), ("st", FIRST)], "native"),
        ([("st", FIRST), BLOCK_SYNC, ("ld.global.nc", SAME_WARP)], "race"),
    ],
)
def test_no_barrier_orders_other_blocks_or_the_read_only_cache(steps, expected):
    body = accesses("%rd7", ["mov.u32 %r2, 0;", *steps])
    assert verdict(body, grid=2, threads=(1, 2), out=Uninitialized(1024)) == expected


def accesses(place, steps):
    """A step is a line, or an access to `place` by one thread of the grid."""
    lines = ["mov.u32 %r1, %ctaid.x; mad.lo.u32 %r1, %r1, 64, %r0;"]
    for step in steps:
        if not isinstance(step, str):
            opcode, thread = step
            operands = f"[{place}], {len(lines)}" if opcode == "st" else f"%r3, [{place}]"
            step = f"setp.eq.u32 %p1, %r1, {thread}; @%p1 {opcode}.u32 {operands};"
            step += "" if opcode == "st" else "@%p1 add.u32 %r2, %r2, %r3;"
        lines.append(step)
    return "\n".join([*lines, "mad.wide.u32 %rd2, %r1, 4, %rd6; st.global.u32 [%rd2], %r2;"])


@pytest.mark.parametrize(
    "start", ["mov.u64 %rd2, %rd6", "cvta.shared.u64 %rd2, s", "cvta.local.u64 %rd2, l"]
)
@pytest.mark.parametrize("offset", [0, 16, 32, 8, -16, 2**31, 2**32, 2**61, -(2**63)])
def test_a_stray_address_is_left_to_the_reference_engine(start, offset):
    body = f""".local .align 16 .b8 l[40]; {start}; add.u64 %rd2, %rd2, {offset};
        st.v4.u32 [%rd2], {{%r0, %r0, %r0, %r0}};"""
    found = verdict(
        body, declarations=".shared .align 16 .b8 s[40];", block=1, out=Uninitialized(40)
    )
    assert found == (
        "native" if offset in (0, 16) else "misaligned" if offset == 8 else "out_of_bounds"
    )


COPY = f"{OWN} cp.async.ca.shared.global [%r1], [%rd1], 4;"
USE = "ld.shared.u32 %r2, [%r1]; st.global.u32 [%rd0], %r2;"


@pytest.mark.parametrize("is_logged", [False, True])
@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (f"cp.async.wait_all; {USE}", "native"),
        (f"bar.sync 0; {USE}", "race"),
        (f"cp.async.wait_group 0; {USE}", "race"),
        (f"cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; {USE}", "native"),
        ("st.global.u32 [%rd1], 7; cp.async.wait_all;", "race"),
        ("st.global.u32 [%rd1+4], 7; cp.async.wait_all;", "native"),
        ("bar.sync 0; st.shared.u32 [%r1], 7;", "race"),
    ],
)
def test_an_unfinished_copy_keeps_both_of_its_ends(rest, expected, is_logged):
    assert verdict(COPY + rest, is_logged=is_logged) == expected


def test_a_copy_that_never_finishes_is_not_logged_as_finished():
    body = f"{COPY} st.global.u32 [%rd1+4], 7;"
    assert (verdict(body), verdict(body, is_logged=True)) == ("native", "reference")


def test_a_block_does_not_see_the_shared_memory_of_the_one_before():
    fill = f"{OWN} mov.u32 %r3, %ctaid.x; setp.eq.u32 %p1, %r3, BLOCK; @%p1 st.shared.u32 [%r1], 7;"
    body = f"{fill} setp.eq.u32 %p2, %r3, 1; @!%p2 ret; {USE}"
    assert verdict(body.replace("BLOCK", "1"), grid=2) == "native"
    assert verdict(body.replace("BLOCK", "0"), grid=2) == "uninitialized"


def test_special_registers_have_the_same_values():
    names = [
        f"%{n}{x}.{axis}"
        for n in ("", "n")
        for x in ("tid", "ctaid", "clusterid")
        for axis in "xyz"
    ]
    names += ["%laneid", "%warpid", "%lanemask_lt", "%cluster_ctarank", "%cluster_ctaid.y"]
    digits = [("ctaid", "zyx"), ("tid", "zyx")]
    body = "mov.u32 %r1, 0; mov.u32 %r2, 0;"
    for name, axis in ((name, axis) for name, axes in digits for axis in axes):
        body += f"mov.u32 %r3, %n{name}.{axis}; mov.u32 %r4, %{name}.{axis};"
        body += "mad.lo.u32 %r1, %r1, %r3, %r4;"
    body += "".join(f"mov.u32 %r3, {each}; mad.lo.u32 %r2, %r2, 33, %r3;" for each in names)
    body += "mad.wide.u32 %rd2, %r1, 4, %rd6; st.global.u32 [%rd2], %r2;"
    shape = {"block": (5, 3, 3), "grid": (2, 3, 4), "out": Uninitialized(4 * 45 * 24)}
    assert verdict(body, threads=(1, 3), **shape) == "native"


@pytest.mark.parametrize(("end", "expected"), [("", "native"), ("trap;", "assertion")])
@pytest.mark.parametrize("nbytes", [3 * 4096 + 4, LAZY_BYTES + 4])
def test_writes_to_scattered_pages_are_kept_or_undone(nbytes, end, expected):
    """The reference engine comes to the trap before any store, and the native one after two."""
    body = f"""mov.u32 %r1, %ctaid.x; mad.wide.u32 %rd2, %r1, {(nbytes - 4) // 32 * 16}, %rd6;
        setp.eq.u32 %p1, %r1, 2; @%p1 add.u64 %rd2, %rd6, {nbytes - 4};
        @!%p1 bra store; {end}
        store: st.global.u32 [%rd2], 7;"""
    assert verdict(body, block=1, grid=3, out=Uninitialized(nbytes)) == expected


@pytest.mark.parametrize(
    ("block", "changes", "is_race"),
    [
        (128, {}, False),
        (256, {}, True),
        (256, {"wait": f"{WAIT} 0; bar.sync 0;"}, False),
        (128, {"proxy": "@%first fence.proxy.async;"}, True),
        (128, {"proxy": "", "barrier": "bar.sync 0; fence.proxy.async;"}, False),
        (128, {"late": "neg.f32 %r3, %r4;"}, True),
        (128, {"late": "add.u32 %r1, %r1, 0;"}, True),
        (128, {"between": f"{COMMIT}; {WAIT} 0; neg.f32 %r3, %r5; {FENCE};"}, False),
        (128, {"early": "mov.b32 %r9, %r4; mov.b32 %r4, %r9;"}, False),
        (128, {"early": "mov.b32 %r9, %r4; neg.f32 %r3, %r9;"}, True),
        (128, {"wait": "", "read": "mov.b32 %r8, 0;", "reuse": ""}, True),
    ],
)
def test_a_wgmma_needs_each_fence_and_wait(block, changes, is_race):
    args = [Uninitialized(4 * block), X]
    findings, is_native = agreed(ONES.text(**changes), args, grid=1, block=block)
    assert ({each[:4] for each in findings}, is_native) == (
        {"race"} if is_race else set(),
        not is_race,
    )


def test_a_log_that_fills_up_loses_nothing(monkeypatch):
    monkeypatch.setattr(workers, "_LOG_ENTRIES", 100)
    body = """mov.u32 %r1, 0;
        again: ld.global.u32 %r2, [%rd1]; add.u64 %rd1, %rd1, 512; add.u32 %r1, %r1, 1;
        setp.lt.u32 %p1, %r1, 16; @%p1 bra again;"""
    assert verdict(body, grid=2, is_logged=True, threads=(1, 2)) == "native"


@pytest.mark.parametrize(
    ("body", "words"),
    [("st.global.u32 [%rd0], 7;", "differ in what f writes"), ("trap;", "passed f, but")],
)
def test_both_notices_what_the_native_engine_leaves_out(body, words, monkeypatch):
    monkeypatch.setattr(workers.Run, "run", lambda self: Status.DONE)
    with using("both"), pytest.raises(AssertionError, match=words):
        run(body)


def test_a_whole_warps_barrier_orders_its_exited_lanes_whatever_another_warp_does():
    body = """.shared .b32 s; setp.eq.u32 %p0, %r0, 31; @%p0 st.shared.u32 [s], 7; @%p0 ret;
        setp.lt.u32 %p1, %r0, 48; selp.b32 %r1, 0xffff, 0xffff0000, %p1;
        setp.lt.u32 %p1, %r0, 32; selp.b32 %r1, -1, %r1, %p1; bar.warp.sync %r1;
        setp.eq.u32 %p0, %r0, 0; @%p0 ld.shared.u32 %r2, [s]; @%p0 st.global.u32 [%rd6], %r2;"""
    args = [np.zeros(1, np.uint32), np.zeros(1, np.uint32)]
    assert agreed(module(body), args, grid=1, block=64) == ([], True)
