"""Control flow: the instructions that move values between regions, and lanes between blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.backends.interp.flatten import Instruction
from accy.backends.interp.machine import Exit, Machine, Step, Suspended
from accy.ir import Array, Op
from accy.sanitizer import LoopMonitor, Verdict, merge, require_initialized


class Decoded(NamedTuple):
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
    control: Lanes | None = None,
) -> None:
    values = machine.values
    if mask is None and not machine.is_slow:
        for result, value in zip(results, [values[source] for source in sources], strict=True):
            values[result] = value
        return
    moved = [(values[source], merge(machine.taint[source], control)) for source in sources]
    for result, (value, taint) in zip(results, moved, strict=True):
        machine.assign(result, value, taint, mask)


def _move(decoded: Decoded) -> Step:
    return lambda machine: _copy(machine, decoded.operands, decoded.results)


def _yield(decoded: Decoded) -> Step:
    *sources, predicate = decoded.operands

    def step(machine: Machine) -> None:
        mask = machine.mask if decoded.target in machine.waiting else None
        _copy(machine, sources, decoded.results, mask, machine.taint[predicate])

    return step


def _enter(decoded: Decoded) -> Step:
    control, left = decoded.results

    def step(machine: Machine) -> None:
        machine.monitors.pop(decoded.op, None)
        machine.assign(control, np.False_)
        if decoded.operands:
            trips = _trips(*(machine.values[each] for each in decoded.operands))
            machine.assign(left, trips, merge(*(machine.taint[each] for each in decoded.operands)))

    return step


def _trips(lower: Lanes, upper: Lanes, step: Lanes) -> Lanes:
    unsigned = f"u{step.dtype.itemsize}"
    trips = ((upper - lower).astype(unsigned) - 1) // step.astype(unsigned) + 1
    return trips * ((upper > lower) & (step > 0))


def _advance(decoded: Decoded) -> Step:
    counter, stride, left = decoded.operands

    def step(machine: Machine) -> None:
        values, taint = machine.values, machine.taint
        if machine.is_slow:
            advanced = values[counter] + values[stride]
            machine.assign(counter, advanced, merge(taint[counter], taint[stride]))
            machine.assign(left, values[left] - 1, taint[left])
        else:
            values[counter], values[left] = values[counter] + values[stride], values[left] - 1

    return step


def _exiting(machine: Machine, register: int, op: Op) -> Array | None:
    """The active lanes whose flag is false: None for none, and the mask itself for all."""
    flags = machine.values[register]
    if (taint := machine.taint[register]) is not None:
        taint = machine.pick(taint)
        require_initialized(machine.who(op), taint, "branches on")
        if machine.nondeterminism:
            machine.nondeterminism.note_control(op, taint)
    if flags.size == 1:
        return None if flags else machine.mask
    exiting = np.logical_not(flags) if machine.is_full else machine.mask & np.logical_not(flags)
    count = np.count_nonzero(exiting)
    return machine.mask if count == np.count_nonzero(machine.mask) else exiting if count else None


def _diverge(machine: Machine, exiting: Array, block: int) -> None:
    machine.send(exiting, block)
    machine.activate(machine.mask ^ exiting)


def _branch(decoded: Decoded) -> Exit:
    (predicate,), op = decoded.operands, decoded.op

    def exit(machine: Machine) -> int:
        exiting = _exiting(machine, predicate, op)
        if exiting is machine.mask:
            return decoded.target
        if exiting is not None:
            _diverge(machine, exiting, decoded.target)
        return decoded.next

    return exit


def _test(decoded: Decoded) -> Exit:
    (flag, control, *carries), op, loop = decoded.operands, decoded.op, decoded.instruction.loop
    assert loop

    def exit(machine: Machine) -> int | None:
        exiting = _exiting(machine, flag, op)
        if machine.taint[flag] is not None:
            machine.assign(control, np.False_, merge(machine.taint[control], machine.taint[flag]))
        if exiting is not None:
            is_masked = machine.is_out_of_order or decoded.target in machine.waiting
            mask = exiting if is_masked else None
            _copy(machine, carries, decoded.results, mask, machine.taint[control])
            if exiting is machine.mask:
                return decoded.target
            _diverge(machine, exiting, decoded.target)
        monitor = machine.monitors.get(op) or machine.monitors.setdefault(op, LoopMonitor(loop))
        verdict = monitor.trip(machine)
        if verdict is Verdict.GO_ON:
            return decoded.next
        if verdict is Verdict.ENDLESS:
            reason = f"it has made {monitor.trips:,} trips, and no end is in sight"
            raise machine.who(op).timeout(reason)
        version = machine.version(loop) if verdict is Verdict.STUCK else None
        machine.suspended.append(Suspended(decoded.next, machine.mask, op, loop, version))
        machine.leave_order()
        return None

    return exit


def _gather(decoded: Decoded) -> Exit:
    def exit(machine: Machine) -> int | None:
        if machine.is_full:
            return decoded.next
        mask = machine.mask
        if decoded.next in machine.gathering:
            mask = mask | machine.gathering.pop(decoded.next)[0]
        early = machine.incomplete(mask, decoded.op)
        if early.any():
            if not machine.is_out_of_order:
                raise machine.divergence(early, decoded.op)
            machine.gathering[decoded.next] = early, decoded.op
            mask = mask ^ early
        if not mask.any():
            return None
        machine.activate(mask)
        return decoded.next

    return exit


def _jump(decoded: Decoded) -> Exit:
    return lambda machine: decoded.target


STEPS: dict[str, Callable[[Decoded], Step]] = {
    "move": _move,
    "yield": _yield,
    "enter": _enter,
    "advance": _advance,
}
EXITS: dict[str, Callable[[Decoded], Exit]] = {
    "branch": _branch,
    "test": _test,
    "gather": _gather,
    "jump": _jump,
}
