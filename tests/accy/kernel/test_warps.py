"""Warp ops and tensor cores."""

import itertools

import numpy as np
import pytest

import accy
from accy import kernel as k
from tests.accy.kernel.running import per_thread, refused, run

# A whole warp and a part of one.
THREADS = 43
WARPS = (range(32), range(32, THREADS))
DTYPES = ["i4", "u8", "f4", "f8"]


def mask_of(threads):
    return sum(1 << thread % 32 for thread in threads)


def test_the_active_mask_is_the_lanes_that_the_enclosing_regions_enable(device):
    def masks():
        i = k.thread_id()
        in_branch = k.cond(i % 3 == 0, k.active_mask, k.active_mask)
        last_trip = k.for_loop(0, i % 4, 1, i * 0, lambda *_: k.active_mask())
        return in_branch, last_trip, k.active_mask()

    in_branch, last_trip, after = per_thread(device, masks, block=THREADS)
    for warp in WARPS:
        for i in warp:
            assert in_branch[i] == mask_of(j for j in warp if (j % 3 == 0) == (i % 3 == 0))
            assert last_trip[i] == mask_of(j for j in warp if j % 4 >= i % 4 > 0)
            assert after[i] == mask_of(warp)


def test_votes_span_the_lanes_that_exist(device):
    def votes():
        i = k.thread_id()
        return k.ballot(i % 5 == 0), k.warp_all(i != 7), k.warp_any(i == 7)

    ballots, alls, anys = per_thread(device, votes, block=THREADS)
    assert ballots == [mask_of(j for j in warp if j % 5 == 0) for warp in WARPS for _ in warp]
    assert alls == [False] * 32 + [True] * 11
    assert anys == [True] * 32 + [False] * 11


SOURCES = {
    "index": lambda lane, amount: amount,
    "up": lambda lane, amount: lane - amount,
    "down": lambda lane, amount: lane + amount,
    "xor": lambda lane, amount: lane ^ amount,
}


@pytest.mark.parametrize("dtype", [*DTYPES, "i1", "f2"])
def test_a_shuffle_takes_its_amount_modulo_32_and_a_missing_lane_gives_its_own(device, dtype):
    x = (np.arange(THREADS) * (2**33 + 1 if dtype[1] == "8" else 1)).astype(dtype)
    amounts = np.arange(THREADS, dtype=np.int32) * 5 - 40

    def shuffles(x, amount):
        return [k.shuffle(mode, x, each) for mode in SOURCES for each in (amount, 35)]

    found = iter(per_thread(device, shuffles, x, amounts))
    for source, given in itertools.product(SOURCES.values(), (amounts, [35] * THREADS)):
        expected = []
        for warp in WARPS:
            for i in warp:
                other = warp.start + source(i % 32, given[i] % 32)
                expected.append(x[other if other in warp else i])
        assert next(found) == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_and_scans_span_the_lanes_that_exist(device, dtype):
    x = ((np.arange(THREADS) * 7 % 13 + 1) * (2**33 if dtype[1] == "8" else 1)).astype(dtype)

    def combine(x):
        scans = [k.warp_scan("add", x, exclusive=each) for each in (False, True)]
        return k.warp_reduce("add", x), k.warp_reduce("min", x), k.warp_scan("max", x), *scans

    parts = [x[:32], x[32:]]
    expected = [
        [[part.sum()] * part.size for part in parts],
        [[part.min()] * part.size for part in parts],
        [np.maximum.accumulate(part) for part in parts],
        [part.cumsum() for part in parts],
        [part.cumsum() - part for part in parts],
    ]
    assert per_thread(device, combine, x) == [np.concatenate(each).tolist() for each in expected]


def test_float_sums_follow_the_documented_trees(device):
    x = np.random.default_rng(0).standard_normal(32).astype(np.float32)
    reduced, scanned = x, x.copy()
    for distance in (16, 8, 4, 2, 1):
        reduced = reduced[:distance] + reduced[distance:]
    for distance in (1, 2, 4, 8, 16):
        scanned[distance:] = scanned[:-distance] + scanned[distance:]
    found = per_thread(device, lambda x: (k.warp_reduce("add", x), k.warp_scan("add", x)), x)
    assert found == [reduced.tolist() * 32, scanned.tolist()]


def test_one_warp_may_branch_around_a_warp_op(device):
    def second_only():
        return [k.cond(k.warp_id() == 1, lambda: k.warp_reduce("add", 1), lambda: 0)]

    assert per_thread(device, second_only, block=THREADS) == [[0] * 32 + [11] * 11]


@pytest.mark.parametrize("sanitizer", ["interp", "emu"])
@pytest.mark.parametrize(
    "op",
    [k.barrier, k.warp_barrier, lambda: k.ballot(True), lambda: k.shuffle("xor", 1, 1)],
    ids=["barrier", "warp_barrier", "ballot", "shuffle"],
)
def test_every_lane_that_exists_must_reach_a_warp_op(sanitizer, op):
    def divergent(out):
        with k.when(k.thread_id() != 5):
            result = op()
            out[k.thread_id()] = 0 if result is None else result.astype(accy.i32)

    with refused("divergent_barrier"):
        run(accy.device(sanitizer), divergent, np.zeros(32, np.int32), block=32)


def product(out, a, b, c):
    """One `mma`, on fragments laid out as its docstring says."""
    g, t = k.lane_id() // 4, k.lane_id() % 4
    if a.format is accy.f32:
        a_part = [a[(g + 8 * (i % 2)) * 8 + t + 4 * (i // 2)] for i in range(4)]
        b_part = [b[(t + 4 * i) * 8 + g] for i in range(2)]
    else:
        a_part = [a[(g + 8 * (i // 2 % 2)) * 16 + 2 * t + i % 2 + 8 * (i // 4)] for i in range(8)]
        b_part = [b[(2 * t + i % 2 + 8 * (i // 2)) * 8 + g] for i in range(4)]
    places = k.pack(*((g + 8 * (i // 2)) * 8 + 2 * t + i % 2 for i in range(4)))
    out[places] = k.mma(k.pack(*a_part), k.pack(*b_part), c[places])


@pytest.mark.parametrize(
    ("format", "depth", "total"),
    [(accy.f16, 16, "f4"), (accy.f16, 16, "f2"), (accy.bf16, 16, "f4"), (accy.f32, 8, "f4")],
    ids=str,
)
def test_mma_multiplies_and_adds(device, format, depth, total):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-5, 6, shape) for shape in ((16, depth), (depth, 8), (16, 8)))
    out = np.zeros((16, 8), total)
    run(
        device,
        product,
        out,
        a.astype(format.dtype),
        b.astype(format.dtype),
        c.astype(total),
        block=32,
    )
    assert out.tolist() == (a @ b + c).tolist()


def sum_of(device, c, *products):
    a, b = np.zeros((16, 16), "f2"), np.full((16, 8), 2.0**-12, "f2")
    a[0, : len(products)] = np.multiply(products, 2**12)
    out = np.zeros((16, 8), "f4")
    run(device, product, out, a, b, np.full((16, 8), c, "f4"), block=32)
    return out[0, 0]


def test_mma_rounds_an_f32_sum_toward_zero(device):
    assert sum_of(device, 1, 3 * 2.0**-24) == 1 + 2.0**-23


@pytest.mark.parametrize("name", ["interp", "emu"])
@pytest.mark.parametrize(("target", "expected"), [("sm_80", 1), ("sm_90", 1 + 2.0**-23)])
def test_mma_aligns_products_as_the_target_does(name, target, expected):
    assert sum_of(accy.device(name, target=target), 1, *[2.0**-25] * 4) == expected


@pytest.mark.parametrize("name", ["interp", "emu"])
def test_a_target_without_mma_refuses_it(name):
    with refused("unsupported", "sm_75"):
        sum_of(accy.device(name, target="sm_75"), 1, 1)
