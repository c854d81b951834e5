"""However an array lies in memory, it gives the same answer wherever it goes in."""

import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import accy
import oracle
from accy import kernel as k
from fakegpu import Reference, TableDevice
from tests.accy.programs import floats

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def filled(array):
    array[...] = X
    return array


def mapped():
    with tempfile.TemporaryFile() as file:
        return filled(np.memmap(file, np.float32, "w+", shape=X.shape))


LAYOUTS = {
    "strided": lambda: filled(np.zeros((4, 9), np.float32)[::2, ::3]),
    "reversed": lambda: filled(X.copy()[::-1, ::-1]),
    "fortran": lambda: np.asfortranarray(X),
    "broadcast": lambda: np.broadcast_to(X[0], X.shape),
    "read-only": lambda: np.frombuffer(X.tobytes(), np.float32).reshape(X.shape),
    "unaligned": lambda: filled(np.zeros(25, np.uint8)[1:].view(np.float32).reshape(X.shape)),
    "field": lambda: filled(np.zeros(X.shape, "u1, f4")["f1"]),
    "byte-swapped": lambda: X.astype(">f4"),
    "matrix": lambda: X.copy().view(np.matrix),
    "masked": lambda: np.ma.array(X.copy(), mask=False),
    "memmap": mapped,
    "empty": lambda: np.zeros((2, 0), ">f4"),
    "0-d": lambda: np.array(3, ">f4"),
}


@k.define(k.buffer(accy.f32), k.buffer(accy.f32), k.scalar(accy.u32), grid=1, block=8)
def double(out, x, n):
    i = k.thread_id("x")
    with k.when(i < n):
        out[i] = x[i] + x[i]


@pytest.fixture(scope="module", params=["table", "interp", "cpu", "emu"])
def module(request):
    table = TableDevice({"double": Reference(lambda out, x, n: x + x, writes=(0,))})
    return (table if request.param == "table" else accy.device(request.param)).load(double)


@pytest.fixture(params=LAYOUTS)
def x(request):
    return LAYOUTS[request.param]()


def doubled(x):
    return (2 * np.array(x.tolist())).tolist()


def test_a_device_reads_it_and_updates_it_in_place(module, x):
    device, expected, out = module.device, doubled(x), np.zeros(x.shape, np.float32)
    buffer = device.alloc(accy.f32, x.size)
    device.upload(buffer, x)
    assert device.download(buffer).reshape(x.shape).tolist() == x.tolist()
    device.run(module, args=[out, x, x.size])
    assert out.tolist() == expected
    if x.flags.writeable:
        device.run(module, args=[x, x, x.size])
        assert x.tolist() == expected


def add(a, b):
    return a + b


ADDS = {name: accy.jit(add, device=name) for name in ("interp", "cpu", "emu")}


def test_programs_and_the_oracle_read_it(x):
    axes, expected = ("row", "col")[: x.ndim], doubled(x)
    named = accy.tensor(x, *axes)
    exporter = SimpleNamespace(
        __dlpack__=named.__dlpack__, __dlpack_device__=named.__dlpack_device__
    )
    program = accy.trace(add, named, named)
    for device, jitted in ADDS.items():
        assert jitted(named, named).numpy().tolist() == expected
        executable = accy.compile(program, device)
        assert executable(x, x).tolist() == executable(named, exporter).tolist() == expected
    constants = accy.trace(lambda: accy.constant(x, *axes) + accy.constant(exporter, *axes))
    assert accy.compile(constants, "interp")().tolist() == expected
    assert oracle.reference(program, x, x)[0].lo.tolist() == expected
    assert oracle.check(program, on="interp", inputs=[x, x]).ok
    oracle.assert_conforms(x, accy.trace(abs, named), x)


def test_an_input_that_overlaps_the_output_is_read_as_it_was(module):
    x = np.float32([1, 2, 3, 4])
    module.device.run(module, args=[x[1:], x[:-1], 3])
    assert x.tolist() == [1, 2, 4, 6]


def test_a_read_only_view_of_the_output_is_the_same_buffer():
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32), grid=1, block=1)
    def reread(out, x):
        out[0] = 5
        out[1] = x[0]

    for device in ADDS:
        out = np.zeros(2, np.float32)
        accy.device(device).run(reread, args=[out, np.broadcast_to(out, 2)])
        assert out.tolist() == [5, 5]


HOLED = np.ma.masked_greater(X, 5)
ABS = accy.trace(abs, floats(row=2, col=3))


@pytest.mark.parametrize(
    ("out", "kind", "words"),
    [
        (LAYOUTS["read-only"](), "read_only", "is read-only. Pass a copy"),
        (as_strided(X.copy(), strides=(4, 4)), "overlap", "its elements overlap. Pass a copy"),
        (HOLED, "bad_operand", "x.filled"),
        (X.astype(np.float64), "format_mismatch", "x.astype"),
        (X.astype(np.complex64), "unsupported_dtype", "Use one of"),
    ],
)
def test_a_device_names_the_argument_and_the_cure(module, out, kind, words):
    before = out.tolist()
    with pytest.raises(accy.AccyError, match=f"^argument 'out' of double.*{words}") as caught:
        module.device.run(module, args=[out, X, 6])
    assert (caught.value.kind, out.tolist()) == (kind, before)


@pytest.mark.parametrize(
    "use",
    [
        lambda: accy.compile(ABS, "interp")(HOLED),
        lambda: accy.tensor(HOLED, "row", "col"),
        lambda: accy.trace(lambda: accy.constant(HOLED, "row", "col")),
        lambda: oracle.reference(ABS, HOLED),
    ],
)
def test_what_lies_under_a_mask_is_not_read(use):
    with pytest.raises(accy.AccyError, match=r"masked elements. Fill them: x\.filled"):
        use()
