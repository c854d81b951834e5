"""A finding and a report to show and to store."""

from collections import Counter
from dataclasses import replace

import numpy as np

import accy
from reports import Finding, Report
from reports.evidence import Answer, Element, Listing, Mismatch, Operand, Spread
from reports.findings import Size
from reports.model import Cell, Entry, FindingStatus, Verdict

NARROWING = accy.trace(lambda file: file.astype(accy.bf16), accy.spec(accy.f32, n=4096))
HOSTILE = (
    "</script><img src=x onerror=alert(1)>\"' ]]> &amp; {{ 7*7 }} "
    "\x00\x1b[2J\u202e\ud800\uffff $(id)"
)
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


def mixed_report(**fields):
    """Two programs on different executors, with three reasons for inconclusive cases."""
    cases = {("f", "cpu"): 5, ("f", "interp"): 2, ("g", "subject"): 1}
    reasons = {("cpu", "wide"): 4, ("cpu", "deep"): 1, ("interp", "wide"): 2, ("subject", "odd"): 1}
    whys = {(name, f"inconclusive: too {why}"): count for (name, why), count in reasons.items()}
    return report(
        executor_names=("interp", "cpu", "emu", "subject"),
        cases=Counter({(*key, Verdict.INCONCLUSIVE): count for key, count in cases.items()}),
        reasons=Counter({**whys, ("cpu", "skipped: it has no f64"): 3}),
        **fields,
    )


def with_evidence(**changes):
    failed = np.arange(4096).reshape(64, 64) % 64 >= 60
    wrong = replace(flushed().mismatch, spread=Spread.of(failed, failed * 8.0))
    evidence = {
        "mismatch": wrong,
        "answers": (
            Answer("interp", "passed", wrong.expected[0]),
            Answer("cpu", "failed", wrong.observed),
            Answer("cuda", "skipped", remark="it is unavailable"),
        ),
        "code": (Listing("LLVM IR of convert", "define void @convert()"),),
        "reduced": (Size(9, 8192), Size(1, 4096)),
        "settings": {"target": "avx2"},
    }
    return flushed(**evidence | changes)


def full_report():
    """Something in every field."""
    accepted = flushed(site="accepted", stage="fuse", executor="interp", mismatch=None)
    cells = {(CELL, "interp", Verdict.PASSED): 3, (CELL, "cpu", Verdict.SKIPPED): 1}
    return report(
        with_evidence(reproducer="print(1)\n", also_on=frozenset({"emu"})),
        accepted,
        seed=7,
        environment={"versions": {"accy": "1"}, "executors": {"cpu": "machine code"}},
        cells=Counter(cells),
        required=frozenset({CELL, Cell("add", "f16", "down")}),
        reasons=Counter({("cpu", "skipped: the sanitizer rejects it"): 1}),
        cell_reasons=Counter({(CELL, "cpu", "skipped: the sanitizer rejects it"): 1}),
        by_design=Counter({("cpu", "it flushes"): 2}),
        decided=Counter({("y of f", "cpu"): 0, ("y of f", "interp"): 2}),
        transforms=Counter({Verdict.PASSED: 4}),
        notes=["a note"],
        tables={"emulator against GPU": {"forms": "12 agree"}},
        request={"suites": ["ops"]},
        known={accepted.signature: "the vendor knows"},
        baseline=frozenset({flushed(site="gone").signature}),
        earlier=[Entry(flushed(site="gone"), FindingStatus.FIXED, "its case passed")],
    )


def hostile_report():
    """`HOSTILE` wherever a user's text can reach."""
    text, cell = HOSTILE, Cell(HOSTILE, HOSTILE)
    wrong = with_evidence().mismatch
    operands = (replace(wrong.operands[0], name=text),)
    words = dict.fromkeys(["kind", "executor", "stage", "cause", "what", "origin", "detail"], text)
    finding = with_evidence(
        **words,
        program=replace(NARROWING, name=text),
        mismatch=replace(wrong, output=text, operands=operands),
        answers=(Answer(text, text, remark=text),),
        code=(Listing(text, text),),
        agreeing=(text,),
    )
    return report(
        finding,
        accepted := replace(finding, site=text),
        executor_names=(text,),
        environment={text: text, "executors": {text: text}},
        cases=Counter({(text, text, Verdict.SKIPPED): 1}),
        cells=Counter({(cell, text, Verdict.SKIPPED): 1}),
        reasons=Counter({(text, text): 1}),
        cell_reasons=Counter({(cell, text, text): 1}),
        unavailable={text: text},
        notes=[text],
        errors=[text],
        tables={text: {text: text}},
        request={text: text},
        known={accepted.signature: text, text: text},
    )
