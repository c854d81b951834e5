import math
import pickle

import ml_dtypes
import numpy as np
import pytest

import accy
from accy.ir import FLOATS, FORMATS, INTEGERS, Constant, Type, as_format, as_freedoms, as_target
from properties import values
from tests.accy.kernel.running import refused


def test_there_are_fifteen_formats_and_index_is_u32():
    assert " ".join(FORMATS) == "i1 i8 i16 i32 i64 u8 u16 u32 u64 f8e4m3 f8e5m2 f16 bf16 f32 f64"
    assert as_format("index") is accy.index is accy.u32


def test_a_string_is_a_formats_name_and_never_a_numpy_code():
    assert as_format("i8") is accy.i8
    assert as_format(np.dtype("i8")) is accy.i64
    assert as_format(ml_dtypes.float8_e4m3fn) is accy.f8e4m3
    assert as_format(np.dtype(">f4")) is accy.f32


@pytest.mark.parametrize("given", ["i4", "float32", "", None, np.complex64, object, 3, [1]])
def test_what_is_no_format_is_refused(given):
    with refused("unsupported_dtype", "Use one of"):
        as_format(given)


def test_a_format_stays_one_object_across_processes():
    assert all(pickle.loads(pickle.dumps(format)) is format for format in FORMATS.values())


@pytest.mark.parametrize("format", FLOATS, ids=str)
def test_every_value_of_a_float_format_encodes_to_its_own_bits(format):
    samples = values.mixed(np.random.default_rng(0), format, 500)
    with np.errstate(invalid="ignore"):
        numbers = samples.astype(float)
    for number, bits in zip(numbers.tolist(), values.to_bits(samples).tolist(), strict=True):
        assert math.isnan(number) or format.encode(number) == bits


@pytest.mark.parametrize(
    ("format", "number", "bits"),
    [
        (accy.f16, float.fromhex("0x1.00200004p+0"), 0x3C01),
        (accy.bf16, 1 + 2**-8 + 2**-40, 0x3F81),
        (accy.f32, 2**60 + 2**36 + 1, 0x5D800001),
        (accy.f8e5m2, 1.125, 0x3C),
        (accy.f8e4m3, 464, 0x7E),
        (accy.f16, 65519.9, 0x7BFF),
        (accy.f32, -(2.0**-150), 0x80000000),
        (accy.f32, 1.5 * 2.0**-149, 2),
    ],
)
def test_a_number_is_rounded_once_to_nearest_even(format, number, bits):
    assert format.encode(number) == bits


@pytest.mark.parametrize(
    ("format", "number"),
    [(accy.f16, 65520), (accy.f8e4m3, 465), (accy.f8e4m3, math.inf), (accy.i32, 1.0), (accy.i1, 2)],
)
def test_a_number_that_does_not_fit_is_refused(format, number):
    with refused("bad_number"):
        format.encode(number)


def test_an_enormous_integer_is_refused_without_being_spelled():
    with refused("bad_number", "this integer"):
        accy.f64.encode(10**5000)


@pytest.mark.parametrize("format", INTEGERS, ids=str)
def test_an_integer_format_takes_exactly_its_range(format):
    info = np.iinfo(format.dtype)
    assert (format.min, format.max) == (info.min, info.max)
    assert Constant.full(Type(format), info.min).array == info.min
    for outside in (info.min - 1, info.max + 1):
        with refused("bad_number"):
            format.encode(outside)


def test_one_format_holds_another_only_with_both_its_range_and_its_digits():
    assert [f.name for f in FLOATS if f.holds(accy.f16)] == ["f16", "f32", "f64"]
    assert [f.name for f in INTEGERS if f.holds(accy.u16)] == ["i32", "i64", "u16", "u32", "u64"]


def test_constants_compare_by_their_bits():
    assert Constant.of(np.zeros(3, "f4")) == Constant.full(Type(accy.f32, (3,)), 0)
    assert Constant.of(np.float32(0)) != Constant.of(np.float32(-0.0))
    assert Constant.of(np.float32("nan")) == Constant.of(np.float32("nan"))


def test_freedoms_are_presets_lists_or_sets():
    assert as_freedoms("strict") == set()
    assert as_freedoms("fast") == {"contract", "reciprocal", "approx", "rescale"}
    assert as_freedoms("flush, fast") == as_freedoms({"fast", "flush"}) > as_freedoms("fast")
    with refused("unknown_freedom", "quick"):
        as_freedoms("quick")


def test_an_unknown_target_is_refused_with_the_known_ones():
    with refused("unknown_target", "sm_90"):
        as_target("sm_9")
