"""A persistent pool of native threads. No Python runs on them, but to report or print."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable

from accy.backends.cpu.pool_text import STATE_BYTES
from accy.backends.cpu.toolchain import Library
from accy.ir import AccyError

Report = ctypes.CFUNCTYPE(None, *[ctypes.c_uint32] * 5, ctypes.c_void_p)
_Launch = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
_LaunchAll = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)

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
    """`launch(job, arrays, report)` runs a job on the calling thread and any idle workers.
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
        self._library.keep_for_ever()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _symbol(self, name: str) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._library.address(name))

    def _reset(self) -> None:
        """Start with no workers, as the child of a fork must."""
        self.workers = 0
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
