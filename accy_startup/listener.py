"""How a test run reaches the library calls in its tests. It imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reports import Report


@dataclass
class Listener:
    """What `oracle.check` takes for an `on` or a `seed` that is left out, and what it reported."""

    on: tuple[str, ...] | None = None
    seed: int = 0
    heard: list[Report] = field(default_factory=list)


listeners: list[Listener] = []


def listener() -> Listener:
    """That of the test under way; outside a test, one that nobody will ask."""
    return listeners[-1] if listeners else Listener()
