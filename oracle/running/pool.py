"""Worker processes on this machine, each watched and replaced on its own.

A worker tells of its steps and results over a socket, so watching it needs no room on a disk.
"""

from __future__ import annotations

import contextlib
import gc
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Protocol, TypeAlias

from oracle.child_process import Child, ending

# Machine code is never unloaded, so a worker's memory grows until it is replaced.
_RESULTS_PER_WORKER = 500
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)

# Called with the step that a worker enters, and with None when it leaves it.
Mark: TypeAlias = Callable[[Any], None]


class Death(NamedTuple):
    """A `crash` or a `hang`, in the step that was marked last."""

    kind: str
    step: Any
    detail: str


class Job(Protocol):
    """Work that pickles. A step that it marks has hung after `timeout` seconds."""

    @property
    def on(self) -> Sequence[str] | None:
        """The executors that it uses, or None for the default ones."""

    @property
    def timeout(self) -> float: ...

    def results(self, mark: Mark) -> Iterator[Any]:
        """Run in a worker."""

    def resumed(self, done: int, death: Death | None) -> Job | None:
        """What another worker should do after `done` results; None if the job cannot go on."""


class UnusableWorkerError(Exception):
    """Raised by a job when its process can do no more work and must be replaced."""


@dataclass(frozen=True)
class Ended:
    """The event that follows a job's last result."""

    error: Exception | None = None


Event: TypeAlias = tuple[Job, Any]


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many jobs to give it at once."""

    def submit(self, job: Job) -> None: ...

    def events(self, seconds: float) -> Iterator[Event]:
        """Each job's results and then its `Ended`, as far as they come within `seconds`."""

    def cancel(self) -> None:
        """Drop the jobs under way, and end their processes."""


class _Worker(Child):
    def __init__(self) -> None:
        super().__init__(_perform)
        self.results = 0


@dataclass
class _Assignment:
    """What is `left` of a job, of which a worker has given `done` results."""

    job: Job
    left: Job
    was_killed: bool = False
    done: int = 0
    step: Any = None
    since: float = 0.0


class LocalPool:
    """Workers start when they are first needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, _Assignment] = {}

    def submit(self, job: Job) -> None:
        self._assign(_Assignment(job, job))

    def events(self, seconds: float) -> Iterator[Event]:
        ready = wait([worker.connection for worker in self._busy], seconds)
        for worker, work in list(self._busy.items()):
            if worker.connection in ready:
                yield from self._receive(worker, work)
            elif self._is_hung(worker, work):
                worker.stop()
                detail = f"It was stopped after {work.left.timeout:g} s, which --timeout sets."
                yield from self._replace(worker, Death("hang", work.step, detail))

    def cancel(self) -> None:
        while self._busy:
            self._busy.popitem()[0].stop()
        while self._idle:
            self._idle.pop().stop()

    def _assign(self, work: _Assignment) -> None:
        worker = self._idle.pop() if self._idle else _Worker()
        self._busy[worker] = work
        with contextlib.suppress(ConnectionError):  # `events` will notice that it died
            worker.connection.send(work.left)

    def _is_hung(self, worker: _Worker, work: _Assignment) -> bool:
        is_late = work.step is not None and time.monotonic() - work.since > work.left.timeout
        return is_late and not worker.connection.poll()

    def _receive(self, worker: _Worker, work: _Assignment) -> Iterator[Event]:
        try:
            kind, value = worker.connection.recv()
        except (EOFError, OSError):
            yield from self._reap(worker, work)
            return
        match kind:
            case "step":
                work.step, work.since = value, time.monotonic()
            case "result":
                worker.results += 1
                work.done += 1
                work.was_killed = False
                yield work.job, value
            case "unusable":
                worker.stop()
                yield from self._replace(worker, None)
            case "ended":
                del self._busy[worker]
                if value.error is None and worker.results < _RESULTS_PER_WORKER:
                    self._idle.append(worker)
                else:
                    worker.stop()
                yield work.job, value

    def _reap(self, worker: _Worker, work: _Assignment) -> Iterator[Event]:
        status = worker.reap()
        if status in _FROM_OUTSIDE and not work.was_killed:
            # A person or the system may have sent that. It is the job's fault if it happens twice.
            work.was_killed = True
            return self._replace(worker, None)
        return self._replace(worker, Death("crash", work.step, ending(status)))

    def _replace(self, worker: _Worker, death: Death | None) -> Iterator[Event]:
        work = self._busy.pop(worker)
        if left := work.left.resumed(work.done, death):
            self._assign(_Assignment(work.job, left, work.was_killed))
        else:
            error = death and ChildProcessError(f"its worker was lost. {death.detail}")
            yield work.job, Ended(error)


def _perform(job: Job, connection: Connection) -> tuple[str, Ended | None]:
    # Compiling makes many small objects, and at the default pace collecting takes a sixth of a run.
    gc.set_threshold(50_000)
    try:
        for result in job.results(lambda step: connection.send(("step", step))):
            connection.send(("result", result))
    except UnusableWorkerError:
        return "unusable", None
    except Exception as error:
        return "ended", Ended(_portable(error))
    return "ended", Ended()


def _portable(error: Exception) -> Exception:
    """An exception that is sure to unpickle, with its traceback attached as a note."""
    from accy.ir import AccyError

    sent = error if isinstance(error, AccyError) else Exception(f"{type(error).__name__}: {error}")
    sent.add_note("".join(traceback.format_exception(error)))
    return sent
