"""The paths in `.file` directives, as the user would write them."""

from __future__ import annotations

import re

from accy.backends.ptx.symbols import quoted, unquoted

_ESCAPE = re.compile(rb'\\([0-3][0-7]{2})|\\(["\\])')


def read_path(string: str) -> str:
    """accy escapes a path as in a URL, and other compilers as in C. People do not escape it."""
    if quoted(path := unquoted(string)) == string:
        return path
    return _ESCAPE.sub(_byte, string.encode(errors="replace")).decode(errors="replace")


def _byte(escape: re.Match[bytes]) -> bytes:
    return escape[2] or bytes([int(escape[1], 8)])
