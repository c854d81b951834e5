"""A persistent pool of native threads. They call into Python only to report or print."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable

from accy.backends.cpu.pool_text import STATE_BYTES
from accy.backends.cpu.toolchain import Library
from accy.ir import AccyError

# These release the GIL themselves. With PYFUNCTYPE, ctypes raises an exception that they leave set.
_Launch = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.py_object)
_LaunchAll = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)

_MOST_THREADS = 1024


def thread_count() -> int:
    """ACCY_NUM_THREADS, or else the number of cores that this process may use."""
    setting = os.environ.get("ACCY_NUM_THREADS", "").strip()
    if not setting:
        can_ask = hasattr(os, "sched_getaffinity")
        return len(os.sched_getaffinity(0)) if can_ask else os.cpu_count() or 1
    if not (setting.isdecimal() and 1 <= int(setting) <= _MOST_THREADS):
        raise AccyError(
            "bad_setting", f"ACCY_NUM_THREADS is {setting!r}; it must be from 1 to {_MOST_THREADS}"
        )
    return int(setting)


class Pool:
    """`launch(job, arrays, receiver)` runs a job on the calling thread and any idle workers.
    `launch_all(jobs, arrays)` runs several in order.

    Workers start at the first `grow`, and are never stopped: they end with the process.
    """

    def __init__(self, object_file: bytes) -> None:
        self._library = Library(object_file)
        self._libc = ctypes.CDLL(None)
        self.launch: Callable[..., int] = _Launch(self._library.address("launch"))
        self.launch_all: Callable[..., int] = _LaunchAll(self._library.address("launch_all"))
        self._state = {name: self._symbol(name) for name in ("state", "mutex", "wakeup")}
        self._worker = self._symbol("worker")
        self._libc.pthread_key_create(self._symbol("memory_key"), self._libc.free)
        self._main_thread = ctypes.c_uint64.from_address(self._library.address("main_thread"))
        self._library.keep_for_ever()
        self._reset(threading.main_thread().ident or 0)
        os.register_at_fork(after_in_child=lambda: self._reset(threading.get_ident()))

    def _symbol(self, name: str) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._library.address(name))

    def _reset(self, main_thread: int) -> None:
        """Start with no workers, as the child of a fork must."""
        self.workers = 0
        self._main_thread.value = main_thread
        self._lock = threading.Lock()
        ctypes.memset(self._state["state"], 0, STATE_BYTES)
        self._libc.pthread_mutex_init(self._state["mutex"], None)
        self._libc.pthread_cond_init(self._state["wakeup"], None)

    def grow(self, workers: int) -> None:
        """Start workers until there are that many. Launches do without any that cannot start."""
        with self._lock:
            handle = ctypes.byref(ctypes.c_void_p())
            for ordinal in range(self.workers, workers):
                self._libc.pthread_create(handle, None, self._worker, ctypes.c_void_p(ordinal))
            self.workers = max(self.workers, workers)
