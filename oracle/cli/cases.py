"""A saved case, checked for all that running it relies on."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from accy.ir import SCALAR_OPS, AccyError, Program, as_freedoms, as_target, require
from oracle.shrinking import trial_of
from properties.transforms import Name
from reports import Finding, cases
from reports.records import decode, encode, naming
from reports.stored import REPORT


class _Transform(NamedTuple):
    name: str
    fixed: list[str]
    size: int


class _Settings(NamedTuple):
    target: str | None = None
    allow: tuple[str, ...] = ()
    ulps: dict[str, Any] | None = None
    transform: _Transform | None = None
    has_reference: bool = False
    strict: bool = False


class _Shape(NamedTuple):
    grid: list[int]
    block: list[int]
    shared_bytes: int
    outputs: list[int]


def open_case(path: Path) -> Finding:
    """The finding saved in a case's folder, which `path` is or is a file of."""
    folder = path.parent if path.is_file() and (path.parent / cases.CASE).exists() else path
    if (folder / REPORT).is_file() and not (folder / cases.CASE).exists():
        raise AccyError("bad_file", f"{folder} is a report. Name a folder in {folder / 'cases'}.")
    require(folder.is_dir(), "bad_file", f"{folder} is not a case's folder")
    finding = cases.read_case(folder)
    with naming(folder / cases.CASE):
        require_runnable(finding)
    return replace(finding, origin=str(folder))


def require_runnable(finding: Finding) -> None:
    settings: _Settings = decode(_Settings, encode(finding.settings), "settings")
    if settings.target is not None:
        as_target(settings.target)
    as_freedoms(settings.allow)
    for op, ulps in (settings.ulps or {}).items():
        is_valid = op.partition(" ")[0] in SCALAR_OPS and type(ulps) in (int, float) and ulps >= 0
        require(is_valid, "bad_file", f"{op!r} cannot have {ulps!r} ulps")
    if transform := settings.transform:
        is_valid = transform.name in get_args(Name)
        require(is_valid, "bad_file", f"{transform.name!r} is not a transform")
    if not isinstance(finding.program, Program):
        decode(_Shape, encode(finding.settings), "settings")
    try:
        trial_of(finding)
    except (TypeError, LookupError) as error:
        raise AccyError("bad_file", f"its settings are damaged: {error!r}") from None
