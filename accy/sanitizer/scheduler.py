"""The order in which the batches of a launch run.

A batch normally runs to its end before the next starts. One that spins on memory is suspended, and
then takes turns with later batches, since one of them may write what it waits for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from accy.ir import AccyError
from accy.sanitizer.threads import Batch

# How many turns the resident batches take before the next one starts.
_TURNS = 4


class Runner(Protocol):
    """Runs one batch. It is stuck if all its suspended lanes wait for memory to change."""

    batch: Batch

    def is_finished(self) -> bool: ...

    def is_stuck(self) -> bool: ...

    def deadlock(self, reason: str) -> AccyError: ...


R = TypeVar("R", bound=Runner)


def schedule(
    runners: Iterator[R], has_room_beside: Callable[[list[R]], bool] = lambda resident: True
) -> Iterator[R]:
    """Yield the runner whose turn it is. A batch starts only if the resident ones leave room."""
    resident: list[R] = []
    while True:
        has_room = has_room_beside(resident)
        if has_room and (following := next(runners, None)):
            resident.append(following)
        elif not resident:
            return
        elif all(each.is_stuck() for each in resident):
            nobody = "no other thread" if has_room else "no thread that a GPU has room to start"
            raise resident[0].deadlock(f"{nobody} will change what it reads")
        for _ in range(_TURNS):
            yield from resident
            resident = [each for each in resident if not each.is_finished()]
