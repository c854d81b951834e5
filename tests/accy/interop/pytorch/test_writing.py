"""Programs as PyTorch code. The interpreter gives the expected values, on inputs that are exact."""

import numpy as np
import pytest

import accy
from accy.interop.pytorch.writing import refusal, to_torch
from accy.interop.pytorch.writing.code import Style
from properties import SUITES, choose_inputs
from tests.accy.interop.pytorch.support import to_array, to_tensor, torch

pytestmark = pytest.mark.extras
F = torch.nn.functional


def results(program, inputs, style):
    namespace = {}
    exec(to_torch(program, style), namespace)
    tensors = [to_tensor(x, port.format) for x, port in zip(inputs, program.inputs, strict=True)]
    returned = namespace["f"](*tensors)
    for x, tensor in zip(inputs, tensors, strict=True):
        assert to_array(tensor).tobytes() == x.tobytes(), "it wrote to an argument"
    return list(map(to_array, returned))


def assert_agrees(program, *inputs, rtol=0.0):
    expected = accy.compile(accy.ir.Program.of("flat", program.body), "interp")(*inputs)
    for style in Style(), Style(in_place=True):
        for ours, theirs in zip(expected, results(program, inputs, style), strict=True):
            assert (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape)
            if rtol:
                np.testing.assert_allclose(theirs.astype(float), ours.astype(float), rtol)
            else:
                np.testing.assert_array_equal(theirs, ours)


def whole_numbers(program):
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, port.shape).astype(port.format.dtype) for port in program.inputs]


IMAGE = {"batch": 2, "channel": 3, "row": 7, "col": 9}
LAST = {"batch": 2, "row": 7, "col": 9, "channel": 3}
KERNEL = {"out": 5, "channel": 3, "row": 2, "col": 3}


def convolution(x, w):
    return accy.conv(x, w, "row", "col", over="channel", stride={"row": 2}, dilation={"col": 2})


@pytest.mark.parametrize(
    ("text", "function", "format", "shapes"),
    [
        ("7 - v0", lambda x: (7 - x).max(), "u8", [{"n": 17}]),
        ("v0.relu()", lambda x: accy.maximum(x, 0), "f32", [{"n": 9}]),
        ("v0.argmax(1)", lambda x: x.argmax("channel"), "f32", [IMAGE]),
        ("v0.argmin(3)", lambda x: x.argmin("col"), "i8", [IMAGE]),
        ("v0.mean((2,))", lambda x: x.mean("row"), "f64", [IMAGE]),
        ("v0.sum(2)", lambda x: x.sum("row"), "bf16", [IMAGE]),
        ("padding=(1, 1)", lambda x: accy.max_pool(x, row=3, col=3, padding=1), "f32", [IMAGE]),
        ("F.max_pool2d", lambda x: accy.max_pool(x, row=2, col=2, dilation=2), "f32", [LAST]),
        ("F.avg_pool1d", lambda x: accy.avg_pool(x, row=4, stride=1), "f32", [LAST]),
        (".unfold(", lambda x: accy.max_pool(x, row=3, col=2, stride=1), "i16", [IMAGE]),
        ("F.conv2d", convolution, "f32", [IMAGE, KERNEL]),
        ("F.conv2d", convolution, "f64", [LAST, dict(reversed(KERNEL.items()))]),
        (".unfold(", convolution, "f32", [IMAGE | {"group": 2}, KERNEL | {"group": 2}]),
    ],
)
def test_an_idiom_is_written_as_pytorchs_own_function(text, function, format, shapes):
    program = accy.trace(function, *(accy.spec(format, shape) for shape in shapes))
    assert text in to_torch(program)
    assert_agrees(program, *whole_numbers(program))


@pytest.mark.parametrize(
    ("text", "function"),
    [
        (".softmax(1)", lambda x: x.softmax(1)),
        (".sort(dim=0, descending=False", lambda x: x.sort(0)),
        (".sort(dim=1, descending=True", lambda x: x.sort(dim=1, descending=True, stable=True)),
        ("F.pad(v0, (-2, 1, 1, -1)", lambda x: F.pad(x, (-2, 1, 1, -1), value=3.0)),
    ],
)
def test_an_imported_function_comes_back_as_it_was_called(text, function):
    program = accy.from_torch(function, torch.zeros(5, 40))
    assert text in to_torch(program)
    assert_agrees(program, *whole_numbers(program), rtol=1e-6)


@pytest.mark.parametrize("format", [accy.i8, accy.u8, accy.i64], ids=str)
def test_what_pytorch_leaves_undefined_follows_the_contract(format):
    def function(a, b, x):
        return accy.div(a, b), accy.rem(a, b), a << b, a >> b, accy.ushr(a, b), x.astype(format)

    ends = [0, 1, 3, format.bits, format.max, format.min, -1 if format.is_signed else 2]
    a, b = (x.ravel() for x in np.meshgrid(*[np.array(ends, format.dtype)] * 2))
    x = np.array([np.nan, np.inf, -np.inf, 2.0**63, -1.5, 127.9, 256], np.float32)
    specs = *[accy.spec(format, n=a.size)] * 2, accy.spec("f32", m=x.size)
    assert_agrees(accy.trace(function, *specs), a, b, x)


def test_generated_integer_programs_agree_to_the_bit():
    count = 0
    for case in (case for batch in range(60) for case in SUITES["programs"].cases(0, batch)):
        ops = list(case.function.body.walk())
        if not any(refusal(op) or op.results[0].format.is_float for op in ops):
            (inputs,) = choose_inputs(case.function, seed=0, kinds=["random"])
            assert_agrees(case.function, *inputs.arrays)
            count += 1
    assert count >= 10


def test_a_pad_of_an_empty_axis_is_all_fill():
    builder = accy.Builder("empty")
    x, fill = builder.input(accy.i16, (0, 8)), builder.input(accy.i16, ())
    program = builder.finish(builder.pad(x, fill, (0, 3), (1, 0), (1, 2)))
    assert_agrees(program, *whole_numbers(program))


def test_branches_and_loops_agree():
    def function(x):
        halved = accy.iterate(lambda n: (n // 2, n > 2), x, max_steps=3)
        grown = accy.while_loop(lambda y: y.max() < 50, lambda y: abs(y) * 2 + 1, x)
        _, sums = accy.scan(lambda s, y: (s + y, s), x.sum(), x, axis="n", reverse=True)
        return halved, grown, sums, accy.cond(x.sum() > 0, lambda: x, lambda: -x)

    program = accy.trace(function, accy.spec("i32", n=4))
    assert_agrees(program, np.array([40, -3, 5, 0], np.int32))
    assert_agrees(program, np.array([-40, 3, 5, 0], np.int32))


def test_constants_keep_their_bits():
    bits = np.array([0x7FA00001, 0xFFC00000, 0x80000000, 1] * 5, np.uint32)
    for array in bits, bits[:1], bits[1:2], bits[2:4]:
        program = accy.trace(lambda array=array: accy.constant(array.view(np.float32), "n"))
        assert results(program, [], Style())[0].tobytes() == array.tobytes()


def test_none_of_the_users_names_is_in_the_code():
    name = '"""\nraise SystemExit #'

    def function(secret):
        return {name: secret.sum(name)}

    function.__name__ = name
    text = to_torch(accy.trace(function, accy.spec("f32", {name: 3})))
    assert "SystemExit" not in text
    assert "secret" not in text


@pytest.mark.parametrize(
    ("function", "format", "words"),
    [
        (accy.popcount, "i32", "PyTorch has no popcount"),
        (lambda x: accy.sqrt(x, rounding="up"), "f32", "no directed rounding"),
        (lambda x: x + x, "u32", "only stores and converts u32"),
        (lambda x: x.astype(accy.f8e4m3), "f32", "always saturates"),
        (lambda x: x.sum(accumulate=accy.f16), "f16", "does not round each step"),
    ],
)
def test_what_pytorch_cannot_express_is_refused_by_name(function, format, words):
    with pytest.raises(accy.AccyError, match=words) as caught:
        to_torch(accy.trace(function, accy.spec(format, n=4)))
    assert caught.value.kind == "unsupported"
