import pytest


def test_there_is_a_line_for_each_fault_and_then_the_totals(run):
    result = run("faults", "times-zero", "-j", 1)
    name, stage, verdict, _, _, ops, blamed = result.lines[1].split()
    assert (name, stage, verdict) == ("times-zero", "simplify", "caught")
    assert (ops, blamed) == ("1", "simplify")
    assert "1 of 1 blamed on the right stage (100%)" in result.lines
    assert result.status == 0


def test_the_status_is_1_when_a_fault_escapes(run):
    result = run("faults", "init-in-every-piece", "--budget", "0.000001s")
    assert "escaped: init-in-every-piece" in result.lines
    assert result.status == 1


def test_faults_are_chosen_by_name_stage_or_pattern(run):
    result = run("faults", "--list", "times-zero,widen", "ptx-wrap-*", "times-*")
    names = [line.split()[0] for line in result.lines]
    assert (result.status, names) == (0, ["times-zero", "always-widened", "ptx-wrap-skipped"])


@pytest.mark.parametrize("name", ["times-zreo", ","])
def test_a_name_that_matches_nothing_is_bad_usage(run, name):
    result = run("faults", name)
    assert result.status == 2
    assert "--list" in result.err


def test_mutants_cannot_be_chosen_by_name(run):
    result = run("faults", "times-zero", "--mutants", 3)
    assert result.status == 2
    assert "--mutants takes no NAME" in result.err


@pytest.mark.slow
def test_there_is_a_line_for_each_mutant_and_then_the_totals(run):
    result = run("faults", "--mutants", 3, "--budget", "2s", "-j", 1)
    assert all("  ->  " in line for line in result.lines[1:4])
    assert (result.status, result.lines[5]) == (0, "3 mutants with seed 0")
