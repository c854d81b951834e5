"""Symbolic indices as kernel IR: their values, and the loads and stores at them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import TypeVar

from accy import kernel as k
from accy.ir import Format, GpuTarget, Target, i8, i32
from accy.kernel import Buffer, Value
from accy.schedules.indexing.index import Atom, Gathered, Index, Lane, Quotient, Remainder, Scalar
from accy.tracing import Trace
from accy.tracing.elementwise import and_, maximum, minimum

T = TypeVar("T")
Mask = Value | None


def both(a: Mask, b: Mask) -> Mask:
    """The conjunction of two masks. None stands for a mask that is always true."""
    return a if b is None else b if a is None else a & b


def widen(value: Value, lane: Lane | None) -> Value:
    """`value` in every lane, unless it is a vector already."""
    return k.splat(value, lane.extent) if lane and not value.shape else value


class Addressing:
    """Turns indices into values of one signed format. `pick` reads a `Gathered` atom's element."""

    def __init__(
        self, trace: Trace, target: Target, format: Format, pick: Callable[[Gathered], Value]
    ) -> None:
        self.trace = trace
        self.format = format
        self._is_gpu = isinstance(target, GpuTarget)
        self._pick = pick
        self._values: dict[Index, Value] = {}

    def value(self, index: Index) -> Value:
        if index not in self._values or not self.trace.in_scope(self._values[index].var):
            self._values[index] = self._compute(index)
        return self._values[index]

    def _compute(self, index: Index) -> Value:
        if not index.terms:
            return self._constant(index.constant)
        if index.constant:
            return self.value(index - index.constant) + self._constant(index.constant)
        # The innermost term is added last, so that the rest can leave its loop.
        *outer, (atom, n) = sorted(index.terms.items(), key=lambda term: _definition_order(term[0]))
        if outer:
            return self.value(Index(0, dict(outer))) + self.value(Index(0, {atom: n}))
        return self._atom(atom) if n == 1 else self.value(Index.of(atom)) * self._constant(n)

    def _constant(self, number: int) -> Value:
        """A constant that wraps: a tile may reach far past a thin matrix, and discard that part."""
        least = self.format.min
        return k.constant(self.format, (number - least) % 2**self.format.bits + least)

    def _atom(self, atom: Atom) -> Value:
        match atom:
            case Scalar(value):
                return value.astype(self.format)
            case Lane(extent):
                return k.constant(self.format, range(extent))
            case Quotient(index, divisor):
                if divisor.bit_count() == 1:
                    return self.value(index) >> divisor.bit_length() - 1
                unsigned = self.value(index).bitcast(self.format.unsigned)
                return (unsigned // divisor).bitcast(self.format)
            case Remainder(index, divisor):
                if divisor.bit_count() == 1:
                    return self.value(index) & divisor - 1
                return self.value(index) - self.value(Index.of(Quotient(index, divisor))) * divisor
            case Gathered(extent=extent):
                picked = self._pick(atom)
                clamped = minimum(maximum(picked, 0), min(extent - 1, picked.format.max))
                return widen(clamped.astype(self.format), Index.of(atom).lane)
        raise AssertionError(f"no schedule has bound {atom}")

    def inside(self, index: Index, extent: int) -> Mask:
        """Where `index` is in `range(extent)`, or None if it always is."""
        if index.within(extent):
            return None
        lane, start = index.lane, adjacent(index)
        if self._is_gpu or lane is None:
            return k.ult(self.value(index), extent)
        if start is None or start.low < 0:
            first, places = lane_pattern(index)
            if not places or max(index.reach, extent) > i32.max // 2:
                return k.ult(self.value(index), extent)
            # Narrow numbers take half as many registers.
            narrow = k.splat(self.value(first).astype(i32), lane.extent)
            return k.ult(narrow + k.constant(i32, places), extent)
        return self.first_lanes(self._constant(extent) - self.value(start), lane.extent)

    def first_lanes(self, count: Value, width: int) -> Value:
        """On in the first `count` lanes. They are compared as narrow numbers, in one register."""
        format = i32 if width <= 16 else i8
        room = minimum(maximum(count, 0), width).astype(format)
        mask: Value = k.constant(format, range(width)) < k.splat(room, width)
        return mask

    def load(self, buffer: Buffer, offset: Index, mask: Mask = None) -> Value:
        """A vector if the lanes of `offset` differ, and else a scalar. Masked lanes read 0."""
        lane = offset.lane
        if lane is None:
            scalar_mask = None if mask is None or mask.shape else mask
            return buffer.load(self.value(offset), mask=scalar_mask)
        start = adjacent(offset)
        if start is None:
            return buffer.load(self.value(offset), mask=mask)
        move = partial(buffer.load, self.value(start), lanes=lane.extent)
        return self._adjacent(move, self._is_aligned(buffer, start, lane), mask)

    def store(self, buffer: Buffer, offset: Index, value: Value, mask: Mask = None) -> None:
        lane, start = offset.lane, adjacent(offset)
        if lane is None or start is None:
            buffer.store(self.value(offset), value, mask=mask)
        else:
            move = partial(buffer.store, self.value(start), widen(value, lane))
            self._adjacent(move, self._is_aligned(buffer, start, lane), mask)

    def _is_aligned(self, buffer: Buffer, start: Index, lane: Lane) -> bool:
        piece = min(lane.extent, 16 // buffer.format.nbytes)
        return self._is_gpu and lane.extent.bit_count() == 1 and start.is_multiple(piece)

    def _adjacent(self, move: Callable[..., T], is_aligned: bool, mask: Mask) -> T:
        """A GPU moves aligned lanes with one instruction, but only if it moves them all."""
        if not is_aligned or mask is None or not mask.shape:
            return move(mask=mask, aligned=is_aligned)
        moved: T = k.cond(reduce(and_, mask), partial(move, aligned=True), partial(move, mask=mask))
        return moved

    def guard(self, offset: Index, count: int) -> Mask:
        """Like `inside`, but one flag for all lanes where they can only be in or out together."""
        lane, start = offset.lane, adjacent(offset)
        if lane and start is not None and start.is_multiple(lane.extent):
            return self.inside(offset if count % lane.extent else start, count)
        return self.inside(offset, count)


def adjacent(offset: Index) -> Index | None:
    """The offset of the first lane, if the others follow it in memory."""
    lane = offset.lane
    return offset - Index.of(lane) if lane and offset.stride(lane) == 1 else None


def lane_pattern(index: Index) -> tuple[Index, list[int]]:
    """The least of the lanes, and how far each lies past it, if those distances are fixed."""
    lane = index.lane
    varying = Index(0, {atom: n for atom, n in index.terms.items() if Index.of(atom).lane})
    if lane is None or varying.in_lane(0) is None:
        return index, []
    places = [varying.in_lane(number) or 0 for number in range(lane.extent)]
    least = min(places)
    return index - varying + least, [place - least for place in places]


def _definition_order(atom: Atom) -> float:
    """A sort key that puts atoms of outer loops first, and lanes last."""
    parts = list(Index.of(atom).atoms())
    if any(isinstance(part, Lane) for part in parts):
        return math.inf
    return max((part.serial for part in parts if isinstance(part, Scalar)), default=-1)
