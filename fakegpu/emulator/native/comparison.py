"""Holding the two engines equal: the reference engine repeats a launch that has run natively."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from accy.host.memory import LAZY_BYTES
from accy.ir import AccyError
from accy.sanitizer import AccessLog, Findings, Storage

if TYPE_CHECKING:
    from fakegpu.emulator.native.workers import Run

_Span = tuple[Storage, int, int]


def compare(
    run: Run, logs: Mapping[Storage, AccessLog] | None, reference: Callable[[Findings], None]
) -> None:
    """Memory is left as `reference` leaves it. Any difference is a bug in the emulator."""
    spans, name = list(_spans(run)), run.context.batch.grid.kernel
    # Only logs would show that the reference engine alone has used a buffer.
    if logs is None:
        storages = {each.memory.allocation.storage for each in run.memory.space.regions}
        spans += [(x, 0, x.nbytes) for x in storages - {*run.memory.buffers} if _is_small(x)]
    ours, found = [*map(_contents, spans)], Findings()
    run.memory.undo()
    try:
        reference(found)
    except AccyError as error:
        raise AssertionError(f"the native engine passed {name}, but: {error}") from error
    if missed := [*found.errors, *found.benign]:
        raise AssertionError(f"the native engine passed {name}, but: {missed[0]}")
    if ours != [*map(_contents, spans)]:
        raise AssertionError(f"the emulator's two engines differ in what {name} writes")
    merged = {log: AccessLog() for log in (logs or {}).values()}
    run.publish_logs(merged.__getitem__)
    if any(_ranges(theirs) != _ranges(own) for theirs, own in merged.items()):
        raise AssertionError(f"the emulator's two engines differ in what {name} accesses")


def _spans(run: Run) -> Iterator[_Span]:
    """All of each buffer, or the pages that were written of one that may not fit in memory."""
    for buffer in run.memory.buffers.values():
        storage = buffer.storage
        if _is_small(storage):
            yield storage, 0, storage.nbytes
        else:
            yield from ((storage, each.start, each.stop) for _, each in buffer.written())


def _is_small(storage: Storage) -> bool:
    return storage.nbytes < LAZY_BYTES


def _contents(span: _Span) -> tuple[bytes, bytes]:
    storage, start, stop = span
    taint = storage.taint_of(slice(start, stop))
    flags = bytes(stop - start) if taint is None else taint.tobytes()
    return storage.data[start:stop].tobytes(), flags


def _ranges(log: AccessLog) -> object:
    return {use: (each.starts.tolist(), each.ends.tolist()) for use, each in log.ranges().items()}
