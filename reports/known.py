"""A known file: the findings that are accepted, each with a reason."""

from __future__ import annotations

import tomllib
from pathlib import Path

from accy.ir import AccyError, require
from reports.records import naming

_FORM = 'Write each as a line [[known]], then signature = "..." and reason = "..."'


def read_known(path: str | Path) -> dict[str, str]:
    """The reason for each signature. An entry's other keys are its author's own."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise AccyError("bad_file", f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise AccyError("bad_file", f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    known: dict[str, str] = {}
    with naming(path):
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
