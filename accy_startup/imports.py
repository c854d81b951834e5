"""What a Python file imports, and whether a name means accy's package. No user's code is run."""

from __future__ import annotations

import ast
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

PACKAGES = "accy", "fakegpu", "oracle", "properties", "reports"
# Those with which a file can make a program or a launch.
_PUBLIC = frozenset({"accy", "fakegpu", "oracle"})
_IMPORTERS = "import_module", "__import__", "importorskip"


def why_hidden() -> str:
    """An error message if `import` would give a user's module in place of one of accy's."""
    for name in PACKAGES:
        if module := sys.modules.get(name):
            place = getattr(module, "__file__", None) or _first(getattr(module, "__path__", ()))
        elif spec := find_spec(name):
            place = spec.origin or _first(spec.submodule_search_locations or ())
        else:
            continue
        if not _is_ours(Path(place or name)):
            return hiding_message(Path(place or name), name)
    return ""


def hiding_message(place: Path, name: str) -> str:
    shown = str(place.parent if place.name == "__init__.py" else place)
    return f"{shown!r} hides accy's package {name!r}. Rename it, or move it into a package."


def neighbour(name: str, folders: Iterable[Path]) -> Path | None:
    """The file of a user's top-level module or package of that name in one of `folders`."""
    for folder in folders:
        spec = PathFinder.find_spec(name, [str(folder.absolute())])
        if spec and spec.origin and not _is_ours(Path(spec.origin)):
            return Path(spec.origin)
    return None


def imports_accy(file: Path, folders: Iterable[Path]) -> bool:
    """Whether it imports a package of accy's, and not a user's of the same name in `folders`."""
    folders = list(folders)
    return any(not neighbour(name, folders) for name in imported_names(file) & _PUBLIC)


def neighbours_imported(file: Path) -> dict[str, list[Path]]:
    """By name, the files of what `file` imports from its own folder, directly or not."""
    folder = file.resolve().parent
    found: dict[str, list[Path]] = {}
    pending = [file]
    while pending:
        for name in sorted(imported_names(pending.pop()) - found.keys()):
            module = neighbour(name, [folder])
            if module and module.name != "__init__.py":
                found[name] = [module]
            elif module or name not in PACKAGES:  # a package needs no __init__.py
                found[name] = sorted((folder / name).rglob("*.py"))
            pending += found.get(name, [])
    return {name: files for name, files in found.items() if files}


def imported_names(file: Path) -> set[str]:
    """The top-level names that it imports anywhere, even inside a function."""
    if file.suffix.lower() != ".py" or not file.is_file():
        return set()
    source = file.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):
            modules = list(_modules(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # A broken file that was meant for accy must be run, so that its error is shown.
        text = source.replace(b"\0", b"").decode("ascii", "ignore")
        modules = re.findall(r"^[ \t]*(?:import|from)[ \t]+(\w+)", text, re.MULTILINE)
    return set(filter(str.isidentifier, (module.partition(".")[0] for module in modules)))


def _modules(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(str(module), level=0):
                yield module
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [ast.Constant(str(text)), *_]):
                if name in _IMPORTERS:
                    yield text


def _first(paths: Iterable[str]) -> str | None:
    return next(iter(paths), None)


def _is_ours(origin: Path) -> bool:
    """A checkout counts as well as the installed copy: in both, this package lies beside it."""
    is_package = origin.name == "__init__.py" and origin.parent.name in PACKAGES
    return is_package and (origin.parent.parent / "accy_startup").is_dir()
