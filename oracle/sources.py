"""Finding the programs and launches in users' files and folders."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TypeAlias

from accy.interop.importing import CHARACTERS, Imported, for_checking
from accy.ir import AccyError, Kernel, Program, limits, load, require
from properties import Launch

Definition: TypeAlias = Program | Launch | Kernel

_SUFFIXES = (".py", ".accy", ".mlir")
_NOT_SOURCES = ("pyvenv.cfg", "report.json")
# The kinds of error with which a well-formed StableHLO file is refused.
_REFUSALS = ("unsupported", "limit")
# In one value of a StableHLO file. The reference holds several copies of each, in f64.
_MOST_ELEMENTS = 1 << 26
# The top-level modules that scripts were the first to import.
_IMPORTED: set[str] = set()


@dataclass(frozen=True)
class Source:
    """A name in a file. It stands for its definition in a worker, where no function can be sent."""

    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path}::{self.name}"

    def load(self) -> Definition:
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
            found = _checkable(select(str(file)))
        except AccyError as error:
            if not (_is_mlir(file) and error.kind in _REFUSALS):
                raise
            refusals.append(f"refused {error}")
            continue
        sources += found
        notes += [] if found else [f"{file} has nothing to check"]
    if refusals:
        refusals.insert(
            0, f"{len(refusals):,} of the {len(files):,} files in {folder} were refused"
        )
        require(sources, "unsupported", "\n".join(refusals))
    return sources, notes + refusals


def select(path: str) -> list[Source]:
    """All that a file defines, kernels too, or the one that FILE::NAME names."""
    file, _, name = path.partition("::")
    defined = definitions(Path(file))
    if not name:
        first_names = {id(value): key for key, value in reversed([*defined.items()])}
        return [Source(Path(file), key) for key in defined if key in first_names.values()]
    if name not in defined:
        known = ", ".join(defined) or "none"
        raise AccyError("bad_file", f"{file} has no program or launch {name!r}; it has {known}")
    return [Source(Path(file), name)]


@functools.cache
def definitions(path: Path) -> Mapping[str, Definition | Imported]:
    """The file's programs, launches and kernels by name. A script runs once in each process."""
    if not os.path.isfile(path):
        why = "it is not a file" if os.path.exists(path) else "there is no such file"
        raise AccyError("bad_file", f"cannot read {path}: {why}")
    if path.suffix.lower() not in _SUFFIXES:
        raise AccyError("bad_file", f"{path} is neither a .py nor an .accy file, nor an .mlir one")
    if _is_mlir(path):
        return _imports(path)
    if path.suffix.lower() == ".accy":
        function = load(path)
        return {function.name: function}
    return {name: value for name, value in _run(path).items() if isinstance(value, Definition)}


def _is_mlir(path: Path) -> bool:
    return path.suffix.lower() == ".mlir"


def _imports(path: Path) -> dict[str, Imported]:
    try:
        limits.check(f"bytes in {path}", path.stat().st_size, CHARACTERS)
        return for_checking(path.read_text(encoding="utf-8"), str(path))
    except OSError as error:
        raise AccyError("bad_file", f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise AccyError("bad_file", f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except AccyError as error:
        # With debug information, the line is one of the code that the file was made from.
        where = error.source
        if where is None:
            raise
        place = f"{path}:{where.line}" if where.file == str(path) else f"{path}: {where}"
        raise AccyError(error.kind, f"{place}: {error.message}") from None


def _require_modest(program: Program, path: Path) -> None:
    """A line of text can declare a tensor that no memory holds."""
    made = [(op.source, var) for op in program.body.walk() for var in op.results]
    for source, var in (*made, *((None, var) for var in program.body.params)):
        if (count := math.prod(var.shape)) > _MOST_ELEMENTS:
            raise AccyError(
                "limit",
                f"{path}{f':{source.line}' if source else ''}: {var.type} is too large to judge: "
                f"{count:,} elements, where the limit is {_MOST_ELEMENTS:,}",
            )


def _checkable(sources: Sequence[Source]) -> list[Source]:
    for source in sources:
        if source.imported:
            _require_modest(source.imported.program, source.path)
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
    try:
        with _beside(path), contextlib.chdir("."), contextlib.redirect_stdout(sys.stderr):
            return runpy.run_path(str(path), run_name="__accy__")
    except (Exception, SystemExit) as error:
        raise AccyError("bad_file", _explain(path, error)) from None
    finally:
        sys.argv = arguments


@contextlib.contextmanager
def _beside(script: Path) -> Iterator[None]:
    """Imports come from the script's folder first, even if another script's had the same names."""
    folder = str(script.resolve().parent)
    for top in _IMPORTED & sys.modules.keys():
        own = PathFinder.find_spec(top, [folder])
        if own and own.origin not in (None, getattr(sys.modules[top], "__file__", None)):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]
    before = set(sys.modules)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        _IMPORTED.update(name for name in sys.modules.keys() - before if "." not in name)
        # Workers inherit the path, and a select.py at its head would hide Python's own from them.
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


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
