"""`wgmma`: its layouts, its arithmetic, and the fences and waits that it needs."""

import os
from pathlib import Path

import numpy as np
import pytest

import accy
from fakegpu.emulator.instructions.fragments import element_dtype
from tests.fakegpu.emulator.hopper import HEAD, LOAD, Kernel

FENCE, COMMIT, WAIT = (f"wgmma.{x}.sync.aligned" for x in ("fence", "commit_group", "wait_group"))
MMA = "wgmma.mma_async.sync.aligned"
SWIZZLES = {16: 0, 128: 1, 64: 2, 32: 3}


def placed(matrix, span, is_transposed):
    """The bytes of a matrix whose last axis is k, and the two strides of their descriptor.

    The ISA's atoms are 8 lines of `span` bytes, which here are put 1,024 bytes apart.
    """
    lines = np.ascontiguousarray(matrix.T if is_transposed else matrix).view(np.uint8)
    across, image = -(-lines.shape[1] // span), np.zeros(2**16, np.uint8)
    line, byte = np.indices(lines.shape)
    at = (line // 8 * across + byte // span) * 1024 + line % 8 * span + byte % span
    image[at ^ (at // 128 % (span // 16) * 16)] = lines
    if is_transposed and span == 16:
        return image, across * 1024, 1024
    return image, 1024, across * 1024


def multiply(types, a, b, c, *, span=16, held=False, transposed=(0, 0), scales="1, 1, 1"):
    """`a @ b.T + c` by one `wgmma`, for each of a stack of operands."""
    count, (width, depth) = len(a), b.shape[1:]
    depth *= 8 if "b1" in types else 1
    images = [
        [placed(x, span, t) for x in stack] for stack, t in zip((a, b), transposed, strict=True)
    ]
    shared = np.hstack([[image for image, *_ in stack] for stack in images])
    # Warp w, lane 4g + t holds rows 16w + g and 16w + g + 8, and the t-th part of each tile.
    left = a.view(np.uint32).reshape(count, 4, 2, 8, 2, 4).transpose(0, 1, 3, 5, 4, 2)
    tiles = c.reshape(count, 4, 2, 8, -1, 4, 2).transpose(0, 1, 3, 5, 4, 2, 6)
    sums = np.ascontiguousarray(tiles).reshape(count, 128, -1).view(np.uint32)
    words = np.concatenate([left.reshape(count, 128, 4), sums], axis=2)
    size = words.shape[2]
    descriptors = [
        SWIZZLES[span] << 62 | stride // 16 << 32 | leading // 16 << 16 | 4096 * i
        for i, ((_, leading, stride), *_) in enumerate(images)
    ]
    tail = f", {transposed[1]}" if held else f", {transposed[0]}, {transposed[1]}"
    head = HEAD.format(attributes="").replace(
        ".shared .align 1024 .b8 tile[4096]", ".extern .shared .align 1024 .b8 tile[]"
    )
    text = f"""{head} .reg .b32 %w<{size}>; mad.wide.u32 %rd1, %r0, {4 * size}, %out;
        {"".join(f"ld.global.b32 %w{i}, [%rd1+{4 * i}];" for i in range(size))}
        mov.u32 %r1, %ctaid.x; mad.wide.u32 %rd2, %r1, {2**17}, %x;
        @%first mbarrier.init.shared.b64 [bars], 1; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [bars], {2**17};
        @%first {LOAD} [tile], [%rd2], {2**17}, [bars];
        again: mbarrier.try_wait.parity.shared.b64 %p1, [bars], 0; @!%p1 bra again;
        mov.u32 %r1, tile; bfe.u32 %r1, %r1, 4, 14; cvt.u64.u32 %rd2, %r1;
        add.u64 %rd3, %rd2, {descriptors[0]}; add.u64 %rd4, %rd2, {descriptors[1]};
        {FENCE};
        {MMA}.m64n{width}k{depth}.{types} {{{", ".join(f"%w{i}" for i in range(4, size))}}},
            {"{%w0, %w1, %w2, %w3}" if held else "%rd3"}, %rd4, {scales}{tail * (a.itemsize == 2)};
        {COMMIT}; {WAIT} 0;
        {"".join(f"st.global.b32 [%rd1+{4 * i}], %w{i};" for i in range(size))} }}"""
    accy.device("emu").run(text, grid=count, block=128, args=[words, shared], shared_bytes=2**17)
    found = np.ascontiguousarray(words[:, :, 4:]).view(c.dtype).reshape(tiles.shape)
    return found.transpose(0, 1, 5, 2, 4, 3, 6).reshape(c.shape)


def operands(types, width):
    """Small integers, whose sums are exact in every format."""
    total, *factors = (element_dtype(each) for each in types.split(".")[:3])
    rng = np.random.default_rng(width)
    a, b = (
        rng.integers(0 if dtype.kind == "u" else -4, 5, (2, rows, 32 // dtype.itemsize)).astype(
            dtype
        )
        for dtype, rows in zip(factors, (64, width), strict=True)
    )
    return a, b, rng.integers(-9, 10, (2, 64, width)).astype(total)


def product(a, b):
    return a.astype(float) @ b.astype(float).swapaxes(1, 2)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(
    ("types", "width", "span"),
    [
        ("f32.f16.f16", 8, 16), ("f16.f16.f16", 40, 32), ("f32.bf16.bf16", 256, 128),
        ("f32.tf32.tf32", 24, 64), ("f32.e4m3.e5m2", 16, 128), ("f16.e5m2.e4m3", 72, 16),
        ("s32.s8.u8", 48, 64), ("s32.u8.u8.satfinite", 8, 32),
    ],
)  # fmt: skip
def test_each_type_multiplies_from_registers_and_from_descriptors(types, width, span, held):
    a, b, c = operands(types, width)
    scales = "1" if types.startswith("s32") else "1, 1, 1"
    found = multiply(types, a, b, c, span=span, held=held, scales=scales)
    np.testing.assert_array_equal(found, product(a, b) + c)


@pytest.mark.parametrize("span", SWIZZLES)
@pytest.mark.parametrize("transposed", [(1, 0), (0, 1)])
def test_halves_may_lie_transposed_under_each_swizzle(span, transposed):
    a, b, c = operands("f32.f16.f16", 128)
    found = multiply("f32.f16.f16", a, b, c, span=span, transposed=transposed)
    np.testing.assert_array_equal(found, product(a, b) + c)


@pytest.mark.parametrize("held", [False, True])
def test_single_bits_are_counted(held):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(256, size=(1, rows, 32), dtype=np.uint8) for rows in (64, 8))
    c = np.ones((1, 64, 8), np.int32)
    found = multiply("s32.b1.b1.and.popc", a, b, c, held=held, scales="1")
    np.testing.assert_array_equal(found, np.bitwise_count(a[:, :, None] & b[:, None]).sum(3) + 1)


@pytest.mark.parametrize(("scales", "sign", "keeps"), [("0, 1, -1", -1, 0), ("1, -1, -1", 1, 1)])
def test_operands_may_be_negated_and_the_accumulator_dropped(scales, sign, keeps):
    a, b, c = operands("f32.bf16.bf16", 8)
    found = multiply("f32.bf16.bf16", a, b, c, scales=scales)
    np.testing.assert_array_equal(found, sign * product(a, b) + keeps * c)


def dots(type, a, b):
    """The dot product of each pair of rows."""
    a, b = (np.pad(x, ((0, -len(x) % 64), (0, 0))).reshape(-1, 64, 32) for x in (a, b))
    a, b, c = (*(x.astype(element_dtype(type)) for x in (a, b)), np.zeros((len(a), 64, 64), "f4"))
    return multiply(f"f32.{type}.{type}", a, b, c).diagonal(axis1=1, axis2=2).ravel()


def test_fp8_keeps_thirteen_fraction_bits_of_each_term_and_of_the_sum():
    a, b = np.zeros((3, 32)), np.ones((3, 32))
    a[:, 0], b[:, 0] = 128, 64
    a[0, 1], a[1, 1:], a[2, 1:3], b[2, 1] = 1, 0.5, (128, 1), 64
    assert dots("e4m3", a, b)[:3].tolist() == [2**13 + 1, 2**13, 2**14]


@pytest.mark.skipif("ACCY_CORPORA" not in os.environ, reason="ACCY_CORPORA is not set")
@pytest.mark.parametrize("type", ["e4m3", "e5m2"])
def test_fp8_gives_the_bits_that_khattak_and_mikaitis_recorded_on_an_h100(type):
    recorded = np.load(Path(os.environ["ACCY_CORPORA"], "tensor-core", f"h100_{type}.npz"))
    expected = recorded["d_wgmma_f32"]
    assert dots(type, recorded["a"], recorded["b"])[: len(expected)].tobytes() == expected.tobytes()


SUMS = "{%r4, %r5, %r6, %r7}"
ONE_MMA = f"{MMA}.m64n8k16.f32.f16.f16 {SUMS}, {{%r1, %r1, %r1, %r1}}, %rd1, 1, 1, 1, 0;"
# Both operands are all ones, so each sum gains 16.
ONES = Kernel(
    f"""ld.global.u32 %r1, [%my_x]; sub.u32 %r1, %r1, %r0; xor.b32 %r1, %r1, {1000 ^ 0x3C003C00};
    st.shared.u32 [%own], %r1; // write
    fence.proxy.async; // proxy
    bar.sync 0; // barrier
    mov.u32 %r2, tile; bfe.u32 %r2, %r2, 4, 14; cvt.u64.u32 %rd1, %r2;
    or.b64 %rd1, %rd1, {8 << 16};
    mov.b32 %r4, 0; mov.b32 %r5, 0; mov.b32 %r6, 0; mov.b32 %r7, 0;
    {FENCE}; // fence
    // late
    {ONE_MMA} // first
    // between
    {ONE_MMA} // second
    {COMMIT}; // commit
    // early
    {WAIT} 0; // wait
    cvt.rni.u32.f32 %r8, %r4; // read
    st.shared.u32 [%own], 0; // reuse
    st.global.u32 [%my_out], %r8;""",
    block=128,
)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"late": "mov.b32 %r4, %r5;"},
        {"early": "mov.b32 %r9, %r4; mov.b32 %r4, %r9; add.u32 %r3, %r1, 1;"},
        {"wait": f"{COMMIT}; {WAIT} 1;"},
        {"between": f"{COMMIT}; {WAIT} 0; add.f32 %r5, %r5, %r5; {FENCE};"},
        {"fence": f"setmaxnreg.inc.sync.aligned.u32 232; {FENCE};"},
    ],
)
def test_a_fenced_and_awaited_wgmma_passes(changes):
    assert ONES.run(**changes).tolist() == [32] * 128


@pytest.mark.parametrize(
    ("places", "words", "changes"),
    [
        ("second read", "wait_group", {"wait": ""}),
        ("second read", "wait_group", {"wait": f"{WAIT} 1;"}),
        ("second read", "commit_group", {"commit": ""}),
        ("second early", "writes the register %r1", {"early": "add.u32 %r1, %r1, 1;"}),
        ("second early", "writes the register %r5", {"early": "mov.b32 %r5, 0;"}),
        ("second early", "reads .* %r9", {"early": "mov.b32 %r9, %r4; neg.f32 %r3, %r9;"}),
        ("second early", "asynchronously multiplies", {"early": "st.shared.u32 [%own], 0;"}),
        ("first", "no wgmma.fence", {"fence": ""}),
        ("late first", "wgmma.fence", {"late": "add.f32 %r4, %r4, %r4;"}),
        ("late first", "wgmma.fence", {"late": "ld.shared.u32 %r1, [%own];"}),
        ("between second", "wgmma.fence", {"between": f"{COMMIT}; {WAIT} 0; neg.f32 %r3, %r5;"}),
        ("write first", "fence.proxy.async", {"proxy": ""}),
        ("write first", "barrier", {"barrier": ""}),
    ],
)  # fmt: skip
def test_a_missing_fence_or_wait_is_a_race_with_both_lines(places, words, changes):
    ONES.fails("race", places, words, **changes)


def test_a_finished_wgmma_from_registers_has_finished_its_warpgroups_loads():
    """So one thread may release a stage, as in CUTLASS. It orders no store, and no later load."""
    other = "xor.b32 %r9, %own, 128;"
    load, store = "ld.shared.u32 %r1, [%r9];", "st.shared.u32 [%own+1024], 0;"
    assert ONES.run(fence=f"{other} {load} {FENCE};").tolist() == [32] * 128
    late = f"{other} ld.shared.u32 %r10, [%r9]; st.global.u32 [%my_x], %r10;"
    ONES.fails("race", "early reuse", "in a race", early=late)
    read = f"{other} ld.shared.u32 %r8, [%r9+1024];"
    ONES.fails("race", "late read", "in a race", late=store, read=read)


def test_a_whole_warpgroup_must_give_one_descriptor():
    part = "setp.lt.u32 %p1, %t, 96; @%p1 ret;"
    ONES.fails("divergent_barrier", "first", "reaches a wgmma", late=part)
    other = "setp.lt.u32 %p1, %t, 96; @%p1 add.u64 %rd1, %rd1, 8;"
    ONES.fails("divergent_barrier", "first", "differ in a descriptor", late=other)
    ONES.fails("out_of_bounds", "first", "tile", late="add.u64 %rd1, %rd1, 250;")
    ONES.fails("uninitialized", "second", "tile", late="add.u64 %rd1, %rd1, 24;")


def test_wgmma_needs_the_specific_target_which_the_default_device_runs():
    with pytest.raises(accy.AccyError, match=r"needs \.target sm_90a"):
        accy.device("emu").load(ONES.text().replace("sm_90a", "sm_90"))
    assert ONES.run(device=accy.device("emu", target="sm_90a"))[0] == 32
