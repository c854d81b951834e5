"""Finding the programs and launches in users' files and folders."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from accy.interop.importing import Imported, for_checking
from accy.ir import AccyError, Kernel, Program, load, read_text, require
from oracle.judge.sizes import require_modest
from oracle.scripts import run_script
from properties import Launch
from reports.reading import naming
from reports.stored import REPORT

_Definition: TypeAlias = Program | Launch | Kernel

_SUFFIXES = (".py", ".accy", ".mlir")
_ADVICE = {
    suffix: f". In a .py file, put fakegpu.{reader}(Path(...)) in an oracle.Launch."
    for suffix, reader in ((".cu", "from_cuda"), (".ptx", "from_ptx"))
}
_NOT_SOURCES = ("pyvenv.cfg", REPORT)
# The kinds of error with which a well-formed StableHLO file is refused.
_REFUSALS = ("unsupported", "limit")


@dataclass(frozen=True)
class Source:
    """A name in a file. It stands for its definition in a worker, where no function can be sent."""

    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path}::{self.name}"

    def load(self) -> _Definition:
        found = definitions(self.path)[self.name]
        return found.program if isinstance(found, Imported) else found

    @property
    def imported(self) -> Imported | None:
        """With the recorded inputs and the checks, if it is from a StableHLO file."""
        found = definitions(self.path)[self.name]
        return found if isinstance(found, Imported) else None


def find(paths: Sequence[str]) -> tuple[list[Source], list[str]]:
    """The programs and launches in files, folders and FILE::NAMEs, and notes on what had none."""
    sources: list[Source] = []
    notes = []
    for path in paths:
        if os.path.isdir(path):
            here, remarks = _in_folder(Path(path))
            notes += remarks
        else:
            here = _checkable(select(path))
        if not here:
            raise AccyError(
                "nothing_to_check",
                f"{path} has nothing to check. "
                "Name a program, p = accy.trace(...), or a launch, l = oracle.Launch(kernel, ...).",
            )
        sources += here
    return list(dict.fromkeys(sources)), notes


def _in_folder(folder: Path) -> tuple[list[Source], list[str]]:
    """A StableHLO file that is refused is counted and named, and does not stop the others."""
    sources, notes, refusals = [], [], []
    files = list(_files(folder))
    for file in files:
        try:
            found = _checkable(_everything(file))
        except AccyError as error:
            if not (_is_mlir(file) and error.kind in _REFUSALS):
                raise
            refusals.append(f"refused {error}")
            continue
        sources += found
        if not found:
            notes.append(f"{file} has nothing to check")
    if refusals:
        total = f"{len(refusals):,} of the {len(files):,} files in {folder} were refused"
        refusals.insert(0, total)
        require(sources, "unsupported", "\n".join(refusals))
    return sources, notes + refusals


def select(path: str) -> list[Source]:
    """All that a file defines, kernels too, or the one that FILE::NAME names."""
    file, _, name = path.partition("::")
    if not name or os.path.isfile(path):
        return _everything(Path(path.removesuffix("::")))
    defined = definitions(Path(file))
    if name not in defined:
        known = ", ".join(defined) or "none"
        raise AccyError("bad_file", f"{file} has no program or launch {name!r}; it has {known}")
    return [Source(Path(file), name)]


def _everything(file: Path) -> list[Source]:
    """What has several names counts once, by the first."""
    names: dict[int, str] = {}
    for name, value in definitions(file).items():
        names.setdefault(id(value), name)
    return [Source(file, name) for name in names.values()]


@functools.cache
def definitions(path: Path) -> Mapping[str, _Definition | Imported]:
    """The file's programs, launches and kernels by name. A script runs once in each process."""
    if not os.path.isfile(path):
        why = "it is not a file" if os.path.exists(path) else "there is no such file"
        raise AccyError("bad_file", f"cannot read {path}: {why}")
    if path.suffix.lower() not in _SUFFIXES:
        advice = _ADVICE.get(path.suffix.lower(), "")
        raise AccyError("bad_file", f"{path} is not a .py, .accy or .mlir file{advice}")
    if _is_mlir(path):
        text = read_text(path)
        with _placing(path):
            return for_checking(text, str(path))
    if path.suffix.lower() == ".accy":
        function = load(path)
        return {function.name: function}
    return {
        name: value for name, value in run_script(path).items() if isinstance(value, _Definition)
    }


def _is_mlir(path: Path) -> bool:
    return path.suffix.lower() == ".mlir"


def _checkable(sources: Sequence[Source]) -> list[Source]:
    """All but bare kernels, which have no arguments to run on."""
    checkable = []
    for source in sources:
        if not isinstance(function := source.load(), Kernel):
            with _placing(source.path):
                require_modest(function)
            checkable.append(source)
    return checkable


@contextmanager
def _placing(path: Path) -> Iterator[None]:
    """An error names `path`. Its own line may be in another file, which `path` was made from."""
    try:
        yield
    except AccyError as error:
        where = error.source
        if where and Path(where.file).name == path.name:
            raise AccyError(error.kind, f"{path}:{where.line}: {error.message}") from None
        message = str(error).removeprefix(f"{path}: ")
        raise AccyError(error.kind, f"{path}: {message}") from None


def _files(folder: Path) -> Iterator[Path]:
    """Source files at any depth, but not hidden ones, nor those of an environment or a report."""
    with naming(folder):
        paths = sorted(folder.iterdir())
    for path in paths:
        if path.name.startswith("."):
            continue
        if path.suffix.lower() in _SUFFIXES and path.is_file():
            yield path
        elif path.is_dir() and not (path.is_symlink() or _is_foreign(path)):
            yield from _files(path)


def _is_foreign(folder: Path) -> bool:
    return any(os.path.exists(folder / marker) for marker in _NOT_SOURCES)
