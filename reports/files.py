"""A run's folder: report.json, and a folder for each finding's case."""

from __future__ import annotations

import io
import json
import os
import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from accy.ir import AccyError, Array, as_format
from reports.findings import Element, Finding, Mismatch
from reports.model import Report, Tally, Verdict

REPORT, CASE, PROGRAM, INPUTS = "report.json", "case.json", "program.accy", "inputs.npz"

_HEADER = {"format": 1, "tool": "accy"}


def case_folder(finding: Finding) -> PurePosixPath:
    return PurePosixPath("cases", finding.signature)


def claim(folder: Path) -> None:
    """Make sure that a report can go to `folder` without replacing anyone else's file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(folder, error) from None
    report, cases = folder / REPORT, folder / "cases"
    if report.exists() and not _is_ours(report):
        raise AccyError("bad_file", f"{report} is not accy's. Move it, or choose another --out.")
    if cases.exists() and not cases.is_dir():
        raise AccyError("bad_file", f"{cases} is not a folder. Move it, or choose another --out.")


def write(report: Report, folder: Path) -> None:
    """Replace the report in `folder`. A reader finds the old one or the new one, with its cases."""
    claim(folder)
    try:
        for finding in report.findings:
            write_case(finding, folder / case_folder(finding))
        _replace(folder / REPORT, _json(as_json(report)))
        current = {finding.signature for finding in report.findings}
        for marker in folder.glob(f"cases/*/{CASE}"):
            if marker.parent.name not in current and _is_ours(marker, marker.parent.name):
                _remove_case(marker.parent)
    except OSError as error:
        raise _unwritable(folder, error) from None


def as_json(report: Report) -> dict[str, Any]:
    """What report.json holds."""
    return {
        **_HEADER,
        "seed": report.seed,
        "ok": report.ok,
        "summary": report.summary,
        "environment": report.environment,
        "executors": _tallies(report.executors),
        "groups": {group: _tallies(row) for group, row in report.groups.items()},
        "transforms": {verdict: report.transforms[verdict] for verdict in Verdict},
        "findings": [
            {**_finding(finding), "status": "new", "case": str(case_folder(finding))}
            for finding in report.findings
        ],
        "reasons": [
            {"executor": executor, "reason": reason, "cases": count}
            for (executor, reason), count in sorted(report.reasons.items())
        ],
        "undecided": report.undecided,
        "unavailable": report.unavailable,
        "notes": report.notes,
        "errors": report.errors,
        "coverage": [
            {**cell._asdict(), "executors": _tallies(row)} for cell, row in report.coverage.items()
        ],
    }


def _tallies(row: Mapping[str, Tally]) -> dict[str, dict[str, int]]:
    return {executor: tally._asdict() for executor, tally in row.items()}


def _finding(finding: Finding) -> dict[str, Any]:
    plain = "signature kind executor executors stage site cause allowed_by what origin detail"
    plain += " occurrences agreeing settings"
    sizes = zip(("from", "to"), finding.reduced or (), strict=False)
    mismatch = finding.mismatch and _mismatch(finding.mismatch)
    return {
        **{key: getattr(finding, key) for key in plain.split()},
        "mismatch": mismatch,
        "reduced": {end: size._asdict() for end, size in sizes} or None,
    }


def _mismatch(wrong: Mismatch) -> dict[str, Any]:
    lo, hi = map(_element, wrong.expected) if wrong.expected else (None, None)
    return {
        "output": wrong.output,
        "index": wrong.index,
        "inputs": [
            {"name": each.name, "index": each.index, **_element(each.element)}
            for each in wrong.operands
        ],
        "expected": {"lo": lo, "hi": hi, "may_be_nan": wrong.may_be_nan},
        "observed": _element(wrong.observed),
        "ulps": wrong.ulps,
        "count": wrong.count,
        "total": wrong.total,
    }


def _element(element: Element) -> dict[str, str]:
    return {"format": element.format.name, "value": element.value, "bits": element.hex}


def write_case(finding: Finding, case: Path) -> None:
    case.mkdir(parents=True, exist_ok=True)
    # The marker goes first, so that a later run can clear a case that was cut short.
    _replace(case / CASE, _json({**_HEADER, **_finding(finding)}))
    _replace(case / PROGRAM, str(finding.program).encode())
    _replace(case / INPUTS, _npz(finding.named_inputs))


def _remove_case(case: Path) -> None:
    for name in (PROGRAM, INPUTS, CASE):
        (case / name).unlink(missing_ok=True)
    with suppress(OSError):  # someone has put files of their own there
        case.rmdir()


def _is_ours(path: Path, signature: str | None = None) -> bool:
    """Whether accy wrote this JSON file. A case that was copied to another name is a user's."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    is_marked = isinstance(stored, dict) and stored.get("tool") == _HEADER["tool"]
    return is_marked and stored.get("signature") == signature


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def _npz(arrays: Mapping[str, Array]) -> bytes:
    # numpy.savez takes names as keywords, so it cannot store an input that is called "file".
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            format = as_format(array.dtype)
            is_foreign = format.is_narrow and format.dtype != np.float16
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.view(f"V{format.nbytes}") if is_foreign else array)
    return stream.getvalue()


def _replace(path: Path, contents: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(contents)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _unwritable(folder: Path, error: OSError) -> AccyError:
    return AccyError("bad_file", f"cannot write a report to {folder}: {error.strerror}")
