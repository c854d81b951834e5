import itertools

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.ir import FORMATS
from properties import INPUT_KINDS, Launch, choose_inputs
from tests.accy.kernel.running import refused

ROW = accy.spec(accy.f32, n=300)
PAIR = accy.trace(lambda a, b: a + b, ROW, ROW)


def chosen(function, kind, seed=0):
    return choose_inputs(function, seed=seed, kinds=[kind])[0].arrays


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_every_kind_fits_every_format(shape):
    builder = accy.Builder()
    program = builder.finish([builder.input(format, shape) for format in FORMATS.values()])
    sets = choose_inputs(program)
    assert tuple(each.kind for each in sets) == INPUT_KINDS
    for each in sets:
        assert [(x.dtype, x.shape) for x in each.arrays] == [
            (f.dtype, shape) for f in FORMATS.values()
        ]


def test_each_kind_holds_what_its_name_says():
    assert set(chosen(PAIR, "small_integers")[0]) == {-3, -2, -1, 1, 2, 3}
    assert set(chosen(PAIR, "positive_integers")[0]) == {1, 2, 3}
    assert 1 <= np.count_nonzero(chosen(PAIR, "sparse")[0]) <= 8
    assert len(set(chosen(PAIR, "constant")[0])) == 1
    assert chosen(PAIR, "negative_zero")[0].tobytes() == np.full(300, -0.0, "f4").tobytes()
    assert abs(chosen(PAIR, "huge")[0]).min() > 1e37
    assert abs(chosen(PAIR, "tiny")[0]).max() < 1e-37
    nans = [np.isnan(chosen(PAIR, "one_special", seed)).sum() for seed in range(12)]
    assert max(nans) == 1


def test_edges_are_crossed_over_the_inputs():
    pairs = {(str(a), str(b)) for a, b in zip(*chosen(PAIR, "edges"), strict=True)}
    assert set(itertools.product(["0.0", "-0.0", "inf", "-inf", "nan"], repeat=2)) <= pairs


def test_scaled_weights_keep_a_deep_network_near_one():
    def network(x, w):
        for _ in range(6):
            x = x.contract(w, "n").rename(out="n")
        return x

    x, w = chosen(accy.trace(network, ROW, accy.spec(accy.f32, out=300, n=300)), "scaled")
    assert 0.3 < (np.linalg.matrix_power(w, 6) @ x).std() < 3


def test_indices_are_mostly_in_range():
    program = accy.trace(lambda x, ids: x.gather(ids, "n"), ROW, accy.spec(accy.i32, token=500))
    shares = [np.isin(each.arrays[1], range(300)).mean() for each in choose_inputs(program)]
    assert 0.8 < min(shares) < max(shares) == 1


@k.define(k.buffer(accy.f32), k.buffer(accy.f32), k.buffer(accy.i64), k.scalar(accy.u32), block=8)
def look_up(out, table, ids, trips):
    with k.loop(0, trips):
        out[k.thread_id()] = table[ids[k.thread_id()]]


ARGS = [np.zeros(8, "f4"), accy.spec(accy.f32, n=5), accy.spec(accy.i64, n=8), accy.spec(accy.u32)]


def test_a_kernels_indices_and_trip_counts_are_always_usable():
    launch = Launch(look_up, grid=1, args=ARGS, outputs=[0])
    assert [port.name for port in launch.inputs] == ["table", "ids", "trips"]
    for each in choose_inputs(launch, kinds=["scaled", "edges", "huge"]):
        table, ids, trips = each.arrays
        (out,) = launch.run(accy.device("interp"), each.arrays)
        assert out.tobytes() == (table[ids] if trips else ARGS[0]).tobytes()
    assert not ARGS[0].any()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"grid": None}, "bad_launch", "no default grid"),
        ({"args": ARGS[:3]}, "bad_arity", "takes 4 arguments"),
        ({"args": [np.zeros(8), *ARGS[1:]]}, "format_mismatch", "'out'.*f64"),
        ({"args": [3, *ARGS[1:]]}, "bad_operand", "'out'.*spec or an array"),
        ({"args": [*ARGS[:3], -1]}, "bad_number", "'trips'"),
        ({"outputs": [3]}, "bad_operand", "positions of buffers"),
        ({"outputs": 0}, "bad_operand", "positions of buffers"),
    ],
)
def test_a_launch_that_does_not_fit_its_kernel_is_refused(options, kind, message):
    with refused(kind, message):
        Launch(look_up, **{"grid": 1, "args": ARGS, **options})
