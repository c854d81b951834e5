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
    """Anything that accy refuses or detects. `kind` is stable; the wording is not."""

    def __init__(self, kind: str, message: str, source: Source | None = None) -> None:
        super().__init__(kind, message, source)
        self.kind = kind
        self.message = message
        self.source = source

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message

    def at(self, source: Source | None) -> AccyError:
        """This error, pointing at `source` unless it already has a place."""
        return AccyError(self.kind, self.message, self.source or source)


def require(condition: object, kind: str, message: str) -> None:
    """Refuse with `message` unless `condition` holds."""
    if not condition:
        raise AccyError(kind, message)
