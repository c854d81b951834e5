"""The folder through which the processes of a program tell `accy emulate` what happened.

Each event is appended to one file at once, so none is lost if a process is killed.
"""

from __future__ import annotations

import fcntl
import functools
import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from accy.ir import Array, Source
from fakegpu.driver.machine import Machine
from fakegpu.session.calls import Call

# Names the folder, in every process of the program.
VARIABLE = "ACCY_EMULATE"
# How the folder's name starts.
PREFIX = "accy-emulate-"
_SETTINGS, _EVENTS = "settings", "events"


@dataclass(frozen=True)
class Settings:
    """`sample` is the most blocks to run of a launch, and `known` has the accepted signatures."""

    machine: Machine
    sample: int | None = None
    known: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Fault:
    """One of the sanitizer's errors. `buffer` and `places` are as in `SanitizerError`.

    `case` names the file of a `Case`, and `line_texts` identifies the places whatever moves them.
    """

    kind: str
    message: str
    buffer: str
    places: tuple[Source, ...]
    line_texts: tuple[str, ...]
    case: str


@dataclass(frozen=True)
class Case:
    """`arguments` describes the call for a person."""

    call: Call
    snapshot: Mapping[str, Array]
    arguments: str


def _current_test() -> str:
    """pytest sets this variable, so a test's child processes know it too."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]


@dataclass(frozen=True)
class Started:
    kernel: str


@dataclass(frozen=True)
class Ended:
    """A launch that ran. If it was sampled, `sampled` has the blocks that ran and the grid's."""

    kernel: str
    caller: str
    faults: tuple[Fault, ...]
    benign: tuple[str, ...]
    sampled: tuple[int, int] | None
    test: str = field(default_factory=_current_test)


@dataclass(frozen=True)
class Raced:
    """A race between the two `parties`, each a launch, a copy or the host. It has no `Case`."""

    parties: str
    caller: str
    faults: tuple[Fault, ...]
    test: str = field(default_factory=_current_test)


@dataclass(frozen=True)
class Refused:
    """Something that could not run. `kernel` names the launch that this ends, if one `Started`."""

    what: str
    why: str
    kernel: str = ""
    is_internal_error: bool = False
    test: str = field(default_factory=_current_test)


@dataclass(frozen=True)
class Note:
    text: str


Event: TypeAlias = Started | Ended | Raced | Refused | Note


@dataclass(frozen=True)
class Journal:
    """The folder is private to its user, and lasts for one run."""

    folder: Path

    @staticmethod
    def create(folder: Path, settings: Settings) -> Journal:
        (folder / _SETTINGS).write_bytes(pickle.dumps(settings))
        (folder / _EVENTS).touch()
        return Journal(folder)

    @functools.cached_property
    def settings(self) -> Settings:
        settings: Settings = self.load(_SETTINGS)
        return settings

    def append(self, event: Event) -> None:
        # A process may outlive the run, which has then counted its launch as unfinished.
        with suppress(FileNotFoundError), open(self.folder / _EVENTS, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(pickle.dumps(event))
            file.flush()
            fcntl.flock(file, fcntl.LOCK_UN)

    def events(self, start: int = 0) -> Iterator[tuple[Event, int]]:
        """Each event from the byte `start` on, with the byte after it."""
        with open(self.folder / _EVENTS, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            file.seek(start)
            while file.peek(1):
                yield pickle.load(file), file.tell()

    def save(self, case: Case) -> str:
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            pickle.dump(case, file)
        return Path(file.name).name

    def load(self, name: str) -> Any:
        return pickle.loads((self.folder / name).read_bytes())


@functools.cache
def current() -> Journal | None:
    """That of the `accy emulate` which this process is under.

    A child that is given only some variables finds the stand-in driver if it has the loader's
    path. So that its faults are not lost, the folder is on that path too.
    """
    if VARIABLE in os.environ:
        return Journal(Path(os.environ[VARIABLE]))
    folders = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    ours = (x for x in folders if x.name.startswith(PREFIX) and (x / _SETTINGS).is_file())
    return next(map(Journal, ours), None)


@functools.cache
def note(text: str) -> None:
    """Add a remark to the report."""
    if journal := current():
        journal.append(Note(text))


def refuse(what: str, why: str) -> None:
    """Record that something the program asked for could not run, so that the run is no pass."""
    if journal := current():
        journal.append(Refused(what, why))
