"""Executors that show only their outputs are blamed by op, and held to what they declare."""

import sys

import numpy as np
import pytest

import accy
import oracle
from accy.tracing import rewrite
from oracle.executors.registry import Panel
from oracle.judge import SkipError, Trial, judge
from oracle.reducer import count_ops
from oracle.reducer.findings import shrink
from properties import choose_inputs
from reports.model import Tally

F32, I32 = accy.spec("f32", n=40), accy.spec("i32", n=4)


class Rewriting(oracle.Executor):
    """Another compiler: it computes the program after `rule` has changed it."""

    name = "other"

    def __init__(self, rule, **declared):
        self.rule = rule
        vars(self).update(declared)

    def run(self, program, inputs):
        return [x.lo for x in oracle.truth.evaluate(rewrite(program, self.rule), inputs)]


def ignoring_nan(trace, op):
    return trace.emit("fmax", *op.operands) if op.name == "maximum" else None


def cancelling(trace, op):
    """x * y / y as y, which no op shows alone."""
    product = trace.producers.get(op.operands[0]) if op.name == "div" else None
    is_match = product and product.name == "mul" and product.operands[1] is op.operands[1]
    return [product.operands[1]] if is_match else None


def by_reciprocal(trace, op):
    if op.name != "div":
        return None
    x, y = (accy.tracing.Value(trace, var) for var in op.operands)
    return [(x * (1 / y)).var]


def findings(executor, function, kind, spec=F32):
    program = accy.trace(function, spec, spec)
    inputs = choose_inputs(program, kinds=[kind])[0].arrays
    return judge(Trial(program, inputs, "tests", "tests"), Panel.of([executor])).findings


def test_one_fault_has_one_signature_in_any_program_and_reduces_to_its_op():
    executor = Rewriting(ignoring_nan)
    (short,) = findings(executor, accy.maximum, "edges", accy.spec("f16", n=400))
    (long,) = findings(executor, lambda a, b: accy.maximum(abs(a), -b) * 2 + 1, "edges")
    assert (long.signature, long.site, long.cause) == (short.signature, "maximum", "lost NaN")
    assert count_ops(shrink(long, executor).program) == 1


def test_a_fault_of_fusion_lies_at_the_first_op_that_goes_wrong():
    executor = Rewriting(cancelling)
    (finding,) = findings(executor, lambda a, b: abs(abs(a) * b / b) * 2, "scaled")
    assert (finding.site, "right alone" in finding.detail) == ("div", True)
    assert count_ops(shrink(finding, executor).program) == 2


def test_what_passes_only_by_a_declared_freedom_is_counted():
    program = accy.trace(lambda x: x / 41, F32)
    executor = Rewriting(by_reciprocal, freedoms=frozenset({"flush", "reciprocal"}))
    report = oracle.check(program, on=[executor], inputs=[np.arange(40, dtype=np.float32)])
    assert (report.ok, report.by_design) == (True, {("other", "the freedom reciprocal"): 1})
    assert not oracle.check(program, on=[executor], inputs=[np.zeros(40, np.float32)]).by_design


def test_only_the_elements_that_an_executor_leaves_open_may_be_anything():
    class Dividing(oracle.Executor):
        name, error = "other", 0
        open_cases = {"div": lambda op, x, y: (y.lo <= 0) & (y.hi >= 0)}  # noqa: RUF012

        def run(self, program, inputs):
            with np.errstate(all="ignore"):
                return [inputs[0] // inputs[1] + 1 + self.error]

    program = accy.trace(lambda x, y: accy.div(x, y) + 1, I32, I32)
    inputs, executor = np.array([[6, 6, 6, 6], [0, 1, 2, 3]], np.int32), Dividing()
    report = oracle.check(program, on=[executor], inputs=list(inputs))
    assert (report.findings, report.executors) == ([], {"other": Tally(inconclusive=1)})
    assert report.by_design == {("other", "a case of div that it leaves open"): 1}
    executor.error = 1
    (finding,) = oracle.check(program, on=[executor], inputs=list(inputs)).findings
    assert finding.mismatch.count == 3


def test_an_executor_may_decline_a_program():
    def decline(trace, op):
        raise SkipError("it has no such op")

    report = oracle.check(accy.trace(abs, F32), on=[Rewriting(decline)], inputs=np.ones(40, "f"))
    assert (report.ok, report.reasons) == (False, {("other", "skipped: it has no such op"): 1})


def test_the_error_that_an_op_would_need_is_said():
    x = np.linspace(0.6, 1, 40, dtype=np.float32)
    rough = (np.tanh(x.astype(float)).astype(np.float32).view(np.int32) + 3).view(np.float32)
    with pytest.raises(AssertionError, match=r"ulps=\{'tanh': 4\} would have allowed it"):
        oracle.assert_conforms(rough, accy.trace(accy.tanh, F32), x)


def test_a_subject_that_reuses_its_result_is_judged_on_what_it_gave():
    out = np.empty(101, np.float32)

    def subject(x):
        np.negative(x, out=out)
        out[-1] = 7
        return out

    program, x = accy.trace(lambda x: -x, accy.spec("f32", n=101)), np.arange(101, dtype="f")
    (finding,) = oracle.check(program, subject=subject, inputs=[x]).findings
    assert (finding.cause, finding.mismatch.count) == ("tail only", 1)


def test_two_freedoms_are_two_findings_and_no_more():
    def subject(a, b, c):
        def flushed(x):
            return np.where(abs(x) < 2.0**-126, x * 0, x)

        return flushed((flushed(a).astype(float) * flushed(b) + flushed(c)).astype(np.float32))

    report = oracle.check(accy.trace(lambda a, b, c: a * b + c, *[F32] * 3), subject=subject)
    assert [each.allowed_by for each in report.findings] == [("contract",), ("flush",)]


def test_a_subject_that_exits_is_a_finding():
    (finding,) = oracle.check(accy.trace(abs, F32), subject=lambda x: sys.exit(3)).findings
    assert (finding.kind, finding.cause) == ("exception", "SystemExit in <lambda>")


@pytest.mark.parametrize("format", [accy.f32, accy.i16, accy.bf16], ids=str)
def test_a_result_may_have_either_byte_order(format):
    x, bits = np.arange(1, 5).astype(format.dtype), format.unsigned.dtype
    swapped = (-x).view(bits).byteswap().view(format.dtype.newbyteorder())
    oracle.assert_conforms(swapped, accy.trace(lambda x: -x, accy.spec(format, n=4)), x)


@pytest.mark.parametrize("subject", [lambda x: x, lambda x: x.missing])
def test_a_finding_names_the_ops_even_with_no_result(subject):
    program = accy.trace(lambda x: accy.floor(abs(x) * 2) * x + 1, F32)
    (finding,) = oracle.check(program, subject=subject, inputs=np.ones(40, "f")).findings
    assert finding.what == "a program of abs, mul, floor and 1 more"


@pytest.mark.parametrize(
    "function", [lambda x: x.max("n", "m"), lambda x: x.contract(x.rename(m="k"), "n").sum()]
)
def test_of_many_terms_a_nan_is_shown(function):
    x = np.ones((3, 5), np.float32)
    x[0, 1], x[0, 3] = np.inf, np.nan
    program = accy.trace(function, accy.spec("f32", m=3, n=5))
    (finding,) = oracle.check(program, subject=lambda x: 1.0, inputs=x).findings
    assert [each.index for each in finding.mismatch.operands if each.name == "x"] == [(0, 3)]


def test_an_op_that_spoils_many_outputs_does_not_hide_another_fault():
    def both(trace, op):
        return ignoring_nan(trace, op) or cancelling(trace, op)

    def function(a, b):
        larger = accy.maximum(a, b)
        return *(larger + n for n in range(1, 6)), abs(a) * b / b

    assert {each.site for each in findings(Rewriting(both), function, "edges")} == {
        "maximum",
        "div",
    }
