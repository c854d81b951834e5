"""tanh and erf: an odd polynomial near zero, and 1 minus an exponential elsewhere."""

from __future__ import annotations

from accy.expand.coefficients import CONSTANTS
from accy.expand.elementary.exponential import exp2_near_zero, nearest_whole
from accy.expand.floats import at_most, bits, polynomial, sign_bit
from accy.ir import f64
from accy.kernel import Value
from accy.tracing.elementwise import fma, select


def _with_sign(size: Value, x: Value) -> Value:
    return (bits(size) | sign_bit(x)).bitcast(x.format)


def tanh(x: Value) -> Value:
    format, constants = x.format, CONSTANTS[x.format]
    (split,), ln2 = constants["tanh_split"], constants["ln2"]
    size = at_most(abs(x), format.fraction_bits)
    square = size * size
    near = fma(size, square * polynomial(square, constants["tanh"]), size)

    # With e^2x = e^2r / u for a power of two u, tanh x = 1 − 2u / (1 + u + (e^2r − 1)).
    n = nearest_whole(size, -2 * constants["log2e"][0], format.bias)
    rest = fma(n.value, ln2[0] / 2, size)
    if format is f64:  # in f32, ln 2 happens to be close enough to its nearest float
        rest = fma(n.value, ln2[1] / 2, rest)
    unit = (n.word << format.fraction_bits).bitcast(format)
    far = fma(unit / fma(rest, polynomial(rest, constants["tanh_exp"]), unit + 1), -2, 1)
    return _with_sign(select(size >= split, far, near), x)


def erf(x: Value) -> Value:
    format, constants = x.format, CONSTANTS[x.format]
    split, end, erfc_at_split = constants["erf_split"]
    size = at_most(abs(x), end)
    near = fma(size, polynomial(size * size, constants["erf"]), size)

    beyond = size - split
    exponent = beyond * polynomial(beyond, constants["erfc"])
    n = nearest_whole(exponent, 1)
    decay = bits(exp2_near_zero(exponent - n.value)) + (n.word << format.fraction_bits)
    far = fma(decay.bitcast(format), -erfc_at_split, 1)
    return _with_sign(select(size >= split, far, near), x)
