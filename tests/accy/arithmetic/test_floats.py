"""The interpreter's arithmetic against the reference's scalar tier, which works on fractions."""

import numpy as np
import pytest

from accy.arithmetic import floats
from accy.backends.interp import evaluate
from accy.ir import FLOATS, FORMATS, ROUNDINGS, SCALAR_OPS, TARGETS, bf16, f32, f64
from oracle.truth.exact import scalar

TARGET = TARGETS["sm_90"]
COUNT = 100


def sample(rng, format, count):
    """Any bits, with runs of zeros and ones that lead to ties and carries, and the edges."""
    bits = rng.integers(0, 2**64, count, np.uint64)
    run = (
        np.uint64(1) << rng.integers(0, format.fraction_bits or format.bits, count, np.uint64)
    ) - 1
    bits = np.choose(rng.integers(0, 4, count), [bits, bits & ~run, bits | run, bits & run])
    values = (bits & (2**format.bits - 1)).astype(format.unsigned.dtype).view(format.dtype)
    edges = [0, 1, format.min, format.max]
    if format.is_float:
        edges += [-0.0, -1, np.nan, np.inf, -np.inf, 2.0**format.min_exponent, 0.5, -2.5]
    elif format.is_integer:
        edges += [format.bits - 1, format.bits, -format.is_signed]
    edges = np.array(edges, object).astype(float if format.is_float else format.dtype)
    return np.where(rng.random(count) < 0.2, rng.choice(edges.astype(format.dtype), count), values)


def numbers(array):
    return (array.astype(float) if floats.format_of(array).is_float else array).tolist()


def assert_matches(observed, model, *operands):
    for got, *given in zip(numbers(observed), *map(numbers, operands), strict=True):
        assert repr(_plain(got)) == repr(_plain(model(*given))), given


def _plain(number):
    return int(number) if isinstance(number, bool) else number


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", [name for name, row in SCALAR_OPS.items() if not row.elementary])
def test_every_exact_op_follows_the_contract(name):
    row, rng = SCALAR_OPS[name], np.random.default_rng(0)
    for format in row.formats:
        for mode in ROUNDINGS if row.rounds and format.is_float else [None]:
            attrs = {"rounding": mode} if mode else {}
            operands = [sample(rng, format, COUNT) for _ in range(row.arity)]
            if name == "copysign":
                operands[1][operands[1] != operands[1]] = 1
            result = evaluate(name, operands, attrs, TARGET)
            assert_matches(result, lambda *x: scalar.apply(name, format, *x, **attrs), *operands)  # noqa: B023


@pytest.mark.parametrize("source", FORMATS.values(), ids=str)
def test_conversions_round_once(source):
    x = sample(np.random.default_rng(1), source, COUNT)
    if source.is_float:
        x[::2] = np.ldexp(np.frexp(x[::2].astype(float))[0], np.arange(len(x[::2])) % 90 - 25)
    for to in FORMATS.values():
        choices = [{"rounding": mode, "saturate": on} for mode in ROUNDINGS for on in (False, True)]
        for attrs in choices if to.is_float else [{}]:
            result = floats.convert(x, to, **attrs)
            assert result.dtype == to.dtype
            assert_matches(result, lambda x: scalar.convert(x, to, **attrs), x)  # noqa: B023


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("format", [bf16, f32, f64], ids=str)
def test_fma_survives_cancellation_ties_and_the_ends_of_the_range(format, rounding):
    rng = np.random.default_rng(2)
    count, precision = 8 * COUNT, format.fraction_bits + 1
    a, b, c = (np.frexp(sample(rng, format, count).astype(float))[0] for _ in range(3))
    for center in (0, format.min_exponent - precision // 2, format.bias):
        exponent = center + rng.integers(-precision, precision, count)
        x, y = (np.ldexp(each, exponent // 2).astype(format.dtype) for each in (a, b))
        near = np.ldexp(c, exponent + rng.integers(-2 * precision, 2 * precision, count))
        z = np.where(rng.random(count) < 0.3, -x.astype(float) * y, near).astype(format.dtype)
        for keep in (slice(None), np.isfinite(a + b + c)):
            operands = x[keep], y[keep], z[keep]
            result = floats.fma(*operands, rounding)
            assert_matches(
                result, lambda *x: scalar.apply("fma", format, *x, rounding=rounding), *operands
            )


@pytest.mark.parametrize("count", [1, 5000])
def test_an_f32_fma_is_not_rounded_through_f64(count):
    # The product is 2^-24 less a trifle, so the sum lies just below a tie that would round up.
    a, b, c = (np.full(count, x, np.float32) for x in (1 + 2**-23, 2**-24 - 2**-47, 1 + 2**-23))
    assert (floats.fma(a, b, c) == c).all()


@pytest.mark.parametrize("format", FLOATS, ids=str)
def test_scalars_give_what_arrays_give(format):
    operands = [sample(np.random.default_rng(seed), format, 40) for seed in range(3)]
    for rounding in ROUNDINGS:
        alone = [floats.fma(*each, rounding) for each in zip(*operands, strict=True)]
        together = floats.fma(*operands, rounding)
        assert repr(numbers(np.array(alone))) == repr(numbers(together))


def test_an_estimate_flushes_only_when_asked():
    x = np.float32([-140, 3])
    assert floats.estimate("exp2", x).tolist() == [2.0**-140, 8]
    assert floats.estimate("exp2", x, ftz=True).tolist() == [0, 8]


def test_the_folder_gets_an_elementary_function_by_its_expansion():
    x = np.float32([[0, 1, 10], [-np.inf, -1, 128]])
    assert evaluate("exp2", [x], {}, TARGET).tolist() == [[1, 2, 1024], [0, 0.5, np.inf]]
    assert evaluate("pow", [np.float64([-2, 3]), np.float64(5)], {}, TARGET).tolist() == [-32, 243]
