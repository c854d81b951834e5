"""Refusing what does not fit in the host's memory, or giving it pages only as they are written.

Linux grants more than it has, and kills the process that then uses it. So large requests are first
compared with the free memory.
"""

from __future__ import annotations

import mmap
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from accy.errors import AccyError

# Asking takes about as long as writing a megabyte.
_BYTES_WORTH_ASKING = 2**26
# A container's limit, under each version of Linux's control groups.
_CAPS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# From this size, `lazy_zeros` maps its own pages.
LAZY_BYTES = 2**26
# Python names this flag only from 3.13. Other systems reserve nothing in the first place.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def lazy_zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that may exceed the host's memory, as long as few of their pages are written."""
    nbytes = count * np.dtype(dtype).itemsize
    if nbytes < LAZY_BYTES:
        return np.zeros(count, dtype)
    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot map {nbytes >> 20:,} MiB: {error}") from None
    return np.frombuffer(pages, dtype)


def require_free(nbytes: int) -> None:
    """Raise `MemoryError` if `nbytes` are not free, since the allocator would overcommit."""
    if nbytes >= _BYTES_WORTH_ASKING and nbytes > (free := free_bytes()):
        raise MemoryError(f"it needs {nbytes >> 20:,} MiB, and {free >> 20:,} MiB are free")


def no_room(what: str, error: MemoryError) -> AccyError:
    reason = f": {error}" if str(error) else ""
    return AccyError("out_of_memory", f"there is no room for {what}{reason}. Use smaller shapes.")


@contextmanager
def room_for(what: str, nbytes: int = 0) -> Iterator[None]:
    """Refuse at once if `nbytes` are not free, or later if the block runs out of memory."""
    try:
        require_free(nbytes)
        yield
    except MemoryError as error:
        raise no_room(what, error) from None


def free_bytes() -> int:
    sizes = re.findall(r"(?:MemAvailable|SwapFree): +(\d+) kB", _read("/proc/meminfo"))
    free = 1024 * sum(map(int, sizes)) if sizes else sys.maxsize
    return min([free, *(int(cap) for cap in map(_read, _CAPS) if cap.isdecimal())])


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="ascii").strip()
    except OSError:
        return ""
