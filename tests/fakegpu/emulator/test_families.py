"""The instructions that only other compilers and people write. Values are from the ISA's text."""

import itertools
import re

import numpy as np
import pytest

import accy
from tests.fakegpu.emulator.running import fault, run

NAN, ONE, HALF = "0f7FC00000", "0f3F800000", "0f3F000000"


def results(code):
    """What `code` leaves in its first register, from values that lanes share and that they own."""
    to = re.search(r"%(rd|r|h|p)\d", code)
    bits = {"rd": 64, "r": 32, "h": 16, "p": 32}[to[1]]
    store = f"selp.u32 %r1, 1, 0, {to[0]}; st.u32 [%rd0], %r1;"
    store = store if to[1] == "p" else f"st.b{bits} [%rd0], {to[0]};"
    head, *operands = code.split(", ")
    setups = ["", "setp.eq.u32 %p7, %r0, 0;"]
    for i, each in enumerate(operands):
        if match := re.fullmatch(r"0(x[0-9A-F]{4}|[xf][0-9A-F]{8}|[xd][0-9A-F]{16})", each):
            type, operands[i] = f".b{4 * len(match[1][1:])}", f"v{i}"
            setups[0] += f".reg {type} v{i}; mov{type} v{i}, {each};"
            setups[1] += f".reg {type} v{i}; selp{type} v{i}, {each}, {each}, %p7;"
    code = ", ".join([head, *operands])
    return {x for setup in setups for x in run(f"{setup} {code}; {store}", block=2)}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("add.sat.s32 %r1, 0x7FFFFFFF, 1", 0x7FFFFFFF),
        ("sub.sat.s32 %r1, 0x80000000, 1", 0x80000000),
        ("add.u16x2 %r1, 0x0001FFFF, 0x00010002", 0x00020001),
        ("min.relu.s16x2 %r1, 0xFFFF0007, 0x00010002", 0x00000002),
        ("max.relu.s32 %r1, 0xFFFFFFFF, -5", 0),
        ("mad.hi.sat.s32 %r1, 0x40000000, 8, 0x7FFFFFFE", 0x7FFFFFFF),
        ("mul24.lo.s32 %r1, 0x01FFFFFF, 5", 0xFFFFFFFB),
        ("mul24.hi.u32 %r1, 0x00FFFFFF, 0x00FFFFFF", 0xFFFFFE00),
        ("mad24.lo.u32 %r1, 0xFF000003, 4, 5", 17),
        ("sad.s32 %r1, 0xFFFFFFFD, 4, 10", 17),
        ("sad.u32 %r1, 0x00000009, 4, 10", 15),
        ("dp4a.s32.u32 %r1, 0xFF020304, 0xFF010101, 1000", 1000 - 255 + 9),
        ("dp2a.hi.u32.s32 %r1, 0x00020003, 0xFF050000, 0", 13),
        ("bfind.u32 %r1, 0x00000000", 0xFFFFFFFF),
        ("bfind.s32 %r1, 0xFFFFFFF0", 3),
        ("bfind.shiftamt.u64 %r1, 0x0000000100000000", 31),
        ("fns.b32 %r1, 0xAAAAAAAA, 3, 1", 3),
        ("fns.b32 %r1, 0xAAAAAAAA, 2, 2", 5),
        ("fns.b32 %r1, 0xAAAAAAAA, 2, -1", 1),
        ("fns.b32 %r1, 0xAAAAAAAA, 2, 0", 0xFFFFFFFF),
        ("brev.b32 %r1, 0x00000106", 0x60800000),
        ("szext.wrap.s32 %r1, 0x000000F8, 36", 0xFFFFFFF8),
        ("szext.clamp.u32 %r1, 0x800000F8, 36", 0x800000F8),
        ("szext.wrap.s32 %r1, 0xFFFFFFFF, 0", 0),
        ("bmsk.wrap.b32 %r1, 0x00000021, 2", 6),
        ("bmsk.clamp.b32 %r1, 0x00000004, 99", 0xFFFFFFF0),
        ("cnot.b32 %r1, 0x00000000", 1),
        ("lop3.b32 %r1, 0xF0F0F0F0, 0xCCCCCCCC, 0xAAAAAAAA, 0x1A", 0x1A1A1A1A),
        ("shf.l.clamp.b32 %r1, 0x12345678, 0x9ABCDEF0, 0x00000028", 0x12345678),
        ("shf.r.wrap.b32 %r1, 0x12345678, 0x9ABCDEF0, 0x00000028", 0xF0123456),
        ("prmt.b32 %r1, 0x33221180, 0x77665544, 0x00008074", 0xFF807744),
        ("prmt.b32.b4e %r1, 0x33221100, 0x77665544, 0x00000001", 0x66770011),
        ("prmt.b32.ecr %r1, 0x33221100, 0x77665544, 0x00000002", 0x22221100),
        ("set.lt.u32.s32 %r1, 0xFFFFFFFF, 0", 0xFFFFFFFF),
        (f"set.gtu.or.f32.f32 %r1, {NAN}, {ONE}, 0", 0x3F800000),
        ("set.gt.f16x2.f16x2 %r1, 0x40003C00, 0x3C003C00", 0x3C000000),
        ("set.eq.u32.bf16x2 %r1, 0x40003F80, 0x3F803F80", 0x0000FFFF),
        ("setp.gt.f16x2 %p0|%p1, 0x3C004000, 0x3C003C00", 1),
        ("setp.eq.ftz.f16 %p0, 0x0001, 0x0000", 1),
        ("slct.u32.s32 %r1, 5, 6, 0xFFFFFFFF", 6),
        ("slct.ftz.u32.f32 %r1, 5, 6, 0f80000001", 5),
        ("testp.normal.f32 %p0, 0f00000000", 1),
        ("testp.subnormal.f64 %p0, 0d0000000000000001", 1),
        (f"add.sat.f32 %r1, {ONE}, {HALF}", 0x3F800000),
        (f"mul.rz.sat.f32 %r1, {NAN}, {HALF}", 0),
        ("max.xorsign.abs.f32 %r1, 0fC0000000, 0f3F800000", 0xC0000000),
        ("rcp.approx.ftz.f64 %rd2, 0d40080000FFFFFFFF", 0x3FD5555500000000),
        ("rsqrt.approx.f64 %rd2, 0d4010000000000000", 0x3FE0000000000000),
        ("add.ftz.f16 %h1, 0x0001, 0x0001", 0),
        ("fma.rn.relu.f16x2 %r1, 0xBC004000, 0x40004000, 0x3C003C00", 0x00004500),
        ("mul.bf16x2 %r1, 0x40004040, 0x4000C000", 0x4080C0C0),
        ("min.NaN.f16x2 %r1, 0x7E003C00, 0x3C004000", 0x7FFF3C00),
        ("ex2.approx.f16x2 %r1, 0x4200BC00", 0x48003800),
        ("tanh.approx.bf16 %h1, 0x7F80", 0x3F80),
        ("cvt.sat.u8.s32 %r1, 0x00000123", 255),
        ("cvt.sat.s16.u64 %h1, 0xFFFFFFFFFFFFFFFF", 0x7FFF),
        ("cvt.sat.u32.s32 %r1, 0xFFFFFFFF", 0),
        ("cvt.sat.f32.f32 %r1, 0fBF800000", 0),
        ("cvt.rn.f32.s8 %r1, 0x000000FF", 0xBF800000),
        ("cvt.rn.relu.f16.f32 %h1, 0fBF800000", 0),
        ("cvt.rn.satfinite.f16x2.f32 %r1, 0f7F800000, 0f3F800000", 0x7BFF3C00),
        ("cvt.rna.tf32.f32 %r1, 0f3F801000", 0x3F802000),
        ("cvt.rn.tf32.f32 %r1, 0f3F801000", 0x3F800000),
        ("cvt.rn.satfinite.e4m3x2.f16x2 %h1, 0x7C003C00", 0x7E38),
        ("cvt.bf16.f16 %h1, 0x3C00", 0x3F80),
        ("cvt.pack.sat.s16.s32 %r1, 0x00010000, 0xFFFFFFFE", 0x7FFFFFFE),
        ("cvt.pack.sat.u4.s32.b32 %r1, 0x00000063, 0xFFFFFFFF, 0x00000012", 0x12F0),
        ("mov.u32 %r1, (1 << 4) + 3 * -2 | 0b1", 11),
        ("isspacep.global %p0, %rd0", 1),
    ],
)
def test_one_instruction(code, expected):
    assert results(code) == {expected}


def test_carries_run_along_a_chain():
    store = "st.v2.u32 [%rd0], {%r1, %r2};"
    assert run(f"add.cc.u32 %r1, -1, 2; addc.u32 %r2, 5, 0; {store}") == [6 << 32 | 1]
    assert run(f"sub.cc.u32 %r1, 1, 2; subc.u32 %r2, 5, 0; {store}") == [(5 << 32) - 1]
    product = "mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r2, -1, -1, 0;"
    assert run(product + store) == [(2**32 - 1) * 2**32]
    assert fault(f"addc.u32 %r1, 0, 0; mov.u32 %r2, 0; {store}").kind == "uninitialized"


def test_marks_follow_the_bytes_that_move():
    half_set = "mov.b32 %r2, {7, %h0};"
    kept = ["and.b32 %r1, %r2, 255", "prmt.b32 %r1, %r2, 0, 0x4440", "cvt.u32.u16 %r1, %r2"]
    for code in [*kept, "shl.b32 %r1, %r2, 16; shr.u32 %r1, %r1, 16"]:
        assert run(f"{half_set} {code}; st.u32 [%rd0], %r1;") == [7]
    assert fault(f"{half_set} shr.u32 %r1, %r2, 1; st.u16 [%rd0], %r1;").kind == "uninitialized"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("redux.sync.add.u32 %r1, %r0, -1", [6] * 4),
        ("sub.s32 %r1, 1, %r0; redux.sync.min.s32 %r1, %r1, 15", [2**32 - 2] * 4),
        ("and.b32 %r1, %r0, 1; match.any.sync.b32 %r1, %r1, 15", [5, 10, 5, 10]),
        ("match.all.sync.b64 %r1|%p0, %rd7, 15", [15] * 4),
        ("match.all.sync.b32 %r1, %r0, 15", [0] * 4),
        ("elect.sync _|%p0, 15; selp.u32 %r1, 1, 0, %p0", [1, 0, 0, 0]),
        ("mov.u32 %r1, %lanemask_le", [1, 3, 7, 15]),
        ("shfl.up.b32 %r1, %r0, 1, 0", [0, 0, 1, 2]),
        ("setp.lt.u32 %p0, %r0, 3; vote.ballot.b32 %r1, %p0", [7] * 4),
        ("setp.lt.u32 %p0, %r0, 3; bar.red.popc.u32 %r1, 0, !%p0", [1] * 4),
        ("setp.lt.u32 %p0, %r0, 3; @!%p0 ret; barrier.red.popc.u32 %r1, 1, %p0", [3, 3, 3, 0]),
        ("atom.add.noftz.f16x2 %r1, [%rd7], 0x3C00", [0, 0x3C00, 0x4000, 0x4200]),
        (f"atom.global.add.v2.f32 {{_, %r1}}, [%rd7], {{{ONE}, 2.0}}; shr.u32 %r1, %r1, 20",
         [0, 0x400, 0x408, 0x40C]),
    ],
)  # fmt: skip
def test_lanes_compute_together(code, expected):
    code = code.replace("0x3C00", "%r3")
    assert run(f"mov.u32 %r3, 0x3C00; {code}; st.u32 [%rd0], %r1;", block=4) == expected


PIPE = """setp.ge.u32 %p0, %r0, 32; and.b32 %r1, %r0, 31; mov.u32 %r2, box; mov.u32 %r4, 0;
    mad.lo.u32 %r2, %r1, 4, %r2; mov.u32 %r5, 0; @%p0 bra take;
    give: add.u32 %r4, %r4, 1; st.shared.u32 [%r2], %r4; bar.arrive 1, 64; LATE bar.sync 2, 64;
    setp.lt.u32 %p1, %r4, 3; @%p1 bra give; ret;
    take: bar.sync 1, 64; ld.shared.u32 %r3, [%r2]; bar.arrive 2, 64; add.u32 %r5, %r5, %r3;
    setp.lt.u32 %p1, %r3, 3; @%p1 bra take; st.u32 [%rd0], %r5;"""


def test_numbered_barriers_order_a_producer_and_a_consumer():
    options = {"block": 64, "declarations": ".shared .u32 box[32];"}
    assert run(PIPE.replace("LATE", ""), **options)[32:] == [6] * 32
    assert fault(PIPE.replace("LATE", "st.shared.u32 [%r2], 9;"), **options).kind == "race"
    stuck = PIPE.replace("LATE", "").replace("bar.arrive 2, 64;", "")
    assert fault(stuck, **options).kind == "divergent_barrier"


def test_an_unaligned_barrier_is_met_from_anywhere():
    body = """st.u32 [%rd1], %r0; setp.eq.u32 %p0, %r0, 0;
        @%p0 barrier.sync 0; @!%p0 barrier.sync 0; ld.u32 %r1, [%rd7+312]; st.u32 [%rd0], %r1;"""
    assert run(body, block=40) == [39] * 40


def test_functions_in_the_old_style():
    declarations = """
        .func (.reg .u32 total) triangle(.reg .u32 n);
        .func (.reg .u32 total) triangle(.reg .u32 n) {
            .reg .pred done; .reg .u32 less;
            mov.u32 total, 0; setp.eq.u32 done, n, 0; @done ret;
            sub.u32 less, n, 1; call (total), triangle, (less); add.u32 total, total, n;
        }"""
    body = "mov.u32 %r1, 9; setp.ne.u32 %p0, %r0, 1; @%p0 call (%r1), triangle, (%r0);"
    assert run(body + "st.u32 [%rd0], %r1;", block=5, declarations=declarations) == [0, 9, 3, 6, 10]
    error = fault("call (%r1), triangle, (1000);", declarations=declarations)
    assert (error.kind, "triangle more than 48 deep" in error.message) == ("limit", True)


def test_a_branch_through_a_table():
    body = """table: .branchtargets a, b; brx.idx %r0, table;
        a: st.u32 [%rd0], 5; ret; b: st.u32 [%rd0], 6;"""
    assert run(body, block=2) == [5, 6]
    assert fault(body, block=3).kind == "out_of_bounds"


def test_initializers_vectors_and_array_elements():
    declarations = """.const .u32 grid[][3] = {{1}, {4, 5}};
        .global .u64 pointers[2] = {generic(grid) + 12, 0};"""
    body = """.reg .v2 .u32 pair; ld.global.u64 %rd2, [pointers]; ld .u32 pair.x, [%rd2+2*2];
        ld.const.u32 pair.y, grid[0]; st.v2.u32 [%rd0], pair;"""
    assert run(body, declarations=declarations) == [1 << 32 | 5]
    error = fault("cvta.const.u64 %rd2, grid; st.u32 [%rd2], 0;", declarations=declarations)
    assert (error.kind, ".const" in error.message) == ("out_of_bounds", True)


def test_hints_change_nothing():
    body = """createpolicy.fractional.L2::evict_last.b64 %rd2, 1.0; prefetch.global.L2 [%rd1];
        ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.u32 %r1, [%rd1], %rd2;
        nanosleep.u32 9; st.global.L1::evict_first.u32 [%rd0], %r1;"""
    assert run(body, x=np.uint64([7])) == [7]


def warp(code, inputs, count):
    """The first `count` of the words w0 to w15 in each lane, which start as `inputs`."""
    words = ", ".join(f"w{i}" for i in range(16))
    moves = [[f"{op}.v4.b32", f"[%rd2+{4 * i}]", f"{{w{i}, w{i + 1}, w{i + 2}, w{i + 3}}}"]
             for op in ("ld", "st") for i in (0, 4, 8, 12)]  # fmt: skip
    loads = "".join(f"{op} {vector}, {at};" for op, at, vector in moves[:4])
    stores = "".join(f"{op} {at}, {vector};" for op, at, vector in moves[4:])
    x = np.zeros((32, 16), np.uint32)
    given = np.hstack([np.ascontiguousarray(each).view(np.uint32) for each in inputs])
    x[:, : given.shape[1]] = given
    body = f".reg .b32 {words}; mad.wide.u32 %rd2, %r0, 64, %rd7; {loads} {code}; {stores}"
    run(body, block=32, x=x, declarations=".shared .align 16 .b8 rows[512];")
    return np.ascontiguousarray(x[:, :count])


def vectors(*counts):
    ends = itertools.pairwise([0, *itertools.accumulate(counts)])
    return ["{" + ", ".join(f"w{i}" for i in range(*each)) + "}" for each in ends]


GROUP, MEMBER = np.divmod(np.arange(32)[:, None], 4)


@pytest.mark.parametrize(
    ("opcode", "dtype", "total", "depth"),
    [
        ("m16n8k32.row.col.s32.s8.s8.s32", np.int8, np.int32, 32),
        ("m16n8k32.row.col.f32.e4m3.e4m3.f32", accy.f8e4m3.dtype, np.float32, 32),
        ("m16n8k16.row.col.f16.f16.f16.f16", np.float16, np.float16, 16),
        ("m16n8k4.row.col.f32.tf32.tf32.f32", np.float32, np.float32, 4),
    ],
)
def test_mma_has_the_layouts_of_the_isa(opcode, dtype, total, depth):
    rng, run_length = np.random.default_rng(0), 4 // np.dtype(dtype).itemsize
    a, b, c = (rng.integers(-4, 5, shape) for shape in [(16, depth), (depth, 8), (16, 8)])
    word, i = np.divmod(np.arange(depth // 2), run_length)
    left = a[GROUP + 8 * (word % 2), (MEMBER + 4 * (word // 2)) * run_length + i]
    right = b[((MEMBER + 4 * word) * run_length + i)[:, : depth // 4], GROUP]
    sums = GROUP + np.arange(4) // 2 * 8, 2 * MEMBER + np.arange(4) % 2
    inputs = c[sums].astype(total), left.astype(dtype), right.astype(dtype)
    d, x, y = vectors(*(each[0].nbytes // 4 for each in inputs))
    out = warp(f"mma.sync.aligned.{opcode} {d}, {x}, {y}, {d}", inputs, inputs[0].itemsize)
    np.testing.assert_array_equal(out.view(total), (a @ b + c)[sums])


@pytest.mark.parametrize(
    ("opcode", "word", "expected"),
    [
        ("m8n8k32.row.col.s32.s4.u4.s32", 0xFFFFFFFF, -15 * 32),
        ("m8n8k128.row.col.s32.b1.b1.s32.and.popc", 0x0F0F0F0F, 64),
        ("m8n8k128.row.col.s32.b1.b1.s32.xor.popc", 0x0F0F0F0F, 0),
    ],
)
def test_mma_on_parts_of_bytes(opcode, word, expected):
    inputs = [np.tile(np.uint32([0, 0, word]), (32, 1))]
    out = warp(f"mma.sync.aligned.{opcode} {{w0, w1}}, {{w2}}, {{w2}}, {{w0, w1}}", inputs, 2)
    assert set(out.view(np.int32).ravel()) == {expected}


def test_the_first_mma_is_four_products():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 4, 8, 4))
    line = GROUP % 4, MEMBER + 4 * (GROUP // 4), np.arange(4)
    inputs = np.zeros((32, 8), np.float16), np.float16(a[line]), np.float16(b[line])
    d, x, y = vectors(4, 2, 2)
    out = warp(f"mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f16 {d}, {x}, {y}, {d}", inputs, 4)
    np.testing.assert_array_equal(
        out.view(np.float16), (a @ b.swapaxes(1, 2))[*line[:2], np.arange(8)]
    )


@pytest.mark.parametrize(
    "code",
    [
        "movmatrix.sync.aligned.m8n8.trans.b16 w0, w0",
        "st{0}.trans.shared.b16 [%r1], {{w0}}; bar.warp.sync -1; ld{0}.shared.b16 {{w0}}, [%r1]",
        "st{0}.shared.b16 [%r1], {{w0}}; bar.warp.sync -1; ld{0}.trans.shared.b16 {{w0}}, [%r1]",
    ],
)
def test_a_small_matrix_is_transposed(code):
    matrix, cells = np.arange(64, dtype=np.uint16).reshape(8, 8), (GROUP, 2 * MEMBER + [0, 1])
    code = "mov.u32 %r1, rows; mad.lo.u32 %r1, %r0, 16, %r1;" + code.format(
        "matrix.sync.aligned.m8n8.x1"
    )
    np.testing.assert_array_equal(warp(code, [matrix[cells]], 1).view(np.uint16), matrix.T[cells])
