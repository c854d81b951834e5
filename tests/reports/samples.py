"""A finding and a report to show and to store."""

from collections import Counter
from dataclasses import replace

import numpy as np

import accy
from reports import Finding, Report
from reports.findings import Element, Mismatch, Operand
from reports.model import Cell, Verdict

NARROWING = accy.trace(lambda file: file.astype(accy.bf16), accy.spec(accy.f32, n=4096))
CELL = Cell("convert to bf16", "f32")


def flushed(**changes):
    expected = Element(accy.bf16, 0x0008)
    mismatch = Mismatch(
        output="result",
        index=(7,),
        operands=(Operand("file", (7,), Element(accy.f32, 0x00080000)),),
        expected=(expected, expected),
        may_be_nan=False,
        observed=Element(accy.bf16, 0),
        ulps=8,
        count=212,
        total=4096,
    )
    finding = Finding(
        kind="wrong_value",
        executor="cpu",
        stage="cpu back end",
        cause="subnormal flushed to zero",
        what=str(CELL),
        program=NARROWING,
        inputs=(np.full(4096, 2.0**-130, np.float32),),
        origin="model.py::narrow",
        mismatch=mismatch,
        agreeing=("interp", "emu"),
    )
    return replace(finding, **changes)


def report(*findings, **fields):
    cases = Counter({("ops", "interp", Verdict.PASSED): 3, ("ops", "cpu", Verdict.PASSED): 2})
    made = Report(**{"executor_names": ("interp", "cpu"), "cases": cases, **fields})
    made.add_findings(list(findings))
    return made
