"""Reading files that may be damaged, or someone else's. An error names its file and place."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accy import limits
from accy.ir import AccyError, require


@contextmanager
def errors_in(place: Path | str) -> Iterator[None]:
    """Turn an error in the block into an `AccyError` that starts with `place`."""
    try:
        yield
    except AccyError as error:
        kind = "limit" if error.kind == "limit" else "bad_file"
        raise AccyError(kind, f"{place}: {error}") from None
    except json.JSONDecodeError as error:
        raise AccyError("bad_file", f"{place}: it is not whole JSON. {error}") from None
    except (OSError, ValueError) as error:
        raise AccyError("bad_file", f"{place}: {error}") from None
    except RecursionError:
        raise AccyError("limit", f"{place}: it is nested too deeply") from None
    except MemoryError:
        raise AccyError("out_of_memory", f"{place}: it does not fit in memory") from None


def is_plain(file: Path) -> bool:
    return os.path.isfile(file) and not os.path.islink(file)


def plain_file(file: Path) -> Path:
    """Refuse a missing file, and a link, which could lead out of an untrusted folder."""
    require(not os.path.islink(file), "bad_file", f"{file} is a link. Put the file itself there.")
    require(os.path.isfile(file), "bad_file", f"{file} is missing, or is not a file")
    return file


def contains_mark(file: Path, mark: bytes) -> bool:
    """Whether the pattern `mark` is in a file, which may well be damaged."""
    is_readable = is_plain(file) and file.stat().st_size <= limits.FILE_BYTES
    return is_readable and re.search(mark, file.read_bytes()) is not None
