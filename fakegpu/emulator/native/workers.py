"""One native run of a launch, whose blocks are shared out among the host's threads."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.backends.cpu.pool import thread_count
from accy.host.float_mode import in_default_mode
from accy.ir import WARP, AccyError, Array, u8
from accy.runtime.host_memory import aligned_empty
from accy.sanitizer import AccessLog, Findings, Ranges, Storage, Use, by_group
from fakegpu.emulator.execution.frames import Context, Frame
from fakegpu.emulator.execution.spaces import Region
from fakegpu.emulator.linking.decoder import Program
from fakegpu.emulator.native import comparison, externals, state
from fakegpu.emulator.native.lowering import Lowered
from fakegpu.emulator.native.regions import GlobalMemory, OwnMemory, Row, address_of
from fakegpu.emulator.native.state import MOST_WARPS, Status

Dispatcher = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)

# How many warp instructions run between Python's turns.
_BUDGET = 1 << 23
# More chunks even out the threads' loads; fewer keep them out of each other's pages.
_CHUNKS_PER_THREAD = 16
_LOG_ENTRIES = 1 << 15


@dataclass(frozen=True)
class Linked:
    """`words` are the program's records, now with their handlers."""

    program: Program
    lowered: Lowered
    words: Array
    dispatch: Callable[[int], int]


class Run:
    """`context` is that of the launch's first block alone."""

    def __init__(self, linked: Linked, context: Context, memory: GlobalMemory) -> None:
        self.linked, self.context, self.memory = linked, context, memory
        self.frames = linked.lowered.slots.frames(Frame(context))
        self.shared = np.zeros((), state.SHARED)
        self.threads = min(thread_count(), context.batch.grid.block_count)
        # What stopped some worker early, and the buffers that were found to be written.
        self.status = Status.DONE
        self.written: set[str] = set()
        self._workers: list[_Worker] = []
        self._errors: list[BaseException] = []

    def run(self) -> Status:
        """Other threads join in only once the launch has proved to be long."""
        helpers = [threading.Thread(target=self._work) for _ in range(self.threads - 1)]
        started: list[threading.Thread] = []

        def get_help() -> None:
            while helpers and self.shared["next_block"] < self.context.batch.grid.block_count:
                started.append(helpers.pop())
                try:
                    started[-1].start()
                except RuntimeError:  # The system has no more threads, or Python is shutting down.
                    helpers.clear()

        self._work(get_help)
        for helper in started:
            while helper.is_alive():
                try:
                    helper.join()
                except BaseException as error:
                    self._errors.append(error)
        if self._errors:
            raise self._errors[0]
        return self.status

    def compare(
        self, logs: Mapping[Storage, AccessLog] | None, reference: Callable[[Findings], None]
    ) -> None:
        comparison.compare(self, logs, reference)

    def publish_logs(self, instead: Callable[[AccessLog], AccessLog] = lambda log: log) -> None:
        """Add what was accessed to each allocation's log, or to another `instead`."""
        for worker in self._workers:
            for region, log in worker.logs.values():
                to = region.memory.allocation.log
                assert to is not None
                for use, ranges in log.ranges().items():
                    instead(to).add_ranges(self.context.batch.grid, use, ranges)

    @in_default_mode
    def _work(self, on_pause: Callable[[], None] = lambda: None) -> None:
        try:
            self._workers.append(worker := _Worker(self))
            while self.status == Status.DONE and not self._errors:
                status = worker.resume()
                if status == Status.PAUSED:
                    on_pause()
                elif status == Status.DONE:
                    return
                elif status is not None:
                    self.status = status
        except MemoryError:
            self.status = Status.NO_ROOM
        except BaseException as error:
            if isinstance(error, AccyError) and error.kind == "out_of_memory":
                self.status = Status.NO_ROOM
            else:
                self._errors.append(error)


class _Worker:
    def __init__(self, run: Run) -> None:
        self._run, linked, grid = run, run.linked, run.context.batch.grid
        lowered, space = linked.lowered, run.memory.space
        own = self._own = OwnMemory(linked.program, run.context, lowered.granules["shared"])
        frames = aligned_empty(u8, run.frames.size)
        frames[:] = run.frames.ravel()
        nodes = np.zeros(len(lowered.nodes), state.NODE)
        nodes["record"] = address_of(linked.words) + 8 * lowered.nodes
        is_logged = any(each.memory.allocation.log for each in space.regions[:1])
        # No two unfinished copies overlap, and each has at least 4 bytes.
        copy_count = 1 << (own.shared_bytes // 4).bit_length() * lowered.has_copies
        self._arrays = {
            "frames": frames,
            "nodes": nodes,
            "node_states": np.zeros(len(nodes), np.uint8),
            "loop_trips": np.zeros(len(nodes), np.int64),
            "regions": np.zeros(len(own.rows) + len(space.regions) + 1, state.REGION),
            "located": aligned_empty(u8, 2 * MOST_WARPS * state.LOCATED.itemsize),
            "copies": np.empty(copy_count, state.COPY),
            "wgmma_registers": np.zeros(len(linked.program.wgmma_registers), state.WGMMA_REGISTER),
            "own_taint": own.taint,
            "own_shadow": own.shadow,
            "shared": run.shared,
            "externals": externals.table(),
        }
        self._log = np.zeros(_LOG_ENTRIES * is_logged, state.LOGGED)
        self._regions: list[Region | None] = []
        self.logs: dict[int, tuple[Region, AccessLog]] = {}
        self._state: Any = aligned_empty(u8, state.WORKER.itemsize).view(state.WORKER).reshape(())
        self._state.fill(0)
        is_present = np.arange(MOST_WARPS * WARP) < grid.block_threads
        fields = {
            **{name: address_of(each) for name, each in self._arrays.items()},
            "record": address_of(linked.words),
            "budget": _BUDGET >> 8,
            "block_count": grid.block_count,
            "chunk": max(grid.block_count // (run.threads * _CHUNKS_PER_THREAD), 1),
            "grid_x": grid.blocks[0],
            "grid_y": grid.blocks[1],
            "is_structured": not linked.program.policy.allows_unstructured_sync,
            "frame_bytes": run.frames.shape[1],
            "warp_count": len(run.frames),
            "node_count": len(nodes),
            "own_taint_bytes": own.taint.nbytes,
            "own_shadow_bytes": own.shadow.nbytes,
            "copy_mask": copy_count - 1,
            "existing": np.packbits(is_present, bitorder="little").view(np.uint32),
        }
        if is_logged:
            # The first entry stays empty, and one access adds at most an entry for each thread.
            fields["log"], fields["log_end"] = address_of(self._log), address_of(self._log[1:])
            fields["log_limit"] = address_of(self._log[-grid.block_threads :])
        for name, value in fields.items():
            self._state[name] = value
        for row in own.rows:
            self._map(row, None)

    def resume(self) -> Status | None:
        """Run on. Returns None if Python has dealt with what stopped it."""
        self._run.linked.dispatch(address_of(self._state))
        status, memory = Status(int(self._state["status"])), self._run.memory
        if status == Status.PAUSED:
            self._state["budget"] = _BUDGET
        elif status in (Status.LOG_FULL, Status.DONE) and self._log.size:
            self._empty_log()
        elif status in (Status.UNMAPPED, Status.UNSHADOWED):
            if (found := memory.region_at(int(self._state["unmapped"]))) is None:
                return Status.OUT_OF_BOUNDS
            if status == Status.UNSHADOWED:
                self._run.written.add(found[0].memory.name)
            elif row := memory.row(*found, is_write=bool(self._state["is_write"])):
                self._map(row, found[0])
            else:
                return Status.RACE
        return None if status in (Status.UNMAPPED, Status.LOG_FULL) else status

    def _map(self, row: Row, region: Region | None) -> None:
        names = state.REGION.names or ()
        self._arrays["regions"][len(self._regions)] = tuple(row.get(name, 0) for name in names)
        self._regions.append(region)
        self._state["region_count"] = len(self._regions)

    def _empty_log(self) -> None:
        start, grid = address_of(self._log), self._run.context.batch.grid
        entries = self._log[1 : (self._state["log_end"] - start) // state.LOGGED.itemsize]
        self._state["log_end"] = address_of(self._log[1:])
        if not entries.size:
            return
        rows = (entries["region"] - address_of(self._arrays["regions"])) // state.REGION.itemsize
        for key, at in by_group(np.arange(len(rows)), entries["access"] << 32 | rows):
            logged, row = self._run.linked.lowered.logged[key >> 32], key % 2**32
            region = self._regions[row]
            assert region
            _, log = self.logs.setdefault(row, (region, AccessLog()))
            size = min(logged.size, region.itemsize or logged.untyped)
            for verb in logged.verbs if region.memory.allocation.shadow else logged.verbs[:1]:
                use = Use(logged.site, verb, region.memory.name, size, region.memory.origin)
                log.add_ranges(grid, use, Ranges(entries["start"][at], entries["end"][at]))
