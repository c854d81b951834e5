"""A compiler's source, given as text or as a path."""

from __future__ import annotations

import os

from accy.host.files import read_text
from accy.ir import AccyError, require
from fakegpu.emulator import limits


def source_text(source: str | os.PathLike[str], language: str) -> str:
    if isinstance(source, os.PathLike):
        return read_text(source, limits.CHARACTERS)
    require(isinstance(source, str), "bad_operand", f"the source is a str of {language}, or a Path")
    if os.path.isfile(source):
        raise AccyError(
            "bad_operand", f"a str is the {language} itself. For that file, pass Path({source!r})."
        )
    return source
