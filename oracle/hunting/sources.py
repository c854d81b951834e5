"""The source of the passes and the schedules, and running a changed copy of it. No file changes."""

from __future__ import annotations

import ast
import functools
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import accy.passes.pipeline

ROOT = Path(accy.passes.pipeline.__file__).parents[1]
FILES = tuple(
    path for folder in ("passes", "schedules") for path in sorted((ROOT / folder).rglob("*.py"))
)


def parse(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))


def compiled(path: Path, tree: ast.Module) -> CodeType:
    return compile(ast.fix_missing_locations(tree), str(path), "exec", dont_inherit=True)


@functools.cache
def functions() -> Mapping[CodeType, list[FunctionType]]:
    """The live functions of `FILES`, whether a module, a class, a table or a decorator has them."""
    names = set(map(str, FILES))
    found: dict[CodeType, list[FunctionType]] = {}
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__code__.co_filename in names:
            found.setdefault(each.__code__, []).append(each)
    return found


def namespace(path: Path) -> dict[str, Any]:
    parts = path.relative_to(ROOT.parent).with_suffix("").parts
    return vars(import_module(".".join(parts).removesuffix(".__init__")))


@dataclass(frozen=True)
class Replacement:
    """Inside a `with` block, which may be entered many times, each function has its other code."""

    codes: Sequence[tuple[FunctionType, CodeType, CodeType]]

    def __enter__(self) -> None:
        for function, _, new in self.codes:
            function.__code__ = new

    def __exit__(self, *exception: object) -> None:
        for function, old, _ in self.codes:
            function.__code__ = old


def replaced(path: Path, tree: ast.Module) -> Replacement:
    """The file's functions, with the code that they have in `tree`."""
    codes = {_identity(code): code for code in _inside(compiled(path, tree))}
    known = ((old, owners) for old, owners in functions().items() if _identity(old) in codes)
    return Replacement([(x, old, codes[_identity(old)]) for old, owners in known for x in owners])


def _identity(code: CodeType) -> object:
    return code.co_filename, code.co_qualname, code.co_firstlineno, code.co_freevars


def _inside(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _inside(inner)
