"""The order in which the batches of a launch run.

A batch normally runs to its end before the next starts. One that spins on memory is suspended, and
then takes turns with later batches, since one of them may write what it waits for.

An *idle* loop changes memory, but nothing that would let it leave. It runs only while others do,
and for longer on each turn if they may read what it writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from accy.ir import AccyError
from accy.sanitizer.threads import Batch
from accy.sanitizer.waits import Wait, are_independent

# How many turns the resident batches take before the next one starts.
_TURNS = 4
# How many turns idle loops sit out, to let the others settle.
_IDLE_TURNS = 2


class Runner(Protocol):
    """Runs one batch. It is stuck if all its suspended lanes wait for memory to change."""

    batch: Batch
    # How many trips its idle loops make in their next turn.
    idle_trips: int

    def is_finished(self) -> bool: ...

    def is_stuck(self) -> bool: ...

    def waits(self) -> list[Wait | None]: ...

    def deadlock(self, reason: str) -> AccyError: ...


R = TypeVar("R", bound=Runner)


class _Pace:
    """Judges the suspended loops after each turn."""

    def __init__(self) -> None:
        self.is_deadlocked = False
        self.idle_trips = 0
        # The most loops that have waited in vain since a batch started, and the turns since then.
        self.most_waits = self._turns = 0

    def follow(self, waits: list[Wait | None]) -> None:
        known = [wait for wait in waits if wait]
        is_unheard = len(known) == len(waits) and are_independent(known)
        count = sum(wait.holds() for wait in known)
        self.is_deadlocked = is_unheard and count == len(waits)
        # While ever more loops fall idle, the idle ones must not take a lock from the rest.
        self._turns = 0 if self.is_deadlocked or count > self.most_waits else self._turns + 1
        if is_unheard:
            self._turns = min(self._turns, _IDLE_TURNS + 1)
        self.most_waits = max(self.most_waits, count)
        self.idle_trips = max(self._turns - _IDLE_TURNS, 0) ** 2


def schedule(
    runners: Iterator[R], has_room_beside: Callable[[list[R]], bool] = lambda resident: True
) -> Iterator[R]:
    """Yield the runner whose turn it is. A batch starts only if the resident ones leave room."""
    resident: list[R] = []
    pace = _Pace()
    while True:
        has_room = has_room_beside(resident)
        if has_room and (following := next(runners, None)):
            resident.append(following)
            pace.most_waits = 0
        elif not resident:
            return
        elif pace.is_deadlocked or all(each.is_stuck() for each in resident):
            nobody = "no other thread" if has_room else "no thread that a GPU has room to start"
            raise resident[0].deadlock(f"{nobody} will change what it reads")
        for _ in range(_TURNS):
            yield from resident
            if not (resident := [each for each in resident if not each.is_finished()]):
                break
            pace.follow([wait for each in resident for wait in each.waits()])
            for each in resident:
                each.idle_trips = pace.idle_trips
