"""The sanitizer, shared by the interpreter and the emulator.

They split a `Grid` into batches, run those in the order that `schedule` gives, and make every
access through a `Memory`, which shows it to the `checks`. A `Checker` gives the launch's verdict.
"""

from accy.sanitizer.access_log import AccessLog, Ranges, Use
from accy.sanitizer.async_copies import Copies
from accy.sanitizer.async_groups import Groups
from accy.sanitizer.checker import Checker
from accy.sanitizer.checks.asynchrony import Operation
from accy.sanitizer.checks.initialization import require_initialized, undefined
from accy.sanitizer.checks.progress import Loop, LoopMonitor, Repeats, Verdict
from accy.sanitizer.checks.races import report_race
from accy.sanitizer.clocks import NO_RELEASE, Agent, Clocks, Proxy, Release, by_group
from accy.sanitizer.findings import FAULTS, FaultKey, Findings, SanitizerError
from accy.sanitizer.memory import Allocation, Memory
from accy.sanitizer.scheduler import schedule
from accy.sanitizer.sparse import PAGE, Window, new_storage, storage_over
from accy.sanitizer.storage import Storage
from accy.sanitizer.taint import ANY_NAN, DECIDED, UNDECIDED, UNINITIALIZED, filled, merge
from accy.sanitizer.threads import TRIGGERED, WAITED, Access, Batch, FenceScope, Grid, at
from accy.sanitizer.waits import Bytes, Wait, contents_of, overlap

__all__ = [
    "ANY_NAN", "DECIDED", "FAULTS", "NO_RELEASE", "PAGE", "TRIGGERED", "UNDECIDED", "UNINITIALIZED",
    "WAITED", "Access", "AccessLog", "Agent", "Allocation", "Batch", "Bytes", "Checker", "Clocks",
    "Copies", "FaultKey", "FenceScope", "Findings", "Grid", "Groups", "Loop", "LoopMonitor",
    "Memory", "Operation", "Proxy", "Ranges", "Release", "Repeats", "SanitizerError", "Storage",
    "Use", "Verdict", "Wait", "Window", "at", "by_group", "contents_of", "filled", "merge",
    "new_storage", "overlap", "report_race", "require_initialized", "schedule", "storage_over",
    "undefined",
]  # fmt: skip
