"""The signature of an entry in any module of PTX, read without parsing the rest."""

from __future__ import annotations

import re

from accy.backends.ptx.symbols import choose_entry, user_name
from accy.ir import FORMATS
from accy.ir.foreign import PtxKernel, PtxParam
from accy.ir.launches import as_block

_SKIPPED = re.compile(r'//[^\r\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"', re.S)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^(){]*)\))?([^{};]{0,400})")
_REQUIRED_BLOCK = re.compile(r"\.reqntid\s+(\d{1,4}(?:\s*,\s*\d{1,4}){0,2})")


def read_entry(text: str, entry: str | None = None) -> PtxKernel:
    """A kernel that `oracle.Launch` takes. A module with one entry needs no `entry`."""
    entries = {name: rest for name, *rest in _ENTRY.findall(_SKIPPED.sub(" ", text))}
    entry = choose_entry(list(entries), entry)
    declarations, tuning = entries[entry]
    params = tuple(_param(each) for each in declarations.split(",") if each.strip())
    required = _REQUIRED_BLOCK.search(tuning)
    block = as_block([int(each) for each in required[1].split(",")]) if required else None
    return PtxKernel(user_name(entry), text, entry, params, block)


def _param(declaration: str) -> PtxParam:
    head, is_array, _ = declaration.partition("[")
    *words, name = re.findall(r"[\w$%]+", head) or [""]
    # Untyped bits may be an integer or a float, so a caller must say which.
    formats = [FORMATS.get(word.replace("s", "i")) for word in words if not is_array]
    is_pointer = "ptr" in words
    format = None if is_pointer else next(filter(None, formats), None)
    return PtxParam(user_name(name), format, is_pointer)
