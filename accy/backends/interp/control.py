"""Control flow: the instructions that move values between regions, and lanes between blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from accy.backends.interp.flatten import Instruction
from accy.backends.interp.loops import Verdict, Watch
from accy.backends.interp.machine import Exit, Machine, Rest, Step
from accy.backends.interp.marks import merge
from accy.backends.interp.rounding import Lanes
from accy.ir import AccyError, Array, Op


class Wired(NamedTuple):
    """An instruction with its registers, and with blocks in place of positions."""

    instruction: Instruction
    operands: Sequence[int]
    results: Sequence[int]
    next: int
    target: int

    @property
    def op(self) -> Op:
        return self.instruction.op


def _copy(
    machine: Machine,
    sources: Sequence[int],
    results: Sequence[int],
    mask: Array | None = None,
    doubt: Lanes | None = None,
) -> None:
    values = machine.values
    if mask is None and not machine.is_careful:
        for result, value in zip(results, [values[source] for source in sources], strict=True):
            values[result] = value
        return
    moved = [(values[source], merge(machine.marks[source], doubt)) for source in sources]
    for result, (value, marks) in zip(results, moved, strict=True):
        machine.assign(result, value, marks, mask)


def _move(wired: Wired) -> Step:
    return lambda machine: _copy(machine, wired.operands, wired.results)


def _yield(wired: Wired) -> Step:
    *sources, predicate = wired.operands

    def step(machine: Machine) -> None:
        mask = machine.mask if wired.target in machine.waiting else None
        _copy(machine, sources, wired.results, mask, machine.marks[predicate])

    return step


def _enter(wired: Wired) -> Step:
    doubt, left = wired.results

    def step(machine: Machine) -> None:
        machine.watches.pop(wired.op, None)
        machine.assign(doubt, np.False_)
        if wired.operands:
            trips = _trips(*(machine.values[each] for each in wired.operands))
            machine.assign(left, trips, merge(*(machine.marks[each] for each in wired.operands)))

    return step


def _trips(lower: Lanes, upper: Lanes, step: Lanes) -> Lanes:
    unsigned = f"u{step.dtype.itemsize}"
    trips = ((upper - lower).astype(unsigned) - 1) // step.astype(unsigned) + 1
    return trips * ((upper > lower) & (step > 0))


def _advance(wired: Wired) -> Step:
    counter, stride, left = wired.operands

    def step(machine: Machine) -> None:
        values, marks = machine.values, machine.marks
        if machine.is_careful:
            advanced = values[counter] + values[stride]
            machine.assign(counter, advanced, merge(marks[counter], marks[stride]))
            machine.assign(left, values[left] - 1, marks[left])
        else:
            values[counter], values[left] = values[counter] + values[stride], values[left] - 1

    return step


def _leavers(machine: Machine, register: int, op: Op) -> Array | None:
    """The active lanes whose flag is false: None for none, and the mask itself for all."""
    flags = machine.values[register]
    if (marks := machine.marks[register]) is not None:
        marks = machine.pick(marks)
        machine.who(op).require_initialized(marks, "branches on")
        if machine.doubts:
            machine.doubts.steer(op, marks)
    if flags.size == 1:
        return None if flags else machine.mask
    leavers = np.logical_not(flags) if machine.is_full else machine.mask & np.logical_not(flags)
    count = np.count_nonzero(leavers)
    return machine.mask if count == np.count_nonzero(machine.mask) else leavers if count else None


def _part(machine: Machine, leavers: Array, block: int) -> None:
    machine.send(leavers, block)
    machine.activate(machine.mask ^ leavers)


def _branch(wired: Wired) -> Exit:
    (predicate,), op = wired.operands, wired.op

    def exit(machine: Machine) -> int:
        leavers = _leavers(machine, predicate, op)
        if leavers is machine.mask:
            return wired.target
        if leavers is not None:
            _part(machine, leavers, wired.target)
        return wired.next

    return exit


def _test(wired: Wired) -> Exit:
    (flag, doubt, *carries), op, loop = wired.operands, wired.op, wired.instruction.loop
    assert loop

    def exit(machine: Machine) -> int | None:
        leavers = _leavers(machine, flag, op)
        if machine.marks[flag] is not None:
            machine.assign(doubt, np.False_, merge(machine.marks[doubt], machine.marks[flag]))
        if leavers is not None:
            has_company = machine.is_scattered or wired.target in machine.waiting
            mask = leavers if has_company else None
            _copy(machine, carries, wired.results, mask, machine.marks[doubt])
            if leavers is machine.mask:
                return wired.target
            _part(machine, leavers, wired.target)
        watch = machine.watches.get(op) or machine.watches.setdefault(op, Watch(loop))
        verdict = watch.trip(machine)
        if verdict is Verdict.GO_ON:
            return wired.next
        if verdict is Verdict.ENDLESS:
            reason = f"it has made {watch.trips:,} trips, and no end is in sight"
            raise timeout(machine, machine.mask, op, reason)
        version = machine.version(loop) if verdict is Verdict.STUCK else None
        machine.resting.append(Rest(wired.next, machine.mask, op, loop, version))
        machine.scatter()
        return None

    return exit


def timeout(machine: Machine, mask: Array, op: Op, reason: str) -> AccyError:
    lane = int(np.argmax(mask))
    return machine.who(op).fault("timeout", lane, "never leaves the loop", f": {reason}.")


def _gather(wired: Wired) -> Exit:
    def exit(machine: Machine) -> int | None:
        if machine.is_full:
            return wired.next
        mask = machine.mask
        if wired.next in machine.gathering:
            mask = mask | machine.gathering.pop(wired.next)[0]
        early = machine.incomplete(mask, wired.op)
        if early.any():
            if not machine.is_scattered:
                raise machine.divergence(early, wired.op)
            machine.gathering[wired.next] = early, wired.op
            mask = mask ^ early
        if not mask.any():
            return None
        machine.activate(mask)
        return wired.next

    return exit


def _jump(wired: Wired) -> Exit:
    return lambda machine: wired.target


STEPS: dict[str, Callable[[Wired], Step]] = {
    "move": _move,
    "yield": _yield,
    "enter": _enter,
    "advance": _advance,
}
EXITS: dict[str, Callable[[Wired], Exit]] = {
    "branch": _branch,
    "test": _test,
    "gather": _gather,
    "jump": _jump,
}
