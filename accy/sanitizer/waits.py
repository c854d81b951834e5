"""What a spinning loop waits for, and what else it writes in the meantime.

A loop that stores a count of its tries changes memory on every trip. That cannot end a deadlock
unless some loop reads those bytes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from accy.ir import Array
from accy.sanitizer.storage import Storage

if TYPE_CHECKING:
    from accy.sanitizer.memory import Allocation


class Bytes(NamedTuple):
    """The ascending positions of some bytes in an allocation's storage, or None for any."""

    allocation: Allocation
    at: Array | None


class Wait(NamedTuple):
    """Lanes stay in their loop while `awaited` has these `contents`, and write only `written`."""

    awaited: Sequence[Bytes]
    contents: Sequence[bytes | int]
    written: Sequence[Bytes]

    def holds(self) -> bool:
        return contents_of(self.awaited) == self.contents


def contents_of(places: Iterable[Bytes]) -> list[bytes | int]:
    """The version of a whole allocation stands for its contents."""
    return [each.version if at is None else each.storage.data[at].tobytes() for each, at in places]


def overlap(first: Iterable[Bytes], second: Iterable[Bytes]) -> bool:
    by_storage: dict[Storage, list[Array | None]] = defaultdict(list)
    for allocation, at in first:
        by_storage[allocation.storage].append(at)
    return any(
        own is None or at is None or (own[0] <= at[-1] and at[0] <= own[-1] and _meet(own, at))
        for allocation, at in second
        for own in by_storage[allocation.storage]
    )


def _meet(first: Array, second: Array) -> bool:
    few, many = sorted((first, second), key=len)
    return bool((many.take(np.searchsorted(many, few), mode="clip") == few).any())


def are_independent(waits: Sequence[Wait]) -> bool:
    """Whether none of these loops writes what one of them awaits."""
    awaited = (each for wait in waits for each in wait.awaited)
    return not overlap((each for wait in waits for each in wait.written), awaited)
