import numpy as np
import pytest

import accy
from tests.accy.programs import assert_right, compiled_right, floats, schedules, softmax

EXACT = ("small_integers", "positive_integers")


@pytest.mark.parametrize("count", [1, 15, 17, 64, 67, 4096, 4099, 16_385, 40_001])
def test_flat_kernels_cover_every_length(device, count):
    executable = compiled_right(device, lambda a, b: a * b + 1, *[floats(i=count)] * 2)
    assert schedules(executable) == ["flat"]


@pytest.mark.parametrize(("built", "launched"), [(8, 5), (5000, 4097)])
def test_a_flat_kernel_takes_its_count_as_an_argument(device, built, launched):
    (launch,) = accy.compile(accy.trace(lambda x: x + 1, floats(i=built)), device).kernels
    x, out = np.arange(launched, dtype=np.float32), np.full(built, -1, np.float32)
    device.run(launch.kernel, args=[x, out, launched])
    assert list(out) == [*(x + 1), *[-1] * (built - launched)]


@pytest.mark.parametrize("launched", [15 * 301, 7 * 301 + 200])
def test_a_flat_kernel_over_odd_rows_stops_at_its_count(device, launched):
    program = accy.trace(lambda x, bias: -x + bias, floats(row=15, col=301), floats(col=301))
    (launch,) = accy.compile(program, device).kernels
    x, bias = np.arange(launched, dtype=np.float32), np.arange(301, dtype=np.float32)
    out = np.full(15 * 301, -1, np.float32)
    device.run(launch.kernel, args=[x, bias, out, launched])
    assert list(out) == [*(np.resize(bias, launched) - x), *[-1] * (out.size - launched)]


def test_rank_eight_with_every_axis_turned(device):
    b = accy.Builder()
    x = b.input(accy.i32, (2, 3, 1, 2, 5, 2, 1, 3))
    turned = b.transpose(x, (7, 5, 3, 1, 0, 2, 4, 6))
    assert_right(accy.compile(b.finish([turned, b.reduce(turned, "add", 0, (0, 3, 6))]), device))


@pytest.mark.parametrize("format", [accy.f32, accy.f64, accy.u8, accy.bf16])
def test_a_transpose_goes_tile_by_tile(device, format):
    specs = accy.spec(format, batch=2, col=37, row=131), accy.spec(format, batch=2, row=131, col=37)
    assert schedules(compiled_right(device, lambda a, b: a + b, *specs)) == ["transpose"]


@pytest.mark.parametrize("init_is_input", [False, True])
def test_the_init_enters_once(device, init_is_input):
    b = accy.Builder()
    x, init = b.input(accy.f32, (4,)), b.input(accy.f32, ())
    executable = accy.compile(
        b.finish(b.reduce(x, "add", init if init_is_input else 5, [0])), device
    )
    assert executable(np.array([1, 2, 3, 4], np.float32), 5.0) == 15


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(1, 1), (1, 31), (5, 257), (3, 1024), (2, 9001), (1, 70_001), (1009, 3), (601, 37)],
)
@pytest.mark.parametrize("axis", ["row", "col"])
def test_reductions_of_every_shape(device, rows, columns, axis):
    def reduce(x):
        return x.reduce("add", 5.0, axis), x.max(axis)

    compiled_right(device, reduce, floats(row=rows, col=columns), kinds=(*EXACT, "one_special"))


@pytest.mark.parametrize("format", [accy.i8, accy.u16, accy.u64, accy.f8e4m3, accy.f16, accy.f64])
def test_reductions_in_other_formats(device, format):
    def reduce(x):
        return x.sum("col"), x.min("col"), x.reduce("fmax", 1, "col"), x.argmax("col")

    compiled_right(device, reduce, accy.spec(format, row=3, col=67), kinds=(*EXACT, "edges"))


def test_lanes_past_the_end_of_a_row_add_nothing(device):
    total = accy.compile(accy.trace(lambda x: accy.exp(x).sum(), floats(i=9)), device)
    assert total(np.zeros(9, np.float32)) == 9
    least = accy.compile(accy.trace(lambda x: x.min(), accy.spec(accy.u8, i=17)), device)
    assert least(np.arange(3, 20, dtype=np.uint8)) == 3


@pytest.mark.parametrize("columns", [3, 100, 1021, 5000])
def test_softmax_over_rows_of_any_length(device, columns):
    assert len(compiled_right(device, softmax, floats(row=5, col=columns)).kernels) == 1


def test_iterate_is_a_do_while_for_each_element(device):
    def count(x):
        return accy.iterate(lambda c: (c + 1, c + 1 < 5), x, max_steps=10)

    result = accy.compile(accy.trace(count, floats(i=5)), device)(
        np.float32([0, 3.5, 4.5, 7, -100])
    )
    assert list(result) == [5, 5.5, 5.5, 8, -90]


def halvings(n):
    return accy.iterate(lambda c: ((c[0] >> 1, c[1] + 1), c[0] != 1), (n, 0), max_steps=2**62)[1]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (halvings, [1, 3, 4]),
        (lambda n: halvings(n).sum(), 8),
        (lambda n: halvings(n).pad(-1, i=(1, 1)), [-1, 1, 3, 4, -1]),
    ],
)
def test_iterate_never_runs_on_what_lies_past_the_end(device, fn, expected):
    """A zero read from there would take every one of its steps."""
    executable = accy.compile(accy.trace(fn, accy.spec(accy.i32, i=3)), device)
    assert executable(np.int32([1, 5, 8])).tolist() == expected


@pytest.mark.parametrize(
    ("count", "blocks", "threads"), [(4096, 1, 256), (8192, 1, 512), (12_288, 3, 256)]
)
def test_the_look_back_scan_adapts_its_shape(count, blocks, threads):
    program = accy.trace(lambda x: x.cumsum("i"), floats(i=count))
    (launch,) = accy.compile(program, target="sm_90").kernels
    assert (launch.schedule, launch.grid[0], launch.block[0]) == ("scan", blocks, threads)


@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 4096), (1, 8192), (1, 12_288), (2, 20_011), (5, 33), (300, 7)]
)
@pytest.mark.parametrize("axis", ["row", "col"])
def test_cumsum_of_every_shape(device, rows, columns, axis):
    spec = floats(row=rows, col=columns)
    compiled_right(device, lambda x: x.cumsum(axis), spec, kinds=(*EXACT, "negative_zero"))


def test_a_look_back_scan_can_be_launched_again(device):
    executable = accy.compile(accy.trace(lambda x: x.cumsum("i"), floats(i=12_288)), device)
    for value in (1, 2):
        assert executable(np.full(12_288, value, np.float32))[-1] == value * 12_288


@pytest.mark.parametrize("op", ["replace", "add", "mul", "maximum"])
@pytest.mark.parametrize("format", [accy.f32, accy.i32, accy.u8])
def test_scatter_with_duplicates_and_strays(device, op, format):
    b = accy.Builder()
    ids = b.constant(np.int8([2, 0, 2, -1, 4, 3, 2]))
    result = b.scatter(b.input(format, (4, 37)), ids, b.input(format, (7, 37)), op=op)
    assert_right(accy.compile(b.finish(result), device), EXACT)


def test_offsets_are_wide_only_where_they_must_be():
    def count_format(count):
        program = accy.trace(lambda x: x + 1, accy.spec(accy.i8, i=count))
        return accy.compile(program, target="sm_90").kernels[0].kernel.body.params[-1].format

    assert (count_format(2**20), count_format(2**31 + 5)) == (accy.i32, accy.i64)


def test_an_offset_may_stray_far_from_a_small_tensor():
    def join(long, wide):
        return accy.concatenate([long, wide.slice(col=0)], "row")

    program = accy.trace(join, floats(row=10**6), floats(row=1000, col=4096))
    (launch,) = accy.compile(program, target="sm_90").kernels
    assert launch.kernel.body.params[-1].format is accy.i64


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    count = 2**31 + 77
    x = np.ones(count, np.int8)
    x[2**31 + 5], x[-1] = 100, -7
    spec = accy.spec(accy.i8, i=count)
    result = accy.compile(accy.trace(lambda x: x + 2, spec))(x)
    assert (result[2**31 + 5], result[-1], np.count_nonzero(result == 3)) == (102, -5, count - 2)
    total = accy.compile(accy.trace(lambda x: x.astype(accy.i64).sum(), spec))(x)
    assert total == count - 2 + 100 - 7
