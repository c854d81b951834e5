"""Bulk and tensor copies: the data that they move, and the waits and fences that they need."""

import numpy as np
import pytest

import accy
from tests.fakegpu.emulator.hopper import LOAD, STORE, Kernel, X, wait

EXPECT = "mbarrier.arrive.expect_tx.shared.b64 _, [bars],"
LOAD_BOX = LOAD.replace("bulk", "bulk.tensor.2d")
FINISH = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"

# Warp 1 loads one stage four times, and warp 0 sums it.
PIPELINE = Kernel(
    f"""@%first mbarrier.init.shared.b64 [bars], 1; // init
    @%first mbarrier.init.shared.b64 [bars+8], 32;
    bar.sync 0;
    mov.u32 %r1, 0; mov.u32 %r2, 0; mov.u32 %r3, 0;
    setp.lt.u32 %p1, %t, 32; @%p1 bra consumer;
    elect.sync _|%p1, -1; @!%p1 ret;
    producer: xor.b32 %r3, %r2, 1;
    {wait("bars+8", "%r3")} // empty
    {EXPECT} 128; // expect
    {LOAD} [tile], [%x], 128, [bars]; // copy
    add.u64 %x, %x, 128; add.u32 %r1, %r1, 1; xor.b32 %r2, %r2, 1;
    setp.lt.u32 %p1, %r1, 4; @%p1 bra producer;
    ret;
    consumer:
    {wait("bars", "%r2")} // full
    // early
    ld.shared.u32 %r4, [%own]; // read
    fence.proxy.async; // fence
    mbarrier.arrive.shared.b64 _, [bars+8]; // release
    add.u32 %r3, %r3, %r4; add.u32 %r1, %r1, 1; xor.b32 %r2, %r2, 1;
    setp.lt.u32 %p1, %r1, 4; @%p1 bra consumer;
    st.global.u32 [%my_out], %r3;""",
    block=64,
)


def test_a_producer_and_a_consumer_share_a_stage():
    assert PIPELINE.run()[:32].tolist() == X[:128].reshape(4, 32).sum(axis=0).tolist()


@pytest.mark.parametrize("full", ["", "mbarrier.try_wait.parity.shared.b64 %p2, [bars], %r2;"])
def test_a_read_before_the_phase_completes_is_a_race(full):
    PIPELINE.fails("race", "copy read", "mbarrier.try_wait", full=full)


def test_a_stage_may_not_be_overwritten_before_its_consumers_release_it():
    early = {"early": "mbarrier.arrive.shared.b64 _, [bars+8];", "release": ""}
    PIPELINE.fails("race", "copy read", "arrive at an mbarrier that this one waits for", **early)
    PIPELINE.fails("race", "copy", "may be unfinished", empty="")


@pytest.mark.parametrize(
    "changes",
    [
        {"fence": "", "expect": f"fence.proxy.async.shared::cta; {EXPECT} 128;"},
        {"fence": "bar.sync 1, 32;"},
        {"fence": "st.global.u32 [%my_out], %r4;"},
    ],
)
def test_a_copy_may_overwrite_what_a_finished_load_has_read(changes):
    assert PIPELINE.run(**changes)[:32].tolist() == X[:128].reshape(4, 32).sum(axis=0).tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {"fence": ""},
        {"fence": "bar.warp.sync -1;"},
        {"fence": "", "early": "fence.proxy.async;"},
        {"fence": "", "release": "mbarrier.arrive.shared.b64 _, [bars+8]; bar.sync 1, 32;"},
    ],
)
def test_an_mbarrier_alone_lets_a_copy_overtake_a_load(changes):
    PIPELINE.fails("race", "copy read", "overtaking that read: put fence.proxy.async", **changes)


def test_a_warp_that_refills_its_own_stage_needs_more_than_its_barrier():
    kernel = Kernel(
        f"""@%first mbarrier.init.shared.b64 [bars], 1; bar.sync 0;
        @%first {EXPECT} 128; @%first {LOAD} [tile], [%x], 128, [bars]; {wait()}
        ld.shared.u32 %r1, [%own]; // read
        bar.sync 0; // barrier
        @%first {EXPECT} 128; @%first {LOAD} [tile], [%x+128], 128, [bars]; // copy
        {wait(parity=1)} st.global.u32 [%my_out], %r1;"""
    )
    assert kernel.run().tolist() == X[:32].tolist()
    assert kernel.run(barrier="fence.proxy.async; bar.warp.sync -1;").tolist() == X[:32].tolist()
    kernel.fails("race", "copy read", "fence.proxy.async", barrier="bar.warp.sync -1;")


@pytest.mark.parametrize("nbytes", [64, 256])
def test_a_wrong_byte_count_is_a_deadlock_that_gives_both_counts(nbytes):
    words = rf"deadlock.* copied 128 bytes .* expects {nbytes} "
    PIPELINE.fails("timeout", "init expect copy full empty", words, expect=f"{EXPECT} {nbytes};")


def test_collecting_lists_an_asynchronous_race_and_finishes_the_launch():
    emu = accy.device("emu")
    with emu.collecting() as found:
        PIPELINE.run(device=emu, early="mbarrier.arrive.shared.b64 _, [bars+8];", release="")
    lines = [[place.line for place in error.places] for error in found.errors]
    assert lines == [[PIPELINE.line("copy"), PIPELINE.line("read")]]


STORED = Kernel(
    f"""ld.global.u32 %r1, [%my_x];
    st.shared.u32 [%own], %r1; // write
    fence.proxy.async.shared::cta; // fence
    bar.sync 0; // barrier
    @%first {STORE} [%out], [tile], 256; // copy
    cp.async.bulk.commit_group; // commit
    cp.async.bulk.wait_group.read 0; // wait
    bar.sync 0; // tell
    st.shared.u32 [%own], 0; // reuse""",
    block=64,
)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"fence": "fence.proxy.async;"},
        {"copy": f"{STORE} [%out], [tile], 256;"},
        {"fence": "", "barrier": "bar.sync 0; @%first fence.proxy.async.shared::cta;"},
        {"wait": "cp.async.bulk.wait_group 0;", "reuse": "ld.global.u32 %r1, [%my_out];"},
    ],
)
def test_a_bulk_store_copies_what_a_proxy_fence_follows(changes):
    assert STORED.run(**changes).tolist() == X[:64].tolist()


@pytest.mark.parametrize(
    ("places", "words", "changes"),
    [
        ("write copy", "fence.proxy.async", {"fence": ""}),
        ("write copy", "fence.proxy.async", {"fence": "fence.proxy.async.global;"}),
        ("write copy", "fence.proxy.async", {"fence": "@%first fence.proxy.async;"}),
        ("write copy", "fence.proxy.async", {"fence": "fence.sc.gpu;"}),
        ("write copy", "barrier", {"barrier": ""}),
        ("copy reuse", "wait_group.read", {"commit": ""}),
        ("copy reuse", "wait_group.read", {"wait": "cp.async.bulk.wait_group.read 1;"}),
        ("copy reuse", "then a barrier", {"tell": ""}),
        ("copy reuse", "without .read", {"reuse": "ld.global.u32 %r1, [%my_out];"}),
        ("copy", "unfinished", {"copy": f"and.b32 %r2, %own, -16; {STORE} [%out], [%r2], 16;"}),
        ("copy exit", "exits", {"wait": "", "reuse": ""}),
    ],
)
def test_a_bulk_store_needs_its_fence_and_its_waits(places, words, changes):
    STORED.fails("race", places, words, **changes)


@pytest.mark.parametrize(
    ("kind", "words", "operands"),
    [
        ("misaligned", "24 bytes", "[%out], [tile], 24"),
        ("misaligned", "aligned to 16", "[%out+8], [tile], 16"),
        ("out_of_bounds", r"out\[64\]", "[%out+16], [tile], 256"),
        ("uninitialized", r"tile\[64\]", "[%out], [tile+16], 256"),
    ],
)
def test_a_bulk_copy_is_checked_like_any_access(kind, words, operands):
    STORED.fails(kind, "copy", words, copy=f"@%first {STORE} {operands};")


def test_bulk_reductions_by_several_blocks_do_not_race():
    kernel = Kernel("\n".join(STORED.lines[13:-2]), block=64, grid=3)
    reduce = STORE.replace("cp.", "cp.reduce.")
    for name, function in ("add", np.sum), ("max", np.max):
        found = kernel.run(copy=f"@%first {reduce}.{name}.u32 [%out], [tile], 256;")
        assert found[:64].tolist() == function(X[:192].reshape(3, 64), axis=0).tolist()
    kernel.fails("race", "copy", "bulk copy by thread 0 of block 0")


def test_a_copy_from_another_blocks_stores_needs_a_global_proxy_fence():
    kernel = Kernel(
        f"""mov.u32 %r1, %ctaid.x; setp.eq.u32 %p1, %r1, 1; @%p1 bra reader;
        st.global.v4.u32 [%x+16], {{1, 2, 3, 4}}; // write
        // before
        st.release.gpu.global.u32 [%x], 0;
        ret;
        reader: ld.acquire.gpu.global.u32 %r1, [%x]; setp.ne.u32 %p1, %r1, 0; @%p1 bra reader;
        // after
        mbarrier.init.shared.b64 [bars], 1; {EXPECT} 16;
        {LOAD} [tile], [%x+16], 16, [bars]; // copy
        {wait()}
        ld.shared.u32 %r1, [tile+12]; st.global.u32 [%out], %r1;""",
        block=1,
        grid=2,
    )
    for place in ("before", "after"):
        assert kernel.run(**{place: "fence.proxy.async.global;"})[0] == 4
        kernel.fails("race", "write copy", "proxy", **{place: "fence.proxy.async.shared::cta;"})


def made_map(pointer, extents, box, swizzle=0, fill=0, step=1):
    """Warp 0 leaves `%rd1` pointing at a map of f32, whose rows are 256 bytes apart."""
    fields = [("rank", 1), ("elemtype", 7), ("swizzle_mode", swizzle), ("fill_mode", fill)]
    for name, values in ("global_dim", extents), ("box_dim", box), ("element_stride", (1, step)):
        fields += [(name, f"{axis}, {value}") for axis, value in enumerate(values)]
    edit = "@%first tensormap.replace.tile.{}.shared::cta.b1024.b{} [tile+3968], {};".format
    edits = [edit(name, 32, value) for name, value in fields]
    edits += [edit("global_address", 64, pointer), edit("global_stride", 64, "0, 256")]
    publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
    return f"""st.shared.u32 [%own+3968], 0; bar.warp.sync -1; {" ".join(edits)} bar.warp.sync -1;
    add.u64 %rd1, %x, 3968;
    {publish}.sync.aligned [%rd1], [tile+3968], 128; // publish
    fence.proxy.tensormap::generic.acquire.gpu [%rd1], 128; // acquire
    """


def box_load(corner, nbytes, *arguments, **options):
    """Loads a box of `x`, and then copies shared memory to `out` as it lies."""
    return Kernel(
        f"""{made_map("%x", *arguments, **options)}
        @%first mbarrier.init.shared.b64 [bars], 1; bar.sync 0; @%first {EXPECT} {nbytes};
        @%first {LOAD_BOX} [tile], [%rd1, {{{corner}}}], [bars]; // copy
        {wait()}
        @%first {STORE} [%out], [tile], {nbytes}; {FINISH}"""
    )


MATRIX = X.reshape(16, 64)


@pytest.mark.parametrize(("swizzle", "width"), [(0, 12), (1, 8), (2, 16), (3, 32)])
def test_a_swizzle_exchanges_chunks_by_their_row_of_128_bytes(swizzle, width):
    found = box_load("4, 2", 32 * width, (64, 15), (width, 8), swizzle).run(count=8 * width)
    chunks = MATRIX[2:10, 4 : 4 + width].reshape(-1, 4)
    places = [i ^ (i // 8 % 2**swizzle) for i in range(len(chunks))]
    assert found.reshape(-1, 4)[places].tolist() == chunks.tolist()


@pytest.mark.parametrize("fill", [0, 1])
def test_a_box_is_filled_outside_its_tensor(fill):
    found = box_load("-4, -1", 320, (7, 3), (16, 5), fill=fill).run(count=80).reshape(5, 16)
    assert found[1:4, 4:11].tolist() == MATRIX[:3, :7].tolist()
    is_outside = np.pad(np.zeros((3, 7), bool), ((1, 1), (4, 5)), constant_values=True)
    outside = found[is_outside].view(np.float32)
    assert np.isnan(outside).all() if fill else not found[is_outside].any()


def test_a_box_may_skip_rows_or_lie_wholly_outside():
    found = box_load("0, 1", 48, (64, 15), (4, 7), step=3).run(count=12)
    assert found.tolist() == MATRIX[1:8:3, :4].ravel().tolist()
    assert not box_load("64, 0", 16, (64, 15), (4, 1)).run(count=4).any()


def test_a_stored_box_is_clipped_to_its_tensor():
    kernel = Kernel(
        f"""{made_map("%out", (7, 3), (8, 4))}
        ld.global.u32 %r1, [%my_x]; st.shared.u32 [%own], %r1; fence.proxy.async; bar.sync 0;
        @%first {STORE.replace("bulk.", "bulk.tensor.2d.")} [%rd1, {{4, 1}}], [tile]; {FINISH}"""
    )
    expected = np.zeros((4, 64), np.uint32)
    expected[1:3, 4:7] = X[:32].reshape(4, 8)[:2, :3]
    assert kernel.run(count=256).tolist() == expected.ravel().tolist()


def test_a_tensor_map_made_on_the_device_needs_both_fences():
    kernel = box_load("0, 0", 16, (64, 15), (4, 1))
    kernel.fails("race", "publish copy", "tensormap::generic.acquire", acquire="")
    by_hand = "ld.shared.u32 %r1, [%own+3968]; st.global.u32 [%my_x+3968], %r1; bar.sync 0;"
    kernel.fails("race", "publish copy", "tensormap::generic.release", publish=by_hand)
    released = f"{by_hand} fence.proxy.tensormap::generic.release.gpu;"
    assert kernel.run(publish=released)[:4].tolist() == X[:4].tolist()


@pytest.mark.parametrize(
    ("kind", "words", "corner", "extents", "box"),
    [
        ("out_of_bounds", "multiple of 16 bytes", "0, 0", (64, 15), (3, 1)),
        ("out_of_bounds", r"x\[1024\] .* out of bounds", "0, 16", (64, 17), (4, 1)),
        ("misaligned", "first coordinate", "1, 0", (64, 15), (4, 1)),
    ],
)
def test_a_bad_map_or_box_is_a_fault(kind, words, corner, extents, box):
    box_load(corner, 16, extents, box).fails(kind, "copy", words)
