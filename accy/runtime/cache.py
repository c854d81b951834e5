"""The on-disk cache of machine code.

Only the last step is cached, under a key of all that it depends on, so an edited pass can never
be given stale code. An entry is a checksum of its key and contents, then the contents. Entries
are spread over 256 folders, and a full folder drops its oldest.
"""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

ENTRIES_PER_FOLDER = 128

_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY_NAME = "[0-9a-f]" * (2 * _DIGEST_BYTES - 2)


def cache_folder() -> Path:
    """ACCY_CACHE_DIR, or else `accy` in the user's cache folder."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("ACCY_CACHE_DIR") or shared / "accy").expanduser()


def cached(text: str, processor: str, toolchain: str, build: Callable[[], bytes]) -> bytes:
    """The code that `build` makes from `text`, which is built only if no sound entry holds it."""
    key = hashlib.sha256(json.dumps([processor, toolchain, text]).encode()).hexdigest()
    try:
        path = cache_folder() / key[:2] / key[2:]
    except RuntimeError:  # there is no home folder
        return build()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _checksum(key, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    code = build()
    with contextlib.suppress(OSError):
        _write(path, _checksum(key, code) + code)
        _trim(path.parent)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _write(path: Path, entry: bytes) -> None:
    """Write and then rename, so that another process sees all of the entry or none."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(handle, "wb") as file:
            file.write(entry)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Make room for many more writes at once, and leave any file that is not an entry."""
    names = fnmatch.filter(os.listdir(folder), _ENTRY_NAME)
    if len(names) > ENTRIES_PER_FOLDER:
        by_age = sorted((folder / name for name in names), key=lambda path: path.stat().st_mtime)
        for path in by_age[: len(by_age) // 4]:
            path.unlink(missing_ok=True)
