"""Users' names and paths as PTX identifiers and strings, and back.

An identifier is an escaped name, then `$$` and a tag that makes it unique. Escaping writes each
byte that an identifier cannot hold as `$` and two hex digits, so no name can end one early.
"""

from __future__ import annotations

import re
from urllib.parse import quote, unquote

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
    """Whether the name is followed by nothing, or only by an Itanium discriminator."""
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
