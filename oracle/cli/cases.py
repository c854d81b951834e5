"""Opening a saved case, choosing its executor and target, and reading its replay's result."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import get_args

from accy import limits
from accy.interop.stablehlo.checks import TOLERANCES, Check
from accy.ir import AccyError, Constant, Program, Target, as_target, require
from oracle.judge import REFERENCE
from oracle.reducer.findings import trial_of
from properties.transforms import Name
from reports import Finding, Report
from reports.cases import CASE, CASES, read_case
from reports.model import Verdict
from reports.reading import errors_in
from reports.stored import REPORT

_MOST_MEMBERS = 256  # of a transform's batch


def open_case(path: Path) -> Finding:
    """The finding saved in a case. `path` is the case's folder, or a file inside it."""
    is_inside = os.path.isfile(path) and os.path.exists(path.parent / CASE)
    folder = path.parent if is_inside else path
    if os.path.isfile(folder / REPORT) and not os.path.exists(folder / CASE):
        raise AccyError("bad_file", f"{folder} is a report. Name a folder in {folder / CASES}.")
    require(os.path.isdir(folder), "bad_file", f"{folder} is not a case's folder")
    finding = read_case(folder)
    with errors_in(folder / CASE):
        require_runnable(finding)
    return replace(finding, origin=str(folder))


def require_runnable(saved: Finding) -> None:
    """Reading a case checks the form of its settings. This checks what they mean."""
    own_target(saved)
    try:
        trial = trial_of(saved)
    except (TypeError, LookupError, ValueError) as error:
        raise AccyError("bad_file", f"its settings are damaged: {error}") from None
    for transform in (derivation.transform for derivation in trial.derivations):
        is_known = transform.name in get_args(Name)
        require(is_known, "bad_file", f"{transform.name!r} is not a transform")
        require(transform.size, "bad_file", "its transform's batch is empty")
        limits.check("members in its transform's batch", transform.size, _MOST_MEMBERS)
    for check in trial.checks:
        fits = isinstance(saved.program, Program) and _fits(check, saved.program)
        require(fits, "bad_file", f"{check.name} at {check.place} does not fit its program")


def _fits(check: Check, program: Program) -> bool:
    types = dict(enumerate(var.type for var in program.body.yields))
    if check.name not in TOLERANCES or check.output not in types:
        return False
    expected = check.expected
    if not isinstance(expected, Constant):
        return types.get(expected) == types[check.output]
    nbytes = expected.type.size * expected.type.format.nbytes
    is_whole = expected.is_uniform or len(expected.data) == nbytes
    return is_whole and expected.type == types[check.output]


def own_executor(saved: Finding) -> str:
    """The executor to replay on. A transform's case uses none, but every run needs one."""
    return "interp" if saved.executor == REFERENCE else saved.executor


def own_target(saved: Finding) -> Target | None:
    name = saved.settings.get("target")
    return None if name is None else as_target(name)


def lacks_reference(saved: Finding) -> bool:
    """Whether the case cannot be judged without something that it does not hold."""
    has_outside = bool(saved.settings.get("has_outside_reference")) and saved.reference is None
    return has_outside or any(map(saved.settings.get, ("needs_whole_program", "needs_function")))


def is_fixed(saved: Finding, replayed: Report) -> bool:
    """Whether the checks that failed now pass. The case as a whole may still be inconclusive."""
    if replayed.findings or replayed.errors or replayed.interrupted or replayed.unavailable:
        return False
    if saved.executor == REFERENCE:
        return replayed.transforms[Verdict.PASSED] > 0
    tally = replayed.executors.get(saved.executor)
    return tally is not None and tally.passed + tally.inconclusive > 0
