"""Collecting the reports of a pytest session into one."""

from __future__ import annotations

import itertools
import pickle
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import reports
from accy.ir import AccyError
from oracle.running.environment import must_judge
from properties import SUITES
from reports import Report, records
from reports.checkpoints import Checkpoints
from reports.files import PAGE, reserved
from reports.stored import REPORT
from reports.wording import printable

# Parts are summed whenever there are this many, to bound the memory of a long run.
_MOST_PARTS = 100
_REQUEST = {"run by": "pytest"}


def pack(heard: Sequence[Report], test: str) -> bytes:
    """A test's reports as one, in a form that xdist can send, and that names the test."""
    part = reports.merge(heard)
    # Groups are about to become files, so what each call left unjudged is settled here.
    open_calls = [each for each in heard if not (each.is_complete or each.unavailable)]
    part.unjudged = {f"a program in {test}": each.gaps[0] for each in open_calls}
    part.decided, part.named_executors = +part.decided, frozenset()
    file = test.partition("::")[0]
    cases = Counter(part.cases)
    part.cases.clear()
    for (group, executor, verdict), count in cases.items():
        part.cases[group if group in SUITES else file, executor, verdict] += count
    part.findings = [replace(each, origin=f"{test}: {each.origin}") for each in part.findings]
    return pickle.dumps(part)


class Triage:
    """A finding is known if every test that met it passed, as one that plants a fault does."""

    def __init__(self, folder: Path, seed: int, on: Sequence[str]) -> None:
        self._folder, self._seed, self._on = folder, seed, frozenset(on)
        self._reservation: ExitStack | None = None
        self._parts: dict[bool, list[Report]] = {True: [], False: []}
        self._reasons: dict[str, str] = {}
        self._checkpoints: Checkpoints | None = None

    def add(self, parcel: bytes, test: str, *, is_expected: bool, is_wanted: bool) -> None:
        part: Report = pickle.loads(parcel)
        if is_wanted:
            with suppress(AccyError):  # the last write will say so
                self._reserve()
        if is_expected:
            reason = f"{test} did not fail on it"
            for signature in (finding.signature for finding in part.findings):
                self._reasons[signature] = min(self._reasons.get(signature, reason), reason)
        parts = self._parts[is_expected]
        parts.append(part)
        if len(parts) > _MOST_PARTS:
            parts[:] = [reports.merge(parts)]
        if part.findings and not is_expected:
            with suppress(AccyError):
                self._checkpoints = self._checkpoints or Checkpoints(self._folder)
                self._checkpoints.save(self._whole())

    @property
    def has_idle_executor(self) -> bool:
        """Whether an executor that --accy-on named could not run, or judged nothing."""
        whole = self._whole()
        return bool(self._on & whole.unavailable.keys() or whole.idle_executors)

    def finish(self, is_interrupted: bool, *, is_wanted: bool) -> str:
        """Write the report, and say in a line what came of it.

        Unless it `is_wanted`, it makes a folder only for a finding, and replaces only pytest's own.
        """
        report = self._whole()
        report.interrupted |= is_interrupted
        if not (is_wanted or self._may_write(report)):
            return printable(f"{report.summary}; --accy-out=DIR saves a report")
        try:
            with self._reserve():
                reports.write(report, self._folder)
        except AccyError as error:
            return printable(f"{report.summary}; {error}")
        return printable(f"{report.summary}; see {self._folder / PAGE}")

    def _reserve(self) -> ExitStack:
        """If another run has the folder, this one takes DIR-2, DIR-3 and so on."""
        first, numbers = self._folder.resolve(), itertools.count(2)
        while self._reservation is None:
            try:
                stack = ExitStack()
                stack.enter_context(reserved(self._folder))
                self._reservation = stack
            except AccyError as error:
                if error.kind != "busy":
                    raise
                self._folder = first.with_name(f"{first.name}-{next(numbers)}")
        return self._reservation

    def _may_write(self, report: Report) -> bool:
        with suppress(AccyError):
            return bool(records.read_file(self._folder / REPORT).get("request") == _REQUEST)
        return bool(report.findings)

    def _whole(self) -> Report:
        failed = self._parts[False]
        new = {finding.signature for part in failed for finding in part.findings}
        passed = [
            replace(part, findings=[each for each in part.findings if each.signature not in new])
            for part in self._parts[True]
        ]
        whole = reports.merge([*failed, *passed])
        seeds = {whole.seed, *whole.other_seeds}
        whole.seed, whole.other_seeds = self._seed, tuple(sorted(seeds - {self._seed}))
        whole.known = {key: why for key, why in self._reasons.items() if key not in new}
        whole.executor_names = tuple(sorted(whole.executor_names))
        whole.notes.sort()
        whole.request, whole.named_executors = _REQUEST, must_judge(self._on)
        return whole
