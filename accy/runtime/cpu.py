"""The `cpu` device: native code on a pool of threads, over NumPy's memory."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from accy.backends import Code
from accy.backends.cpu import BACKEND, toolchain
from accy.backends.cpu.abi import (
    MEMORY_ALIGNMENT,
    MOST_OPS_IN_CHUNK,
    WORD,
    Job,
    Needs,
    module_globals,
    round_up,
)
from accy.backends.cpu.pool import Pool, thread_count
from accy.backends.cpu.pool_text import OUT_OF_MEMORY, pool_text
from accy.backends.cpu.prepare import prepare
from accy.backends.cpu.reports import Reports
from accy.backends.cpu.signals import INTERRUPTED
from accy.backends.cpu.streams import PAGE
from accy.host.forks import compiling
from accy.ir import WARP, AccyError, Array, CpuTarget, Format, Op, Target, as_format
from accy.runtime.cache import cached
from accy.runtime.device import Device
from accy.runtime.handles import Buffer, Dispatch, Module
from accy.runtime.host_memory import ALIGNMENT, aligned_empty
from accy.tensor.arrays import contiguous

# More chunks even out the threads' loads; fewer keep them off the counter that hands chunks out.
_CHUNKS_PER_THREAD = 32
# A smaller buffer is in a near cache, and a page ahead in it is another thread's to write.
_BYTES_WORTH_PREFETCHING = 2**21
_JOB = struct.Struct(f"{len(Job._fields)}Q")


def compile_cached(text: str, target: CpuTarget, *, has_variables: bool = False) -> bytes:
    processor = f"{target.triple} {toolchain.machine_options(target)}"
    build = functools.partial(toolchain.compile_object, text, target, has_variables=has_variables)
    with compiling():
        return cached(text, processor, toolchain.VERSION, build)


@functools.cache
def _pool() -> Pool:
    host = toolchain.host_target()
    return Pool(compile_cached(pool_text(host), host))


@dataclass
class _Loaded:
    code: Code
    pool: Pool
    library: toolchain.Library
    entry: int
    needs: Needs
    globals: list[Array]

    @functools.cached_property
    def sites(self) -> list[Op]:
        return list(prepare(self.code.kernel, self.code.target).body.walk())


class Launcher:
    """A checked launch, which can be run again on other memory, from any thread.

    It is called with one array for each buffer argument, and raises a fault at once. Nothing is
    checked: each must be a C-contiguous, aligned `ndarray` of its buffer's format and size.
    """

    def __init__(self, dispatch: Dispatch, threads: int) -> None:
        loaded: _Loaded = dispatch.module.loaded
        scalars = [arg.tobytes() for arg in dispatch.args if not isinstance(arg, Buffer)]
        job = _job(dispatch, len(dispatch.args) - len(scalars), threads)
        words = [
            _JOB.pack(*job),
            *(scalar.ljust(WORD, b"\0") for scalar in scalars),
            *(array.ctypes.data.to_bytes(WORD, "little") for array in loaded.globals),
        ]
        self.job = b"".join(words)
        self._pack = struct.Struct(f"{job.buffers}P").pack
        self._workers = job.workers
        self._pool = loaded.pool
        self._loaded = loaded
        self._reports = loaded.needs.reports
        self._extents = dispatch.grid, dispatch.block

    @property
    def can_be_chained(self) -> bool:
        """Whether it needs no other thread, and has nothing to report."""
        return not (self._workers or self._reports)

    def __call__(self, *arrays: Array) -> None:
        pool = self._pool
        if pool.workers < self._workers:
            pool.grow(self._workers)
        # The pool reads each array's address from its object, in a fraction of Python's time.
        objects = self._pack(*map(id, arrays))
        if self._reports:
            reports = Reports(self._loaded.code.kernel.name, self._loaded.sites, *self._extents)
            stopped = pool.launch(self.job, objects, reports.receive)
            reports.deliver()
        else:
            stopped = pool.launch(self.job, objects, None)
        # A launch that was interrupted has raised already, unless a worker could not keep a report.
        if stopped in (OUT_OF_MEMORY, INTERRUPTED):
            name = self._loaded.code.kernel.name
            raise AccyError("out_of_memory", f"there is no room for the scratch memory of {name}")


class Chain:
    """Single-threaded launchers as one native call, which takes the arrays of each in turn."""

    def __init__(self, launchers: Sequence[Launcher], arrays: int) -> None:
        self._launchers = launchers  # which keep their code loaded
        self._jobs = (ctypes.c_char_p * (len(launchers) + 1))(*(each.job for each in launchers))
        self._pack = struct.Struct(f"{arrays}P").pack
        self._launch_all = _pool().launch_all

    def __call__(self, *arrays: Array) -> None:
        if self._launch_all(self._jobs, self._pack(*map(id, arrays))) == OUT_OF_MEMORY:
            raise AccyError("out_of_memory", "there is no room for a kernel's scratch memory")


def _job(dispatch: Dispatch, buffers: int, threads: int) -> Job:
    loaded: _Loaded = dispatch.module.loaded
    needs, (width, height, depth) = loaded.needs, dispatch.grid
    block_threads = math.prod(dispatch.block)
    # A resumable block may wait for the one before it, which must then be running, not queued.
    share = width * height * depth // (threads * _CHUNKS_PER_THREAD)
    # A kernel may not look for Ctrl-C within a chunk.
    share = min(share, MOST_OPS_IN_CHUNK // (needs.ops_in_thread * block_threads))
    chunk = 1 if needs.is_resumable else min(max(share, 1), width)
    chunks_in_row = -(-width // chunk)
    chunks = chunks_in_row * height * depth
    dynamic_shared_offset = round_up(needs.block_bytes, ALIGNMENT)
    frames_offset = round_up(dynamic_shared_offset + dispatch.shared_bytes, MEMORY_ALIGNMENT)
    # A gang ends when it is full, or with its row or its warp.
    gangs = block_threads // needs.gang_size + math.prod(dispatch.block[1:]) + block_threads // WARP
    frames = min(gangs, block_threads) if needs.is_resumable else 1
    largest = max((arg.nbytes for arg in dispatch.args if isinstance(arg, Buffer)), default=0)
    return Job(
        loaded.entry,
        needs.is_resumable,
        buffers,
        min(threads, chunks) - 1,
        chunk,
        chunks_in_row,
        chunks,
        frames_offset + frames * needs.frame_bytes,
        dynamic_shared_offset,
        frames_offset,
        PAGE if largest >= _BYTES_WORTH_PREFETCHING else 0,
        block_threads,
        *dispatch.grid,
        *dispatch.block,
    )


class _Pending(threading.local):
    fault: AccyError | None = None


class CpuDevice(Device):
    """Runs kernels on this machine's cores. A buffer's `storage` is a flat NumPy array.

    A launch is over when it returns, but its fault waits for the same Python thread to
    synchronize or download.
    """

    name = "cpu"
    backend = BACKEND
    target: CpuTarget

    def __init__(self, target: Target | None = None) -> None:
        self.target = toolchain.host_target() if target is None else _runnable(target)
        self.threads = thread_count()
        self._pending = _Pending()

    def wrap(self, array: Array) -> Buffer:
        """A buffer over the memory of `array`, or over a copy if a kernel could not read that."""
        return Buffer(self, as_format(array.dtype), array.size, contiguous(array).reshape(-1))

    def unwrap(self, buffer: Buffer) -> Array:
        array = self.memory(buffer)
        self.synchronize()
        return array

    def memory(self, buffer: Buffer) -> Array:
        self._check(buffer)
        array: Array = buffer.storage
        return array

    def bind(self, dispatch: Dispatch) -> Launcher:
        """A quick way to repeat a launch. It keeps the module alive, but not the buffers."""
        self._check(dispatch.module, Module)
        return Launcher(dispatch, self.threads)

    def synchronize(self) -> None:
        fault, self._pending.fault = self._pending.fault, None
        if fault is not None:
            raise fault

    def _alloc(self, format: Format, count: int) -> Array:
        return aligned_empty(format, count)

    def _upload(self, buffer: Buffer, array: Array) -> None:
        buffer.storage[...] = array

    def _download(self, buffer: Buffer) -> Array:
        self.synchronize()
        return np.array(buffer.storage)

    def _copy(self, to: Buffer, at: int, source: Buffer, start: int, count: int) -> None:
        to.storage[at : at + count] = source.storage[start : start + count]

    def _free(self, buffer: Buffer) -> None:
        """NumPy frees the memory with the last reference to it."""

    def _load(self, code: Code) -> tuple[_Loaded, Mapping[str, Buffer]]:
        library = toolchain.Library(compile_cached(code.text, _runnable(code.target)))
        words = ctypes.c_int64 * len(Needs._fields)
        needs = Needs(*words.from_address(library.address(f"{code.entry}.needs")))
        globals = {op.attrs["name"]: self._global(op) for op in module_globals(code.kernel)}
        arrays = [buffer.storage for buffer in globals.values()]
        with compiling():  # so that threads do not make a pool each
            pool = _pool()
        return _Loaded(code, pool, library, library.address(code.entry), needs, arrays), globals

    def _global(self, op: Op) -> Buffer:
        format, contents = op.result.format, op.attrs["value"].array.reshape(-1)
        storage = aligned_empty(format, contents.size, max(op.attrs["align"], ALIGNMENT))
        storage[...] = contents
        return Buffer(self, format, contents.size, storage, is_borrowed=True)

    def _launch(self, dispatch: Dispatch) -> None:
        try:
            self.bind(dispatch)(*(arg.storage for arg in dispatch.args if isinstance(arg, Buffer)))
        except AccyError as fault:
            self._pending.fault = self._pending.fault or fault


def _runnable(target: Target) -> CpuTarget:
    """`target`, if this machine can run its code."""
    hosts = {host.name: host for host in toolchain.host_targets()}
    if target.name not in hosts or not isinstance(target, CpuTarget):
        raise AccyError(
            "no_device",
            f"this processor cannot run code for {target.name}. Use one of: {', '.join(hosts)}.",
        )
    return replace(target, triple=hosts[target.name].triple)
