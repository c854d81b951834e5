"""An op's enclosure over intervals holds its enclosure at every member of them."""

import numpy as np
import pytest

from accy.ir import FORMATS, ROUNDINGS, f8e4m3, f16, f32, f64, i1, i8, i32, i64, u8, u32, u64
from oracle.truth import Enclosure, is_conclusive
from tests.oracle.truth.support import (
    GRAPH_OPS,
    allows,
    escapes,
    intervals,
    is_exactly,
    numbers,
    one_op,
)


def assert_sound(name, formats, count=1000, **options):
    rng = np.random.default_rng(len(name))
    drawn = [intervals(format, count, rng) for format in formats]
    outer = one_op(name, *(x for x, _ in drawn), **options)
    for _ in range(3):
        members = [member() for _, member in drawn]
        outside = escapes(outer, one_op(name, *members, **options))
        shown = [
            [numbers(a[outside][:1]) for a in (x.lo, x.hi, at)]
            for (x, _), at in zip(drawn, members, strict=True)
        ]
        assert not outside.any(), (formats, options, shown)


@pytest.mark.parametrize("row", GRAPH_OPS, ids=lambda row: row.name)
def test_scalar_ops_hold_every_member(row):
    for format in {i1, i8, u8, i64, u64, f8e4m3, f16, f32, f64}.intersection(row.formats):
        assert_sound(row.name, [format] * row.arity, 300 if format is f64 else 1000)
        if row.rounds and format in (f16, f64):
            assert_sound(row.name, [format] * row.arity, 300, rounding="down")


@pytest.mark.parametrize(
    "row", [row for row in GRAPH_OPS if f32 in row.formats], ids=lambda row: row.name
)
def test_freedoms_hold_every_member(row):
    assert_sound(row.name, [f32] * row.arity, math="approx,reciprocal,flush")
    assert_sound(row.name, [f32] * row.arity, ulps={row.name: 3})


@pytest.mark.parametrize("source", FORMATS.values(), ids=str)
def test_casts_and_selects_hold_every_member(source):
    assert_sound("select", [i1, source, source], 200)
    for position, to in enumerate(FORMATS.values()):
        attrs = {"rounding": ROUNDINGS[position % 4], "saturate": source.bits == 16}
        assert_sound("convert", [source], 100, to=to, **(attrs if to.is_float else {}))
        if to.bits == source.bits and to is not source:
            assert_sound("bitcast", [source], 200, to=to)


def between(lo, hi, format=f32, nan=False):
    return Enclosure.between(np.array(lo, format.dtype), np.array(hi, format.dtype), nan)


@pytest.mark.parametrize(
    ("name", "inputs", "lo", "hi", "nan"),
    [
        ("mul", [between(-1, 2), between(3, 4)], -4, 8, False),
        ("mul", [between(-1, 1), np.float32(np.inf)], -np.inf, np.inf, True),
        ("div", [np.float32(1), between(-1, 1)], -np.inf, np.inf, False),
        ("sqrt", [between(-1, 4)], -0.0, 2, True),
        ("abs", [between(-3, 2)], 0, 3, False),
        ("sin", [between(1, 5)], -1, 1, False),
        ("pow", [between(-3, 2), np.float32(2)], 0, 9, False),
        ("rem", [between(5, 5.5), np.float32(2)], 1, 1.5, False),
        ("fmax", [between(3, 4, nan=True), np.float32(1)], 1, 4, False),
        ("lt", [between(0, 2), np.float32(1)], False, True, False),
        ("lt", [between(0, 2), np.float32(3)], True, True, False),
        ("add", [between(126, 127, i8), np.int8(2)], -128, -127, False),
        ("add", [between(126, 127, i8), np.int8(1)], -128, 127, False),
    ],
)
def test_intervals_are_no_wider_than_they_must_be(name, inputs, lo, hi, nan):
    found = one_op(name, *inputs)
    assert found.lo.tobytes() == np.array(lo, found.lo.dtype).tobytes()
    assert (found.hi, found.may_be_nan) == (hi, nan)


PAYLOAD = np.array([0xFF800123], np.uint32).view(np.float32)


def test_a_moved_nan_keeps_its_bits():
    assert is_exactly(one_op("bitcast", one_op("neg", PAYLOAD), to=u32), 0x7F800123)
    assert is_exactly(one_op("bitcast", one_op("abs", PAYLOAD), to=i32), 0x7F800123)
    assert is_exactly(one_op("copysign", np.ones(1, np.float32), PAYLOAD), -1)
    assert not allows(one_op("select", np.ones(1, bool), PAYLOAD, PAYLOAD), np.nan)


@pytest.mark.parametrize(("name", "attrs"), [("sqrt", {}), ("convert", {"to": f32})])
def test_a_computed_nan_has_free_bits(name, attrs):
    computed = one_op("neg", one_op(name, PAYLOAD, **attrs))
    signed = one_op("copysign", np.ones(1, np.float32), computed)
    assert allows(computed, np.nan)
    assert allows(signed, 1)
    assert allows(signed, -1)
    assert not is_conclusive(one_op("bitcast", computed, to=u32)).any()
