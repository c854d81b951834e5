import os
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from reports import render
from reports.model import Cell, Verdict
from reports.wording import printable, shell_word
from tests.reports.samples import CELL, flushed, full_report, hostile_report, mixed_report, report


def words(report, folder=None):
    return [" ".join(line.split()) for line in render(report, folder).plain.splitlines()]


def test_a_finding_reads_at_a_glance():
    assert words(report(flushed()))[:5] == [
        "FAIL f32 convert to bf16 on cpu: subnormal flushed to zero 212 of 4,096 elements",
        "input file[7] 0x1p-130 (7.34683969e-40) 0x00080000",
        "expected result[7] 0x1p-130 (7.34683969e-40) 0x0008 interp and emu agree",
        "observed result[7] 0x0p+0 (0) 0x0000 8 ULP away",
        "stage cpu back end (the kernel is right on the interpreter)",
    ]


def test_the_replay_command_survives_a_shell():
    folder = Path("my runs; $HOME")
    (line,) = (line for line in words(report(flushed()), folder) if line.startswith("replay"))
    assert shlex.split(line)[1:] == ["accy", "replay", str(folder / "cases" / flushed().signature)]


@pytest.mark.parametrize(
    "name",
    ["名\N{IDEOGRAPHIC SPACE}前", "a\N{ZERO WIDTH NON-JOINER}b", "it's\t1\n", "caf\udce9 $x"],
)
def test_any_path_is_printed_as_a_shell_reads_it_back(name):
    line = printable(f"printf %s {shell_word(Path(name))}")
    assert subprocess.check_output(["bash"], input=line.encode()) == os.fsencode(name)


def test_users_text_is_neither_markup_nor_a_control():
    name = "[bold]a\x1b[2J\nPASS"
    cases = Counter({(name, "cpu", Verdict.FAILED): 1})
    text = render(report(flushed(what=name, detail=name), cases=cases, notes=[name])).plain
    assert text.count("[bold]a\\x1b[2J") == 4
    assert "\x1b" not in text
    assert not any(line.startswith("PASS") for line in text.splitlines())


def test_an_empty_cell_is_visible():
    missed = Cell("add", "f16", "down")
    cells = Counter({(cell, "interp", Verdict.PASSED): 1 for cell in (CELL, missed)})
    cells[CELL, "cpu", Verdict.PASSED] = 1
    lines = words(report(cells=cells, required=frozenset({CELL, missed})))
    assert "3 passed, 0 inconclusive, 0 skipped, 1 empty, 0 failed" in lines
    assert "add +_" in lines
    assert "+_ f16 add rounding down" in lines
    sample = words(report(cells=cells, required=frozenset({CELL, missed}), is_sample=True))
    assert "3 passed, 0 inconclusive, 0 skipped, 1 empty, 0 failed" in sample
    assert "add +_" not in sample


def test_what_did_not_run_is_counted_with_its_reason():
    reasons = Counter({("cpu", "skipped: the sanitizer rejects the kernel"): 13})
    lines = words(report(reasons=reasons, unavailable={"cuda": "there is no driver"}))
    assert "13 on cpu skipped: the sanitizer rejects the kernel" in lines
    assert "cuda did not run: there is no driver" in lines
    assert "incomplete" in lines[-1]


def test_a_program_lists_only_the_executors_that_it_used():
    expected = [
        "f",
        "interp 2 inconclusive",
        "cpu 5 inconclusive",
        "g",
        "subject 1 inconclusive",
        "",
    ]
    assert words(mixed_report())[:6] == expected
    assert words(mixed_report(named_executors=frozenset({"cpu"})))[:6] == expected


@pytest.mark.parametrize(
    "asked", [{"named_executors": frozenset({"emu"})}, {"unavailable": {"emu": "it is broken"}}]
)
def test_an_executor_that_was_asked_for_and_never_ran_stays_in_view(asked):
    assert words(mixed_report(**asked)).count("emu nothing ran") == 2


def test_inconclusive_reasons_take_one_line_and_skips_keep_their_own():
    assert [line for line in words(mixed_report()) if "too " in line or "f64" in line] == [
        "8 inconclusive in all: too wide (and 2 other reasons)",
        "3 on cpu skipped: it has no f64",
    ]
    alike = Counter({(name, "inconclusive: too wide"): 2 for name in ("cpu", "interp")})
    assert "2 on cpu, interp inconclusive: too wide" in words(report(reasons=alike))


def test_no_field_lets_a_control_through():
    assert all(map(str.isprintable, render(hostile_report(), Path("out")).plain.split("\n")))


def test_only_new_findings_are_shown_in_full():
    lines = words(full_report(), Path("-out"))
    assert [line.split()[0] for line in lines if "flushed" in line] == ["FAIL", "KNOWN", "FIXED"]
    assert f"script python ./-out/cases/{flushed().signature}/reproduce.py" in lines
    assert "2 on cpu differs by design: it flushes" in lines
    assert lines[-1].startswith("FAIL 1 new finding, 1 known, 1 fixed; incomplete: y of f")


def test_a_folder_of_programs_is_summed_and_only_those_that_did_not_pass_are_named():
    cases = Counter(
        (f"p{number}", name, Verdict.PASSED) for number in range(600) for name in ("interp", "cpu")
    )
    cases["p599", "cpu", Verdict.FAILED] = cases["open", "cpu", Verdict.INCONCLUSIVE] = 1
    notes = [*(f"file {number} has nothing to check" for number in range(500)), "time ran out"]
    lines = words(report(cases=cases, notes=notes))
    assert len(lines) < 50
    assert lines[0] == "601 programs and suites"
    assert lines[2].startswith("cpu 600 passed, 1 failed, 1 inconclusive")
    assert lines[3:5] == ["failed on cpu: p599", "inconclusive on cpu: open"]
    assert {"... and 471 more", "note: time ran out"} < set(lines)


def test_an_executor_that_did_not_run_is_not_also_listed_for_each_output():
    decided = Counter({("result of p", "cuda"): 0, ("result of p", "cpu"): 0})
    lines = words(report(decided=decided, unavailable={"cuda": "there is no driver"}))
    (line,) = (line for line in lines if "never" in line)
    assert line == "incomplete: result of p was never conclusive on cpu"


def test_a_report_that_could_not_be_saved_names_every_finding():
    many = report(*(flushed(site=str(number)) for number in range(100)))
    assert render(many).plain.count("flushed to zero") == 100
    assert "... and 60 more" in words(many, Path("out"))
