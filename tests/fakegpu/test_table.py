import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.kernel import library
from fakegpu import Reference, TableDevice


def floats(*values):
    return np.array(values, np.float32)


def vadd_device():
    return TableDevice({"vadd": lambda a, b, out: a + b})


def refusal(action):
    with pytest.raises(accy.AccyError) as caught:
        action()
    return caught.value


def test_a_result_goes_to_the_last_buffer():
    a, b, out = floats(1, 2), floats(10, 20), floats(0, 0)
    vadd_device().run("vadd", grid=1, args=[a, b, out])
    assert (a.tolist(), b.tolist(), out.tolist()) == ([1, 2], [10, 20], [11, 22])


def test_a_reference_gets_the_elements_of_views_and_of_an_array_passed_twice():
    x, out = floats(1, 2, 3, 4), floats(0, 0)
    vadd_device().run("vadd", args=[x[::2], x[2:], out])
    assert out.tolist() == [4, 7]
    vadd_device().run("vadd", args=[x, x, x])
    assert x.tolist() == [2, 4, 6, 8]


def test_a_kernel_is_found_by_its_name_and_its_body_never_runs():
    @k.define(k.buffer(accy.f32), k.scalar(accy.i32), grid=1, block=1)
    def fill(out, n):
        out[0] = -1

    out = floats(0, 0)
    TableDevice({"fill": lambda out, n: out + n}).run(fill, args=[out, 7])
    assert out.tolist() == [7, 7]


def test_a_reference_may_write_several_buffers():
    device = TableDevice({"split": Reference(lambda lo, n, hi, x: (x - n, x + n), writes=(0, 2))})
    lo, hi = floats(0), floats(0)
    device.run("split", args=[lo, 2, hi, floats(5)])
    assert (lo[0], hi[0]) == (3, 7)


def test_a_reference_cannot_change_a_buffer_that_it_does_not_write():
    def scribble(x, out):
        x[:] = 9
        return x

    x, out = floats(1), floats(0)
    TableDevice({"scribble": scribble}).run("scribble", args=[x, out])
    assert (x[0], out[0]) == (1, 9)


@pytest.mark.parametrize(
    ("format", "given", "stored"),
    [
        (accy.f8e4m3, [1.1, 0.3, 240, 448], [1.125, 0.3125, 240, 448]),
        (accy.bf16, [1 + 2**-8 + 2**-40, 1 + 2**-8, -1e300], [1 + 2**-7, 1, -np.inf]),
        (accy.f16, [float.fromhex("0x1.00200004p+0")], [float.fromhex("0x1.004p+0")]),
        (accy.i32, [np.nan, np.inf, 2.0**31, -1e30, -1.9], [0, 2**31 - 1, 2**31 - 1, -(2**31), -1]),
        (accy.u64, [2.0**64, -1.0], [2**64 - 1, 0]),
        (accy.i8, [144], [-112]),
    ],
)
def test_uploads_and_results_are_rounded_once(format, given, stored):
    device = TableDevice({"fill": lambda out: np.array(given)})
    uploaded, computed = device.alloc(format, len(given)), device.alloc(format, len(given))
    device.upload(uploaded, given)
    device.launch(device.load("fill"), args=[computed])
    for buffer in (uploaded, computed):
        assert device.download(buffer).dtype == format.dtype
        assert device.download(buffer).tolist() == stored


def test_refusals_come_before_anything_runs():
    ran = []
    device = TableDevice({"note": lambda x: ran.append(x)})
    assert refusal(lambda: device.run("other", args=[floats(1)])).kind == "no_kernel"
    assert refusal(lambda: device.run("note", args=[floats(1), floats(2)])).kind == "bad_arity"
    assert refusal(lambda: device.alloc("i4", 8)).kind == "unsupported_dtype"
    assert refusal(lambda: device.run("note", args=[np.ones(1, complex)])).kind == (
        "unsupported_dtype"
    )
    assert not ran


@pytest.mark.parametrize(
    ("reference", "kind"),
    [
        (Reference(lambda a, b: None), "bad_arity"),
        (Reference(lambda *args: args[0]), "bad_arity"),
        (Reference(lambda a, b: a, writes=(2,)), "bad_arity"),
        (Reference(lambda a, b: a + 1, writes=(0, 1)), "bad_arity"),
        (Reference(lambda a, b: (a + 1, floats(1, 2)), writes=(0, 1)), "shape_mismatch"),
    ],
)
def test_a_reference_that_does_not_fit_is_refused_and_stores_nothing(reference, kind):
    device = TableDevice({"f": reference})
    a, b = device.alloc("f32", 1), device.alloc("f32", 1)
    device.upload(a, floats(5))
    assert refusal(lambda: device.launch(device.load("f"), args=[a, b])).kind == kind
    assert device.download(a).tolist() == [5]


def test_the_next_launch_sees_what_the_host_wrote_to_a_global():
    table = floats(1, 2)
    device = TableDevice(
        {"read": lambda out, globals: globals["table"]}, globals={"read": {"table": table}}
    )
    module, out = device.load("read"), device.alloc("f32", 2)
    symbol = device.module_global(module, "table")
    assert device.download(symbol).tolist() == [1, 2]
    device.upload(symbol, floats(3, 4))
    device.launch(module, args=[out])
    assert device.download(out).tolist() == [3, 4]
    assert table.tolist() == [1, 2]
    assert device.download(device.module_global(device.load("read"), "table")).tolist() == [1, 2]
    assert refusal(lambda: device.module_global(module, "chair")).kind == "no_module_symbol"


def test_every_call_is_recorded_on_its_own_device():
    device, other = vadd_device(), vadd_device()
    x = floats(1)
    device.run("vadd", grid=3, args=[x, x, x])
    refusal(lambda: device.load("missing"))
    methods = ["load", "alloc", "upload", "launch", "synchronize", "download", "free", "load"]
    assert [call.method for call in device.calls] == methods
    assert device.calls[3].arguments["grid"] == 3
    assert other.calls == []


@pytest.mark.parametrize("name", library.__all__)
def test_every_kernel_of_the_library_has_a_reference(name):
    assert TableDevice().load(getattr(library, name)()).name == name


def test_a_library_reference_refuses_a_count_past_its_buffers():
    args = [floats(0), floats(1, 2), 2]
    assert refusal(lambda: TableDevice().run("prefix_sum", args=args)).kind == "out_of_bounds"
