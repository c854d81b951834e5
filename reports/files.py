"""Writing a run's folder, so that at every moment it holds one whole report.

Nothing is replaced or deleted unless it has accy's mark, or is listed by a case that does and
is still as accy wrote it.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from accy.host.float_mode import in_default_mode
from accy.ir import AccyError, require
from reports import records
from reports.cases import CASES, case_files, is_edited, written_files
from reports.findings import Finding
from reports.junit import as_junit
from reports.page import as_page
from reports.reading import contains_mark, is_plain
from reports.report import Report
from reports.stored import REPORT, as_json

PAGE = "report.html"
_JUNIT, _LAST_FINISHED = "junit.xml", "last-finished"

# A file and its contents, or None to delete it.
_Step: TypeAlias = tuple[Path, bytes | None]

_MARKS = {
    REPORT: records.MARK,
    PAGE: rb'<meta name="generator" content="accy">',
    _JUNIT: rb"<!-- written by accy -->",
}
_STAGING, _SPARE, _RERUN = ".accy-staging-", ".next-", ".rerun-"
_ENDINGS = rf"({re.escape(_RERUN)}\d+)?({re.escape(_SPARE)}\w+)?"

# The folders that this process has reserved, as (device, inode, thread).
_reserved: set[tuple[int, int, int]] = set()


def claim(folder: Path) -> None:
    """Make sure that a report can go to `folder` without replacing anyone else's file."""
    with _writing(folder):
        if folder.is_file():
            raise AccyError("bad_file", f"cannot write a report to {folder}: it is a file")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        _require_vacant(folder)


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Claim `folder`, and refuse it to other runs meanwhile, where the file system has locks."""
    claim(folder)
    with _writing(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    status = os.fstat(descriptor)
    key = status.st_dev, status.st_ino, threading.get_ident()
    is_outermost = key not in _reserved
    try:
        if is_outermost:
            _lock(descriptor, folder)
            _reserved.add(key)
        yield
    finally:
        if is_outermost:
            _reserved.discard(key)
            with suppress(OSError):  # a forked child would keep the lock
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        message = f"another run is writing to {folder}. Wait for it, or choose another --out."
        raise AccyError("busy", message) from None
    except OSError:
        pass


@in_default_mode
def write(report: Report, folder: str | Path) -> None:
    """Replace the report in `folder`. If that fails, a finished one is left as it was."""
    folder = Path(folder)
    with reserved(folder), _writing(folder):
        for leftover in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        report.case_names = _case_names(report, folder)
        views = {folder / _JUNIT: as_junit(report), folder / PAGE: as_page(report)}
        try:
            _commit(folder, itertools.chain(_steps(report, folder), views.items()))
        except OSError:
            # The findings may fit without the forms that `accy report` can make again.
            if not _is_finished(folder):
                _commit(folder, _steps(report, folder))
                _remove(views)
            raise
        _remove_cases(folder, but={report.case_folder(x.finding).name for x in report.entries})
        if not report.interrupted:
            _remove_report(folder / _LAST_FINISHED)


def write_case(finding: Finding, case: Path) -> None:
    with _writing(case):
        case.mkdir(parents=True, exist_ok=True)
        _commit(case, _case_steps(finding, case))


def _case_names(report: Report, folder: Path) -> dict[str, str]:
    """A case that a user has edited stays where it is, so its finding gets another folder."""
    renamed = {}
    for signature in (entry.finding.signature for entry in report.entries):
        if is_edited(folder / CASES / signature):
            names = (f"{signature}{_RERUN}{number}" for number in itertools.count(1))
            renamed[signature] = next(x for x in names if not is_edited(folder / CASES / x))
    return renamed


def _steps(report: Report, folder: Path) -> Iterator[_Step]:
    """The files to put in place. After each, report.json names only cases that are whole."""
    if report.interrupted and _is_finished(folder):
        yield from _copy(folder, folder / _LAST_FINISHED)
    cases = {entry.finding: report.case_folder(entry.finding) for entry in report.entries}
    changed = [finding for finding, case in cases.items() if not _is_saved(finding, folder / case)]
    # A case's files cannot be replaced all at once, so meanwhile the report points at a spare.
    spares = {
        finding.signature: PurePosixPath(f"{cases[finding]}{_SPARE}{secrets.token_hex(4)}")
        for finding in changed
        if (folder / cases[finding]).exists()
    }
    for finding in changed:
        yield from _case_steps(finding, folder / spares.get(finding.signature, cases[finding]))
    if spares:
        yield folder / REPORT, as_json(report, spares)
    for finding in changed:
        if finding.signature in spares:
            yield from _case_steps(finding, folder / cases[finding])
    yield folder / REPORT, as_json(report)


def _is_saved(finding: Finding, case: Path) -> bool:
    files = case_files(finding, case.name).items()
    return all(_holds(case / name, contents) for name, contents in files)


def _holds(file: Path, contents: bytes) -> bool:
    return is_plain(file) and file.stat().st_size == len(contents) and file.read_bytes() == contents


def _case_steps(finding: Finding, case: Path) -> Iterator[_Step]:
    _require_folder(case)
    _, ours = written_files(case)
    # Beside a new case.json, the old files would look edited if the run were killed here.
    yield from ((file, None) for file in ours[:-1])
    for name, contents in case_files(finding, case.name).items():
        _require_ours(case / name, case / name in ours or _holds(case / name, contents))
        yield case / name, contents


def _is_finished(folder: Path) -> bool:
    with suppress(AccyError):
        return not records.read_file(folder / REPORT).get("interrupted")
    return False


def _copy(folder: Path, copy: Path) -> Iterator[_Step]:
    _require_folder(copy)
    _require_vacant(copy)
    cases = (files for case, files in _cases(folder) if not is_edited(copy / CASES / case.name))
    for file in [*itertools.chain(*cases), *_marked(folder)]:
        target = copy / file.relative_to(folder)
        if file.parent != folder:
            _require_folder(target.parent)
            _require_ours(target, target in written_files(target.parent)[1])
        yield target, file.read_bytes()


def _commit(folder: Path, steps: Iterable[_Step]) -> None:
    """Write every file aside, which is where a full disk shows, and only then move them in."""
    made: list[Path] = []
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
        moves: list[tuple[Path | None, Path]] = []
        try:
            for path, contents in steps:
                staged = None
                if contents is not None:
                    staged = Path(staging, str(len(moves)))
                    staged.write_bytes(contents)
                moves.append((staged, path))
            for _, path in moves:
                made += reversed([parent for parent in path.parents if not parent.exists()])
                path.parent.mkdir(parents=True, exist_ok=True)
        except BaseException:
            _remove(folders=reversed(made))
            raise
        for staged, path in moves:
            if staged is None:
                path.unlink(missing_ok=True)
            else:
                staged.replace(path)


def _marked(folder: Path) -> list[Path]:
    """Those of the report's three files that are there and are accy's."""
    return [folder / name for name, mark in _MARKS.items() if contains_mark(folder / name, mark)]


def _cases(folder: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each case that a run wrote, with its files. One copied to another name is a user's."""
    if not (folder / CASES).is_symlink():
        for case in sorted(folder.glob(f"{CASES}/*")):
            signature, files = written_files(case)
            if files and re.fullmatch(re.escape(signature) + _ENDINGS, case.name):
                yield case, files


def _remove_cases(folder: Path, but: set[str]) -> None:
    for case, files in _cases(folder):
        if case.name not in but and not is_edited(case):
            _remove(files, [case])


def _remove_report(folder: Path) -> None:
    if not folder.is_symlink() and (files := _marked(folder)):
        _remove(files)
        for case, files in _cases(folder):
            original = folder.parent / CASES / case.name
            if not is_edited(case) or all(_holds(original / x.name, x.read_bytes()) for x in files):
                _remove(files, [case])
        _remove(folders=[folder / CASES, folder])


def _remove(files: Iterable[Path] = (), folders: Iterable[Path] = ()) -> None:
    for file in files:
        file.unlink(missing_ok=True)
    for folder in folders:
        with suppress(OSError):  # someone has put files of their own there
            folder.rmdir()


def _require_vacant(folder: Path) -> None:
    ours = _marked(folder)
    for name in _MARKS:
        _require_ours(folder / name, folder / name in ours)
    _require_folder(folder / CASES)


def _require_folder(path: Path) -> None:
    _require_ours(path, path.is_dir() and not path.is_symlink())


def _require_ours(path: Path, is_ours: bool) -> None:
    message = f"{path} is not accy's. Move it, or choose another --out."
    require(is_ours or not os.path.lexists(path), "bad_file", message)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AccyError("bad_file", f"cannot write to {folder}: {error.strerror}") from None
