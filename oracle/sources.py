"""Finding the programs and launches in users' files and folders."""

from __future__ import annotations

import contextlib
import functools
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from accy.ir import AccyError, Kernel, Program, load
from properties import Launch

Definition: TypeAlias = Program | Launch | Kernel

_SUFFIXES = (".py", ".accy")
_NOT_SOURCES = ("pyvenv.cfg", "report.json")


@dataclass(frozen=True)
class Source:
    """A name in a file. It stands for its definition in a worker, where no function can be sent."""

    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path}::{self.name}"

    def load(self) -> Definition:
        return definitions(self.path)[self.name]


def find(paths: Sequence[str]) -> tuple[list[Source], list[str]]:
    """The programs and launches in files, folders and FILE::NAMEs, and notes on what had none."""
    sources: list[Source] = []
    notes = []
    for path in paths:
        if os.path.isdir(path):
            found = {file: _checkable(select(str(file))) for file in _files(Path(path))}
            notes += [f"{file} has nothing to check" for file in found if not found[file]]
            here = [source for each in found.values() for source in each]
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


def select(path: str) -> list[Source]:
    """All that a file defines, kernels too, or the one that FILE::NAME names."""
    file, _, name = path.partition("::")
    defined = definitions(Path(file))
    if not name:
        first_names = {id(value): key for key, value in reversed(defined.items())}
        return [Source(Path(file), key) for key in defined if key in first_names.values()]
    if name not in defined:
        known = ", ".join(defined) or "none"
        raise AccyError("bad_file", f"{file} has no program or launch {name!r}; it has {known}")
    return [Source(Path(file), name)]


@functools.cache
def definitions(path: Path) -> dict[str, Definition]:
    """The file's programs, launches and kernels by name. A script runs once in each process."""
    if not os.path.isfile(path):
        why = "it is not a file" if os.path.exists(path) else "there is no such file"
        raise AccyError("bad_file", f"cannot read {path}: {why}")
    if path.suffix.lower() not in _SUFFIXES:
        raise AccyError("bad_file", f"{path} is neither a .py nor an .accy file")
    if path.suffix.lower() == ".accy":
        function = load(path)
        return {function.name: function}
    return {name: value for name, value in _run(path).items() if isinstance(value, Definition)}


def _checkable(sources: Sequence[Source]) -> list[Source]:
    return [source for source in sources if not isinstance(source.load(), Kernel)]


def _files(folder: Path) -> Iterator[Path]:
    """Source files at any depth, but not hidden ones, nor those of an environment or a report."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.suffix.lower() in _SUFFIXES and path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            is_foreign = any((path / marker).exists() for marker in _NOT_SOURCES)
            yield from () if is_foreign else _files(path)


def _run(path: Path) -> dict[str, object]:
    """A script's globals. It sees its folder and no arguments, but is not `__main__`."""
    arguments, sys.argv = sys.argv, [str(path)]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with contextlib.chdir("."), contextlib.redirect_stdout(sys.stderr):
            return runpy.run_path(str(path), run_name="__accy__")
    except (Exception, SystemExit) as error:
        raise AccyError("bad_file", _explain(path, error)) from None
    finally:
        sys.argv = arguments


def _explain(path: Path, error: BaseException) -> str:
    if isinstance(error, AccyError) and error.source:
        return str(error)
    if isinstance(error, SyntaxError):
        line = f":{error.lineno}" if error.lineno else ""
        return f"{error.filename or path}{line}: {type(error).__name__}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
    place = f"{path}{lines[-1] if lines else ''}"
    if isinstance(error, SystemExit):
        return f'{place}: the script exits. Put that under `if __name__ == "__main__":`.'
    label = "" if isinstance(error, AccyError) else f"{type(error).__name__}: "
    return f"{place}: {label}{error}"
