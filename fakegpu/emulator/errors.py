"""The errors for PTX that cannot be loaded."""

from __future__ import annotations

import re

from accy.ir import AccyError

_PLACE = re.compile(r"line \d+ of the PTX: ")


def at_line(line: int, error: AccyError) -> AccyError:
    """`error` with its place, unless it has one already."""
    if _PLACE.match(error.message):
        return error
    return AccyError(error.kind, f"line {line} of the PTX: {error.message}")


def malformed(message: str) -> AccyError:
    return AccyError("bad_ptx", message)


def expected(what: str, found: str) -> AccyError:
    return malformed(f"expected {what}, not {found[:40]!r}")


def unmodelled(what: str) -> AccyError:
    return AccyError("unsupported", f"the emulator does not model {what}")
