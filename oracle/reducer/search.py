"""The search: the best case so far, the budget, and the ways of proposing smaller ones."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from accy.ir import AccyError, Array, Op, Program, verify
from oracle.reducer.candidates import Candidate
from properties import Launch

T = TypeVar("T")
Predicate: TypeAlias = Callable[[Program | Launch, tuple[Array, ...]], bool]
Pass: TypeAlias = Callable[["Search"], None]


@dataclass(frozen=True)
class Budget:
    """How often the predicate may be asked, and after how many seconds no attempt may start."""

    attempts: int = 300
    seconds: float = 20.0


@dataclass(frozen=True, eq=False)
class Reduction:
    """The result. It `is_complete` if the search finished within its budget."""

    function: Program | Launch
    inputs: tuple[Array, ...] = field(repr=False)
    attempts: int
    is_complete: bool


class OutOfBudgetError(Exception):
    """The budget is spent."""


class Search:
    def __init__(
        self,
        start: Candidate,
        still_fails: Predicate,
        is_safe: Callable[[Candidate], bool],
        budget: Budget,
    ) -> None:
        self.best = start
        self._still_fails = still_fails
        self._is_safe = is_safe
        self._attempts = 0
        self._most_attempts = budget.attempts
        self._deadline = time.monotonic() + budget.seconds
        self._seen = {start.key}

    def result(self, *, is_complete: bool) -> Reduction:
        return Reduction(self.best.function, self.best.inputs, self._attempts, is_complete)

    def check_budget(self) -> None:
        if self._attempts >= self._most_attempts or time.monotonic() >= self._deadline:
            raise OutOfBudgetError

    def attempt(self, candidate: Candidate | None) -> bool:
        """Make `candidate` the best if it is new, valid and safe, and still fails."""
        if candidate is None or (key := candidate.key) in self._seen:
            return False
        self.check_budget()
        self._seen.add(key)
        try:
            verify(candidate.code)
            if not self._is_safe(candidate):
                return False
            self._attempts += 1
            if not self._still_fails(candidate.function, candidate.inputs):
                return False
        except AccyError:
            return False
        self.best = candidate
        return True

    def remove(
        self,
        items: Sequence[T],
        without: Callable[[list[T]], Candidate | None],
        most_parts: float = math.inf,
    ) -> None:
        """Get rid of `items`: all of them, then by halves, quarters and so on, the last first."""
        gone: list[T] = []
        left, size = list(items), len(items)
        while left and len(left) <= most_parts * size:
            for start in reversed(range(0, len(left), size)):
                part = left[start : start + size]
                if self.attempt(without(gone + part)):
                    gone += part
                    del left[start : start + size]
            if size == 1:
                return
            size = (min(size, len(left)) + 1) // 2

    def each_op(self, variants: Callable[[Candidate, Op], Iterable[Candidate | None]]) -> None:
        """Take the first of each op's `variants` that works, from the last op to the first."""
        ops = list(self.best.body.walk())
        for position in reversed(range(len(ops))):
            if position < len(ops) and any(map(self.attempt, variants(self.best, ops[position]))):
                ops = list(self.best.body.walk())

    def lower(self, count: int, variants: Callable[[int], Iterable[Candidate | None]]) -> None:
        """Bring a count down towards 1, given the `variants` of the best that have a lower one."""
        if count <= 1 or any(map(self.attempt, variants(1))):
            return
        step = count // 2
        while step:
            if any(map(self.attempt, variants(count - step))):
                count -= step
                step = min(step, count // 2)
            else:
                step //= 2
