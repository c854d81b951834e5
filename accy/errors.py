"""The one exception type, and the place in a user's file that it points at."""

from __future__ import annotations

from pathlib import PurePath
from typing import NamedTuple


class Source(NamedTuple):
    """A line of a user's file."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"


class AccyError(Exception):
    """Anything that accy refuses or detects. `kind` is stable; the wording is not.

    A fault in a program's text has a `column` too, counted in characters from 1.
    """

    def __init__(
        self, kind: str, message: str, source: Source | None = None, column: int | None = None
    ) -> None:
        super().__init__(kind, message, source, column)
        self.kind = kind
        self.message = message
        self.source = source
        self.column = column

    def __str__(self) -> str:
        if self.source and self.column:
            return f"{self.source.file}:{self.source.line}:{self.column}: {self.message}"
        return f"{self.source}: {self.message}" if self.source else self.message

    def at(self, source: Source | None) -> AccyError:
        """This error, pointing at `source` unless it already has a place."""
        return AccyError(self.kind, self.message, self.source or source, self.column)


def require(condition: object, kind: str, message: str) -> None:
    """Refuse with `message` unless `condition` holds."""
    if not condition:
        raise AccyError(kind, message)
