"""pytest's `cuda` marker. Many projects have their own, so it is accy's only where accy is used."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import pytest

from accy_startup.imports import imports_accy, neighbours_imported, why_hidden

_LINE = "cuda: needs a real GPU, and is skipped by accy without one"
_FIXTURE = re.compile(rb"\baccy_(device|batch|seed|profile)\b")


def register(config: pytest.Config) -> None:
    if not _declarations(config):
        config.addinivalue_line("markers", _LINE)


def register_for(file: Path, config: pytest.Config) -> None:
    """Call it before `file` is imported, since that is when --strict-markers looks."""
    if not _declarations(config) and b"cuda" in file.read_bytes() and _uses_accy(file, config):
        register(config)


def why_skipped(item: pytest.Item) -> str:
    """Why a test that has accy's marker cannot run here; nothing for any other test."""
    config = item.config
    is_marked = item.get_closest_marker("cuda") and _declarations(config) <= {_LINE}
    return _why_no_gpu() if is_marked and _uses_accy(item.path, config) else ""


def _declarations(config: pytest.Config) -> set[str]:
    return {line for line in config.getini("markers") if re.match(r"\s*cuda\s*([:(]|$)", line)}


def _uses_accy(file: Path, config: pytest.Config) -> bool:
    root = config.rootpath
    conftests = (each / "conftest.py" for each in file.parents if each.is_relative_to(root))
    return any(_file_uses_accy(each, root) for each in (file, *conftests))


@functools.cache
def _file_uses_accy(file: Path, root: Path) -> bool:
    if not file.is_file():
        return False
    if _FIXTURE.search(file.read_bytes()):
        return True
    helpers = (each for files in neighbours_imported(file).values() for each in files)
    return not why_hidden() and any(imports_accy(each, [file.parent]) for each in (file, *helpers))


@functools.cache
def _why_no_gpu() -> str:
    import accy

    try:
        accy.device("cuda")
    except accy.AccyError as error:
        return str(error)
    return ""
