"""`accy check --standard accuracy`, and the replay of what it finds."""

from pathlib import Path

LAUNCH = """
import accy
import oracle
from accy import kernel as k

@k.define(*[k.buffer(accy.f32, 128)] * 4, block=128, grid=1)
def distribute(out, a, b, c):
    at = k.thread_id()
    out[at] = (a[at] * c[at] - b[at] * c[at]) * {factor}

spec = accy.spec(accy.f32, n=128)
_reference = accy.trace(lambda a, b, c: (a - b) * c, spec, spec, spec)
launch = oracle.Launch(distribute, args=[spec] * 4, outputs=[0], reference=_reference)
"""
CHECK = "check", "model.py", "--on", "interp"


def test_another_formula_passes_only_the_accuracy_standard(run):
    Path("model.py").write_text(LAUNCH.format(factor=1.0))
    assert run(*CHECK, "--cases", "1").status == 1
    result = run(*CHECK, "--standard", "accuracy")
    assert result.status == 0
    assert "statistical" in result.lines[-1]
    assert result.report["request"]["standard"] == "accuracy"


def test_finding_replays_under_its_standard_and_is_not_reduced(run):
    Path("model.py").write_text(LAUNCH.format(factor=1.005))
    result = run(*CHECK, "--standard", "accuracy", "--seed", "4", "--allow", "bf16_accumulator")
    (detail,) = (line for line in result.lines if line.startswith("detail"))
    assert result.status == 1
    assert "by a scale factor of 1.005" in detail
    (case,) = map(str, Path("accy-report/cases").iterdir())
    replayed = run("replay", case)
    assert replayed.status == 1
    assert {detail, "verdict statistical, with seed 4"} <= set(replayed.lines)
    assert "A statistical finding is not reduced" in run("reduce", case).out


def test_bad_options_are_refused(run):
    Path("model.py").write_text(LAUNCH.format(factor=1.0))
    for arguments, words in [
        ((*CHECK, "--standard", "accurate"), "default or accuracy"),
        ((*CHECK, "--allow", "bf16"), "cannot be allowed"),
        ((*CHECK, "--allow", "f16_accumulator"), "accuracy"),
        (("check", "--standard", "accuracy"), "not for the suites"),
    ]:
        result = run(*arguments)
        assert result.status == 2
        assert words in " ".join(result.err.split())
