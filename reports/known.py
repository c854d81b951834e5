"""A known file: the findings that are accepted, each with a reason."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path

from accy import limits
from accy.host.files import read_text
from accy.ir import AccyError, require
from reports.reading import errors_in

_MOST_BYTES = 2**22
# tomllib takes time and memory as the square of the parts of a dotted key.
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{limits.NESTING}}}")
_FORM = 'Write each as a line [[known]], then signature = "..." and reason = "..."'


def read_known(path: str | Path) -> dict[str, str]:
    """The reason for each accepted signature. An entry's other keys are ignored."""
    text = read_text(path, _MOST_BYTES)
    known: dict[str, str] = {}
    with errors_in(path):
        if deep := _DEEP_KEY.search(text):
            line = text.count("\n", 0, deep.start()) + 1
            raise AccyError("limit", f"the key on line {line} is nested too deeply")
        tables = tomllib.loads(text)
        entries = tables.pop("known", [])
        strays = ", ".join(map(repr, tables))
        require(not tables, "bad_file", f"{strays} is not an accepted finding. {_FORM}")
        is_listed = isinstance(entries, list) and all(isinstance(each, dict) for each in entries)
        require(is_listed, "bad_file", f"'known' is not a list of findings. {_FORM}")
        for number, entry in enumerate(entries, 1):
            signature = _text(entry, "signature", f"entry {number}")
            reason = _text(entry, "reason", f"entry {number} ({signature})")
            if known.setdefault(signature, reason) != reason:
                known[signature] += f"; {reason}"
    return known


def _text(entry: dict[str, object], key: str, place: str) -> str:
    value = entry.get(key)
    if not isinstance(value, str) or not value.strip():
        raise AccyError("bad_file", f'{place} needs a {key}, as in {key} = "..."')
    return value.strip()
