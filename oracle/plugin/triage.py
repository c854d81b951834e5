"""One report from all that the tests of a run judged."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import reports
from accy.ir import AccyError
from properties import SUITES
from reports import Report, records
from reports.checkpoints import Checkpoints
from reports.files import PAGE
from reports.stored import REPORT
from reports.wording import printable

# Parts are summed whenever there are this many, to bound the memory of a long run.
_MOST_PARTS = 100
_REQUEST = {"run by": "pytest"}


def pack(heard: Sequence[Report], test: str) -> bytes:
    """A test's reports as one, in a form that xdist can send, and that names the test."""
    part = reports.merge(heard)
    file = test.partition("::")[0]
    cases = Counter(part.cases)
    part.cases.clear()
    for (group, executor, verdict), count in cases.items():
        part.cases[group if group in SUITES else file, executor, verdict] += count
    part.findings = [replace(each, origin=f"{test}: {each.origin}") for each in part.findings]
    return pickle.dumps(part)


class Triage:
    """A finding is known if every test that met it passed, as one that plants a fault does."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._seed = folder, seed
        self._parts: dict[bool, list[Report]] = {True: [], False: []}
        self._reasons: dict[str, str] = {}
        self._checkpoints: Checkpoints | None = None

    def add(self, parcel: bytes, test: str, *, is_expected: bool) -> None:
        part: Report = pickle.loads(parcel)
        if is_expected:
            part.unavailable, part.errors = {}, []
            reason = f"{test} did not fail on it"
            for signature in (finding.signature for finding in part.findings):
                self._reasons[signature] = min(self._reasons.get(signature, reason), reason)
        parts = self._parts[is_expected]
        parts.append(part)
        if len(parts) > _MOST_PARTS:
            parts[:] = [reports.merge(parts)]
        if part.findings and not is_expected:
            with suppress(AccyError):  # the last write will say so
                self._checkpoints = self._checkpoints or Checkpoints(self._folder)
                self._checkpoints.save(self._whole())

    def finish(self, is_interrupted: bool, *, is_wanted: bool) -> str:
        """Write the report, and say in a line what came of it.

        Unless it `is_wanted`, it makes a folder only for a finding, and replaces only pytest's own.
        """
        report = self._whole()
        report.interrupted |= is_interrupted
        if not (is_wanted or self._is_welcome(report)):
            return printable(f"{report.summary}; --accy-out=DIR saves a report")
        try:
            reports.write(report, self._folder)
        except AccyError as error:
            return printable(f"{report.summary}; {error}")
        return printable(f"{report.summary}; see {self._folder / PAGE}")

    def _is_welcome(self, report: Report) -> bool:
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
        whole.request = _REQUEST
        return whole
