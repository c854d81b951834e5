"""The ops that touch memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from accy.backends.interp.control import Wired
from accy.backends.interp.machine import Machine, Step
from accy.backends.interp.marks import ANY_NAN, UNDECIDED, filled, merge
from accy.backends.interp.memory import Memory
from accy.backends.interp.rounding import Lanes
from accy.backends.interp.threads import Access
from accy.ir import Array, Op, Var

# Far out of any bounds, yet an element's offset can be added without wrapping.
_FAR = 2**62


class _Place(NamedTuple):
    """Where an access goes. If a mask turns some of it off, `chosen` lists the rest in `shape`."""

    who: Access
    at: Lanes
    adjacent: int
    doubt: Lanes | None
    chosen: tuple[Array, ...] | None = None
    shape: tuple[int, ...] = ()

    def take(self, value: Lanes | None) -> Lanes | None:
        if value is None or self.chosen is None:
            return value
        return np.broadcast_to(value, self.shape)[self.chosen]

    def fill(self, value: Lanes, other: Lanes) -> Array:
        assert self.chosen is not None
        whole = np.empty(self.shape, other.dtype)
        whole[...] = other
        whole[self.chosen] = value
        return whole


def _elements(moved: Var) -> int:
    """The length of a vector, or 0 for a scalar."""
    return moved.shape[0] if moved.shape else 0


def _place(
    machine: Machine, op: Op, memory: Memory, index: int, mask: int | None, elements: int
) -> _Place:
    """`elements` is 0 for a scalar. An access that is all turned off has no lanes."""
    who, at = machine.who(op), machine.pick(machine.values[index])
    count = 0 if op.operands[1].shape else elements
    flags = np.True_ if mask is None else machine.pick(machine.values[mask])
    doubt = None
    if machine.is_careful and (mask is not None or machine.marks[index] is not None):
        doubt = _steering(machine, who, op, index, mask, flags)
    is_whole = mask is None or np.count_nonzero(flags) == flags.size
    if op.attrs.get("aligned"):
        is_on = flags.any(axis=0) if flags.ndim == 2 else flags
        nbytes = min(elements * memory.dtype.itemsize, 16)
        memory.require_aligned(who, at, nbytes, None if is_whole else is_on)
    if is_whole:
        return _Place(who, at, count, doubt)
    shape = (elements, len(who.lanes)) if elements else who.lanes.shape
    chosen = np.nonzero(np.broadcast_to(flags, shape).T)[::-1]
    at = np.broadcast_to(at, shape)[chosen]
    if count:
        at = (np.minimum(at, _FAR) if at.itemsize == 8 else at).astype(np.int64) + chosen[0]
    return _Place(who._replace(lanes=who.lanes[chosen[-1]]), at, 0, doubt, chosen, shape)


def _steering(
    machine: Machine, who: Access, op: Op, index: int, mask: int | None, flags: Lanes
) -> Lanes | None:
    """The marks of an access's index and mask, once it is sure that they are initialised."""
    mask_marks = None if mask is None else machine.pick(machine.marks[mask])
    who.require_initialized(mask_marks, "masks an access by")
    index_marks = machine.pick(machine.marks[index])
    if index_marks is not None:
        index_marks = index_marks * flags
        who.require_initialized(index_marks, "takes an address from")
    doubt = merge(mask_marks, index_marks)
    if machine.doubts:
        machine.doubts.steer(op, doubt)
    return doubt


def _load(wired: Wired) -> Step:
    op, (result,) = wired.op, wired.results
    buffer, index, *guard = wired.operands
    mask, other = guard or (None, 0)
    elements = _elements(op.result)

    def step(machine: Machine) -> None:
        memory = machine.values[buffer]
        place = _place(machine, op, memory, index, mask, elements)
        value, marks = np.empty(0, memory.dtype), None
        if place.who.lanes.size:
            value, marks = memory.load(place.who, place.at, place.adjacent)
            if machine.doubts:
                marks = machine.doubts.loaded(op.operands[0], value, marks)
        if place.chosen is not None:
            value = place.fill(value, machine.pick(machine.values[other]))
            if marks is not None or machine.marks[other] is not None:
                marks = place.fill(*filled([marks, machine.pick(machine.marks[other])]))
        if place.doubt is not None:
            marks = merge(marks, place.doubt)
        machine.assign(result, machine.spread(value), machine.spread(marks))

    return step


def _store(wired: Wired) -> Step:
    op = wired.op
    buffer, index, value, *guard = wired.operands
    mask = guard[0] if guard else None
    elements = _elements(op.operands[2])

    def step(machine: Machine) -> None:
        memory = machine.values[buffer]
        place = _place(machine, op, memory, index, mask, elements)
        if place.who.lanes.size:
            values = place.take(machine.pick(machine.values[value]))
            marks = place.take(machine.pick(machine.marks[value]))
            memory.store(place.who, place.at, values, marks, place.adjacent)

    return step


def _atomic(wired: Wired) -> Step:
    op, (buffer, index, *given), (result,) = wired.op, wired.operands, wired.results
    order, kind = op.attrs["order"], op.attrs.get("kind")

    def step(machine: Machine) -> None:
        memory, doubts = machine.values[buffer], machine.doubts
        place = _place(machine, op, memory, index, None, 0)
        who, at = place.who, place.at
        if order in ("release", "acq_rel"):
            machine.batch.fence(who.lanes, acquire=False)
        if kind is None:
            found, marks = memory.atomic_load(who, at)
        else:
            values = [machine.pick(machine.values[each]) for each in given]
            marks = merge(*(machine.pick(machine.marks[each]) for each in given))
            if marks is not None and kind != "exchange":
                marks = np.where(marks == ANY_NAN, UNDECIDED, marks)
            found, marks = memory.atomic(who, kind, at, *values, marks=marks)
            if doubts:
                memory.mark(who, at, doubts.left(op, found, values[0], memory.peek(who, at)))
        if order in ("acquire", "acq_rel"):
            machine.batch.fence(who.lanes, release=False)
        if doubts:
            marks = merge(doubts.found(op.operands[0], found, marks), place.doubt)
        machine.assign(result, machine.spread(found), machine.spread(marks))

    return step


def _copy_async(wired: Wired) -> Step:
    op, (to, to_index, source, index, mask) = wired.op, wired.operands
    count = op.attrs["count"]

    def step(machine: Machine) -> None:
        who, values = machine.who(op), machine.values
        target, origin, flags = (machine.pick(values[each]) for each in (to_index, index, mask))
        _steering(machine, who, op, to_index, None, np.True_)
        _steering(machine, who, op, index, mask, flags)
        if machine.doubts:
            machine.doubts.steer(op, machine.doubts.loaded(op.operands[2], flags, None))
        machine.copies.start(who, values[to], target, values[source], origin, count, flags * count)

    return step


STEPS: dict[str, Callable[[Wired], Step]] = {
    "load": _load,
    "store": _store,
    "atomic": _atomic,
    "atomic_load": _atomic,
    "copy_async": _copy_async,
    "copy_commit": lambda wired: lambda machine: machine.copies.commit(machine.lanes),
    "copy_wait": lambda wired: (
        lambda machine: machine.copies.wait(machine.lanes, wired.op.attrs["pending"])
    ),
    "barrier": lambda wired: lambda machine: machine.batch.barrier(machine.lanes),
    "warp_barrier": lambda wired: lambda machine: machine.batch.warp_barrier(machine.lanes),
    "fence": lambda wired: (
        lambda machine: machine.batch.fence(machine.lanes, wired.op.attrs["scope"])
    ),
}
