"""Reading a user's text file."""

from __future__ import annotations

import io
import os

from accy import limits
from accy.errors import AccyError


def read_text(path: str | os.PathLike[str], limit: int = limits.FILE_BYTES) -> str:
    """A UTF-8 file of at most `limit` bytes, with no byte-order mark and LF for every line end."""
    try:
        limits.check(f"bytes in {path}", os.stat(path).st_size, limit)
        with open(path, "rb") as file:
            data = file.read(limit + 1)  # a pipe has no size to check beforehand
        limits.check(f"bytes in {path}", len(data), limit)
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except OSError as error:
        raise AccyError("bad_file", f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"{path} is not UTF-8 text, at line {line}. Save it as UTF-8."
        raise AccyError("bad_file", message) from None
