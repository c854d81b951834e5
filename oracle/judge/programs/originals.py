"""Judging the PyTorch function that a program was imported from.

Its kernels may use other formulas than the program does, so the accuracy standard applies.
"""

from __future__ import annotations

from dataclasses import replace

from accy.ir import Program
from oracle.executors.subject import Original
from oracle.judge.outcomes import Outcome, Trial
from oracle.judge.programs import ProgramJudge
from reports.model import Verdict
from reports.settings import Standard

_EXTREME = "on such extreme inputs, another formula for the same function may give another result"


def outcome(trial: Trial, program: Program, executor: Original) -> Outcome:
    """That standard is not made for extreme inputs, so a failure on those needs more evidence.

    The result must also be outside its enclosure, and the uncompiled function's inside it.
    """
    found = ProgramJudge(replace(trial, standard=Standard.ACCURACY), program).outcome(executor)
    if trial.is_realistic or not any(fault.kind == "wrong_value" for fault in found.faults):
        return found
    wrong = [at for at, each in enumerate(found.verdicts) if each is Verdict.FAILED]
    if executor.uncompiled:
        exact = ProgramJudge(replace(trial, only_enclosures=True), program)
        own, eager = (exact.outcome(each).verdicts for each in (executor, executor.uncompiled))
        if any(own[at] is Verdict.FAILED and eager[at] is Verdict.PASSED for at in wrong):
            return found
    verdicts = [Verdict.INCONCLUSIVE if at in wrong else x for at, x in enumerate(found.verdicts)]
    return replace(found, verdicts=verdicts, faults=(), reason=_EXTREME)
