"""Reading a user's text file."""

from __future__ import annotations

import os

from accy.ir import limits
from accy.ir.errors import AccyError


def read_text(path: str | os.PathLike[str], limit: int = limits.FILE_BYTES) -> str:
    """A UTF-8 file of at most `limit` bytes, with no byte-order mark and LF for every line end."""
    try:
        limits.check(f"bytes in {path}", os.stat(path).st_size, limit)
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limit + 1)  # a pipe has no size to check beforehand
    except OSError as error:
        raise AccyError("bad_file", f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise AccyError("bad_file", f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    limits.check(f"characters in {path}", len(text), limit)
    return text
