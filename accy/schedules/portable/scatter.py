"""Schedules for `scatter`. The output starts as a copy of the first operand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from accy import kernel as k
from accy.ir import WARP, Op, other_axes
from accy.ir.kernel_ops import AtomicKind
from accy.kernel import Value
from accy.schedules.codegen.loops import ceil_div, repeat, round_up, where
from accy.schedules.codegen.teams import own_rows
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.group import Place, extents, size, spread
from accy.schedules.indexing.access import reshaped
from accy.schedules.indexing.addressing import Mask, both
from accy.schedules.indexing.index import Index, known, ravel
from accy.schedules.portable.flat import GPU_THREADS
from accy.tracing import apply

_ATOMICS: dict[str, AtomicKind] = {
    "add": "add",
    "minimum": "min",
    "maximum": "max",
    "and": "and",
    "or": "or",
}


@contextmanager
def _update(writer: Writer, op: Op, place: Place) -> Iterator[tuple[Index, Value]]:
    """Run the block with an update's offset and value, unless its index is out of range."""
    (x, updates, *indices), domain = op.operands, writer.group.domain
    point = reshaped(tuple(place[axis] for axis in domain), extents(domain), updates.shape)
    rank, axes = len(indices[0].shape), op.attrs["axes"]
    coordinates = dict(zip(other_axes(len(x.shape), axes), point[rank:], strict=True))
    is_inside: Mask = None
    for axis, ids in zip(axes, indices, strict=True):
        picked = writer.elements.at(ids, point[:rank])
        last = min(x.shape[axis] - 1, ids.format.max)
        is_inside = both(is_inside, (picked >= 0) & (picked <= last))
        coordinates[axis] = known(picked, x.shape[axis])
    with where(is_inside):
        offset = ravel([coordinates[axis] for axis in range(len(x.shape))], x.shape)
        yield offset, writer.elements.at(updates, point)


def serial(writer: Writer) -> Scheduled:
    """Each lane owns a place in the window, and applies all of its updates in order."""
    (op,), domain, address = writer.group.ops("scatter"), writer.group.domain, writer.address
    count = sum(extent > 1 for extent in op.operands[2].shape)
    indexed, window, output = domain[:count], domain[count:], writer.outputs[op.result]
    with (
        own_rows(writer, window, size(indexed)) as rows,
        repeat(writer.format, size(indexed)) as position,
        _update(writer, op, {**rows.place, **spread(position, indexed)}) as (offset, value),
    ):
        if op.attrs["op"] != "replace":
            value = apply(op.attrs["op"], address.load(output, offset, rows.mask), value)
        address.store(output, offset, value, rows.mask)
    return writer.finish("scatter", rows.blocks, rows.threads)


def gpu(writer: Writer) -> Scheduled:
    """A thread for each update, where the GPU has an atomic for it."""
    (op,), domain, address = writer.group.ops("scatter"), writer.group.domain, writer.address
    kind, format = _ATOMICS.get(op.attrs["op"]), op.result.format
    if kind is None or format.bits < 32 or (format.is_float and kind != "add"):
        return serial(writer)
    total = size(domain)
    threads = min(GPU_THREADS, round_up(total, WARP))
    blocks = ceil_div(total, threads)
    own = address.value(writer.block(blocks) * threads + writer.thread(threads))
    with k.when(own < total), _update(writer, op, spread(known(own, total), domain)) as update:
        k.atomic(kind, writer.outputs[op.result], address.value(update[0]), update[1])
    return writer.finish("scatter", blocks, threads)
