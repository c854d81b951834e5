"""Clusters: their registers, their barrier, and the shared memory of their other blocks."""

import numpy as np
import pytest

import accy
from tests.fakegpu.emulator.hopper import CLUSTER_SYNC, LOAD, Kernel, X, wait

OTHER = "mov.u32 %r9, %cluster_ctarank; xor.b32 %r9, %r9, 1;"
SWAP = Kernel(
    f"""ld.global.u32 %r1, [%my_x];
    st.shared.u32 [%own], %r1; // write
    {CLUSTER_SYNC} // before
    {OTHER} mapa.shared::cluster.u32 %r2, %own, %r9;
    ld.shared::cluster.u32 %r1, [%r2]; // read
    st.global.u32 [%my_out], %r1;
    {CLUSTER_SYNC} // after""",
    grid=4,
    cluster=2,
)
SWAPPED = X[np.arange(128) ^ 32].tolist()
RELAXED_SYNC = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
INIT_FENCE = "fence.mbarrier_init.release.cluster;"
GENERIC = "cvt.u64.u32 %rd1, %own; cvta.shared.u64 %rd1, %rd1; mapa.u64 %rd1, %rd1, %r9;"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"read": f"{GENERIC} ld.u32 %r1, [%rd1];"},
        {"read": "atom.shared::cluster.add.u32 %r1, [%r2], 1;"},
        {"before": f"fence.acq_rel.cluster; {RELAXED_SYNC}"},
    ],
)
def test_blocks_read_each_others_shared_memory(changes):
    assert SWAP.run(**changes).tolist() == SWAPPED


@pytest.mark.parametrize(
    ("kind", "places", "words", "changes"),
    [
        ("race", "read exit", "must outlive the access", {"after": ""}),
        ("race", "read exit", "must outlive the access", {"after": "bar.sync 0;"}),
        ("race", "read", "may not have started", {"before": "bar.sync 0;"}),
        ("race", "write read", "in a race", {"before": RELAXED_SYNC}),
        ("race", "write read", "in a race", {"before": f"{INIT_FENCE} {RELAXED_SYNC}"}),
        ("race", "write read", "in a race", {"before": f"fence.acq_rel.cta; {RELAXED_SYNC}"}),
        ("out_of_bounds", "read", "shared::cluster", {"read": "ld.shared.u32 %r1, [%r2];"}),
        ("out_of_bounds", "read", "out of bounds", {"read": "ld.shared.u32 %r1, [%own+4096];"}),
        ("divergent_barrier", "after", "cluster barrier", {"after": "barrier.cluster.wait;"}),
    ],
)
def test_another_blocks_memory_needs_a_barrier_on_each_side(kind, places, words, changes):
    SWAP.fails(kind, places, words, **changes)


def test_a_clusters_fence_does_not_reach_another_cluster():
    body = """mov.u32 %r1, %ctaid.x; setp.eq.u32 %p1, %r1, 1; @%p1 bra reader;
        st.global.u32 [%x+4], 7; // write
        fence.acq_rel.cluster; st.relaxed.gpu.global.u32 [%x], 0; ret;
        reader: ld.relaxed.gpu.global.u32 %r1, [%x]; setp.ne.u32 %p1, %r1, 0; @%p1 bra reader;
        fence.acq_rel.cluster;
        ld.global.u32 %r1, [%x+4]; // read
        st.global.u32 [%out], %r1;"""
    assert Kernel(body, block=1, grid=2, cluster=2).run()[0] == 7
    Kernel(body, block=1, grid=2, cluster=1).fails("race", "write read", "in a race")


@pytest.mark.parametrize(
    ("register", "expected"),
    [
        ("%cluster_ctarank", lambda x, y: x % 2 + 2 * (y % 3)),
        ("%cluster_ctaid.y", lambda x, y: y % 3),
        ("%clusterid.x", lambda x, y: x // 2),
        ("%clusterid.y", lambda x, y: y // 3),
        ("%nclusterid.x", lambda x, y: 2),
        ("%cluster_nctaid.y", lambda x, y: 3),
        ("%cluster_nctarank", lambda x, y: 6),
    ],
)
def test_a_block_knows_its_place(register, expected):
    body = f"""mov.u32 %r1, %ctaid.y; mad.wide.u32 %rd1, %r1, 16, %my_out;
        mov.u32 %r1, {register}; st.global.u32 [%rd1], %r1;"""
    found = Kernel(body, block=1, grid=(4, 6), cluster="2, 3").run()
    assert found.tolist() == [expected(x, y) for y in range(6) for x in range(4)]


def test_a_grid_must_be_whole_clusters():
    with pytest.raises(accy.AccyError, match="not a multiple") as caught:
        Kernel("", grid=3, cluster=2).run()
    assert caught.value.kind == "bad_launch"


SIGNALLED = Kernel(
    f"""@%first mbarrier.init.shared.b64 [bars], 1; // init
    {INIT_FENCE} // fence
    {RELAXED_SYNC}
    @%first mbarrier.arrive.expect_tx.shared.b64 _, [bars], 128;
    {OTHER} mapa.shared::cluster.u32 %r2, %own, %r9; mapa.shared::cluster.u32 %r3, bars, %r9;
    ld.global.u32 %r1, [%my_x];
    st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r2], %r1, [%r3]; // send
    {wait()} // wait
    ld.shared.u32 %r1, [%own]; // read
    st.global.u32 [%my_out], %r1;
    {CLUSTER_SYNC} // after""",
    grid=4,
    cluster=2,
)
BETWEEN = LOAD.replace("global", "shared::cta")
STAGED = "st.shared.u32 [%own+128], %r1; fence.proxy.async; bar.sync 0;"
BLOCK_TO_BLOCK = f"{STAGED} @%first {BETWEEN} [%r2], [tile+128], 128, [%r3];"
# Each block sends one half of the first 32 words to both.
MULTICAST = (
    "mad.lo.u32 %r4, %r9, 64, %own; mad.wide.u32 %rd1, %r9, 64, %x; "
    f"@%first {LOAD}.multicast::cluster [%r4], [%rd1], 64, [bars], 3;"
)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, SWAPPED),
        ({"after": ""}, SWAPPED),
        ({"send": BLOCK_TO_BLOCK}, SWAPPED),
        ({"send": MULTICAST}, X[:32].tolist() * 4),
    ],
)
def test_a_copy_to_another_block_signals_its_mbarrier(changes, expected):
    assert SIGNALLED.run(**changes).tolist() == expected
    SIGNALLED.fails("race", "send read", "try_wait", **changes, wait="")
    SIGNALLED.fails("race", "init send", "uses an mbarrier", **changes, fence="")


def test_a_block_must_outlive_a_copy_from_it():
    SIGNALLED.fails("race", "send exit", "exits", send=BLOCK_TO_BLOCK, after="")


def test_a_block_must_outlive_an_arrival_at_its_mbarrier():
    kernel = Kernel(
        f"""@%first mbarrier.init.shared.b64 [bars], 32; {CLUSTER_SYNC}
        {OTHER} mapa.shared::cluster.u32 %r3, bars, %r9;
        mbarrier.arrive.shared::cluster.b64 _, [%r3]; // arrive
        {wait()} // wait
        st.global.u32 [%my_out], 1;""",
        grid=2,
        cluster=2,
    )
    assert kernel.run().all()
    kernel.fails("race", "arrive exit", "must outlive", wait="")


def test_an_arrival_releases_writes_to_another_block_only_with_the_clusters_scope():
    kernel = Kernel(
        f"""@%first mbarrier.init.shared.b64 [bars], 32; {CLUSTER_SYNC}
        {OTHER} mapa.shared::cluster.u32 %r2, %own, %r9; mapa.shared::cluster.u32 %r3, bars, %r9;
        ld.global.u32 %r1, [%my_x];
        st.shared.u32 [%own], %r1; // write
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r3]; // arrive
        {wait().replace(".parity", ".parity.acquire.cluster")}
        ld.shared::cluster.u32 %r1, [%r2]; // read
        st.global.u32 [%my_out], %r1; {CLUSTER_SYNC}""",
        grid=4,
        cluster=2,
    )
    narrow = "mbarrier.arrive.shared::cluster.b64 _, [%r3];"
    relaxed = narrow.replace("arrive", "arrive.relaxed.cluster")
    assert kernel.run().tolist() == SWAPPED
    for arrive in f"fence.acq_rel.cluster; {relaxed}", f"{CLUSTER_SYNC} {narrow}":
        assert kernel.run(arrive=arrive).tolist() == SWAPPED
    kernel.fails("race", "write read", r"scope \.cta", arrive=narrow)
