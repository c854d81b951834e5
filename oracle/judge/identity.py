"""Digests of a user's code for signatures, so that accepting one finding accepts no other code.

Nothing here depends on inputs, paths or line numbers. It is stored with a case, since reducing
changes the code.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import io
import re
import tokenize
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from accy.ir import BufferType, Kernel, Program, Source
from accy.ptx_kernel import PtxKernel
from properties import Launch
from reports.settings import Identity

_PTX_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
# Line tables, debug sections, and the strings in which an assertion keeps its file's path.
_PTX_DEBUG = re.compile(
    r"^[ \t]*\.(?:loc|file)\b[^\n]*|\.section\s+\.debug\w*\s*\{[^}]*\}"
    r"|\.b8\s+(?:\$str|assertFile|__unnamed)[^;]*;",
    re.MULTILINE,
)
_PTX_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"\n]*)"')
_PTX_LOC = re.compile(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)")
_LAYOUT = tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT


def identify(function: Program | Launch, subject: Callable[..., Any] | None = None) -> Identity:
    if isinstance(function, Program):
        code = _digest(_fingerprint(function), subject and _source(subject))
        return Identity(code, code)
    kernel, reference = function.kernel, function.reference
    code = _digest(_fingerprint(kernel))
    arguments = [
        (type.format.name, arg.shape) if _is_data(type, arg) else np.asarray(arg).tolist()  # type: ignore[union-attr]
        for type, arg in zip(function.types, function.args, strict=True)
    ]
    if reference is not None:
        expected = _fingerprint(reference) if isinstance(reference, Program) else _source(reference)
        arguments.append(expected)
    case = _digest(code, function.grid, function.block, arguments)
    return Identity(code, case, tuple(_lines(kernel)))


def identify_lines(kernel: str, texts: Sequence[str], places: Sequence[Source]) -> Identity:
    """For a fault at these places, which is the same however the kernel's source is compiled."""
    code = _digest(kernel, texts)
    return Identity(code, code, tuple(map(str, places)))


def ranks(identity: Identity, kernel: Kernel | PtxKernel, places: Iterable[Source]) -> list[int]:
    """Each place as the position of its line among those that have code, which no comment moves."""

    def rank(place: Source) -> int:
        if str(place) in identity.lines:
            return identity.lines.index(str(place))
        if isinstance(kernel, PtxKernel) and place.file == "<ptx>":
            before = _without_comments(kernel.text).split("\n")[: place.line]
            return -sum(bool(line.strip()) for line in before)
        return len(identity.lines)

    return sorted(map(rank, places))


def _is_data(type: object, arg: object) -> bool:
    """Whether its values may differ from run to run, unlike a size that is passed as a number."""
    return isinstance(type, BufferType) or hasattr(arg, "format")


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _fingerprint(function: Program | Kernel | PtxKernel) -> str:
    if isinstance(function, PtxKernel):
        return _digest(function.entry, _without_comments(function.text).split())
    # Each wrong output asks again, and a copy would have to print the whole program again.
    return (function.with_math(()) if function.math else function).fingerprint


@functools.lru_cache(maxsize=1)
def _without_comments(ptx: str) -> str:
    """The instructions and declarations, each still on its own line."""

    def line_ends(match: re.Match[str]) -> str:
        return "\n" * match[0].count("\n")

    return _PTX_DEBUG.sub(line_ends, _PTX_COMMENT.sub(line_ends, ptx))


def _lines(kernel: Kernel | PtxKernel) -> Sequence[str]:
    """The source lines in the order in which the code first reaches them."""
    if isinstance(kernel, Kernel):
        places = (str(op.source) for op in kernel.body.walk() if op.source)
    else:
        files = {number: PurePath(path).name for number, path in _PTX_FILE.findall(kernel.text)}
        places = (f"{files.get(file)}:{line}" for file, line in _PTX_LOC.findall(kernel.text))
    return list(dict.fromkeys(places))


def _source(function: Any) -> list[str]:
    """A function's name and the tokens of its source, if it has any. Not those of its callees."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    named = function if hasattr(function, "__name__") else type(function)
    words = [getattr(named, "__qualname__", named.__name__)]
    # A library's own source differs from one version to the next.
    with suppress(OSError, TypeError, SyntaxError, tokenize.TokenError):
        if "site-packages" not in PurePath(inspect.getfile(named)).parts:
            tokens = tokenize.generate_tokens(io.StringIO(inspect.getsource(named)).readline)
            words.append("".join(each.string for each in tokens if each.type not in _LAYOUT))
    return words
