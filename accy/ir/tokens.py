"""Program text as tokens, and a cursor over them that knows where it is."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from accy import limits
from accy.errors import AccyError

T = TypeVar("T")

_TOKEN = re.compile(
    r"""(?:\s+|\#.*)*+
    (?: (?P<string>"(?:[^"\\\n]+|\\.)*+")
      | (?P<number>0x[0-9a-fA-F]+|-?inf\b|-?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)
      | (?P<value>%\w+)
      | (?P<word>[A-Za-z_]\w*)
      | (?P<mark>.)
      | (?P<end>\Z))""",
    re.VERBOSE,
)
_INTEGER = re.compile(r"-?[0-9]{1,20}")


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int

    def __str__(self) -> str:
        if self.text == '"':
            return "a string that is not closed on its line"
        return repr(self.text[:40]) if self.text else "the end of the text"


class Tokens:
    """`offset` is where an error points: at the token last taken, unless the reader moves it."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.next = self._token_from(0)
        self.offset = self.next.offset

    def _token_from(self, offset: int) -> _Token:
        match = _TOKEN.match(self._text, offset)
        assert match is not None  # any character is a mark
        kind = str(match.lastgroup)
        return _Token(kind, match[kind], match.start(kind))

    def place(self) -> tuple[int, int]:
        """The line and the column of `offset`."""
        line = self._text.count("\n", 0, self.offset) + 1
        return line, self.offset - self._text.rfind("\n", 0, self.offset)

    def take(self, kind: str, text: str | None = None) -> str:
        """The next token, which must be of `kind`, and be `text` if that is given."""
        token, self.offset = self.next, self.next.offset
        if token.kind != kind or text not in (None, token.text):
            wanted = "the end" if kind == "end" else f"a {kind}"
            wanted = repr(text) if text else wanted
            raise AccyError("syntax", f"expected {wanted}, but found {token}")
        if kind != "string":
            limits.check("characters in a word or number", len(token.text), limits.NAME_LENGTH)
        self.next = self._token_from(token.offset + len(token.text))
        return token.text

    def accept(self, text: str) -> bool:
        """Take the next token if it is `text`."""
        return self.next.text == text and bool(self.take(self.next.kind))

    def integer(self) -> int:
        text = self.take("number")
        if not _INTEGER.fullmatch(text):
            raise AccyError("syntax", f"expected an integer of at most 20 digits, but found {text}")
        return int(text)

    def string(self) -> str:
        try:
            return str(json.loads(self.take("string")))
        except json.JSONDecodeError as error:
            self.offset += error.pos
            message = "this cannot stand in a string. Write \\\\ for a backslash and \\t for a tab."
            raise AccyError("syntax", message) from None

    def listed(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """The items between two `brackets`."""
        self.take("mark", brackets[0])
        return self.separated(item, brackets[1])

    def separated(self, item: Callable[[], T], closing: str) -> list[T]:
        """The items up to `closing`, with commas between them and perhaps after the last."""
        items = []
        while self.next.text != closing:
            items.append(item())
            limits.check("items in a list", len(items), limits.LIST_ITEMS)
            if not self.accept(","):
                break
        self.take("mark", closing)
        return items
