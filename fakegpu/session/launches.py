"""Running a program's launch past its faults, and writing them in the journal."""

from __future__ import annotations

import linecache
import math
import os
import sys
import traceback
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from accy.ir import AccyError, Dim3, Source
from accy.runtime.handles import Module
from accy.sanitizer import FAULTS, Findings, SanitizerError, Storage
from fakegpu.driver.heap import DEVICE_MEMORY
from fakegpu.emulator import EmulatedDevice
from fakegpu.emulator.ordering import Work
from fakegpu.session import snapshots
from fakegpu.session.callers import python_caller
from fakegpu.session.calls import Call, Execution
from fakegpu.session.journal import Case, Ended, Fault, Journal, Raced, Refused, Started, current

# A launch of more threads takes minutes.
_MANY_THREADS = 2**24
_SAMPLING = "--sample-blocks N runs only some of its blocks"
# The file of the case that this process has saved for each fault.
_cases: dict[Hashable, str] = {}
_most_blocks: ContextVar[int | None] = ContextVar("most_blocks", default=None)


@contextmanager
def sampling(most: int) -> Iterator[None]:
    """Inside the `with`, a launch runs at most this many of its blocks."""
    token = _most_blocks.set(most)
    try:
        yield
    finally:
        _most_blocks.reset(token)


def launch(
    emulator: EmulatedDevice, module: Module, call: Call, allocations: Mapping[int, Storage]
) -> Work:
    """Return what it did, for a timeline. Raise the error that stops it: with no journal, any."""
    journal, name = current(), call.kernel.name
    if journal is None:
        (execution := Execution(call, allocations)).run(emulator, module)
        return Work.of_launch(name, module.loaded.program, execution.logs)
    most = min(filter(None, (journal.settings.sample, _most_blocks.get())), default=None)
    call = replace(call, sample=sample_of(call.grid, most))
    threads = (len(call.sample) or math.prod(call.grid)) * math.prod(call.block)
    if threads > _MANY_THREADS:
        print(f"accy emulate: {name} has {threads:,} threads; {_SAMPLING}", file=sys.stderr)
    journal.append(Started(name))
    execution, stop = Execution(call, allocations), None
    try:
        with emulator.collecting() as found:
            execution.run(emulator, module)
    except AccyError as error:
        stop = error
    except Exception:
        journal.append(Refused(f"kernel {name}", traceback.format_exc(), name, True))
        raise
    if call.sample:
        # The other blocks might have written anything.
        for address in execution.before:
            allocations[address].set_taint(slice(0, allocations[address].nbytes), None)
    _record(journal, execution, found, stop)
    if stop:
        raise stop
    return Work.of_launch(name, module.loaded.program, execution.logs)


def report_race(race: SanitizerError) -> bool:
    """Record a race between launches, copies or the host. Return whether there is a journal."""
    if journal := current():
        texts = _line_texts(race.places)
        fault = Fault(race.kind, race.message, race.buffer, race.places, texts, case="")
        journal.append(Raced(race.kernel, _caller(), (fault,)))
    return journal is not None


def sample_of(grid: Dim3, most: int | None) -> tuple[int, ...]:
    """The first and the last block, the grid's other corners, and then random ones; or nothing."""
    count = math.prod(grid)
    if most is None or count <= most:
        return ()
    x, y, z = grid
    corners = [i + x * (j + y * k) for k in (0, z - 1) for j in (0, y - 1) for i in (0, x - 1)]
    others = np.random.default_rng(0).choice(count, most, replace=False).tolist()
    return tuple(sorted([*dict.fromkeys([0, count - 1, *corners, *others])][:most]))


def _record(
    journal: Journal, execution: Execution, found: Findings, stop: AccyError | None
) -> None:
    call, name = execution.call, execution.call.kernel.name
    why = _why_unjudged(stop, execution) if stop else ""
    errors: list[tuple[AccyError, str, tuple[Source, ...]]]
    errors = [(error, error.buffer, error.places) for error in found.errors]
    if stop and not why:
        errors.append((stop, "", _place(stop)))
    faults, case = [], ""
    for error, buffer, places in errors:
        # Without a source line, a place means something only in this module.
        texts = _line_texts(places)
        key = name, error.kind, buffer, places, texts or call.kernel.text
        if key not in _cases:
            snapshot = Case(call, snapshots.capture(execution), _arguments(execution))
            _cases[key] = case = case or journal.save(snapshot)
        is_placed = f" at {error.source}" in error.message
        message = error.message if is_placed else str(error)
        faults.append(Fault(error.kind, message, buffer, places, texts, _cases[key]))
    if faults or not why:
        sampled = (len(call.sample), math.prod(call.grid)) if call.sample else None
        journal.append(Ended(name, _caller(), tuple(faults), tuple(found.benign), sampled))
    if why:
        journal.append(Refused(f"kernel {name}", why, "" if faults else name))


def _polls_the_host(execution: Execution) -> bool:
    """Whether it has atomically read memory that the host can write while a kernel runs."""
    storages = (each for address, each in execution.allocations.items() if address < DEVICE_MEMORY)
    logs = filter(None, map(execution.logs.get, storages))
    return any(use.is_atomic for log in logs for use in log.ranges())


def _why_unjudged(stop: AccyError, execution: Execution) -> str:
    call = execution.call
    if stop.kind == "timeout" and _polls_the_host(execution):
        return f"it may be waiting for the host, which does not run during a launch: {stop}"
    if stop.kind == "timeout" and call.sample:
        return f"it may be waiting for a block that is not in the sample: {stop}"
    if stop.kind == "limit" and "threads" in stop.message:
        return f"{stop}; {_SAMPLING}"
    return "" if stop.kind in FAULTS else str(stop)


def _place(stop: AccyError) -> tuple[Source, ...]:
    """Any line of an endless loop may be the last that ran."""
    return (stop.source,) if stop.source and stop.kind != "timeout" else ()


def _line_texts(places: Sequence[Source]) -> tuple[str, ...]:
    """Each line's file, its text, and how many lines above have that text; or nothing."""
    texts = []
    for file, line in places:
        lines = [each.strip() for each in linecache.getlines(file)[:line]]
        if not 0 < line <= len(lines):
            return ()
        texts.append(f"{PurePath(file).name} {lines[-1]} {lines.count(lines[-1])}")
    return tuple(texts)


def _arguments(execution: Execution) -> str:
    call, shown, owners = execution.call, {}, dict[int, tuple[str, int]]()
    for param, start, offset in sorted(execution.pointers(), key=lambda each: each[2]):
        owner, origin = owners.setdefault(start, (param.name, offset))
        room = execution.allocations[start].nbytes - offset
        is_owner = owner == param.name
        shown[param.name] = (
            f"<{room} bytes>" if is_owner else f"<{owner} + {offset - origin} bytes>"
        )
    words = []
    for param, arg in zip(call.kernel.params, call.args, strict=True):
        value: object = int.from_bytes(arg, "little") if len(arg) <= 8 else "<struct>"
        if not param.is_pointer and param.format and param.format.nbytes == len(arg):
            value = np.frombuffer(arg, param.format.dtype)[0]
        words.append(f"{param.name}={shown.get(param.name, value)!s}")
    return f"{call.kernel.name}({', '.join(words)}) on a grid of {call.grid} blocks of {call.block}"


def _caller() -> str:
    """The line of the user's Python that made the launch, or else the program's name."""
    return str(python_caller() or PurePath(os.path.realpath("/proc/self/exe")).name)
