"""The ops that touch memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.backends.interp.control import Decoded
from accy.backends.interp.machine import Machine, Step
from accy.ir import Array, Op, Var
from accy.sanitizer import ANY_NAN, UNDECIDED, Access, Memory, filled, merge, require_initialized

# Far out of any bounds, yet an element's offset can be added without wrapping.
_FAR = 2**62


class _Place(NamedTuple):
    """Where an access goes. If a mask turns some of it off, `chosen` lists the rest in `shape`."""

    who: Access
    at: Lanes
    adjacent: int
    control: Lanes | None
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
    control = None
    if machine.is_slow and (mask is not None or machine.taint[index] is not None):
        control = _address_taint(machine, who, op, index, mask, flags)
    is_whole = mask is None or np.count_nonzero(flags) == flags.size
    if op.attrs.get("aligned"):
        is_on = flags.any(axis=0) if flags.ndim == 2 else flags
        nbytes = min(elements * memory.dtype.itemsize, 16)
        memory.require_aligned(who, at, nbytes, None if is_whole else is_on)
    if is_whole:
        return _Place(who, at, count, control)
    shape = (elements, len(who.lanes)) if elements else who.lanes.shape
    chosen = np.nonzero(np.broadcast_to(flags, shape).T)[::-1]
    at = np.broadcast_to(at, shape)[chosen]
    if count:
        at = (np.minimum(at, _FAR) if at.itemsize == 8 else at).astype(np.int64) + chosen[0]
    return _Place(who._replace(lanes=who.lanes[chosen[-1]]), at, 0, control, chosen, shape)


def _address_taint(
    machine: Machine, who: Access, op: Op, index: int, mask: int | None, flags: Lanes
) -> Lanes | None:
    """The taint of an access's index and mask, after checking that they are initialised."""
    mask_taint = None if mask is None else machine.pick(machine.taint[mask])
    require_initialized(who, mask_taint, "masks an access by")
    index_taint = machine.pick(machine.taint[index])
    if index_taint is not None:
        index_taint = index_taint * flags
        require_initialized(who, index_taint, "takes an address from")
    control = merge(mask_taint, index_taint)
    if machine.nondeterminism:
        machine.nondeterminism.note_control(op, control)
    return control


def _load(decoded: Decoded) -> Step:
    op, (result,) = decoded.op, decoded.results
    buffer, index, *guard = decoded.operands
    mask, other = guard or (None, 0)
    elements = _elements(op.result)

    def step(machine: Machine) -> None:
        memory = machine.values[buffer]
        place = _place(machine, op, memory, index, mask, elements)
        value, taint = np.empty(0, memory.dtype), None
        if place.who.lanes.size:
            value, taint = memory.load(place.who, place.at, place.adjacent)
            if machine.nondeterminism:
                taint = machine.nondeterminism.loaded(op.operands[0], value, taint)
        if place.chosen is not None:
            value = place.fill(value, machine.pick(machine.values[other]))
            if taint is not None or machine.taint[other] is not None:
                taint = place.fill(*filled([taint, machine.pick(machine.taint[other])]))
        if place.control is not None:
            taint = merge(taint, place.control)
        machine.assign(result, machine.spread(value), machine.spread(taint))

    return step


def _store(decoded: Decoded) -> Step:
    op = decoded.op
    buffer, index, value, *guard = decoded.operands
    mask = guard[0] if guard else None
    elements = _elements(op.operands[2])

    def step(machine: Machine) -> None:
        memory = machine.values[buffer]
        place = _place(machine, op, memory, index, mask, elements)
        if place.who.lanes.size:
            values = place.take(machine.pick(machine.values[value]))
            taint = place.take(machine.pick(machine.taint[value]))
            memory.store(place.who, place.at, values, taint, place.adjacent)

    return step


def _atomic(decoded: Decoded) -> Step:
    op, (buffer, index, *given), (result,) = decoded.op, decoded.operands, decoded.results
    order, kind = op.attrs["order"], op.attrs.get("kind")

    def step(machine: Machine) -> None:
        memory, nondeterminism = machine.values[buffer], machine.nondeterminism
        place = _place(machine, op, memory, index, None, 0)
        who, at = place.who, place.at
        if order in ("release", "acq_rel"):
            machine.batch.fence(who.lanes, acquire=False)
        if kind is None:
            found, taint = memory.atomic_load(who, at)
        else:
            values = [machine.pick(machine.values[each]) for each in given]
            taint = merge(*(machine.pick(machine.taint[each]) for each in given))
            if taint is not None and kind != "exchange":
                taint = np.where(taint == ANY_NAN, UNDECIDED, taint)
            found, taint = memory.atomic(who, kind, at, *values, taint=taint)
            if nondeterminism:
                memory.add_taint(
                    who, at, nondeterminism.left(op, found, values[0], memory.peek(who, at))
                )
        if order in ("acquire", "acq_rel"):
            machine.batch.fence(who.lanes, release=False)
        if nondeterminism:
            taint = merge(nondeterminism.found(op.operands[0], found, taint), place.control)
        machine.assign(result, machine.spread(found), machine.spread(taint))

    return step


def _copy_async(decoded: Decoded) -> Step:
    op, (to, to_index, source, index, mask) = decoded.op, decoded.operands
    count = op.attrs["count"]

    def step(machine: Machine) -> None:
        who, values = machine.who(op), machine.values
        target, origin, flags = (machine.pick(values[each]) for each in (to_index, index, mask))
        _address_taint(machine, who, op, to_index, None, np.True_)
        _address_taint(machine, who, op, index, mask, flags)
        if machine.nondeterminism:
            machine.nondeterminism.note_control(
                op, machine.nondeterminism.loaded(op.operands[2], flags, None)
            )
        machine.copies.start(who, values[to], target, values[source], origin, count, flags * count)

    return step


STEPS: dict[str, Callable[[Decoded], Step]] = {
    "load": _load,
    "store": _store,
    "atomic": _atomic,
    "atomic_load": _atomic,
    "copy_async": _copy_async,
    "copy_commit": lambda decoded: lambda machine: machine.copies.commit(machine.lanes),
    "copy_wait": lambda decoded: (
        lambda machine: machine.copies.wait(machine.lanes, decoded.op.attrs["pending"])
    ),
    "barrier": lambda decoded: lambda machine: machine.batch.barrier(machine.lanes),
    "warp_barrier": lambda decoded: lambda machine: machine.batch.warp_barrier(machine.lanes),
    "fence": lambda decoded: (
        lambda machine: machine.batch.fence(machine.lanes, decoded.op.attrs["scope"])
    ),
}
