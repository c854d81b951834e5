"""The source of the passes and the schedules, and running a changed copy of it. No file changes."""

from __future__ import annotations

import ast
import functools
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType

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


@contextmanager
def replaced(path: Path, tree: ast.Module) -> Iterator[None]:
    """Give the file's functions the code that they have in `tree`."""
    codes = {_identity(code): code for code in _inside(compiled(path, tree))}
    swaps = [
        (function, old, codes[_identity(old)])
        for old, owners in functions().items()
        if _identity(old) in codes
        for function in owners
    ]
    for function, _, new in swaps:
        function.__code__ = new
    try:
        yield
    finally:
        for function, old, _ in swaps:
            function.__code__ = old


def _identity(code: CodeType) -> object:
    return code.co_filename, code.co_qualname, code.co_firstlineno, code.co_freevars


def _inside(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _inside(inner)
