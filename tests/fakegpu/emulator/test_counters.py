import numpy as np
import pytest

import accy


def counted(body, threads=32):
    """The counts of `body`, which has its thread's id in %t, and addresses in %g and %s."""
    text = f""".version 8.0
    .target sm_80
    .address_size 64
    .entry f(.param .u64 x) {{
        .shared .align 16 .b8 stage[8192];
        .reg .b32 %t, %s, %r<4>; .reg .b64 %g, %d<2>; .reg .pred %p;
        ld.param.u64 %g, [x]; mov.u32 %t, %tid.x; mov.u32 %s, stage;
        {body}
    }}"""
    emu = accy.device("emu")
    with emu.counting() as launches:
        emu.run(text, grid=1, block=threads, args=[np.zeros(4096, np.uint32)])
    (counts,) = launches
    return counts


@pytest.mark.parametrize(
    ("load", "width", "stride", "sectors", "used"),
    [
        ("ld.global.u32 %r0, [%g]", 4, 4, 4, 128),
        ("ld.global.u32 %r0, [%g+4]", 4, 4, 5, 128),
        ("ld.u32 %r0, [%g]", 4, 8, 8, 128),
        ("ld.global.u32 %r0, [%g]", 4, 0, 1, 4),
        ("ld.global.u32 %r0, [%g]", 4, 128, 32, 128),
        ("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%g]", 16, 16, 16, 512),
        ("red.global.add.u32 [%g], 1", 4, 4, 4, 128),
        ("mad.lo.u32 %s, %t, 16, %s; cp.async.cg.shared.global [%s], [%g], 16, 4", 16, 16, 16, 128),
    ],
)
def test_sectors_are_counted_for_each_warp(load, width, stride, sectors, used):
    counts = counted(f"mad.wide.u32 %g, %t, {stride}, %g; {load};", threads=64)
    assert counts.global_requests == {width: 2}
    assert (counts.sectors, counts.used_bytes) == (2 * sectors, 2 * used)
    assert counts.efficiency == used / (32 * sectors)


@pytest.mark.parametrize(
    ("access", "stride", "conflicts"),
    [
        ("st.shared.u32 [%s], 1", 4, 0),
        ("st.shared.u8 [%s], 1", 1, 0),
        ("st.shared.u32 [%s], 1", 8, 1),
        ("st.shared.u32 [%s], 1", 128, 31),
        ("st.shared.u32 [%s], 1", 132, 0),
        ("ld.shared.u32 %r0, [%s]", 0, 0),
        ("st.shared.u64 [%s], 1", 8, 0),
        ("st.shared.u64 [%s], 1", 16, 2),
        ("st.shared.v4.u32 [%s], {1, 2, 3, 4}", 16, 0),
        ("st.shared.v4.u32 [%s], {1, 2, 3, 4}", 64, 12),
        ("cp.async.cg.shared.global [%s], [%g], 16", 32, 4),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [%s]", 128, 28),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [%s]", 144, 0),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s]", 128, 7),
    ],
)
def test_bank_conflicts_are_counted_by_line(access, stride, conflicts):
    counts = counted(f"mad.lo.u32 %s, %t, {stride}, %s;\n{access};")
    assert counts.bank_conflicts == ({9: conflicts} if conflicts else {})


def test_an_instruction_counts_once_for_each_warp_that_issues_it():
    counts = counted(
        "setp.ge.u32 %p, %t, 40; @%p bra END; not.b32 %t, %t; END: bar.sync 0;", threads=96
    )
    assert [counts.instructions[each] for each in ("bra", "not.b32", "bar.sync")] == [3, 2, 3]


def test_an_executable_is_counted_launch_by_launch():
    emu = accy.device("emu")
    program = accy.trace(lambda x: x + 1, accy.spec(accy.f32, i=4096))
    executable = accy.compile(program, device=emu)
    with emu.counting() as launches:
        executable(np.zeros(4096, np.float32))
    executable(np.zeros(4096, np.float32))
    (counts,) = launches
    assert counts.kernel == executable.kernels[0].name
    assert counts.used_bytes == 32 * counts.sectors == 2 * 4 * 4096
    assert "100% used" in str(counts)
