"""The device interface: one host program runs on every device, and all refuse alike."""

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.ir import FORMATS
from accy.kernel import library
from fakegpu import Reference, TableDevice


@k.define(k.buffer(accy.f32), k.buffer(accy.f32, 4), k.scalar(accy.u8))
def scale(out, x, factor):
    i = k.global_id("x")
    out[i] = x[i] * factor.astype(accy.f32)


@k.define(k.buffer(accy.i32, 2), grid=1, block=2)
def count(out):
    i = k.thread_id("x")
    counters = k.module_global("counters", np.array([10, 20], np.int32))
    counters[i] = counters[i] + 1
    out[i] = counters[i]


def count_on_the_host(out, globals):
    globals["counters"] += 1
    return globals["counters"]


def table():
    scaled = Reference(lambda out, x, factor: x * factor, writes=(0,))
    return TableDevice({"scale": scaled, "count": count_on_the_host})


@pytest.fixture(
    params=["table", "interp", "cpu", "emu", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def device(request):
    return table() if request.param == "table" else accy.device(request.param)


def filled(device, values, format=accy.f32):
    buffer = device.alloc(format, len(values))
    device.upload(buffer, np.array(values, format.dtype))
    return buffer


def four():
    return np.array([1, 2, 3, 4], np.float32)


def test_a_host_program_allocates_copies_launches_and_frees(device):
    x, out = filled(device, [1, 2, 3, 4]), device.alloc(accy.f32, 4)
    module = device.load(scale)
    device.launch(module, grid=2, block=2, args=[out, x, 3])
    device.launch(module, grid=1, block=4, args=[x, out, np.uint8(2)])
    device.synchronize()
    assert device.download(out).tolist() == [3, 6, 9, 12]
    assert device.download(x).tolist() == [6, 12, 18, 24]
    device.free(x)
    device.free(out)


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_memory_keeps_every_bit(device, format):
    top = 1 if format is accy.i1 else 255
    array = np.random.default_rng(0).integers(top, size=264, dtype=np.uint8, endpoint=True)
    buffer = device.alloc(format, array.size // format.nbytes)
    device.upload(buffer, array.view(format.dtype))
    result = device.download(buffer)
    assert result.dtype == format.dtype
    assert result.tobytes() == array.tobytes()


def test_host_arrays_and_buffers_share_no_memory(device):
    array, buffer = four(), device.alloc(np.float32, 4)
    device.upload(buffer, array)
    array[:] = 0
    device.download(buffer)[:] = 0
    assert device.download(buffer).tolist() == [1, 2, 3, 4]


def test_an_upload_reads_any_layout_in_c_order(device):
    buffer = device.alloc("f32", 4)
    device.upload(buffer, four().astype(">f4").reshape(2, 2).T)
    assert device.download(buffer).tolist() == [1, 3, 2, 4]


def test_a_buffer_may_be_empty(device):
    buffer = filled(device, [])
    assert device.download(buffer).shape == (0,)
    device.free(buffer)


def test_a_copy_moves_only_its_range(device):
    to, source = filled(device, [0, 0, 0, 0]), filled(device, [1, 2, 3, 4])
    device.copy(to, source, 2, at=1, start=2)
    assert device.download(to).tolist() == [0, 3, 4, 0]
    device.copy(to, source)
    assert device.download(to).tolist() == [1, 2, 3, 4]


def test_run_updates_views_in_place_and_leaves_read_only_inputs_alone(device):
    backing, x = np.zeros(8, np.float32), four()
    x.flags.writeable = False
    device.run(scale, grid=1, block=4, args=[backing[::2], x, 2])
    assert backing.tolist() == [2, 0, 4, 0, 6, 0, 8, 0]


def test_an_array_that_is_passed_twice_is_one_buffer(device):
    x = four()
    device.run(scale, grid=1, block=4, args=[x, x, 2])
    assert x.tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("device", ["interp", "cpu", "emu"], indirect=True)
def test_run_loses_no_write_to_arrays_that_share_memory(device):
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32), grid=1, block=1)
    def mark(a, b):
        a[2], b[0] = 7, 8

    x = four()
    device.run(mark, args=[x, x.reshape(2, 2)])
    assert x.tolist() == [8, 2, 7, 4]
    x = four()
    assert refusal(device, lambda d: d.run(mark, args=[x[:3], x[1:]]))[0] == "overlap"
    assert x.tolist() == [1, 2, 3, 4]


def test_run_takes_a_loaded_module_and_a_scalar_as_an_array(device):
    out = np.zeros(4, np.float32)
    device.run(device.load(scale), grid=1, block=4, args=[out, four(), np.array(2, np.uint8)])
    assert out.tolist() == [2, 4, 6, 8]


def test_a_global_is_the_modules_own_storage(device):
    module, out = device.load(count), device.alloc(accy.i32, 2)
    counters = device.module_global(module, "counters")
    assert device.download(counters).tolist() == [10, 20]
    device.upload(counters, np.array([1, 2], np.int32))
    device.launch(module, args=[out])
    device.launch(module, args=[out])
    assert device.download(out).tolist() == device.download(counters).tolist() == [3, 4]
    fresh = device.module_global(device.load(count), "counters")
    assert device.download(fresh).tolist() == [10, 20]


@pytest.mark.parametrize("format", [accy.f32, accy.bf16, accy.i32], ids=str)
def test_the_librarys_kernels_give_the_same_answers_everywhere(device, format):
    def run(kernel, *args, grid=1):
        out = np.full(5, 9, format.dtype)
        device.run(kernel, grid=grid, args=[out, np.arange(1, 7).astype(format.dtype), *args])
        return out.tolist()

    offsets = np.array([-3, 2, 1, 3, 99], np.int32)
    assert run(library.prefix_sum(format), 4) == [1, 3, 6, 10, 9]
    assert run(library.segment_sum(format), offsets, 5, grid=4) == [3, 0, 5, 9, 9]
    assert run(library.block_sums(format, block=2), 5, grid=2) == [8, 7, 9, 9, 9]
    assert run(library.matmul(format), np.ones(6, format.dtype), 2, 3, 2) == [6, 6, 15, 15, 9]


def freed(device):
    buffer = filled(device, [1, 2, 3, 4])
    device.free(buffer)
    return buffer


def launch(device, out=None, x=None, factor=1, **shape):
    args = [out or filled(device, [0, 0, 0, 0]), x or filled(device, [1, 2, 3, 4]), factor]
    device.launch(device.load(scale), args=args, **{"grid": 1, "block": 4, **shape})


def write_to_read_only(device):
    out = np.zeros(4, np.float32)
    out.flags.writeable = False
    device.run(scale, grid=1, block=4, args=[out, four(), 1])


MISUSES = {
    "unknown format": ("unsupported_dtype", lambda d: d.alloc("i4", 1)),
    "negative count": ("bad_shape", lambda d: d.alloc("f32", -1)),
    "fractional count": ("bad_shape", lambda d: d.alloc("f32", 1.5)),
    "upload of another size": ("shape_mismatch", lambda d: d.upload(d.alloc("f32", 3), four())),
    "upload to a freed buffer": ("bad_handle", lambda d: d.upload(freed(d), four())),
    "download of a freed buffer": ("bad_handle", lambda d: d.download(freed(d))),
    "second free": ("bad_handle", lambda d: d.free(freed(d))),
    "foreign buffer": ("bad_handle", lambda d: d.download(table().alloc("f32", 1))),
    "foreign module": ("bad_handle", lambda d: d.launch(table().load(count))),
    "array as a handle": ("bad_handle", lambda d: d.download(four())),
    "module as a buffer": ("bad_handle", lambda d: d.download(d.load(count))),
    "buffer as a module": ("bad_handle", lambda d: d.launch(d.alloc("f32", 1))),
    "impossible count": ("out_of_memory", lambda d: d.alloc("f32", 2**62)),
    "fractional copy": ("bad_shape", lambda d: d.copy(filled(d, [1]), filled(d, [1]), 0.5)),
    "no list of arguments": ("bad_arity", lambda d: d.run(count, args=None)),
    "free of a global": ("bad_handle", lambda d: d.free(d.load(count).globals["counters"])),
    "undeclared global": ("no_module_symbol", lambda d: d.module_global(d.load(count), "x")),
    "copy past the end": ("out_of_bounds", lambda d: d.copy(filled(d, [1]), filled(d, [1, 2]))),
    "copy across formats": ("format_mismatch", lambda d: d.copy(d.alloc("i8", 1), filled(d, [1]))),
    "function as a kernel": ("no_kernel", lambda d: d.load(four)),
    "too few arguments": ("bad_arity", lambda d: d.run(scale, grid=1, block=4, args=[four()])),
    "freed argument": ("bad_handle", lambda d: launch(d, x=freed(d))),
    "buffer of another format": ("format_mismatch", lambda d: launch(d, x=d.alloc("i32", 4))),
    "buffer of another size": ("shape_mismatch", lambda d: launch(d, x=d.alloc("f32", 5))),
    "number as a buffer": ("bad_handle", lambda d: launch(d, x=1)),
    "buffer as a number": ("bad_operand", lambda d: launch(d, factor=d.alloc("u8", 1))),
    "number out of range": ("bad_number", lambda d: launch(d, factor=256)),
    "float as an integer": ("bad_number", lambda d: launch(d, factor=1.0)),
    "no grid": ("bad_launch", lambda d: launch(d, grid=None)),
    "empty grid": ("bad_launch", lambda d: launch(d, grid=0)),
    "oversized block": ("bad_launch", lambda d: launch(d, block=(64, 32))),
    "read-only output": ("read_only", write_to_read_only),
}


def refusal(device, misuse):
    with pytest.raises(accy.AccyError) as caught:
        misuse(device)
    return caught.value.kind, str(caught.value)


@pytest.mark.parametrize(("kind", "misuse"), MISUSES.values(), ids=MISUSES)
def test_every_device_refuses_in_the_same_words(device, kind, misuse):
    _, words = refusal(table(), misuse)
    assert refusal(device, misuse) == (kind, words)


@pytest.mark.parametrize("shared_bytes", [-1, 1 << 20, 1.5])
def test_shared_memory_past_the_targets_limit_is_refused(device, shared_bytes):
    kind, words = refusal(device, lambda d: launch(d, shared_bytes=shared_bytes))
    assert kind == "bad_launch"
    assert str(device.target.max_shared_bytes) in words


def test_only_the_table_device_converts_an_upload(device):
    buffer = device.alloc(accy.f32, 1)
    if device.name == "table":
        device.upload(buffer, np.array([0.1]))
        assert device.download(buffer)[0] == np.float32(0.1)
    else:
        assert refusal(device, lambda d: d.upload(buffer, np.array([0.1])))[0] == "format_mismatch"


@pytest.mark.parametrize("name", ["gpu", "cpu:1", "cuda:one"])
def test_an_unknown_device_is_refused_with_the_known_names(name):
    with pytest.raises(accy.AccyError, match="cpu, cuda, emu, interp") as caught:
        accy.device(name)
    assert caught.value.kind == "no_device"
