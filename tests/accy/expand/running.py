"""Runs one op with nothing native, and says what MPFR expects of it."""

import functools
import math

import gmpy2
import numpy as np

import accy
from accy import kernel as k
from accy.expand import expand, is_core
from accy.ir import as_format, verify
from accy.tracing import rewrite

MODES = {
    "nearest_even": gmpy2.RoundToNearest,
    "toward_zero": gmpy2.RoundToZero,
    "down": gmpy2.RoundDown,
    "up": gmpy2.RoundUp,
}


def nothing_native(op, target):
    return False


@functools.cache
def _device():
    return accy.device("cpu")


def run(function, result, *operands, lanes=None, target=None, rule=None):
    """`function` of the arrays, element by element, after expanding all that can be.

    A `rule` rewrites the expanded kernel before it runs.
    """
    device, width, count = _device(), lanes or 1, len(operands[0])
    blocks = -(-count // (32 * width))
    formats = [result, *(as_format(x.dtype) for x in operands)]

    @k.define(*map(k.buffer, formats))
    def each(out, *inputs):
        at = k.global_id() * width
        out.store(at, function(*(x.load(at, lanes=lanes) for x in inputs)))

    expanded = expand(each, target or device.target, nothing_native)
    verify(expanded)
    assert all(map(is_core, expanded.body.walk()))
    out = np.zeros(blocks * 32 * width, result.dtype)
    padded = [np.resize(x, out.size) for x in operands]
    device.run(
        rewrite(expanded, rule) if rule else expanded, grid=blocks, block=32, args=[out, *padded]
    )
    return out[:count]


def numbers(array):
    """Python's own numbers, which hold every value of every format."""
    with np.errstate(invalid="ignore"):
        return (array.astype(float) if as_format(array.dtype).is_float else array).tolist()


def rounded(function, format, rounding, *operands, saturate=False):
    """MPFR's `function` of the arrays, rounded once to `format`, as f64."""
    context = gmpy2.context(
        precision=format.fraction_bits + 1,
        emin=format.min_exponent - format.fraction_bits + 1,
        emax=math.frexp(format.max)[1],
        subnormalize=True,
        round=MODES[rounding],
    )
    rows = [[gmpy2.mpfr(x, 64) for x in row] for row in zip(*map(numbers, operands), strict=True)]
    with context:
        results = np.array([float(function(*row)) for row in rows])
    if saturate:
        return np.clip(results, format.min, format.max)
    if format.has_infinity:
        return results
    # The code that would be f8e4m3's largest value is its NaN.
    inward = {"toward_zero": results != 0, "down": results > 0, "up": results < 0}
    stops = inward.get(rounding, False) & np.isfinite(results)
    beyond = np.where(stops, np.copysign(format.max, results), np.nan)
    return np.where(np.abs(results) > format.max, beyond, results)


def same(observed, expected):
    """Where two arrays have the same value and sign, or are both NaN."""
    a, b = np.array(numbers(observed), float), np.array(numbers(np.asarray(expected)), float)
    return ((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))


def assert_all(is_right, observed, *operands):
    wrong = np.flatnonzero(~is_right)[:3]
    shown = [[float(x[i]).hex() for x in (*operands, observed)] for i in wrong]
    assert not shown, f"{np.sum(~is_right)} wrong; operands and result: {shown}"
