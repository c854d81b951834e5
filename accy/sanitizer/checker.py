"""The verdict on one launch, which may take more than one run.

The first run keeps little state and stops at the first fault. Nearly every launch ends there.
When faults are collected, or a race may be benign, memory is restored and the launch is replayed
with a `FullShadow`, which finds every race. Runs are deterministic, so a later run can taint the
loads that an earlier one found to be racy, and see whether their values are used.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from accy.ir import AccyError, Array
from accy.sanitizer.findings import FaultKey, Findings, SanitizerError
from accy.sanitizer.sparse import Window
from accy.sanitizer.storage import Storage
from accy.sanitizer.taint import RACY

# A run that has found racy loads is cut short after this many steps, and after four times as many
# the next time, so that a harmful race is reported without waiting for a long launch to end.
_FIRST_BUDGET = 500

# For each load, by its number in the run: for each race, the lanes and elements that are in it.
_RacyLoads = dict[int, dict[FaultKey, Array]]


class _OverBudget(Exception):
    pass


class Checker:
    """Faults go to `found`, or are raised if that is None.

    With `allows_benign`, stores of one value and loads whose values are unused may race.
    """

    def __init__(self, found: Findings | None = None, *, allows_benign: bool = False) -> None:
        self.allows_benign = allows_benign
        self.is_replay = False
        self.printed: list[str] = []
        self.benign: dict[str, None] = {}
        self._found = found
        # Whether each storage is copied before it is first written.
        self.keeps_originals = allows_benign or found is not None
        self._originals: dict[Storage, Storage] = {}
        self._windows: set[Window] = set()
        self._first: SanitizerError | None = None
        self._errors: dict[FaultKey, SanitizerError] = {}
        # The races of loads whose values have not been seen to be used, with their descriptions.
        self._suspects: dict[FaultKey, tuple[SanitizerError, str]] = {}
        self._racy: _RacyLoads = defaultdict(dict)
        self._tainted: _RacyLoads = {}
        self._uninitialized: set[tuple[Hashable, str]] = set()
        # The reads of uninitialised memory that this run ignores, since earlier runs found them.
        self.ignored: frozenset[tuple[Hashable, str]] = frozenset()
        self._steps = 0
        self._budget: int | None = None

    @np.errstate(all="ignore")
    def run(self, launch: Callable[[], None]) -> None:
        """Call `launch` until the verdict is known. Memory is left as one call leaves it."""
        try:
            launch()
        except SanitizerError as error:
            if self._found is None and not (self.allows_benign and error.kind == "race"):
                raise
            self.is_replay, self._first = True, error
        finally:
            if not self.is_replay:
                self._publish()
        if self.is_replay:
            try:
                self._replay(launch)
            finally:
                self._publish()

    def before_write(self, storage: Storage) -> None:
        if isinstance(storage, Window):
            self._windows.add(storage)
        elif self.keeps_originals and storage not in self._originals:
            self._originals[storage] = storage.copy()

    def is_known(self, key: FaultKey) -> bool:
        return key in self._errors

    def report(self, error: SanitizerError) -> None:
        first = self._first
        if first is None:
            raise error
        if error.key == first.key:
            error = first
        # A later fault is raised only if the first race is benign, which may not be known yet.
        if self._found is None and (error is first or first.key not in self._suspects):
            raise error
        self._errors.setdefault(error.key, error)

    def report_uninitialized(self, error: SanitizerError, read_at: Hashable) -> None:
        self.report(error)
        self._uninitialized.add((read_at, error.buffer))

    def step(self) -> int:
        """Count a unit of work, and give a number that the same step has in every full run."""
        self._steps += 1
        return self._steps

    def spend(self, cost: int) -> None:
        if self._budget is not None and self._suspects:
            self._budget -= cost
            if self._budget < 0:
                raise _OverBudget

    def suspect(self, error: SanitizerError, description: str, load: int, reads: Array) -> None:
        """The `reads` of a load are in a race, which is a fault if their values are used."""
        key, races = error.key, self._racy[load]
        self._suspects.setdefault(key, (error, description))
        races[key] = np.union1d(races[key], reads) if key in races else reads

    def racy_taint(self, load: int, reads: Callable[[], Array]) -> Array | None:
        """The taint of a load's values: `RACY`, plus the number of a race that each is in."""
        self.spend(1)
        taint = None
        for key, racy in self._tainted.get(load, {}).items():
            if key not in self._errors:
                own = np.isin(reads(), racy) * (RACY + [*self._suspects].index(key))
                taint = own if taint is None else np.maximum(taint, own)
        return taint

    def confirm(self, taint: Array) -> None:
        """Report the races of the values with this taint, which are being used."""
        suspects = [*self._suspects.values()]
        for each in np.unique(taint[taint >= RACY]).tolist():
            self.report(suspects[each - RACY][0])

    def _replay(self, launch: Callable[[], None]) -> None:
        """A value carries one taint, so a fault may hide another until it has been found."""
        budget, has_all_taints = _FIRST_BUDGET, False
        while True:
            self.restore()
            self._budget = None if has_all_taints else budget
            error_count, fatal = len(self._errors), None
            try:
                launch()
            except _OverBudget:
                budget *= 4
                continue
            except AccyError as error:
                fatal = error
            unproven = [each for key, each in self._suspects.items() if key not in self._errors]
            is_settled = not unproven or (has_all_taints and len(self._errors) == error_count)
            if (fatal and fatal is self._first) or (
                is_settled and self.ignored == self._uninitialized
            ):
                break
            has_all_taints = True
        if self._found is None and self._errors and fatal is not self._first:
            raise next(iter(self._errors.values()))
        if fatal is not None:
            # The rest of the launch might have used these values.
            self._errors.update((error.key, error) for error, _ in unproven)
            raise fatal
        self.benign.update((description, None) for _, description in unproven)

    def restore(self) -> None:
        """Undo the run so far."""
        for storage, original in self._originals.items():
            storage.copy_from(original, 0, 0, storage.nbytes)
        self._windows.clear()
        self.printed.clear()
        self.ignored = frozenset(self._uninitialized)
        self._tainted, self._racy, self._steps = self._racy, defaultdict(dict), 0

    def _publish(self) -> None:
        for window in self._windows:
            window.commit()
        sys.stdout.write("".join(self.printed))
        if self._found is not None:
            self._found.add(self._errors.values(), [*self.benign])
