"""Small inputs on which real compilers have given wrong answers, on every device."""

from collections.abc import Callable
from math import inf, isnan, nan
from typing import NamedTuple

import numpy as np
import pytest

import accy
from accy import f8e5m2, f16, f32, f64, i1, i8, i32, i64, u8
from accy import kernel as k

h = float.fromhex


class Example(NamedTuple):
    function: Callable
    format: accy.ir.Format
    operands: tuple
    allowed: tuple


def example(name, function, format, operands, *allowed):
    return pytest.param(Example(function, format, operands, allowed), id=name)


SCALAR_EXAMPLES = [
    example("nan on the left", accy.maximum, f32, (nan, 1), nan),
    example("nan on the right", accy.maximum, f32, (1, nan), nan),
    example("sum of zeros", accy.add, f32, (-0.0, 0.0), 0.0),
    example("negated zero", accy.neg, f32, (0.0,), -0.0),
    example("least zero first", accy.minimum, f32, (-0.0, 0.0), -0.0),
    example("least zero second", accy.minimum, f32, (0.0, -0.0), -0.0),
    example("infinity times zero", accy.mul, f32, (inf, 0), nan),
    example("constant divisor", accy.div, f32, (41, 41), 1.0),
    example("half to i32 to i1", lambda x: x.astype(i32).astype(i1), f32, (0.5,), False),
    example("cast pair", lambda x: x.astype(f16).astype(f32), f32, (65520,), inf),
    example("f64 to f16", lambda x: x.astype(f16), f64, (h("0x1.00200004p0"),), h("0x1.004p0")),
    example("f16 fma", accy.fma, f16, (3, h("0x1.004p0"), -(2**-24)), h("0x1.804p1")),
    example("tie to even", lambda x: x.astype(f8e5m2), f16, (1.125,), 1.0),
    example("just below a half", accy.round, f32, (0.49999997,), 0.0),
    example("f16 overflow", accy.mul, f16, (256, 256), inf),
    example("fused f16 overflow", lambda a, b: (a * b / b).astype(f32), f16, (256, 256), inf),
    example("no contraction", lambda a, x: a * x + (-a) * x, f32, (4097, 4097), 0.0),
    example("subnormal product", accy.mul, f32, (2**-100, 2**-40), 2**-140),
    example("nan to i32", lambda x: x.astype(i32), f32, (nan,), 0),
    example("infinity to i32", lambda x: x.astype(i32), f32, (inf,), 2**31 - 1),
    example("2^31 to i32", lambda x: x.astype(i32), f32, (2**31,), 2**31 - 1),
    example("i32 least rem -1", accy.rem, i32, (-(2**31), -1), 0),
    example("i64 least rem -1", accy.rem, i64, (-(2**63), -1), 0),
    example("shift by the width", accy.shr, i64, (5, 64), 0),
    example("long remainder", accy.rem, f32, (2**30, 3), 1.0),
    example("i8 wraps, then widens", lambda a, b: (a * b).astype(i32), i8, (16, 9), -112),
    example("i8 wraps, then compares", lambda a, b: a * b < 0, i8, (13, 13), True),
    # The two neighbours of each true result, from MPFR.
    example("large cosine", accy.cos, f32, (2**27,), h("0x1.4ab650p-1"), h("0x1.4ab652p-1")),
    example(
        "large sine",
        accy.sin,
        f64,
        (2**60,),
        h("-0x1.a94adab06665dp-1"),
        h("-0x1.a94adab06665cp-1"),
    ),
    example("odd power", accy.pow, f32, (-2, 5), -32.0),
    example("root of -inf", accy.pow, f32, (-inf, 0.5), inf),
]


def run(device, function, *arrays):
    specs = [accy.spec(x.dtype, i=x.size) if x.ndim else accy.spec(x.dtype) for x in arrays]
    return accy.compile(accy.trace(function, *specs), device=device)(*arrays)


def spelled(numbers):
    """Text that tells the zeros apart, and not the NaNs."""
    return {"nan" if isnan(x) else repr(x) for x in numbers}


@pytest.mark.parametrize("inputs", ["all", "first", "none"])
@pytest.mark.parametrize("case", SCALAR_EXAMPLES)
def test_a_scalar_example_holds_for_inputs_and_for_constants(device, case, inputs):
    count, length = {"all": len(case.operands), "first": 1, "none": 0}[inputs], 19

    def program(*given):
        constants = [accy.full(case.format, x, i=length) for x in case.operands[count:]]
        return case.function(*given, *constants)

    arrays = [np.full(length, x, case.format.dtype) for x in case.operands[:count]]
    result = run(device, program, *arrays)
    assert result.shape == (length,)
    assert spelled(result.tolist()) <= spelled(case.allowed)


@pytest.mark.parametrize("place", [0, 2047, 4095])
def test_one_nan_among_many_is_the_maximum(device, place):
    x = np.ones(4096, np.float32)
    x[place] = nan
    assert isnan(run(device, lambda x: x.max(), x))


def test_the_lanes_past_a_tail_do_not_count(device):
    assert run(device, lambda x: x.min(), np.arange(3, 20, dtype=u8.dtype)) == 3
    assert run(device, lambda x: accy.exp(x).sum(), np.zeros(9, np.float32)) == 9


def test_a_reduction_takes_its_init_once(device):
    assert run(device, lambda x: x.min(), np.float32([inf])) == inf
    assert run(device, lambda x: x.reduce("add", 5, "i"), np.ones(1000, np.float32)) == 1005


def test_both_updates_to_one_index_are_added(device):
    def program(ids, updates):
        return accy.full(f32, 1, cell=3).scatter_add(ids, updates, "cell")

    assert run(device, program, np.int32([1, 1]), np.float32([2, 4])).tolist() == [1, 7, 1]


def test_carried_values_swap_at_one_instant(device):
    @k.define(k.buffer(i32))
    def swap(x):
        x[0], x[1] = k.for_loop(0, 3, 1, (x[0], x[1]), lambda i, pair: pair[::-1])

    x = np.int32([1, 2])
    device.run(swap, grid=1, block=1, args=[x])
    assert x.tolist() == [2, 1]
