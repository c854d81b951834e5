"""Each subject here commits one known fault, in NumPy."""

import itertools

import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k
from accy.ir import SCALAR_OPS
from oracle.executors.registry import Panel
from oracle.judge import Trial, judge, launches
from oracle.judge.diagnosis import variants
from oracle.truth.exact import scalar
from tests.oracle.damaged import subtracting, with_code_changed

F32, F64, F16, I8 = (accy.spec(format, n=101) for format in ("f32", "f64", "f16", "i8"))
MUL_ADD = accy.trace(lambda a, b, c: a * b + c, F32, F32, F32)
BF16 = accy.bf16.dtype


def flush(x):
    return np.where(abs(x) < 2.0**-126, np.copysign(np.float32(0), x), x)


def truncate(x):
    chopped = (x.view(np.uint32) >> 16).astype(np.uint16).view(BF16)
    return np.where(np.isnan(x), x.astype(BF16), chopped)


def spoil_tail(y):
    y[96:] = 7
    return y


def through(dtype, function):
    return lambda *xs: function(*(x.astype(dtype) for x in xs)).astype(xs[0].dtype)


FAULTS = {
    "flush": (
        accy.trace(lambda a, b: a * b, F32, F32),
        lambda a, b: flush(flush(a) * flush(b)),
        "subnormal flushed to zero",
        ("flush",),
    ),
    "fma": (MUL_ADD, through(float, lambda a, b, c: a * b + c), "contraction", ("contract",)),
    "excess": (
        accy.trace(lambda a, b: a * b / b, F16, F16),
        through(np.float32, lambda a, b: a * b / b),
        "excess precision",
        ("excess",),
    ),
    "truncation": (
        accy.trace(lambda x: x.astype("bf16"), F32),
        truncate,
        "wrong rounding mode",
        (),
    ),
    "undirected": (
        accy.trace(lambda x: accy.sqrt(abs(x), rounding="up"), F32),
        lambda x: np.sqrt(abs(x)),
        "wrong rounding mode",
        (),
    ),
    "ties": (accy.trace(accy.round, F32), np.rint, "wrong rounding mode", ()),
    "twice": (
        accy.trace(lambda x: x.astype("f16"), accy.spec("f64", n=2001)),
        lambda x: x.astype(np.float32).astype(np.float16),
        "double rounding",
        ("excess",),
    ),
    "reciprocal": (
        accy.trace(lambda x: x / 41, F32),
        lambda x: x * (1 / np.float32(41)),
        "wrong value",
        ("reciprocal",),
    ),
    "wrap": (
        accy.trace(lambda a, b: (a * b).astype("i32"), I8, I8),
        lambda a, b: a.astype(np.int32) * b,
        "missing wrap",
        (),
    ),
    "nan": (
        accy.trace(lambda x: abs(x).max(), F32),
        lambda x: np.fmax.reduce(abs(x)),
        "lost NaN",
        (),
    ),
    "zero": (accy.trace(lambda x: x + 0, F32), lambda x: x, "sign of zero", ()),
    "tail": (accy.trace(lambda x: x * 2, F32), lambda x: spoil_tail(x * 2), "tail only", ()),
    "sum": (
        accy.trace(lambda x: x.sum(), I8),
        lambda x: x[:96].sum(dtype=x.dtype),
        "tail only",
        (),
    ),
    "other": (MUL_ADD, lambda a, b, c: a * b - c, "wrong value", ()),
}


@pytest.mark.parametrize(("program", "subject", "cause", "freedoms"), FAULTS.values(), ids=FAULTS)
def test_one_fault_is_one_finding_with_its_cause(program, subject, cause, freedoms):
    (finding,) = oracle.check(program, subject=subject).findings
    assert (finding.cause, finding.allowed_by) == (cause, freedoms)
    if freedoms:
        assert not oracle.check(program, subject=subject, allow=freedoms).findings


def test_double_rounding():
    program = accy.trace(lambda x: x.astype("f16"), accy.spec("f64"))
    x = np.float64(float.fromhex("0x1.00200004p+0"))
    report = oracle.check(program, subject=lambda x: np.float16(np.float32(x)), inputs=[x])
    assert [each.cause for each in report.findings] == ["double rounding"]


def test_a_value_that_happens_to_lie_in_the_tail_is_not_a_fault_of_the_tail():
    x = np.arange(101, dtype=np.float32)
    program = accy.trace(lambda x: -x, F32)
    by_value = oracle.check(program, subject=lambda x: np.where(x == 100, 1, -x), inputs=[x])
    by_place = oracle.check(program, subject=lambda x: np.append(-x[:-1], x[50]), inputs=[x])
    assert [each.findings[0].cause for each in (by_value, by_place)] == ["wrong value", "tail only"]


def test_a_cause_inside_the_enclosure_is_shown_on_the_kernel():
    total = accy.trace(lambda x: x.sum(), F32)
    x = np.random.default_rng(0).random(101, np.float32)
    executor = with_code_changed("emu", r"add\.rn\.f32", "add.rp.f32")
    (finding,) = oracle.check(total, on=[executor], inputs=[x]).findings
    assert (finding.stage, finding.cause) == ("ptx back end", "wrong rounding mode")


def test_a_freedom_that_would_have_allowed_it_is_shown():
    program = accy.trace(lambda x: x / 41, F32)
    report = oracle.check(program, subject=lambda x: x * (1 / np.float32(41)))
    assert "reciprocal would have allowed this result" in str(report)


def test_no_experiment_makes_a_loop_endless(monkeypatch):
    @k.define(k.buffer(accy.f32), grid=1, block=1)
    def counting(out):
        start = k.constant(accy.u8, 250)
        trips = k.while_loop(lambda n: n + 1 != 0, lambda n: n + 1, start)
        out[0] = out[0] + trips.astype(accy.f32)

    def interpret(kernel, *args, real=launches.interpret, **options):
        sums = {op.result.format for op in kernel.body.walk() if op.name == "add"}
        assert sums.isdisjoint({accy.i32, accy.i64})
        return real(kernel, *args, **options)

    monkeypatch.setattr(launches, "interpret", interpret)
    trial = Trial(oracle.Launch(counting, args=[np.ones(1, np.float32)]), (), "tests", "tests")
    (finding,) = judge(trial, Panel.of([subtracting(None)])).findings
    assert finding.cause == "wrong value"


@pytest.mark.parametrize("format", [accy.f8e4m3, accy.f8e5m2, accy.f16, accy.bf16], ids=str)
def test_excess_does_not_excuse_the_rounding_of_an_output(format):
    x = np.float32(1 + 0.75 * 2.0**-format.fraction_bits)
    program = accy.trace(lambda x: x.astype(format), accy.spec("f32"))
    (allowed,) = oracle.reference(program, x, allow={"excess"})
    assert allowed.lo == allowed.hi == 1 + 2.0**-format.fraction_bits


def test_the_ops_that_read_their_width_are_not_widened():
    def reads_width(row):
        points = itertools.product((-128, -3, 0, 1, 7, 127), repeat=row.arity)
        formats = accy.i8, accy.i32
        results = ([scalar.apply(row.name, format, *at) for format in formats] for at in points)
        return any(narrow != scalar.wrap(wide, accy.i8) for narrow, wide in results)

    rows = [row for row in SCALAR_OPS.values() if accy.i8 in row.formats]
    assert {row.name for row in rows if reads_width(row)} == variants._WIDTH_OPS - {"tf32_round"}
