"""Tile kernels give NumPy's answers on every device, however their tiles lie over the threads."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import accy
from accy import f16, f32, i8, i32, i64, u8, u16
from accy import tile as t
from accy.ir import OPS
from accy.tile import lowering
from properties.generation import generate
from properties.kernels import tile_cases, tiles
from tests.accy.kernel.running import refused
from tests.accy.tile import model
from tests.accy.tile.support import bits_but_of_nans, computed

TILE_OPS = {name for name, row in OPS.items() if "tile" in row.dialects}
INTERP = accy.device("interp")


def numbers(*shape, dtype=np.int32):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


def test_every_op_has_a_lowering():
    assert set(lowering.RULES) == TILE_OPS


@pytest.mark.parametrize("shape", [(2, 4, 2), (4, 2, 64), (8, 64, 4)])
def test_tiles_are_rearranged_reduced_and_scanned_as_in_numpy(device, shape):
    x = numbers(*shape)
    a, b, c = shape
    pairs = [
        (lambda x: x.permute(2, 0, 1), x.transpose(2, 0, 1)),
        (lambda x: x.extract((1, 0, 1), (1, b, c // 2)), x[1:2, :, c // 2 :]),
        (lambda x: t.cat(x, -x, 1), np.concatenate([x, -x], 1)),
        (lambda x: x.sum(), x.sum()),
        (lambda x: x.sum(0), x.sum(0)),
        (lambda x: x - x.max(1, keepdims=True), x - x.max(1, keepdims=True)),
        (lambda x: x.min((0, -1)), x.min((0, 2))),
        (lambda x: (x > 8).any(2), (x > 8).any(2)),
        (lambda x: x.cumsum(1), x.cumsum(1)),
        (
            lambda x: x.scan("maximum", reverse=True),
            np.maximum.accumulate(x[..., ::-1], 2)[..., ::-1],
        ),
        (lambda x: t.iota(i32, a)[:, None] * t.iota(i32, c), np.outer(range(a), range(c))),
    ]
    results = computed(device, lambda x: [body(x) for body, _ in pairs], x)
    assert [each.tolist() for each in results] == [expected.tolist() for _, expected in pairs]


@pytest.mark.parametrize(
    ("format", "left", "right"),
    [(f32, (32, 16), (16, 64)), (f16, (2, 4, 8), (2, 8, 2)), (i8, (1, 32), (32, 8))],
)
def test_matrix_products(device, format, left, right):
    a, b = numbers(*left, dtype=format.dtype), numbers(*right, dtype=format.dtype)
    (product,) = computed(device, lambda a, b: t.matmul(a, b, 5), a, b)
    assert product.dtype == (np.int32 if format is i8 else np.float32)
    assert product.tolist() == (a.astype(int) @ b.astype(int) + 5).tolist()


def test_a_narrow_sum_is_rounded_once_and_starts_from_plus_zero(device):
    x = np.array([[2048, 1, 1, 0], [-0.0] * 4], np.float16)
    (sums,) = computed(device, lambda x: x.sum(1), x)
    assert sums.tobytes() == np.array([2050, 0], np.float16).tobytes()


def test_the_largest_tile_runs_and_too_much_shared_memory_is_refused():
    x = numbers(128, 128, dtype=np.int8)
    assert (computed(INTERP, lambda x: x.permute(1, 0), x)[0] == x.T).all()
    with refused("limit", "shared memory"):
        computed(INTERP, lambda x: x.permute(1, 0), x.astype(np.int32))


def test_cells_at_the_edges_are_masked_and_lengths_follow_each_launch(device):
    @t.define(t.cells(i32, 2, 4, shape=(None, 5)), t.cells(i32, 2, 4, shape=(None, 5)))
    def shifted(x, out):
        before = x.load(t.block_id("x") - 1, t.block_id("y"), other=-1)
        out.store(before + x.count().astype(i32) * 100)

    module = device.load(shifted)
    for rows in (3, 5):
        x, out = numbers(rows, 5), np.zeros((rows, 5), np.int32)
        device.run(module, grid=(4, 2), args=[x, out])
        expected = np.vstack([np.full((2, 5), -1), x[:-2]]) + (rows + 1) // 2 * 100
        assert out.tolist() == expected.tolist()


def test_accesses_keep_their_order_even_through_two_names_for_one_array(device):
    @t.define(t.pointer(i32), t.pointer(i32))
    def reverse_thrice(x, y):
        lanes = t.iota(i32, 256)
        t.for_loop(0, 3, 1, None, lambda i, _: (lanes + y).store((x + 255 - lanes).load() + i))

    x = numbers(256)
    expected = x[::-1] + 3
    device.run(reverse_thrice, grid=1, args=[x, x])
    assert x.tolist() == expected.tolist()


def test_an_elementwise_kernel_has_no_barrier_and_no_shared_memory():
    double = t.define(t.cells(f32, 256), t.cells(f32, 256))(lambda x, y: y.store(x.load() * 2))
    assert not {"barrier", "shared"} & {op.name for op in double.body.walk()}


def test_a_break_gives_its_own_result_and_skips_the_rest_of_the_trip(device):
    @t.define(t.pointer(i32, 8), t.pointer(i32, 2))
    def search(x, out):
        def step(carry):
            place, total = carry
            t.break_if(place.load() < 0, (place, -total))
            total += place.load()
            place.store(0)
            t.break_if(total > 100, (place, total))
            return place + 1, total

        end, total = t.loop(step, (x, 0))
        out.store(total)
        (out + 1).store(end.load())

    for first, answer, zeros in ((1, [-6, -7], 3), (99, [101, 0], 2)):
        x, out = np.array([first, 2, 3, -7, 5, 5, 5, 5], np.int32), np.zeros(2, np.int32)
        device.run(search, grid=1, args=[x, out])
        assert (out.tolist(), np.count_nonzero(x == 0)) == (answer, zeros)


def test_a_dict_of_carries_may_come_back_in_another_order():
    def body(carry):
        t.break_if(carry["n"] == 3, {"at": carry["at"], "n": carry["n"]})
        return {"at": carry["at"] + 2, "n": carry["n"] + 1}

    mark = t.define(t.pointer(i32))(lambda x: t.loop(body, {"n": 0, "at": x})["at"].store(1))
    x = np.zeros(8, np.int32)
    INTERP.run(mark, grid=1, args=[x])
    assert x.nonzero()[0].tolist() == [6]


def test_a_block_prints_once(capfd):
    @t.define(t.cells(i32, 4))
    def show(x):
        with t.when(t.block_id() == 1):
            t.print("{} of 100%: {}", x.load().sum(), x.load())

    INTERP.run(show, grid=2, args=[np.arange(8, dtype=np.int32)])
    assert capfd.readouterr().out == "22 of 100%: [4, 5, 6, 7]\n"


@pytest.mark.parametrize("name", ["interp", "cpu", "emu"])
def test_a_failed_assert_surfaces_at_synchronize(name):
    device = accy.device(name)
    guard = t.define(t.cells(i32, 64))(lambda x: t.assert_(x.load() < 63, "too large"))
    device.launch(device.load(guard), grid=1, args=[device.wrap(np.arange(64, dtype=np.int32))])
    with refused("assertion", "too large"):
        device.synchronize()
    device.synchronize()


def test_no_thread_runs_past_an_assert_that_another_checks():
    @t.define(t.cells(i32, 128, shape=[128]), t.scalar(i32))
    def guarded(x, n):
        t.assert_(n > 0)
        x.store(n)

    names = [op.name for op in guarded.body.walk() if not OPS[op.name].pure and not op.regions]
    assert names == ["assert", "barrier", "store"]


@pytest.mark.parametrize("rows", [None, 2])
def test_a_cell_is_masked_however_far_outside_it_is(device, rows):
    @t.define(t.cells(i32, 2, 4, shape=(rows, 4)), t.scalar(i64), t.scalar(i64))
    def far(x, row, column):
        x.store(7, row, column)

    module, x = device.load(far), np.zeros(8, np.int32)
    for index in (1, -1, 2**60, 2**61, 2**62, -(2**63)):
        device.run(module, grid=1, args=[x, index, 0])
        device.run(module, grid=1, args=[x, 0, index])
    assert not x.any()
    device.run(module, grid=1, args=[x, 0, 0])
    assert (x == 7).all()


@pytest.mark.parametrize("name", ["interp", "emu"])
@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("out_of_bounds", lambda x: (x + t.iota(i32, 128)).load()),
        ("race", lambda x: (x + t.iota(i32, 8)).store(t.block_id())),
        ("uninitialized", lambda x: (x + t.block_id()).store(t.scratch(i32, 3).load())),
    ],
)
def test_the_sanitizer_sees_into_tile_kernels(name, kind, body):
    @t.define(t.pointer(i32))
    def faulty(x):
        body(x)

    with refused(kind, "test_lowering.py"):
        accy.device(name).run(faulty, grid=2, args=[numbers(100)])


@functools.cache
def generated():
    return [case for batch in range(40) for case in tile_cases(0, batch)]


def test_generated_kernels_reach_every_op_but_print():
    reached = {op.name for case in generated() for op in case.function.kernel.record.body.walk()}
    assert TILE_OPS - reached - accy.ir.ELEMENTWISE == {"print"}


def test_each_back_end_matches_the_interpreter_on_generated_kernels(device):
    for case in generated()[:8]:
        launch, inputs = case.function, case.inputs[0].arrays
        found, wanted = (map(bits_but_of_nans, launch.run(d, inputs)) for d in (device, INTERP))
        assert list(found) == list(wanted), case.name


def test_generated_integer_kernels_do_what_their_records_say():
    for recipe in generate(tiles.recipes, 24, "integers"):
        launch = tiles.launch(replace(recipe, formats=(i8, u16, i64) if recipe.seed % 2 else (u8,)))
        inputs = [numbers(*port.shape, dtype=port.format.dtype) for port in launch.inputs]
        args = launch.arguments(inputs)
        model.run(launch.kernel.record, launch.grid, args)
        found = [each.tolist() for each in launch.run(INTERP, inputs)]
        assert found == [args[position].tolist() for position in launch.outputs], launch.name
