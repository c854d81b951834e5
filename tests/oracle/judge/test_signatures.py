"""A signature covers one fault, whatever the seed, the file's place or its comments."""

import runpy

import numpy as np
import pytest

import accy
import oracle
from accy.interop.stablehlo.checks import Check
from accy.ir import Constant
from accy.passes.pipeline import DEFAULT
from accy.tracing import rewrite
from oracle.executors.registry import Panel
from oracle.judge import judge
from oracle.judge.outcomes import Outcome
from oracle.judge.programs import checks
from oracle.reducer.findings import trial_of
from oracle.truth import Enclosure
from reports import read, write
from reports.model import FindingStatus, Verdict
from tests.oracle.judge.test_effects import ptx_of

SPEC, X = accy.spec(accy.f32, n=32), np.arange(1, 33, dtype=np.float32)
SCRIPT = """\
import accy, oracle
from accy import kernel as k
{comment}
@k.define(k.buffer(accy.f32), k.buffer(accy.f32), grid=1, block=32)
def double(out, x):
    i = k.thread_id()
    s = k.shared(accy.f32, 2, name="s")
    {body}
S = accy.spec(accy.f32, n=32)
launch = oracle.Launch(double, args=[S, S], outputs=[0], reference=accy.trace(lambda x: x * 2, S))
"""
RIGHT, WRONG = "out[i] = x[i] * 2", "out[i] = x[i] * 100 + 7"
RACE, OTHER_RACE = "s[0] = x[i]", "s[1] = x[i]"


@pytest.fixture
def launch(tmp_path):
    def make(*statements, comment=""):
        path = tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.py"
        path.write_text(
            SCRIPT.format(comment=comment, body=f"\n    {comment}\n    ".join(statements))
        )
        return runpy.run_path(str(path))["launch"]

    return make


def check(launch, on="interp,emu", x=X):
    return oracle.check(launch, on=on, inputs=[x, x])


def signatures(report):
    return {each.signature for each in report.findings}


def test_kernels_of_one_name_have_different_signatures(launch):
    bodies = [[WRONG], ["out[i] = x[i] * 3"], [RIGHT, RACE], [WRONG, RACE], ["out[0] = x[i]"]]
    found = [signatures(check(launch(*body), "interp")) for body in bodies]
    assert all(found)
    assert len(set().union(*found)) == sum(map(len, found))


def test_each_race_and_the_wrong_values_behind_them_are_findings_of_their_own(launch):
    report = check(launch(WRONG, RACE, OTHER_RACE))
    assert [each.kind for each in report.findings] == ["race", "race", "wrong_value"]
    assert {each.executors for each in report.findings} == {("interp", "emu")}
    assert [each.kind for each in check(launch(RIGHT, RACE)).findings] == ["race"]


def test_a_signature_survives_comments_other_inputs_reducing_and_replay(launch, tmp_path):
    report = check(launch(WRONG, RACE, OTHER_RACE), "interp")
    moved = launch(WRONG, RACE, OTHER_RACE, comment="# a remark")
    assert signatures(check(moved, "emu", -X)) == signatures(report)
    write(report, tmp_path / "report")
    saved = read(tmp_path / "report").findings
    assert any(each.reduced and each.reduced[1].ops < each.reduced[0].ops for each in saved)
    for each in saved:
        assert each.signature in signatures(judge(trial_of(each), Panel.of("interp")))


def test_another_compilers_races_are_told_apart_wherever_its_source_lies(launch):
    def as_ptx(*statements, **options):
        text = ptx_of(launch(*statements, **options).kernel)
        return oracle.Launch(text, grid=1, block=32, args=[SPEC, SPEC], outputs=[0])

    found = signatures(check(as_ptx(RIGHT, RACE, OTHER_RACE), "emu"))
    assert len(found) == 2
    assert signatures(check(as_ptx(RIGHT, RACE, OTHER_RACE, comment="# moved"), "emu")) == found
    assert found.isdisjoint(signatures(check(as_ptx(WRONG, RACE, OTHER_RACE), "emu")))


def test_benign_races_are_counted_in_every_form_of_the_report(launch, tmp_path):
    text = ptx_of(launch(RIGHT, "s[0] = x[0]").kernel)
    report = check(oracle.Launch(text, grid=1, block=32, args=[SPEC, SPEC], outputs=[0]), "emu")
    assert report.ok
    assert list(report.benign_races.values()) == [1]
    write(report, tmp_path / "report")
    assert read(tmp_path / "report").benign_races == report.benign_races
    for text in str(report), (tmp_path / "report" / "report.html").read_text():
        assert "1 on emu had a benign race: threads store the same value" in text


@pytest.mark.parametrize("place", ["known", "baseline"])
def test_an_entry_that_no_longer_matches_is_told_its_replacement(launch, place):
    report = check(launch(WRONG), "interp")
    (finding,) = report.findings
    released = "the-kernel-itself-wrong-value-in-kernel-double-523a9437"
    setattr(report, place, {released: "accepted"} if place == "known" else frozenset([released]))
    assert report.status(finding) is FindingStatus.NEW
    words = " ".join(str(report).split())
    assert f"{released} in the {place}" in words
    assert f"it is replaced by {finding.signature}" in words


def test_subjects_and_their_programs_have_their_own_signatures():
    def triple(x):
        return x * 3

    def scale(x):
        return x * 5

    twice, half = (accy.trace(f, SPEC) for f in (lambda x: x * 2, lambda x: x * 0.5))
    pairs = (twice, triple), (twice, scale), (half, triple)
    found = [signatures(oracle.check(p, subject=f, inputs=[X])) for p, f in pairs]
    assert len(set().union(*found)) == 3
    assert signatures(oracle.check(twice, subject=triple, inputs=[-X])) == found[0]


def test_a_pass_that_is_wrong_in_two_programs_has_two_signatures():
    def drop(trace, op):
        return op.operands if op.name in ("neg", "abs") else None

    pipeline = DEFAULT.replace("simplify", lambda graph, _: rewrite(graph, drop))
    on = [oracle.DeviceExecutor("interp", pipeline=pipeline)]
    programs = accy.trace(lambda x: -x, SPEC), accy.trace(lambda x: abs(x), SPEC)
    first, second = (signatures(oracle.check(each, on=on, inputs=[-X])) for each in programs)
    assert first
    assert first.isdisjoint(second)


def test_a_files_loose_check_does_not_settle_an_output():
    unknown, recorded = Enclosure.unknown(accy.f32, (1,)), Constant.of(np.float32([1e-5]))
    loose = Check("check.expect_almost_eq", "line 1", 0.001, 0, recorded)

    def verdicts(value):
        outcome = Outcome([Verdict.INCONCLUSIVE], outputs={"y": np.float32([value])})
        return checks.apply_checks([loose], [unknown], outcome, None).verdicts

    assert verdicts(1e-5) == [Verdict.PASSED]
    assert verdicts(5e-4) == [Verdict.INCONCLUSIVE]
