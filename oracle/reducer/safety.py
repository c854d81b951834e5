"""Which candidates are safe to judge. An edit can make a loop endless or an address wild."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from accy.ir import AccyError, Array, BufferType, Op, Program, Region, Target, Type, Var, i1, u32
from oracle.reducer.candidates import Candidate
from oracle.reducer.edits import constant, make, map_ops
from oracle.reducer.observed import interpret
from oracle.truth import regions
from oracle.truth.stepwise import apply

# A candidate may make as many loop trips as the first of these that is enough for the original.
_FUELS = (1 << 5, 1 << 8, 1 << 11, 1 << 14, 1 << 17)
_OUT_OF_FUEL = "the candidate makes too many trips"
_PLACE = re.compile(r"\S+:[0-9]+")


def safety_filter(start: Candidate, target: Target | None) -> Callable[[Candidate], bool]:
    """A predicate: the candidate ends soon, and any error in it is the same as in `start`."""

    @functools.cache
    def original() -> tuple[int | None, Hashable]:
        """The fuel that is enough for it, if any is, and how it is refused."""
        refusal = _refusal(start, target, None)
        is_endless = isinstance(refusal, tuple) and refusal[0] == "timeout"
        fuels = () if is_endless else _FUELS
        return next((n for n in fuels if _refusal(start, target, n) == refusal), None), refusal

    def is_safe(candidate: Candidate) -> bool:
        fuel, refusal = original()
        return _refusal(candidate, target, fuel) in (None, refusal)

    return is_safe


def _refusal(case: Candidate, target: Target | None, fuel: int | None) -> Hashable:
    try:
        if not isinstance(case.function, Program):
            interpret(case, case.body if fuel is None else _metered(case.body, fuel), target, ())
        elif any(map(_has_while, case.body.ops)):
            _Walk(fuel or regions.MAX_TRIPS).run(case.body, case.inputs)
    except AccyError as error:
        # A race has two places, and one that an edit made may share either with the original.
        return error.kind, frozenset(_PLACE.findall(str(error))), _OUT_OF_FUEL in error.message
    except Exception as error:  # the interpreter's own fault may be what is being reduced
        return type(error).__name__
    return None


def _metered(body: Region, fuel: int) -> Region:
    """A kernel in which each thread counts its trips, and asserts that they are within `fuel`."""
    tank = Var(BufferType(u32, 1, "scratch"))
    zero, one, most = (Var(Type(u32)) for _ in range(3))

    def metered(op: Op) -> list[Op]:
        if op.name not in ("for", "while"):
            return [op]
        before, after, has_fuel = Var(Type(u32)), Var(Type(u32)), Var(Type(i1))
        count = (
            make("load", [before], tank, zero),
            make("add", [after], before, one),
            make("store", [], tank, zero, after),
            make("le", [has_fuel], after, most),
            make("assert", [], has_fuel, message=_OUT_OF_FUEL),
        )
        *test, trip = op.regions
        return [replace(op, regions=(*test, replace(trip, ops=(*count, *trip.ops))))]

    prologue = (
        *(constant(zero, 0), constant(one, 1), constant(most, fuel)),
        make("scratch", [tank], format=u32, size=1, name="fuel"),
        make("store", [], tank, zero, zero),
    )
    return replace(body, ops=(*prologue, *map_ops(body, metered).ops))


def _has_while(op: Op) -> bool:
    inside = (each for region in op.regions for each in region.ops)
    return op.name == "while" or any(map(_has_while, inside))


class _Walk:
    """Runs a graph, with so much fuel for the trips of all its `while` loops."""

    def __init__(self, fuel: int) -> None:
        self.fuel = fuel

    def run(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        return regions.run(region, arguments, self._apply)

    def _apply(self, op: Op, *operands: Array) -> list[Array]:
        if not _has_while(op):
            return apply(op, operands)
        if op.name == "if":
            return self.run(op.regions[0 if operands[0] else 1], operands[1:])
        if op.name == "scan":
            return regions.scan_arrays(op, operands, functools.partial(self.run, op.regions[0]))
        state = list(operands)
        while self.run(op.regions[0], state)[0]:
            self.fuel -= 1
            if self.fuel < 0:
                raise AccyError("timeout", _OUT_OF_FUEL)
            state = self.run(op.regions[1], state)
        return state
