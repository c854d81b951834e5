"""Atomics that a target lacks, as compare-and-swap loops."""

from __future__ import annotations

from accy import kernel as k
from accy.expand.floats import bits
from accy.ir import i1
from accy.ir.kernel_ops import AtomicKind, Order
from accy.kernel import Buffer, Value
from accy.tracing import apply

_COMBINERS = {"min": "minimum", "max": "maximum"}


def swap_loop(
    buffer: Buffer, index: Value, value: Value, *, kind: AtomicKind, order: Order
) -> Value:
    def attempt(state: tuple[Value, Value]) -> tuple[Value, Value]:
        guess, _ = state
        updated = value if kind == "exchange" else apply(_COMBINERS.get(kind, kind), guess, value)
        found = k.atomic("cas", buffer, index, updated, expected=guess, order=order)
        # Bits are compared, since a NaN never equals itself and −0 equals +0.
        return found, bits(found) != bits(guess)

    start = k.atomic_load(buffer, index), k.constant(i1, True)
    before: Value = k.while_loop(lambda state: state[1], attempt, start)[0]
    return before
