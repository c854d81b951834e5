"""Which results another executor may legally compute differently.

Taint follows values, but sometimes a whole buffer is undecided: when a store may or may not
happen, or may land elsewhere, or when the order of atomics is left to chance.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from accy.arithmetic import Lanes, is_subnormal
from accy.backends.interp.loops import WRITES, within
from accy.ir import Op, Var
from accy.sanitizer import ANY_NAN, DECIDED, UNDECIDED, filled, merge

_UNDECIDED = np.int64(UNDECIDED)
_KEEP_NANS = frozenset({"add", "sub", "mul", "div", "fma", "minimum", "maximum"})
_MOVE_BITS = frozenset({"neg", "abs", "copysign"})


@dataclass
class Nondeterminism:
    """What one launch has found out about its buffers. `owners` groups those that alias."""

    owners: dict[Var, Var]
    updates: frozenset[tuple[Var, str]]
    undecided: set[Var] = field(default_factory=set)
    contended: set[Var] = field(default_factory=set)
    _noted: set[Op] = field(default_factory=set)

    @property
    def count(self) -> int:
        return len(self.undecided) + len(self.contended)

    def note_control(self, op: Op, taint: Lanes | None) -> None:
        """`taint` is that of the value which decides whether, or where, `op` writes."""
        if taint is not None and op not in self._noted and np.any(taint):
            self._noted.add(op)
            written = (each.operands[0] for each in within(op) if each.name in WRITES)
            self.undecided.update(self.owners[buffer] for buffer in written)

    def loaded(self, buffer: Var, values: Lanes, taint: Lanes | None) -> Lanes | None:
        if taint is not None:
            # Through another view, the bits of a NaN are just bits.
            taint = np.where((taint == ANY_NAN) & (values == values), UNDECIDED, taint)
        return merge(taint, _UNDECIDED) if self.owners[buffer] in self.undecided else taint

    def found(self, buffer: Var, values: Lanes, taint: Lanes | None) -> Lanes | None:
        """The taint of the old values that an atomic returns."""
        is_open = self.owners[buffer] in self.contended
        return merge(self.loaded(buffer, values, taint), _UNDECIDED if is_open else None)

    def left(self, op: Op, found: Lanes, value: Lanes, now: Lanes) -> Lanes | None:
        """The taint that an atomic adds to its elements, which hold `now`."""
        owner, kind = self.owners[op.operands[0]], op.attrs["kind"]
        kinds = {each for buffer, each in self.updates if self.owners[buffer] is owner}
        is_float = op.result.format.is_float
        commutes = kinds == {kind} and kind not in ("exchange", "cas")
        if owner in self.contended and (not commutes or (is_float and kind == "add")):
            return _UNDECIDED
        if not is_float or kind in ("exchange", "cas"):
            return None
        may_flush = is_subnormal(found) | is_subnormal(value) | is_subnormal(now)
        return np.where(may_flush & (kind == "add"), UNDECIDED, ANY_NAN * (now != now))


def computed(
    op: Op, operands: list[Lanes], taint: list[Lanes | None], result: Lanes
) -> Lanes | None:
    """The taint of an elementwise op's result, given those of its operands."""
    if op.name == "estimate":
        return merge(*taint, _UNDECIDED)
    if op.name in ("bitcast", "copysign") and (bits := taint[-1]) is not None:
        return merge(*taint[:-1], np.where(bits == ANY_NAN, UNDECIDED, bits))
    merged = merge(*taint)
    if op.name in _MOVE_BITS or op.name == "bitcast":
        return merged
    if merged is not None:
        merged = np.where(merged == ANY_NAN, DECIDED, merged)
    if op.result.format.is_float and np.count_nonzero(is_nan := result != result):
        if merged is not None and op.name in _KEEP_NANS:
            for x, its in zip(operands, filled(taint), strict=True):
                is_certain = (x != x) & (its <= ANY_NAN) & (merged == UNDECIDED)
                merged = np.where(is_certain, ANY_NAN, merged)
        return merge(merged, is_nan.astype(np.int64) * ANY_NAN)
    return merged
