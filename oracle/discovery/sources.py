"""Finding the programs and launches in users' files and folders."""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, starmap
from pathlib import Path
from typing import TypeAlias

from accy.host.files import read_text
from accy.interop.stablehlo.reading import Imported, for_checking
from accy.ir import AccyError, Kernel, Program, find_custom_call, load, require
from accy.ptx_kernel import PtxKernel
from oracle.discovery.folders import FOREIGN_READERS, SUFFIXES, search
from oracle.discovery.scripts import held, run_script
from oracle.judge.sizes import require_within_limits
from properties import Launch
from reports import wording
from reports.settings import Standard

_Definition: TypeAlias = Program | Launch | Kernel | PtxKernel

_ADVICE = {
    suffix: f". In a .py file, put fakegpu.{reader}(Path(...)) in an oracle.Launch."
    for suffix, reader in FOREIGN_READERS.items()
}
# The kinds of error with which a well-formed StableHLO file is refused.
_REFUSALS = ("unsupported", "limit")


@dataclass(frozen=True)
class Source:
    """A name in a file. Workers load the definition from this, since functions do not pickle."""

    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path}::{self.name}"

    def load(self) -> _Definition:
        found = contents(self.path).definitions[self.name]
        return found.program if isinstance(found, Imported) else found

    @property
    def imported(self) -> Imported | None:
        """With the recorded inputs and the checks, if it is from a StableHLO file."""
        found = contents(self.path).definitions[self.name]
        return found if isinstance(found, Imported) else None


@dataclass(frozen=True)
class Contents:
    """A file's programs, launches and kernels by name, and notes on what may hold more."""

    definitions: Mapping[str, _Definition | Imported]
    notes: Sequence[str] = ()


@dataclass
class Found:
    """The programs and launches, notes on what had none, and why others cannot be judged."""

    sources: list[Source] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unjudged: dict[str, str] = field(default_factory=dict)


def find(paths: Sequence[str], standard: Standard = Standard.DEFAULT) -> Found:
    """What there is to check in files, folders and FILE::NAMEs."""
    found = Found()
    defined: list[Source] = []
    for path in paths:
        remarks = len(found.notes)
        here = _in_folder(Path(path), found, standard) if os.path.isdir(path) else select(path)
        if os.path.isfile(path):
            found.notes += contents(Path(path)).notes
        if not (checkable := _checkable(here, standard)):
            skipped = "".join(f" {note.rstrip('.')}." for note in found.notes[remarks:][:3])
            raise AccyError(
                "nothing_to_check",
                f"{path} has nothing to check.{skipped} "
                "Name a program, p = accy.trace(...), or a launch, l = oracle.Launch(kernel, ...).",
            )
        found.sources += checkable
        defined += here
    found.sources = list(dict.fromkeys(found.sources))
    _account_for_kernels(defined, found)
    return found


def _in_folder(folder: Path, found: Found, standard: Standard) -> list[Source]:
    """A StableHLO file that is refused leaves the run incomplete, but does not stop the others."""
    listing = search(folder)
    found.notes += listing.notes
    found.unjudged |= dict.fromkeys(map(str, listing.broken), "it is a broken link")
    sources, refusals = [], []
    for file in listing.files:
        try:
            _checkable(here := _everything(file), standard)
        except AccyError as error:
            if not (_is_mlir(file) and error.kind in _REFUSALS):
                raise
            refusals.append(f"refused {error}")
            found.unjudged[str(file)] = str(error)
            continue
        sources += here
        found.notes += contents(file).notes
        if not here:
            found.notes.append(f"{file} has nothing to check")
    if refusals:
        total = f"{len(refusals):,} of the {len(listing.files):,} files in {folder} were refused"
        require(_checkable(sources, standard), "unsupported", "\n".join([total, *refusals]))
        found.notes.append(total)
    return sources


def _account_for_kernels(defined: Sequence[Source], found: Found) -> None:
    """A kernel that nothing launches has no arguments to run on.

    A file of kernels alone is a library, and gets a note. Beside programs or launches, such a
    kernel would be taken to have passed with them, so it leaves the run incomplete.
    """
    kernels = [source for source in dict.fromkeys(defined) if _is_kernel(source)]
    if not kernels:
        return
    launched = {each.with_math(()) for source in found.sources for each in _launched(source)}
    checked_files = {source.path for source in found.sources}
    libraries: dict[Path, list[str]] = {}
    for source in kernels:
        if source.name.startswith("_") or source.load().with_math(()) in launched:
            continue
        if source.path in checked_files:
            advice = "Put it in an oracle.Launch, or start its name with _"
            found.unjudged[str(source)] = f"it is a kernel with no launch. {advice}"
        else:
            libraries.setdefault(source.path, []).append(source.name)
    for file, names in libraries.items():
        found.notes.append(f"{file} has nothing to check: nothing launches {wording.some(names)}")


def _launched(source: Source) -> Iterator[Kernel | PtxKernel]:
    function = source.load()
    if isinstance(function, Launch):
        yield function.kernel
    elif isinstance(function, Program):
        for op in function.body.walk():
            if op.name == "custom_call":
                with _placing(source.path):
                    yield find_custom_call(op.attrs["target"], op.attrs["version"]).kernel


def select(path: str) -> list[Source]:
    """Every definition in a file, including kernels; or only those under FILE::NAME."""
    file, _, name = path.partition("::")
    if not name or os.path.isfile(path):
        return _everything(Path(path.removesuffix("::")))
    defined = contents(Path(file)).definitions
    if name in defined:
        return [Source(Path(file), name)]
    # A shell takes the quotes from NAME['key'].
    pattern = re.compile(re.escape(_unquoted(name)) + r"($|[.\[])")
    if not (names := [each for each in defined if pattern.match(_unquoted(each))]):
        known = ", ".join(defined) or "none"
        raise AccyError("bad_file", f"{file} has no program or launch {name!r}; it has {known}")
    return [Source(Path(file), each) for each in names]


def _unquoted(name: str) -> str:
    return re.sub("['\" ]", "", name)


def _everything(file: Path) -> list[Source]:
    """A definition with several names is listed once, under its first name."""
    names: dict[int, str] = {}
    for name, value in contents(file).definitions.items():
        names.setdefault(id(value), name)
    return [Source(file, name) for name in names.values()]


@functools.cache
def contents(path: Path) -> Contents:
    """A script runs once in each process."""
    if not os.path.isfile(path):
        why = "it is not a file" if os.path.exists(path) else "there is no such file"
        raise AccyError("bad_file", f"cannot read {path}: {why}")
    if path.suffix.lower() not in SUFFIXES:
        advice = _ADVICE.get(path.suffix.lower(), "")
        raise AccyError("bad_file", f"{path} is not a .py, .accy or .mlir file{advice}")
    if _is_mlir(path):
        text = read_text(path)
        with _placing(path):
            return Contents(for_checking(text, str(path)))
    if path.suffix.lower() == ".accy":
        function = load(path)
        return Contents({function.name: function})
    defined, namespace = {}, run_script(path)
    for name, value in held(namespace, lambda value: isinstance(value, _Definition)):
        if not isinstance(value, _Definition):
            message = f"{path}: {name} is a set, whose members have no names. Make it a list."
            raise AccyError("bad_file", message)
        defined[name] = value
    # Reading an iterator would run code that the script did not, and might never end.
    notes = [
        f"{path}::{name} is an iterator, so its items were not checked. Make it a list."
        for name, _ in held(namespace, _may_have_items)
    ]
    return Contents(defined, notes)


def _may_have_items(value: object) -> bool:
    if inspect.isgenerator(value):
        return inspect.getgeneratorstate(value) != inspect.GEN_CLOSED
    return isinstance(value, map | filter | zip | chain | starmap)


def _is_mlir(path: Path) -> bool:
    return path.suffix.lower() == ".mlir"


def _is_kernel(source: Source) -> bool:
    return isinstance(source.load(), Kernel | PtxKernel)


def _checkable(sources: Sequence[Source], standard: Standard) -> list[Source]:
    """All but bare kernels, which have no arguments to run on."""
    checkable = []
    for source in sources:
        if not isinstance(function := source.load(), Kernel | PtxKernel):
            with _placing(source.path):
                require_within_limits(function, standard)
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
