"""Expected values are worked out from the ISA's definition of each instruction."""

import re

import numpy as np
import pytest

from accy.backends.ptx import assemble
from tests.fakegpu.emulator.running import fault, module, run

ONE, MINUS_ZERO, NAN, INFINITY = "0f3F800000", "0f80000000", "0fFFC00001", "0f7F800000"
CASES = {
    "sub.s32 %r1, 3, 5": 0xFFFFFFFE,
    "mul.hi.s32 %r1, -1, 2": 0xFFFFFFFF,
    "mul.hi.u32 %r1, -1, 2": 1,
    "mul.hi.s64 %rd2, -3, 0x4000000000000000": 2**64 - 1,
    "mul.wide.s32 %rd2, -1, 2": 2**64 - 2,
    "mul.wide.u16 %r1, 0xFFFF, 0xFFFF": 0xFFFE0001,
    "mad.lo.s32 %r1, 3, 4, 010": 20,
    "div.s32 %r1, -7, 2": 0xFFFFFFFD,
    "rem.s32 %r1, -7, 2": 0xFFFFFFFF,
    "min.u32 %r1, -1, 2": 2,
    "min.s32 %r1, -1, 2": 0xFFFFFFFF,
    "shl.b32 %r1, 1, 32": 0,
    "shr.s32 %r1, -8, 256": 0xFFFFFFFF,
    "shr.u64 %rd2, -1, 0x10000": 0,
    "clz.b64 %r1, 1": 63,
    "bfe.s32 %r1, 0x8F00, 8, 8": 0xFFFFFF8F,
    "bfe.s32 %r1, 0x80000000, 40, 8": 0xFFFFFFFF,
    "bfe.s32 %r1, -1, 4, 0": 0,
    "bfe.u32 %r1, 0xF0000000, 28, 8": 0xF,
    "bfi.b32 %r1, 0xAB, -1, 28, 8": 0xBFFFFFFF,
    f"add.rp.f32 %r1, {ONE}, 0f00000001": 0x3F800001,
    f"add.rp.ftz.f32 %r1, {ONE}, 0f00000001": 0x3F800000,
    f"sub.rm.f32 %r1, {ONE}, 1.0": 0x80000000,
    "rcp.rn.f64 %rd2, 4.0": 0x3FD0000000000000,
    "div.approx.f32 %r1, 0f7F000000, 0f7F000000": 0,
    f"min.f32 %r1, {NAN}, {ONE}": 0x3F800000,
    f"min.NaN.f32 %r1, {NAN}, {ONE}": 0x7FFFFFFF,
    f"max.f32 %r1, {MINUS_ZERO}, 0.0": 0,
    f"neg.f32 %r1, {NAN}": 0x7FFFFFFF,
    f"copysign.f32 %r1, {MINUS_ZERO}, {ONE}": 0xBF800000,
    "cvt.rni.s32.f32 %r1, 2.5": 2,
    "cvt.rmi.s32.f32 %r1, -0.5": 0xFFFFFFFF,
    "cvt.rzi.s8.f32 %r1, -1000.0": 0xFFFFFF80,
    f"cvt.rzi.s32.f32 %r1, {NAN}": 0,
    f"cvt.rzi.u64.f32 %rd2, {NAN}": 2**63,
    "cvt.rzi.s32.f64 %r1, 0d7FF8000000000000": 2**31,
    "cvt.rz.f16.f32 %h1, 1e6": 0x7BFF,
    f"cvt.rn.satfinite.e4m3x2.f32 %h1, {INFINITY}, {ONE}": 0x7E38,
    "cvt.rn.f16x2.f32 %r1, 1.0, -2.0": 0x3C00C000,
    f"setp.ne.f32 %p1, {NAN}, {ONE}; selp.b32 %r1, 7, 8, %p1": 8,
    f"setp.ltu.f32 %p1, {NAN}, {ONE}; selp.b32 %r1, 7, 8, %p1": 7,
    "setp.hi.u32 %p1|%p2, -1, 2; selp.b32 %r1, 7, 8, %p2": 8,
    "setp.eq.u32 %p1, 1, 1; setp.lt.and.s32 %p2, 1, 2, !%p1; selp.b32 %r1, 7, 8, %p2": 8,
    "mov.b64 %rd3, 0x1122334455667788; mov.b64 {_, %r1}, %rd3": 0x11223344,
    "mov.b16 %h1, 1; mov.b16 %h2, 2; mov.b32 %r1, {%h1, %h2}": 0x20001,
}


def storing(code):
    register = re.findall(r"%(?:rd|r|h)\d", code.rpartition("; ")[2])[0]
    bits = {"%h": 16, "%r": 32, "%rd": 64}[register[:-1]]
    return f"{code}; st.global.b{bits} [%rd0], {register};"


@pytest.mark.parametrize("code", CASES)
def test_an_instruction_gives_what_the_isa_defines(code):
    assert run(storing(code)) == [CASES[code]]


def test_those_cases_are_real_ptx():
    assemble(module("\n".join(map(storing, CASES))), "sm_90")


@pytest.mark.parametrize("opcode", ["div.u32", "rem.u32", "div.s32", "rem.s32"])
def test_division_by_zero_gives_nothing_that_code_could_rely_on(opcode):
    assert run(storing(f"{opcode} %r1, 5, %r0"))[0] not in (0, 5, 0xFFFFFFFF, 0x7FFFFFFF)


@pytest.mark.parametrize(
    ("product", "between", "expected"),
    [("mul.f32", "", 1.0), ("mul.rn.f32", "", 0.0), ("mul.f32", "mov.f32 %r2, 0.0;", 0.0)],
)
def test_a_product_and_a_sum_with_no_rounding_mode_are_fused(product, between, expected):
    code = f"mov.f32 %r2, 4097.0; {product} %r3, %r2, %r2; {between} add.f32 %r1, %r3, -16785408.0"
    assert np.uint32(run(storing(code))[0]).view(np.float32) == expected


@pytest.mark.parametrize(("space", "expected"), [("global", 0), ("shared", 1)])
def test_a_float_atomic_flushes_in_global_memory_only(space, expected):
    body = f"""st.{space}.b32 [cell], %r0; red.{space}.add.f32 [cell], 0f00000001;
        ld.{space}.b32 %r1, [cell]; st.global.b32 [%rd0], %r1;"""
    assert run(body, declarations=f".{space} .f32 cell;") == [expected]


def test_an_atomic_increment_wraps_at_its_limit():
    body = storing("atom.global.inc.u32 %r1, [%rd7], 2")
    assert sorted(run(body, block=5)) == [0, 0, 1, 1, 2]


def test_one_generic_access_may_reach_three_spaces():
    body = """.shared .b32 stage[3]; .local .b32 mine;
        cvta.shared.u64 %rd2, stage; cvta.local.u64 %rd3, mine;
        setp.eq.u32 %p0, %r0, 0; setp.eq.u32 %p1, %r0, 1;
        selp.b64 %rd4, %rd2, %rd3, %p0; selp.b64 %rd4, %rd1, %rd4, %p1;
        add.u32 %r1, %r0, 10; st.u32 [%rd4], %r1;
        @%p0 ld.shared.u32 %r2, [stage]; @%p1 ld.global.u32 %r2, [%rd1];
        setp.gt.u32 %p2, %r0, 1; @%p2 ld.local.u32 %r2, [mine];
        st.u32 [%rd0], %r2;"""
    assert run(body, block=4) == [10, 11, 12, 13]


def test_a_32_bit_shared_address_wraps_with_its_offset():
    body = """.shared .align 8 .b8 stage[8]; mov.u32 %r1, stage; add.u32 %r1, %r1, 4;
        st.shared.u32 [%r1+-4], 9; ld.shared.u32 %r2, [stage]; st.global.u32 [%rd0], %r2;"""
    assert run(body) == [9]
    assert "writes stage[-1]" in fault(body.replace("-4", "-8")).message


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ("down.b32 %r1, %r0, 1, 0x1C03", [1, 2, 3, 3, 5, 6, 7, 7]),
        ("up.b32 %r1, %r0, 34, 0x1C00", [0, 1, 0, 1, 4, 5, 4, 5]),
        ("idx.b32 %r1, %r0, 5, 0x1C03", [1, 1, 1, 1, 5, 5, 5, 5]),
        ("bfly.b32 %r1, %r0, 4, 5", [4, 5, 2, 3, 0, 1, 2, 3]),
    ],
)
def test_a_shuffle_keeps_to_its_segment_and_clamp(operands, expected):
    assert run(storing(f"shfl.sync.{operands}, 0xFF"), block=8) == expected


def test_a_value_shuffled_from_a_missing_lane_is_uninitialised():
    error = fault(storing("shfl.sync.down.b32 %r1, %r0, 1, 31, -1"), block=8)
    assert (error.kind, "thread 7 " in error.message) == ("uninitialized", True)


def test_a_register_that_a_path_never_writes_is_uninitialised():
    error = fault(storing("setp.eq.u32 %p0, %r0, 0; @%p0 mov.u32 %r1, 5"), block=2)
    assert (error.kind, "thread 1 " in error.message) == ("uninitialized", True)
    assert "%r1" in error.message


def test_half_of_a_word_may_be_uninitialised():
    body = """.shared .align 4 .b16 stage[2]; mov.b16 %h0, 7; st.shared.b16 [stage], %h0;
        ld.shared.b32 %r1, [stage]; mov.b32 {%h1, %h2}, %r1; st.global.b16 [%rd0], %h1;"""
    assert run(body) == [7]
    assert "stage[1]" in fault(body.replace("], %h1", "], %h2")).message


@pytest.mark.parametrize(("update", "is_race"), [("atom.add.u32 _,", False), ("red.add.u32", True)])
def test_no_fence_acquires_through_a_reduction(update, is_race):
    body = f"""setp.eq.u32 %p0, %r0, 0;
        @%p0 st.global.u32 [%rd6], 1; @%p0 st.release.gpu.global.u32 [%rd7], 1;
        @%p0 ret;
        {update} [%rd7], 1; fence.acq_rel.gpu; ld.global.u32 %r1, [%rd6];
        st.global.u32 [%rd0], %r1;"""
    if is_race:
        assert fault(body, block=2).kind == "race"
    else:
        assert run(body, block=2) == [1, 1]


def test_a_short_asynchronous_copy_is_padded_with_zeros():
    body = """.shared .b64 stage; cp.async.ca.shared.global [stage], [%rd1], 8, 3;
        cp.async.wait_all; ld.shared.b64 %rd2, [stage]; st.global.b64 [%rd0], %rd2;"""
    assert run(body, x=np.uint64([2**64 - 1])) == [0xFFFFFF]


def test_activemask_has_the_lanes_that_run_together():
    body = "mov.b32 %r1, 0; setp.ne.u32 %p0, %r0, 1; @%p0 activemask.b32 %r1"
    assert run(storing(body), block=3) == [5, 0, 5]


def test_a_product_spoils_only_the_rows_and_columns_that_are_uninitialised():
    body = """mov.b32 %r1, 0; setp.ge.u32 %p0, %r0, 4; @%p0 mov.b32 %r2, 0;
        mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r3, %r4}, {%r2, %r1}, {%r1}, {%r1, %r1};
        st.global.b32 [%rd0], %r4; @%p0 st.global.b32 [%rd0+4], %r3;"""
    assert run(body, block=32) == [0] * 32
    assert fault(body.replace("@%p0 st", "st"), block=32).kind == "uninitialized"
    assert fault(body, block=40).kind == "divergent_barrier"
