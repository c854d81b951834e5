"""PTX text as a stream of tokens, and its numbers."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from accy.ir import AccyError
from accy.limits import check
from fakegpu.emulator import limits
from fakegpu.emulator.errors import at_line, expected, malformed, unmodelled
from fakegpu.emulator.parsing.syntax import TYPE_BITS, Literal

_Item = TypeVar("_Item")

_STRING = r'"(?:\\[^\n]|[^"\n])*+"?'
_COMMENT_OR_STRING = re.compile(_STRING + r"|//[^\n]*|/\*.*?(?:\*/|(?P<open>\Z))", re.S)
# The start of an inline `asm` with its first `.loc`, if it has one, and then its other lines.
_INLINE_ASM = re.compile(
    r"(// begin inline asm\s*+(?:\.loc\b.*+)?+)((?:(?!.*?// (?:begin|end) inline asm).*+\n)*+)"
)
_LOCATION = re.compile(r"^[ \t]*+\.loc\b[^;\n]*+$", re.M)
_TOKEN = re.compile(
    rf"""[A-Za-z_$%][\w$.]*(?:::[\w.]+)*     # a name, or an opcode with its modifiers
      | (?:\d+(?:\.\d*)?|\.\d+)[eE][-+]?\d+ | \d[\w.]*
      | \.\w+(?:::\w+)* | {_STRING} | << | >> | \S""",
    re.X | re.A,
)
_FLOAT_BITS = re.compile(r"0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))")
END = "the end of the text"
# The operators of constant expressions, with how tightly each binds.
_OPERATORS: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "|": (1, operator.or_),
    "^": (2, operator.xor),
    "&": (3, operator.and_),
    "<<": (4, lambda a, b: a << b % 64),
    ">>": (4, lambda a, b: a >> b % 64),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (6, operator.mul),
    "/": (6, lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)),
    "%": (6, lambda a, b: a % 2**64 % (b % 2**64)),
}


def _without_comment(match: re.Match[str]) -> str:
    if match["open"] is not None:
        line = 1 + match.string.count("\n", 0, match.start())
        raise at_line(line, malformed("this comment has no end"))
    return match[0] if match[0].startswith('"') else " " + "\n" * match[0].count("\n")


def _code_of(text: str) -> str:
    """The text without its comments, but with all of its lines."""
    check("characters in a module of PTX", len(text), limits.CHARACTERS)
    # Compilers hand PTX over as a C string.
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff").rstrip("\0"))
    # LLVM may place each line of an inline `asm` on the next line of the source. Triton's loads
    # take two such lines, and would be reported one line too low.
    text = _INLINE_ASM.sub(lambda found: found[1] + _LOCATION.sub("", found[2]), text)
    code = _COMMENT_OR_STRING.sub(_without_comment, text)
    check("statements in a module of PTX", code.count(";"), limits.STATEMENTS)
    return code


def _split(code: str) -> tuple[list[str], list[int]]:
    """The tokens, and the line of each but the last, which is `END`."""
    tokens: list[str] = []
    lines: list[int] = []
    for number, line in enumerate(code.split("\n"), 1):
        if line and (found := _TOKEN.findall(line)):
            try:
                check("tokens in a module", len(tokens) + len(found), limits.TOKENS)
                if len(line) > limits.TOKEN_LENGTH:
                    check("characters in a token", max(map(len, found)), limits.TOKEN_LENGTH)
            except AccyError as error:
                raise at_line(number, error) from None
            tokens += found
            lines += [number] * len(found)
    tokens.append(END)
    return tokens, lines


class Tokens:
    """`next` is the token that `take` will give, and `line` that of the last one taken."""

    def __init__(self, text: str) -> None:
        self._tokens, self._lines = _split(_code_of(text))
        self._position = 0
        self.next = self._tokens[0]

    @property
    def line(self) -> int:
        return self._lines[max(0, self._position - 1)] if self._lines else 1

    @property
    def position(self) -> int:
        return self._position

    def rewind(self, position: int) -> None:
        self._position, self.next = position, self._tokens[position]

    def skip_statement(self) -> list[str]:
        """Take a declaration up to its ";", or a definition to the end of its body."""
        taken, depth = [self.take()], 0
        while depth or taken[-1] not in (";", "}"):
            taken.append(self.take())
            depth += (taken[-1] == "{") - (taken[-1] == "}")
        self.accept(";")
        return taken

    def take(self) -> str:
        token = self.next
        if token is END:
            raise malformed("the text ends too soon")
        self._position += 1
        self.next = self._tokens[self._position]
        return token

    def accept(self, token: str) -> bool:
        return self.next == token and bool(self.take())

    def expect(self, token: str) -> None:
        if (found := self.take()) != token:
            raise expected(repr(token), found)

    def skip_past(self, closer: str) -> None:
        """Pass over tokens of no interest. If code begins among them, `closer` was lost."""
        while (token := self.take()) != closer:
            if token in ("{", ".entry", ".func"):
                raise expected(repr(closer), token)

    def separated(self, item: Callable[[], _Item]) -> list[_Item]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, item: Callable[[], _Item], closer: str) -> list[_Item]:
        items = [] if self.next == closer else self.separated(item)
        self.expect(closer)
        return items

    def name(self) -> str:
        token = self.take()
        if not is_identifier(token):
            raise expected("a name", token)
        return token

    def string(self) -> str:
        token = self.take()
        if len(token) < 2 or not token[0] == token[-1] == '"':
            raise expected("a string", token)
        return token[1:-1]

    def integer(self) -> int:
        literal = self.literal()
        if literal.float_bits:
            raise malformed("expected an integer, not a float")
        return literal.value

    def literal(self, tightness: int = 0, depth: int = 0) -> Literal:
        """A number, or an expression of integers whose operators bind tighter than `tightness`."""
        left = self._signed(depth)
        while self.next in _OPERATORS and _OPERATORS[self.next][0] > tightness:
            symbol = self.take()
            binding, function = _OPERATORS[symbol]
            right = self.literal(binding, depth + 1)
            if left.float_bits or right.float_bits:
                raise unmodelled(f"{symbol} on float literals")
            if symbol in "/%" and not right.value % 2**64:
                raise malformed("a constant is divided by zero")
            value = function(left.value, right.value)
            left = Literal(value if -(2**63) <= value < 2**64 else value % 2**64)
        return left

    def _signed(self, depth: int) -> Literal:
        check("levels in an expression", depth, limits.NESTING)
        token = self.take()
        if token == "(":
            if self.next in (".s64", ".u64"):
                raise unmodelled("a cast in a constant expression")
            inner = self.literal(0, depth + 1)
            if self.next in ("<", ">", "=", "!", "?"):
                raise unmodelled("a comparison or a choice in a constant expression")
            self.expect(")")
            return inner
        if token not in ("-", "+", "~"):
            return _number(token)
        value, float_bits = self._signed(depth + 1)
        if float_bits and token == "~":
            raise malformed("~ takes an integer")
        if float_bits:
            return Literal(value ^ (token == "-") << (float_bits - 1), float_bits)
        return Literal({"-": -value, "+": value, "~": ~value}[token])


def is_name(token: str) -> bool:
    return token[0].isascii() and (token[0].isalpha() or token[0] in "_$%")


def is_identifier(token: str) -> bool:
    """A name that can be declared: one with no modifier or component after it."""
    return is_name(token) and "." not in token and ":" not in token


def _number(token: str) -> Literal:
    if token == "WARP_SZ":
        return Literal(32)
    if match := _FLOAT_BITS.fullmatch(token):
        return Literal(int(token[2:], 16), 32 if match[1] else 64)
    try:
        if not token.isascii() or not token.removeprefix(".")[:1].isdigit():
            raise ValueError
        digits = token.removesuffix("U")
        if digits.isdecimal() or digits[:2].lower() in ("0x", "0b"):
            value = int(digits, 8 if digits.isdecimal() and digits[0] == "0" else 0)
            if value >= 2**64:
                raise ValueError
            return Literal(value)
        return Literal(int.from_bytes(struct.pack("<d", float(token)), "little"), 64)
    except ValueError:
        raise expected("a number of at most 64 bits", token) from None


def literal_bits(literal: Literal, type: str) -> int:
    """The bits of a literal where a value of `type` is wanted."""
    value, float_bits = literal
    bits = TYPE_BITS[type]
    if type == "pred" and not float_bits:
        return int(value != 0)
    if type in ("f32", "f64") and float_bits not in (0, bits):
        with np.errstate(all="ignore"):
            number = np.array(value, f"u{float_bits // 8}").view(f"f{float_bits // 8}")
            return int(number.astype(f"f{bits // 8}").view(f"u{bits // 8}"))
    is_untyped = type == f"b{bits}"
    fits_float = float_bits == bits and (is_untyped or type == f"f{bits}")
    if not (fits_float if float_bits else is_untyped or type[0] in "su"):
        raise malformed(f"{'a float' if float_bits else 'an integer'} literal is not a .{type}")
    return value % (1 << bits)
