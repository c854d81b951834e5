"""A Ray cluster as a pool.

Each Ray worker watches a worker of our own, so a crash or a hang is found just as on one machine.
The loss of a Ray worker or of its node is then never the job's fault, and Ray runs the job again.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from accy.host.extras import require_extra
from accy.ir import AccyError
from oracle.running.pool import Ended, Event, Job, LocalPool
from oracle.running.worker import is_gpu

# A job spends most of its time in the reference and the compiler, so several can share a GPU.
_JOBS_PER_GPU = 4
_MOST_RETRIES = 10
_CONNECT_SECONDS = 10


@contextlib.contextmanager
def connect(address: str, jobs: int | None) -> Iterator[RayPool]:
    """The running cluster at HOST:PORT, ray://HOST:PORT or "auto". None is ever started."""
    require_extra("ray", "--ray")
    if address != "auto":
        _require_reachable(address)
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError) as error:
        raise AccyError("no_cluster", f"cannot use the Ray cluster at {address}: {error}") from None
    try:
        yield RayPool(ray, jobs)
    finally:
        ray.shutdown()


def _require_reachable(address: str) -> None:
    """Ray itself would try a wrong address for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        message = f"--ray needs HOST:PORT, ray://HOST:PORT or auto, not {address!r}"
        raise AccyError("bad_usage", message)
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        why = error.strerror or error
        raise AccyError("no_cluster", f"no Ray cluster answers at {address}: {why}") from None


class RayPool:
    """A job takes a CPU, and a part of a GPU if it uses one. Its results come when it ends."""

    def __init__(self, ray: Any, jobs: int | None) -> None:
        self._ray = ray
        resources = ray.cluster_resources()
        # A job in reserve for each CPU saves it from waiting on this process.
        self.size = jobs or 2 * max(1, int(resources.get("CPU", 0)))
        self._has_gpu = resources.get("GPU", 0) > 0
        # By default Ray would start a process for each job that has a GPU.
        self._perform = ray.remote(num_cpus=1, max_calls=0, max_retries=_MOST_RETRIES)(_perform)
        self._running: dict[Any, Job] = {}

    def submit(self, job: Job) -> None:
        wants_gpu = self._has_gpu and (job.on is None or any(map(is_gpu, job.on)))
        remote = self._perform.options(num_gpus=wants_gpu / _JOBS_PER_GPU)
        paths = list(map(os.path.abspath, sys.path))
        self._running[remote.remote(pickle.dumps(job), os.getcwd(), paths)] = job

    def events(self, seconds: float) -> Iterator[Event]:
        ready, _ = self._ray.wait(list(self._running), timeout=seconds)
        for reference in ready:
            job = self._running.pop(reference)
            try:
                results = pickle.loads(self._ray.get(reference))
            except self._ray.exceptions.RayError as error:
                results = [Ended(error)]
            yield from ((job, result) for result in results)

    def cancel(self) -> None:
        while self._running:
            self._ray.cancel(self._running.popitem()[0], force=True)


# In a Ray worker: its pool of one, by the GPUs that it could see when that was started.
_pools: dict[str | None, LocalPool] = {}


def _perform(job: bytes, folder: str, paths: list[str]) -> bytes:
    """Jobs and results travel as bytes, or their arrays would be views of Ray's shared memory."""
    with contextlib.suppress(OSError):  # only users' files need it, and they say so
        os.chdir(folder)
    sys.path += [path for path in paths if path not in sys.path]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    if _pools and gpus not in _pools:
        _pools.popitem()[1].cancel()
    pool = _pools.setdefault(gpus, LocalPool(1))
    pool.submit(pickle.loads(job))
    results: list[Any] = []
    while not (results and isinstance(results[-1], Ended)):
        results += [result for _, result in pool.events(1)]
    return pickle.dumps(results)
