"""Running a program as if it had been started by itself: its streams and signals are its own."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from accy.ir import AccyError

_PASSED_ON = (
    signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2,
)  # fmt: skip
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def run_to_end(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Its exit status, or minus the signal that killed it. It is killed if this process is."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so the program's orphans become this process's children
    try:
        child = subprocess.Popen(
            command,
            env=variables,
            close_fds=False,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        raise AccyError("bad_file", f"cannot run {command[0]}: {error.strerror}") from None

    def pass_on(number: int, frame: object) -> None:
        # A terminal sends its keys' signals to both processes.
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    handlers = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        while (ended := os.wait())[0] != child.pid:
            pass
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        return child.returncode
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def children() -> set[str]:
    """Those of this process that are running, each described by its id and its name."""
    found = set()
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):  # It has just ended.
            head, _, fields = file.read_text(errors="replace").rpartition(")")
            state, parent, *_ = fields.split()
            if int(parent) == os.getpid() and state != "Z":
                found.add(f"process {head})")
    return found


def left_running(earlier: set[str], seconds: float) -> list[str]:
    """Wait for all children but the `earlier` ones. Return those that have not ended in time."""
    deadline = time.monotonic() + seconds
    with suppress(KeyboardInterrupt):
        while children() - earlier and time.monotonic() < deadline:
            time.sleep(0.1)
    return sorted(children() - earlier)


def _is_in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
