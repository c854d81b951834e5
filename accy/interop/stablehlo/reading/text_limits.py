"""The limits on MLIR text that must hold before MLIR reads it.

Its parser and printer are recursive, so deep nesting would overflow the stack and end the process.
It also makes room for as many spatial dimensions as the greatest number in a convolution's layout.
"""

import re

from accy import limits
from accy.interop.stablehlo.syntax import unsupported
from accy.ir import AccyError, Source

_BRACKETS = 256
# Aliases that each use the one before twice would double in size on every line.
_ALIAS_PARTS = 65_536

_TOKENS = re.compile(
    r"""
      (?P<layout>(?<=\[)(?=(?:[\s\d,?]|//[^\r\n]*+)*+[bfio]\b)(?:[\s\w,?]|//[^\r\n]*+)++)
    | "(?:[^"\\\n]++|\\.)*+"? | //[^\r\n]* | ->
    | (?P<open>[(\[{<]) | (?P<close>[)\]}>]) | (?P<newline>\n)
    | (?P<alias>[#!][\w$.-]++) (?P<definition>\s*+=\s*+)?
    | (?P<op>%[\w$.:-]++\s*+=(?!\s*+%))
    | (?P<affine>affine_(?:map|set)\b)
    """,
    re.VERBOSE,
)


class _Scanner:
    """An alias, such as `#loc3` or `!type`, counts as if it were written out where it is used."""

    def __init__(self) -> None:
        self.depth = 0
        self.ops = 0
        self.defining = ""
        self.depths: dict[str, int] = {}
        self.parts: dict[str, int] = {}

    def read(self, token: re.Match[str]) -> None:
        match token.lastgroup:
            case "open":
                self.depth += 1
                self.reach(self.depth, parts=1)
            case "close":
                self.depth = max(self.depth - 1, 0)
            case "alias" if token[0] in self.depths:
                self.reach(self.depth + self.depths[token[0]], self.parts[token[0]])
            case "definition" if not self.depth:
                self.defining = token["alias"]
                self.depths[self.defining] = self.parts[self.defining] = 0
            case "newline" if not self.depth:
                self.defining = ""
            case "op":
                self.ops += 1
                limits.check("ops", self.ops, limits.OPS)
            case "affine":  # whose expressions nest without brackets. StableHLO has none.
                raise unsupported(f"{token[0]} is not supported")
            case "layout" if re.search(r"\d\w{3}", re.sub("//[^\r\n]*", "", token[0])):
                raise AccyError("syntax", "a convolution has no spatial dimension of that number")

    def reach(self, depth: int, parts: int) -> None:
        limits.check("levels of brackets", depth, _BRACKETS)
        if name := self.defining:
            self.depths[name] = max(self.depths[name], depth)
            self.parts[name] += parts
            limits.check(f"brackets in {name}", self.parts[name], _ALIAS_PARTS)


def check_limits(text: str, file: str) -> None:
    limits.check("characters", len(text), limits.FILE_BYTES)
    scanner = _Scanner()
    for token in _TOKENS.finditer(text):
        try:
            scanner.read(token)
        except AccyError as error:
            raise error.at(Source(file, text.count("\n", 0, token.start()) + 1)) from None
