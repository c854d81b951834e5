"""The line of the user's host code that is running, in Python or in a compiled program."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from accy.ir import Source
from fakegpu.emulator.parsing.syntax import is_library

_PACKAGES = {"accy", "fakegpu", "triton", "torch", "numba", "numba_cuda", "cuda", "contextlib"}
_NOT_THE_USERS = re.compile(r"/(libpython|libffi|libc\.|libcuda)|/lib-dynload/|-packages/")
_DEPTH = 96


class _Symbol(ctypes.Structure):
    """A Dl_info."""

    _fields_ = (("path", ctypes.c_char_p), ("base", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2))


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def python_caller() -> Source | None:
    frame = inspect.currentframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _PACKAGES | {"numpy"} and os.path.isfile(frame.f_code.co_filename):
            return Source(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


@dataclass(frozen=True)
class Caller:
    """Calling it gives the line, if the program has debug information."""

    python: Source | None
    returns: tuple[int, ...]

    @staticmethod
    def now(returns: Sequence[int] = ()) -> Caller:
        if python := python_caller():
            return Caller(python, ())
        if not returns:
            stack = (ctypes.c_size_t * _DEPTH)()
            returns = stack[: libc().backtrace(stack, _DEPTH)]
        return Caller(None, tuple(returns))

    def __call__(self) -> Source | None:
        return self.python or next(filter(None, map(_line_of, self.returns)), None)


@functools.cache
def _line_of(returns_to: int) -> Source | None:
    symbol, address = _Symbol(), returns_to - 1
    if not libc().dladdr(ctypes.c_size_t(address), ctypes.byref(symbol)):
        return None
    # The loader names the program itself as it was typed, which a change of folder makes stale.
    is_program = symbol.path == ctypes.c_char_p.in_dll(libc(), "program_invocation_name").value
    path = os.path.realpath("/proc/self/exe") if is_program else os.fsdecode(symbol.path)
    if _NOT_THE_USERS.search(path) or not shutil.which("addr2line"):
        return None
    is_relocated = ctypes.c_uint16.from_address(symbol.base + 16).value == 3  # ELF's ET_DYN
    command = ["addr2line", "--inlines", "-e", path, hex(address - symbol.base * is_relocated)]
    found = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
    for file, line in re.findall(r"^(.+):([1-9]\d*)", os.fsdecode(found), re.M):
        if not is_library(file) and not file.endswith(".stub.c"):
            return Source(file, int(line))
    return None
