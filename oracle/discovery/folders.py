"""Searching a folder for the files that `accy check` reads, with a note on each one skipped."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from accy_startup.imports import imports_accy, neighbours_imported
from reports.cases import CASES, written_files
from reports.reading import errors_in

SUFFIXES = (".py", ".accy", ".mlir")
# Kernels in these files are judged through a launch in a .py file. The values read them.
FOREIGN_READERS = {".cu": "from_cuda", ".ptx": "from_ptx"}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


@dataclass
class Listing:
    """The `files` to read, `notes` on what was passed over, and the links that are `broken`."""

    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    broken: list[Path] = field(default_factory=list)


def search(root: Path) -> Listing:
    """Links are followed last, so a file with several paths is listed once, by its real path."""
    listing, top = Listing(), root.resolve()
    seen: set[Path] = set()
    pending = deque([root])
    while pending:
        path = pending.popleft()
        with errors_in(path):
            if not os.path.exists(path):
                if path.suffix.lower() in SUFFIXES:
                    listing.broken.append(path)
                else:
                    listing.notes.append(f"{path} is a broken link")
            elif (real := path.resolve()) in seen:
                continue
            elif real in top.parents:
                listing.notes.append(f"{path} was not searched: it leads to a folder above {root}")
            elif path.is_dir():
                seen.add(real)
                children = _children(path, listing.notes, is_root=path == root)
                pending.extendleft(each for each in reversed(children) if not each.is_symlink())
                pending.extend(each for each in children if each.is_symlink())
            elif path.is_file():
                seen.add(real)
                if why := _why_not_read(path, root):
                    listing.notes.append(f"{path} {why}")
                elif path.suffix.lower() in SUFFIXES:
                    listing.files.append(path)
    listing.notes = list(dict.fromkeys(listing.notes))
    return listing


def _children(folder: Path, notes: list[str], *, is_root: bool) -> list[Path]:
    if not is_root and any(os.path.exists(folder / name) for name in _ENVIRONMENT_MARKERS):
        notes.append(f"{folder} was not searched: it is a virtual environment")
        return []
    saved: list[Path] = []
    if not is_root and folder.parent.name == CASES and (saved := written_files(folder)[1]):
        notes.append(f"the saved cases in {folder.parent} were not checked; use `accy replay`")
    children = []
    for path in sorted(set(folder.iterdir()).difference(saved)):
        if not path.name.startswith("."):
            children.append(path)
        elif os.path.isdir(path) or path.suffix.lower() in SUFFIXES:
            notes.append(f"{path} was not searched: it is hidden")
    return children


def _why_not_read(file: Path, root: Path) -> str:
    """Why a file is skipped, if it is. Scripts are run, so one not meant for accy is unsafe."""
    suffix = file.suffix.lower()
    if suffix in FOREIGN_READERS:
        return "is checked only through an oracle.Launch in a .py file"
    above = (each for each in file.parents if each.is_relative_to(root))
    folders = [file.resolve().parent, *above, Path.cwd()]
    if suffix != ".py" or imports_accy(file, folders):
        return ""
    for name, modules in neighbours_imported(file).items():
        if any(imports_accy(module, folders) for module in modules):
            return (
                f"was not run: it imports accy only through {name}. "
                "If it has programs of its own, add `import accy` to it, or name it."
            )
    return "was not run: it does not import accy"
