"""What compiled kernels, the thread pool and the device agree on.

A kernel is `i1 entry(ptr run, ptr memory, i32 first, i32 last, i32 y, i32 z)`. It runs the blocks
from `first` up to `last` of one row of the grid, and gives false after a fault. `run` points at
a `Run`, and `memory` is the calling thread's own.

A kernel whose threads wait for each other is *resumable*. One call then takes each thread that
is ready to its next suspension, and the pool's scheduler says which are ready after that.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from accy.ir import WARP, Kernel, Op
from accy.ir.launches import MAX_THREADS

WORD = 8
CACHE_LINE = 64
MEMORY_ALIGNMENT = 1024
# The word before a thread's memory counts the ops that it may run until it polls. See `polling`.
FUEL_OFFSET = -WORD
FUEL = 2**20
MOST_OPS_IN_CHUNK = 8 * FUEL


class Needs(NamedTuple):
    """The words of the symbol `ENTRY.needs`. Up to `gang_size` threads share one frame."""

    block_bytes: int
    frame_bytes: int
    gang_size: int
    is_resumable: int
    reports: int
    ops_in_thread: int


class Job(NamedTuple):
    """The words that describe a launch. Scalar arguments follow, then module globals' addresses.

    The caller and up to `workers` others claim `chunk` blocks of a row at a time. Offsets are into
    the memory that each of them has. Streams are prefetched `prefetch_bytes` ahead.
    """

    entry: int
    is_resumable: int
    buffers: int
    workers: int
    chunk: int
    chunks_in_row: int
    chunks: int
    memory_bytes: int
    dynamic_shared_offset: int
    frames_offset: int
    prefetch_bytes: int
    threads: int
    grid_size_x: int
    grid_size_y: int
    grid_size_z: int
    block_size_x: int
    block_size_y: int
    block_size_z: int


JOB = {name: WORD * position for position, name in enumerate(Job._fields)}
JOB_BYTES = WORD * len(JOB)


class Run(IntEnum):
    """Offsets into a launch that is under way. The counters have a cache line apart.

    `REPORT` is `void(ptr run, i32 site, i32 x, i32 y, i32 z, i32 thread, ptr words)`, where a site
    is a place in the walk of the prepared kernel. It calls the Python function `RECEIVER`. `POLL`
    is `i1(ptr run)`, and gives false after Ctrl-C. `stalls` keeps the counts `MOVING` and `EXTRAS`.
    """

    NEXT_CHUNK = 0
    MOVING = 8
    EXTRAS = 16
    JOB = 64
    REPORT = 72
    STOPPED = 80
    RECEIVER = 88
    POLL = 96
    BUFFERS = 104


class Wait(IntEnum):
    """The low bits of a thread's state. Above them is the site at which it stands."""

    READY = 0
    SPIN = 1
    CONVERGE = 2
    WARP = 3
    BLOCK = 4
    DONE = 7


WAIT_BITS = 3

# A resumable kernel's memory starts with each thread's state, then each warp's active mask.
MASKS_OFFSET = 4 * MAX_THREADS
SCHEDULER_BYTES = MASKS_OFFSET + 4 * MAX_THREADS // WARP


def module_globals(kernel: Kernel) -> list[Op]:
    return [op for op in kernel.body.walk() if op.name == "global"]


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
