"""Reading files that may be damaged, or someone else's. An error names its file and place."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accy.ir import AccyError, limits, require


@contextmanager
def naming(place: Path | str) -> Iterator[None]:
    """What goes wrong inside is the fault of what is at `place`."""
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
    """A link could lead out of a folder that came from someone else."""
    require(not os.path.islink(file), "bad_file", f"{file} is a link. Put the file itself there.")
    require(os.path.isfile(file), "bad_file", f"{file} is missing, or is not a file")
    return file


def bears(file: Path, mark: bytes) -> bool:
    """Whether the pattern `mark` is in a file, which may well be damaged."""
    is_readable = is_plain(file) and file.stat().st_size <= limits.FILE_BYTES
    return is_readable and re.search(mark, file.read_bytes()) is not None
