"""Instructions that change no value: they bear only on when and how fast a kernel runs."""

from __future__ import annotations

from accy.sanitizer import TRIGGERED, WAITED
from fakegpu.emulator.execution.frames import Step
from fakegpu.emulator.instructions.forms import move_all
from fakegpu.emulator.instructions.loads_stores import EVICTIONS
from fakegpu.emulator.instructions.operands import Modifiers, Operands, Row
from fakegpu.emulator.instructions.operations import Operation
from fakegpu.emulator.parsing.syntax import Literal

_PRIORITIES = [f"L2::{each}" for each in EVICTIONS]


def _nothing(operands: Operands) -> Step:
    """No cache is modelled, and nothing takes time."""
    operands.operation = Operation("nothing")
    return lambda frame: None


def _prefetch(modifiers: Modifiers, operands: Operands) -> Step:
    level = modifiers.need("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")
    spaces = ("const", "param") if level == "tensormap" else ("global", "local")
    operands.pointer(operands.exactly(1)[0], modifiers.space(*spaces))
    return _nothing(operands)


def _sleep(modifiers: Modifiers, operands: Operands) -> Step:
    operands.source(operands.exactly(1)[0], modifiers.need("u32"))
    return _nothing(operands)


def _dependents(modifiers: Modifiers, operands: Operands) -> Step:
    """Launches never overlap here, so this only marks the accesses that follow it."""
    phase = WAITED if modifiers.need("launch_dependents", "wait") == "wait" else TRIGGERED
    operands.exactly(0)
    return lambda frame: frame.context.batch.enter_phase(frame.lanes, phase)


def _policy(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.need("fractional")
    modifiers.need(*_PRIORITIES)
    modifiers.take(*_PRIORITIES)
    to, *fraction = operands.exactly(1, 2)
    for each in fraction:
        operands.source(each, "f32")
    result = operands.destination(to, modifiers.need("b64"))
    return move_all(operands, [operands.source(Literal(0), "b64")], [result])


ROWS: dict[str, Row] = {
    "prefetch": _prefetch,
    "prefetchu": _prefetch,
    "nanosleep": _sleep,
    "griddepcontrol": _dependents,
    "createpolicy": _policy,
}
