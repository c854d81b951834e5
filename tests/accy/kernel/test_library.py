import itertools

import numpy as np
import pytest

import accy
from accy.kernel import library
from accy.tracing import rewrite
from properties import Launch


def small(count, format=accy.f32):
    return np.random.default_rng(count).integers(-3, 4, count).astype(format.dtype)


@pytest.mark.parametrize(
    ("format", "block"), [(accy.f32, 256), (accy.i64, 40), (accy.i8, 1), (accy.f16, 64)], ids=str
)
def test_prefix_sum_is_sized_at_run_time(device, format, block):
    kernel = library.prefix_sum(format, block=block)
    for n in (0, 1, block, 2 * block + 7):
        x, out = small(n + 3, format), np.full(n + 3, 99, format.dtype)
        device.run(kernel, args=[out, x, n])
        assert out.tolist() == [*itertools.accumulate(x[:n].tolist()), 99, 99, 99]


def test_prefix_sum_works_in_place_and_starts_from_its_first_element(device):
    x = np.array([-0.0, -0.0, 1, 2], np.float32)
    device.run(library.prefix_sum(block=33), args=[x, x, 4])
    assert x.tobytes() == np.array([-0.0, -0.0, 1, 3], np.float32).tobytes()


@pytest.mark.parametrize("format", [accy.i32, accy.i64], ids=str)
def test_segment_sum_clamps_its_offsets_as_signed(device, format):
    x, out = np.arange(1, 111, dtype=np.float32), np.full(7, 99, np.float32)
    offsets = np.array([format.min, -1, 3, 3, 90, 50, 105, format.max], format.dtype)
    kernel = library.segment_sum(block=40, offsets=format)
    device.run(kernel, grid=7, args=[out, x, offsets, 100])
    assert out.tolist() == [0, 6, 0, sum(range(4, 91)), 0, sum(range(51, 101)), 0]


def test_narrow_floats_are_summed_in_f32(device):
    out = np.zeros(1, accy.bf16.dtype)
    device.run(library.block_sums(accy.bf16, block=1), args=[out, np.ones(300, out.dtype), 300])
    assert out[0] == 300


def test_block_sums_add_up_to_the_whole(device):
    x, out = small(1000, accy.i32), np.zeros(3, np.int32)
    device.run(library.block_sums(accy.i32, block=100), grid=3, args=[out, x, 999])
    assert out.sum() == x[:999].sum()


def test_matmul_takes_sizes_that_are_not_whole_tiles(device):
    a, b, out = small(9 * 19).reshape(9, 19), small(19 * 17).reshape(19, 17), np.zeros((9, 17), "f")
    device.run(library.matmul(tile=8), grid=(3, 2), args=[out, a, b, 9, 19, 17])
    assert (out == a @ b).all()


def test_formats_that_make_no_sense_are_refused():
    with pytest.raises(accy.AccyError, match="i1 cannot be summed"):
        library.prefix_sum(accy.i1)
    with pytest.raises(accy.AccyError, match="offsets are signed"):
        library.segment_sum(offsets=accy.u32)


def launch_of(name):
    x, offsets = small(256), np.array([0, 200], np.int32)
    options, args = {
        "prefix_sum": ({"block": 40}, [x, 256]),
        "segment_sum": ({"block": 40}, [x, offsets, 256]),
        "block_sums": ({"block": 64}, [x, 256]),
        "matmul": ({"tile": 8}, [x, x, 8, 16, 8]),
    }[name]
    return Launch(getattr(library, name)(**options), grid=1, args=[np.zeros_like(x), *args])


def without_barrier(kernel, position):
    seen = itertools.count()
    return rewrite(
        kernel, lambda _, op: () if op.name == "barrier" and next(seen) == position else None
    )


@pytest.mark.parametrize("sanitizer", ["interp", "emu"])
@pytest.mark.parametrize("name", library.__all__)
def test_removing_any_barrier_is_a_race(sanitizer, name):
    device, launch = accy.device(sanitizer), launch_of(name)
    launch.run(device)
    barriers = sum(op.name == "barrier" for op in launch.kernel.body.walk())
    assert barriers > 0
    for position in range(barriers):
        with pytest.raises(accy.AccyError, match=r"library\.py") as caught:
            device.run(without_barrier(launch.kernel, position), grid=1, args=launch.arguments())
        assert caught.value.kind == "race"
