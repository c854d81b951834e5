"""The `cpu` device with its machine code in another process, which may crash or hang.

That process is this module, run afresh. It knows nothing of the caller's script, so the script
needs no `__main__` guard, and pipelines need not pickle: only code and arrays are sent.
"""

from __future__ import annotations

import atexit
import functools
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, cast

from accy.backends import Code
from accy.ir import AccyError, Array
from accy.runtime.cpu import CpuDevice
from accy.runtime.device import Buffer, Device, Dispatch, Module
from oracle.native.endings import ending
from oracle.native.zones import GuardedCpu

_LOCK = threading.Lock()


class IsolatedCpu(CpuDevice):
    """A launch raises `crash` if it kills its process, and `hang` after `timeout` seconds."""

    timeout: float

    @staticmethod
    def of(device: Device, timeout: float) -> Device:
        """`device` in another process, if it is the guarded `cpu` device."""
        if type(device) is not GuardedCpu:
            return device
        made = IsolatedCpu(device.target)
        vars(made).update(vars(device), timeout=timeout)
        with _LOCK:
            _process(os.getpid())  # it starts up while the caller does other work
        return made

    def _load(self, code: Code) -> tuple[Any, Mapping[str, Buffer]]:
        return pickle.dumps(code), {}

    def _launch(self, dispatch: Dispatch) -> None:
        args = [arg.storage if isinstance(arg, Buffer) else arg for arg in dispatch.args]
        shape = {key: getattr(dispatch, key) for key in ("grid", "block", "shared_bytes")}
        with _LOCK:
            results = _ask((dispatch.module.loaded, self.threads, args, shape), self.timeout)
        if isinstance(results, Exception):
            raise results
        for arg, result in zip(dispatch.args, results, strict=True):
            if isinstance(arg, Buffer):
                arg.storage[...] = result


@functools.cache
def _process(owner: int) -> tuple[subprocess.Popen[bytes], Connection]:
    """One for each `owner`, so that the child of a fork does not share its parent's."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    atexit.register(_stop, process, owner)
    return process, ours


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():
        with process:
            process.kill()


def _ask(request: object, timeout: float) -> list[Array] | Exception:
    process, connection = _process(os.getpid())
    answer: list[Array] | Exception | None = None
    try:
        connection.send(request)
        connection.recv()  # the clock starts once the process is up
        if not connection.poll(timeout if math.isfinite(timeout) else None):
            raise AccyError("hang", f"It was stopped after {timeout:g} s.")
        answer = cast(list[Array] | Exception, connection.recv())
        return answer
    except (EOFError, ConnectionError):
        raise AccyError("crash", ending(process.wait())) from None
    finally:
        if answer is None:
            _stop(process, os.getpid())
            _process.cache_clear()


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_caller, daemon=True).start()
    while True:
        try:
            code, threads, args, shape = connection.recv()
        except EOFError:
            os._exit(0)
        connection.send(None)
        try:
            device, module = _loaded(code)
            device.threads = threads
            device.run(pickle.loads(code) if module.globals else module, args=args, **shape)
        except Exception as error:
            args = error
        sys.stdout.flush()
        connection.send(args)


def _end_with_caller() -> None:
    """An endless kernel must not outlive a caller that was killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


@functools.lru_cache(maxsize=256)
def _loaded(pickled: bytes) -> tuple[GuardedCpu, Module]:
    code: Code = pickle.loads(pickled)
    device = GuardedCpu(code.target)
    return device, device.load(code)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
