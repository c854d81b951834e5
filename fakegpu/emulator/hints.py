"""Instructions that can change only how long a kernel takes."""

from __future__ import annotations

import numpy as np

from fakegpu.emulator.accesses import EVICTIONS
from fakegpu.emulator.frames import Frame, Step
from fakegpu.emulator.operands import Modifiers, Operands, Row

_PRIORITIES = [f"L2::{each}" for each in EVICTIONS]


def _nothing(frame: Frame) -> None:
    """No cache and no clock is modelled."""


def _prefetch(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.need("L1", "L2", "L2::evict_last", "L2::evict_normal")
    operands.pointer(operands.exactly(1)[0], modifiers.space("global", "local"))
    return _nothing


def _sleep(modifiers: Modifiers, operands: Operands) -> Step:
    operands.source(operands.exactly(1)[0], modifiers.need("u32"))
    return _nothing


def _dependents(modifiers: Modifiers, operands: Operands) -> Step:
    """Launches never overlap here, so all that a grid depends on has finished."""
    modifiers.need("launch_dependents", "wait")
    operands.exactly(0)
    return _nothing


def _policy(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.need("fractional")
    modifiers.need(*_PRIORITIES)
    modifiers.take(*_PRIORITIES)
    to, *fraction = operands.exactly(1, 2)
    for each in fraction:
        operands.source(each, "f32")
    result = operands.destination(to, modifiers.need("b64"))
    return lambda frame: frame.write(result, np.uint64(0))


ROWS: dict[str, Row] = {
    "prefetch": _prefetch,
    "prefetchu": _prefetch,
    "nanosleep": _sleep,
    "griddepcontrol": _dependents,
    "createpolicy": _policy,
}
