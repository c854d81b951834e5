"""Ops that flush, on results just under the least normal f32."""

from fractions import Fraction

import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k
from accy.ir import ROUNDINGS
from accy.tracing import apply
from oracle.truth.exact import scalar

LEAST = 2.0**-126
EXACT = {
    "mul": lambda a, b, c: a * b,
    "div": lambda a, b, c: a / b,
    "fma": lambda a, b, c: a * b + c,
}


def operands():
    """Products, quotients and sums within a few spacings of the least normal, of either sign."""
    a = [sign * LEAST * (1 + n * 2**-23) for n in range(4) for sign in (1, -1)]
    b = [
        1 - 2**-24,
        1 - 2**-23,
        1 - 3 * 2**-24,
        1,
        1 + 2**-23,
        1 + 2**-22,
        3 * 2**-26,
        2**-24,
        2**-26,
    ]
    return [x.ravel() for x in np.float32(np.meshgrid(a, b, [0, LEAST, -LEAST]))]


def flushed(exact, rounding):
    """Rounded to 24 bits with no bound on the exponent, and then flushed."""
    rounded = scalar.round_to(exact * 2**100, accy.f32, rounding) * 2.0**-100
    return rounded if abs(rounded) >= LEAST else 0


@pytest.mark.parametrize("name", EXACT)
def test_a_result_is_rounded_with_an_unbounded_exponent_and_then_flushed(device, name):
    inputs = operands()
    count = len(inputs[0])

    @k.define(*[k.buffer(accy.f32)] * 4, block=count)
    def kernel(out, *buffers):
        i = k.thread_id()
        values = [each[i] for each in buffers[: 3 if name == "fma" else 2]]
        for row, rounding in enumerate(ROUNDINGS):
            out[row * count + i] = apply(name, *values, rounding=rounding, flush=True)

    out = np.ones((len(ROUNDINGS), count), np.float32)
    device.run(kernel, grid=1, args=[out, *inputs])
    exact = [EXACT[name](*map(Fraction, each)) for each in np.transpose(inputs).tolist()]
    assert out.tolist() == [[flushed(x, rounding) for x in exact] for rounding in ROUNDINGS]
    assert all(np.signbit(row[i]) == (x < 0) for row in out for i, x in enumerate(exact) if x)


@pytest.mark.parametrize("result", [0, LEAST])
@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda a, b: a * b, [LEAST, 1 - 2**-24]),
        (lambda a, b: a * b, [LEAST * (1 + 2**-23), 1 - 2**-23]),
        (accy.fma, [LEAST, -LEAST, LEAST]),
    ],
)
def test_the_freedom_flush_allows_either_result(function, inputs, result):
    program = accy.trace(function, *[accy.spec(accy.f32, n=1)] * len(inputs), math={"flush"})
    (allowed,) = oracle.reference(program, *np.float32(inputs)[:, None])
    assert allowed.lo <= result <= allowed.hi
