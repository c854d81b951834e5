"""A fault of another compiler is found at any depth, in a few runs."""

import numpy as np
import pytest

import accy
from oracle.executors.registry import Panel
from oracle.judge import Trial, judge
from oracle.judge.diagnosis.bisection import first_wrong_value
from tests.oracle.judge.test_black_box import Rewriting

I32 = accy.spec("i32", n=4)


class Counting(Rewriting):
    runs = 0

    def run(self, program, inputs):
        self.runs += 1
        return super().run(program, inputs)


def as_minimum(trace, op):
    return trace.emit("minimum", *op.operands) if op.name == "maximum" else None


def as_minimum_after_neg(trace, op):
    is_fused = op.name == "maximum" and trace.producer(op.operands[0], "neg")
    return as_minimum(trace, op) if is_fused else None


@pytest.mark.parametrize("before", [0, 60, 100])
@pytest.mark.parametrize(
    ("rule", "words"), [(as_minimum, "alone fails too"), (as_minimum_after_neg, "right alone")]
)
def test_a_fault_anywhere_in_a_long_program(rule, words, before):
    def function(x, y):
        for step in range(101):
            x = accy.maximum(-x, y) if step == before else (x + y) ^ y
        return x

    executor, inputs = Counting(rule), np.arange(1, 9, dtype=np.int32).reshape(2, 4)
    trial = Trial(accy.trace(function, I32, I32), tuple(inputs), "tests", "tests")
    (finding,) = judge(trial, Panel.of([executor])).findings
    assert (finding.site, words in finding.detail) == ("maximum", True)
    assert executor.runs <= 20


def test_a_right_value_does_not_clear_a_wrong_one_that_it_hides():
    def function(x):
        wrong = abs(-x)
        hiding = wrong & x
        return ~~~hiding + wrong

    program = accy.trace(function, I32)
    wrong = {op.result for op in program.body.ops if op.name in ("neg", "abs", "add")}
    op, _ = first_wrong_value(program, wrong.__contains__)
    assert op.name == "neg"
