"""A process that answers requests over a socket, may die or hang, and never outlives its parent.

It is a new interpreter: a forked one could use neither CUDA nor its parent's thread pools. It
knows nothing of the caller's script, so the script needs no `__main__` guard.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

_SERVE = f"from {__name__} import serve; serve()"
_EXIT_SECONDS = 5


class Child:
    """Replies to each request with `answer(request, connection)`, a module-level function."""

    def __init__(self, answer: Callable[[Any, Connection], object]) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            arguments = answer.__module__, answer.__name__, str(theirs.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, *arguments],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # Ctrl-C is the parent's to handle
            )

    def stop(self) -> None:
        with self._process, self.connection:
            self._process.kill()

    def reap(self) -> int:
        """Wait for the exit status. A dying child closes its socket shortly before it exits."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.stop()
        return self._process.returncode


def ending(status: int) -> str:
    """How a process ended, in words."""
    with contextlib.suppress(ValueError):
        return f"It was killed by {signal.Signals(-status).name}."
    return f"It ended with status {status}."


def serve() -> None:
    """The child's main loop: answer requests until the connection closes."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _, module, name, descriptor = sys.argv
    answer, connection = getattr(importlib.import_module(module), name), Connection(int(descriptor))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            reply = answer(connection.recv(), connection)
            sys.stdout.flush()
            connection.send(reply)
    os._exit(0)


def _end_with_parent() -> None:
    """Even an endless kernel must not outlive a parent that was killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
