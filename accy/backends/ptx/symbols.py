"""Users' names as PTX identifiers and back, and the rules for calling into a module.

An identifier is an escaped name, then `$$` and a tag that makes it unique. Escaping writes each
byte that an identifier cannot hold as `$` and two hex digits, so no name can end one early.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

from accy.ir import FORMATS, AccyError, Format, u8

# What no identifier holds, and the starts that are the toolchain's own: `__` and C++'s `_Z`.
_UNSAFE = re.compile(r"^(?!_?[A-Za-z]).|^_(?=Z)|[^A-Za-z0-9_]", re.S)
# PTX's keywords and the driver's functions. The assembler also has a variable of its own, `A7`,
# and crashes on an entry of that name.
_RESERVED = frozenset({"WARP_SZ", "function_name", "inlined_at", "vprintf", "malloc", "free", "A7"})
_ERRORS = "surrogatepass"
_LOCAL = re.compile(r"E([1-9]\d{0,3})(?=(\w+))")


def _escaped(match: re.Match[str]) -> str:
    return "".join(f"${byte:02X}" for byte in match[0].encode(errors=_ERRORS))


def identifier(name: str, tag: str = "") -> str:
    if name in _RESERVED:
        tag = tag or "1"
    return _UNSAFE.sub(_escaped, name) + (f"$${tag}" if tag else "")


def global_identifier(entry: str, name: str) -> str:
    """What the module global `name` of one kernel is called."""
    return identifier(name, f"of_{entry}")


def user_name(symbol: str) -> str:
    """The name that `identifier` was given. Of a C++ symbol, its last name."""
    if symbol.startswith("_Z") and "$$" not in symbol:
        return _demangled(symbol)
    escaped = symbol.partition("$$")[0]
    if not re.fullmatch(r"(\w|\$[0-9A-F]{2})*", escaped):
        return symbol
    return unquoted(escaped.replace("$", "%"))


def _demangled(symbol: str) -> str:
    """The unqualified name in an Itanium symbol, or in that of a function's static variable."""
    if symbol.startswith("_ZZ"):
        local = [m[2][: int(m[1])] for m in _LOCAL.finditer(symbol) if _ends(m)]
        return local[-1] if local else symbol
    name, rest = symbol, symbol[2:].removeprefix("N").removeprefix("L")
    while match := re.match(r"[1-9]\d{0,3}", rest):
        end = match.end() + int(match[0])
        name, rest = rest[match.end() : end], rest[end:]
        if not symbol.startswith("_ZN"):
            break
    return name + "".join(re.findall(r"_param_\d+$", symbol))


def _ends(match: re.Match[str]) -> bool:
    """Whether nothing but a number that tells namesakes apart follows the name."""
    length = int(match[1])
    return length <= len(match[2]) and bool(re.fullmatch(r"(_+\d+_?)?", match[2][length:]))


def quoted(path: str) -> str:
    """A path as the contents of a PTX string, which is ASCII and has no escapes of its own."""
    return quote(path, safe="/ :<>", errors=_ERRORS)


def unquoted(text: str) -> str:
    try:
        return unquote(text, errors=_ERRORS)
    except UnicodeDecodeError:
        return text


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
