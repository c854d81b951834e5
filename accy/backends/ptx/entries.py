"""The entries of any module of PTX: which one a caller means, and what it takes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from accy.backends.ptx.symbols import user_name
from accy.ir import FORMATS, AccyError, Format, u8
from accy.ir.launches import as_block
from accy.ptx_kernel import PtxKernel, PtxParam

_SKIPPED = re.compile(r'//[^\r\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"', re.S)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^(){]*)\))?([^{};]{0,400})")
_REQUIRED_BLOCK = re.compile(r"\.reqntid\s+(\d{1,4}(?:\s*,\s*\d{1,4}){0,2})")


def read_entry(text: str, entry: str | None = None) -> PtxKernel:
    """A kernel that `oracle.Launch` takes, read without parsing more than its signature."""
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


def choose_entry(entries: Sequence[str], wanted: str | None) -> str:
    """The entry that a caller means. A module with only one needs no name."""
    if wanted is None and len(entries) == 1:
        return entries[0]
    if wanted is not None and wanted in entries:
        return wanted
    named = [each for each in entries if user_name(each) == wanted]
    if len(named) == 1:
        return named[0]
    is_ambiguous = wanted is None or named
    problem = "say which entry= to run" if is_ambiguous else f"there is no entry {wanted!r}"
    raise AccyError("no_kernel", f"{problem}; the PTX has {', '.join(entries) or 'none'}")


def declared_format(type: str) -> Format:
    """The format in which the host sees a variable of a PTX type, such as "s32"."""
    return FORMATS.get(type.replace("s", "i").replace("b", "u"), u8)


def check_argument_size(kernel: str, param: str, given: int, declared: int) -> None:
    """PTX's parameters have sizes, not formats. A buffer is passed as its 8-byte address."""
    if given != declared:
        raise AccyError(
            "format_mismatch",
            f"argument {param!r} of {kernel}: it has {given} bytes, but must have {declared}",
        )
