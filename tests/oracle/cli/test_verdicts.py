"""Exit status 0, PASS, `ok` and a green junit.xml all mean that what was named was judged."""

import runpy
from collections import Counter
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import parse

import numpy as np
import pytest

import accy
import oracle
import reports
from oracle.cli import qualify
from oracle.cli import run as run_work
from oracle.cli.options import Options
from oracle.running.runner import Runner
from reports import files
from reports.model import Entry, FindingStatus, Shard, Verdict
from tests.oracle.cli.conftest import ADD
from tests.oracle.cli.processes import start
from tests.reports.samples import flushed, report

KERNEL = """
import accy, oracle
from accy import kernel as k
spec = accy.spec(accy.f32, n=4)
@k.define(k.buffer(accy.f32), k.buffer(accy.f32), grid=1, block=4)
def copy(x, out): out[k.thread_id()] = x[k.thread_id()]
"""
LAUNCH = "launch = oracle.Launch(copy, args=[spec, spec], outputs=[1])"
PTX = '''
import accy, oracle
text = """.version 7.0
.target sm_80
.address_size 64
.visible .entry one(.param .u64 out) {
  .reg .u64 p;
  ld.param.u64 p, [out];
  st.global.u32 [p], 1;
  ret;
}"""
launch = oracle.Launch(text, grid=1, block=1, args=[accy.spec("u32", n=1)], outputs=[0])
'''
QUALIFY = {"command": "qualify"}


def check(run, text, *options):
    Path("it.py").write_text(text)
    return run("check", "it.py", "--cases", 1, *options, inline=True)


def assert_verdict(result, status, words=""):
    label = {0: "PASS", 1: "FAIL", 3: "OPEN"}[status]
    junit = parse("accy-report/junit.xml").getroot()
    is_green = junit.get("errors") == junit.get("failures") == "0"
    assert (result.status, result.lines[-1][:4], is_green) == (status, label, not status)
    assert result.report["ok"] == (
        not status and not any(x["met"] for x in result.report["findings"])
    )
    assert reports.read("accy-report").exit_status == status
    page = Path("accy-report/report.html").read_text()
    assert (f"<title>{label}" in page, words in page, words in result.out) == (True, True, True)


def test_a_launch_that_ran_nowhere_is_not_excused_by_a_program_that_passed(run):
    result = check(run, PTX + ADD, "--on", "interp")
    assert_verdict(result, 3, "it.py::launch ran on no executor")
    assert_verdict(run("report", "accy-report"), 3, "ran on no executor")


def test_ptx_passes_on_the_default_executors_but_not_where_a_named_one_judged_nothing(run):
    assert_verdict(check(run, PTX, "--on", "interp,emu"), 3, "interp judged nothing")
    launch = runpy.run_path("it.py")["launch"]
    assert not oracle.check(launch, on="interp,emu").ok
    assert oracle.check(launch, on="emu").ok
    assert_verdict(check(run, PTX, "--on", "interp,cpu,emu"), 0)
    default = check(run, PTX)
    if "cuda" not in default.report["executors"]:
        assert_verdict(default, 0)


def test_a_known_finding_does_not_excuse_an_executor_that_skipped_for_another_reason():
    cases = Counter({("p", "interp", Verdict.FAILED): 1, ("p", "cpu", Verdict.SKIPPED): 1})
    decided = Counter({("y of p", "interp"): 1, ("y of p", "cpu"): 0})
    reasons = Counter({("cpu", "skipped: it does not fit in memory"): 1})
    known = {flushed().signature: "accepted"}
    made = report(flushed(), cases=cases, decided=decided, reasons=reasons, known=known)
    assert (made.exit_status, made.gaps) == (3, ["y of p was never conclusive on cpu"])


def test_an_output_that_was_never_conclusive_is_not_excused_by_another(run):
    np.savez("in.npz", x=np.array([1e30, 1, -1e30], np.float32))
    text = "import accy\np = accy.trace(lambda x: (-x, x.sum()), accy.spec('f32', n=3))\n"
    text += "q = accy.trace(lambda x: -x, accy.spec('f32', n=3))"
    result = check(run, text, "--on", "interp", "--inputs", "in.npz")
    assert_verdict(result, 3, "never conclusive")


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (ADD, 3),
        (LAUNCH, 0),
        (f"{ADD}_copy = copy\ndel copy", 0),
        (
            "accy.register_custom_call('copy', 1, copy, reference=lambda x: x)\n"
            "p = accy.trace(lambda x: accy.custom_call('copy', 1, [x], spec), spec)",
            0,
        ),
    ],
    ids=["bare", "launched", "private", "custom call"],
)
def test_a_kernel_beside_programs_needs_a_launch(run, rest, status):
    result = check(run, KERNEL + rest, "--on", "interp")
    assert_verdict(result, status, "it.py::copy was not judged" if status else "")


def test_a_library_of_kernels_in_a_folder_is_named(run):
    Path("kernels.py").write_text(KERNEL)
    result = run("check", ".", "--on", "interp", "--cases", 1, inline=True)
    assert_verdict(result, 0, "nothing launches copy")


def test_an_accepted_race_passes_though_native_devices_were_spared_it(run):
    racy = KERNEL.replace("out[k.thread_id()]", "out[0]") + LAUNCH
    found = check(run, racy).report["findings"]
    entries = (f'[[known]]\nsignature = "{each["signature"]}"\nreason = "r"\n' for each in found)
    Path("known.toml").write_text("".join(entries))
    result = check(run, racy, "--known", "known.toml")
    assert result.report["executors"]["cpu"]["skipped"] == 1
    assert_verdict(result, 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "checked on only some inputs"), (["--suite", "ops", "--cases", 1], "ops ran on no")],
)
def test_a_budget_that_ends_before_the_named_work_is_no_pass(run, monkeypatch, arguments, words):
    def end_of_units(timekeeper):
        return 0 if timekeeper._report.cases else float("inf")

    monkeypatch.setattr(run_work._Timekeeper, "end_of_units", end_of_units)
    options = "--on", "interp", "--budget", "1h", "-j", 1
    assert_verdict(run("check", "add.py", *options, *arguments, inline=True), 3, words)


def test_a_shard_leaves_to_the_merged_run_what_it_was_not_dealt():
    named = frozenset({"ops", "p"})
    first, second = (report(shards=(Shard(n, 2),), named_groups=named) for n in (1, 2))
    assert (first.exit_status, reports.merge([first, second]).exit_status) == (0, 3)
    second.cases["p", "cpu", Verdict.SKIPPED] += 1
    assert second.exit_status == 3
    first.cases["p", "cpu", Verdict.PASSED] += 1
    assert reports.merge([first, second]).exit_status == 0


def test_an_inconclusive_replay_is_no_pass_and_its_test_is_skipped(run):
    program = accy.trace(lambda x: x.sum(), accy.spec(accy.f32, n=3))
    inputs = (np.array([1e30, 1, -1e30], np.float32),)
    files.write_case(flushed(program=program, inputs=inputs, executor="interp"), Path("case"))
    result = run("replay", "case", inline=True)
    assert (result.status, "no longer shows" in result.out) == (3, True)
    with pytest.raises(pytest.skip.Exception):
        runpy.run_path("case/test_case.py")["test_the_fault_is_fixed"]()


def test_a_second_run_with_the_same_folder_is_refused(run):
    with files.reserved(Path("accy-report")):
        reports.write(report(flushed()), "accy-report")
        with start("add.py", "--on", "interp") as process:
            process.communicate()
    assert (process.returncode, len(reports.read("accy-report").findings)) == (2, 1)


def night(run, tonight, *options):
    reports.write(replace(tonight, request=QUALIFY), "tonight")
    result = run("report", "tonight", "--baseline", "accy-report", *options, inline=True)
    return result, [each["status"] for each in result.report["findings"]]


def accept(finding):
    Path("known.toml").write_text(f'[[known]]\nsignature = "{finding.signature}"\nreason = "r"')
    return "--known", "known.toml"


def test_a_qualification_keeps_failing_until_the_finding_is_accepted_or_fixed(run):
    assert qualify._work(Options(), ["ops"], ["cuda"], None).request["command"] == "qualify"
    finding = flushed(executor="interp")
    reports.write(report(finding), "accy-report")
    result, statuses = night(run, report(finding))
    assert statuses == ["still_failing"]
    assert_verdict(result, 1, "1 still failing")
    result, statuses = night(run, report(finding), *accept(finding))
    assert (result.status, statuses) == (0, ["known"])
    result, statuses = night(run, report())
    assert (result.status, statuses) == (0, ["fixed"])


def test_a_qualification_fails_on_a_case_that_only_its_replay_meets(run):
    overrun = KERNEL.replace("out[k.thread_id()]", "out[k.thread_id() + 9]") + LAUNCH
    check(run, overrun, "--on", "interp")
    for _ in range(3):
        result, statuses = night(run, report())
        assert (result.status, statuses) == (1, ["still_failing"])
    assert_verdict(run("report", "accy-report"), 1)


def test_a_qualification_is_open_while_a_finding_was_not_rerun(run):
    finding = flushed(executor="cuda")
    reports.write(report(finding), "accy-report")
    assert_verdict(night(run, report())[0], 3, "was not rerun")
    assert_verdict(night(run, report(), *accept(finding))[0], 0)


def test_a_kernels_finding_that_can_never_be_replayed_does_not_hide_a_relapse(run):
    finding = flushed(stage="the kernel itself", settings={"has_outside_reference": True})
    stale = report(earlier=[Entry(finding, FindingStatus.NOT_RERUN)])
    relapse = report(finding)
    with Runner.local(1) as runner:
        run_work.compare(relapse, stale, runner)
    assert relapse.exit_status == 1


def test_a_checkpoint_keeps_the_baselines_findings_for_the_next_night(run):
    old, begun = flushed(site="old"), report(flushed(), cases=Counter())
    run_work._Timekeeper(begun, run_work.Work([]), Options(), {old.signature: old})._save()
    assert reports.read("accy-report").outstanding.keys() == {old.signature, flushed().signature}
