"""A result that is clearly past the range must be infinite, under any tolerance."""

import numpy as np
import pytest

import accy
from accy.ir import FLOATS, f8e4m3, f16, f32, f64
from accy.tracing import apply
from oracle.truth import evaluate, judge, true_value, ulp_error
from oracle.truth.scalar_ops import elementary


def program_of(name, format, count, math="strict"):
    specs = [accy.spec(format, n=count)] * (2 if name == "pow" else 1)
    return accy.trace(lambda *xs: apply(name, *xs), *specs, math=math)


def passes(name, format, operands, result, math="strict", **options):
    arrays = [np.array([x], format.dtype) for x in operands]
    (allowed,) = evaluate(program_of(name, format, 1, math), arrays, **options)
    return not judge(allowed, np.array([result], format.dtype)).failed.any()


def overflowing(format):
    """A function, its operands, and the sign of a result that is twice the range or more."""
    bits, most = np.frexp(format.max)[1] + 1, format.max
    return [
        *((name, [x], 1) for name in ("exp", "exp2", "expm1") for x in (1.25 * bits, most)),
        ("pow", [most, 2], 1),
        ("pow", [-most, 3], -1),
        ("pow", [0.5, -most], 1),
    ]


@pytest.mark.parametrize("format", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("math", "ulps"), [("strict", 0), ("strict", 4), ("approx", 0), ("fast", 4), ("excess", 0)]
)
def test_the_largest_value_fails_where_the_true_one_is_far_past_it(format, math, ulps):
    for name, operands, sign in overflowing(format):
        options = {"math": math, "ulps": {name: ulps} if ulps else {}}
        overflow = sign * np.inf if format.has_infinity else np.nan
        assert passes(name, format, operands, overflow, **options), name
        assert not passes(name, format, operands, sign * format.max, **options), name


@pytest.mark.parametrize("has_extended", [elementary.HAS_EXTENDED, False])
@pytest.mark.parametrize(("format", "bits"), [(f16, 16), (f32, 128), (f64, 1024)], ids=str)
def test_the_next_power_of_two_is_one_ulp_past_the_range(format, bits, has_extended, monkeypatch):
    monkeypatch.setattr(elementary, "HAS_EXTENDED", has_extended)
    assert not passes("exp2", format, [bits], format.max)
    assert not passes("exp2", format, [bits], format.max, ulps={"exp2": 0.5})
    assert passes("exp2", format, [bits], format.max, ulps={"exp2": 1})


def test_a_true_value_within_the_last_gap_may_go_either_way():
    # 22 squared is 484, and the next value after 448 would be 480.
    assert not passes("pow", f8e4m3, [22, 2], 448)
    # e to the 11.09375 is 65,759, and 40.3125 cubed is 65,512.
    assert not passes("exp", f16, [11.09375], 65_504)
    assert passes("pow", f16, [40.3125, 3], 65_504)
    assert passes("pow", f16, [40.3125, 3], np.inf)


def test_the_bound_under_approx_still_reaches_back_into_the_range():
    assert passes("exp2", f32, [128], f32.max, math="approx")
    assert not passes("exp2", f32, [128.001], f32.max, math="approx")


@pytest.mark.parametrize("format", FLOATS, ids=str)
def test_a_sweep_counts_the_largest_value_as_unfaithful(format):
    for name, operands, sign in overflowing(format):
        truth = true_value(name, *(np.array([x], format.dtype) for x in operands))
        assert ulp_error(np.array([sign * format.max], format.dtype), truth) >= 1


@pytest.mark.parametrize("format", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["exp", "exp2", "expm1", "pow"])
@pytest.mark.parametrize("math", ["strict", "fast"])
def test_the_expansions_overflow_where_they_must(name, format, math):
    bits = np.frexp(format.max)[1]
    edge = {"exp2": bits, "pow": 2.0 ** (bits / 2)}.get(name, bits * np.log(2))
    near = np.array([edge], format.dtype).view(format.signed.dtype) + np.arange(-8, 9)
    x = np.append(near.astype(format.signed.dtype).view(format.dtype), format.max)
    arrays = [x.astype(format.dtype), np.full(x.size, 2, format.dtype)][: 1 + (name == "pow")]
    program = program_of(name, format, x.size, math)
    (allowed,) = evaluate(program, arrays)
    for device in ("cpu", "emu"):
        result = np.asarray(accy.compile(program, accy.device(device))(*arrays))
        assert not judge(allowed, result).failed.any()
        assert not np.isfinite(result[-1].astype(float))
