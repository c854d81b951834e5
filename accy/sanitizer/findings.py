"""The faults after which a launch can continue, and the list that collects them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from accy.ir import AccyError, Source

# The kinds of error that are a kernel's own fault.
FAULTS = (
    "race", "uninitialized", "out_of_bounds", "misaligned", "divergent_barrier", "assertion",
    "timeout",
)  # fmt: skip


class FaultKey(NamedTuple):
    """Identifies a fault. `places` are sorted, so the order of two accesses is ignored."""

    kernel: str
    kind: str
    buffer: str
    places: tuple[Source, ...]

    @staticmethod
    def of(kernel: str, kind: str, buffer: str, sites: Iterable[Hashable]) -> FaultKey:
        places = sorted(site for site in sites if isinstance(site, Source))
        return FaultKey(kernel, kind, buffer, tuple(places))


class SanitizerError(AccyError):
    """A race, or a use of an uninitialised value.

    For a race, `places` has the lines of the two accesses to `buffer`. For an uninitialised value
    it has the line that read it from `buffer` and the line that used it. They are sorted, and a
    line that is not known, such as the origin of an unwritten register, is left out.
    """

    kernel: str
    buffer: str
    places: tuple[Source, ...]

    @staticmethod
    def of(key: FaultKey, plain: AccyError) -> SanitizerError:
        error = SanitizerError(key.kind, plain.message, plain.source)
        error.kernel, error.buffer, error.places = key.kernel, key.buffer, key.places
        return error

    @property
    def key(self) -> FaultKey:
        return FaultKey(self.kernel, self.kind, self.buffer, self.places)


@dataclass
class Findings:
    """`errors` has each distinct fault once. `benign` counts the launches that had each race
    which cannot change a result, by a description of the race."""

    errors: list[SanitizerError] = field(default_factory=list)
    benign: Counter[str] = field(default_factory=Counter)

    def add(self, errors: Iterable[SanitizerError], benign: Iterable[str]) -> None:
        known = {error.key for error in self.errors}
        self.errors += [error for error in errors if error.key not in known]
        self.benign.update(benign)
