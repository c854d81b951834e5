"""Where a kernel counts its work, so that it can check for Ctrl-C at intervals.

Each host thread has an amount of *fuel*, measured in ops. A kernel subtracts the work that it is
about to do, and calls the pool's `poll` when the fuel runs out. Loops with few trips, such as the
inner loops of a matmul, are counted in advance with the code around them and gain no instruction.
"""

from __future__ import annotations

from dataclasses import dataclass

from accy.backends.cpu.abi import FUEL, FUEL_OFFSET, Run
from accy.backends.cpu.builder import Builder, Value, Values, constant
from accy.ir import Kernel, Op, Region, Var, i1, i64, u8

# The most ops that a thread runs without counting them.
LONGEST_STRETCH = FUEL // 4
_PREPAID_OPS = 256
# A print calls Python, and an atomic may wait for another core.
_SLOW_OPS = {"print": 4096, "atomic": 16}


@dataclass(frozen=True)
class Costs:
    """The ops in a trip of each loop that must count its own work, and those outside them all."""

    loops: dict[Op, int]
    rest: int


def find_costs(kernel: Kernel) -> Costs:
    producers = kernel.body.producers(nested=True)
    loops: dict[Op, int] = {}

    def of_region(region: Region) -> int:
        return sum(map(of_op, region.ops))

    def of_op(op: Op) -> int:
        once = _SLOW_OPS.get(op.name, 1) + sum(map(of_region, op.regions))
        if op.name not in ("for", "while"):
            return once
        trips = _most_trips(op, producers)
        if trips is not None and trips * once <= LONGEST_STRETCH:
            return 1 + trips * once
        loops[op] = once
        return 1 + once * prepaid_trips(once)

    return Costs(loops, 1 + of_region(kernel.body))


def prepaid_trips(cost: int) -> int:
    """The trips that are counted before the loop, so that a short loop counts nothing."""
    return max(_PREPAID_OPS // cost, 1)


def _most_trips(loop: Op, producers: dict[Var, Op]) -> int | None:
    """A bound on the trips of a `for` whose end is a constant, or a `minimum` with one."""

    def value(var: Var) -> int | None:
        op = producers.get(var)
        return int(op.attrs["value"].array) if op and op.name == "constant" else None

    def ceiling(var: Var) -> int | None:
        op = producers.get(var)
        if op is None or op.name != "minimum":
            return value(var)
        return min((x for x in map(value, op.operands) if x is not None), default=None)

    if loop.name != "for":
        return None
    lower, upper, step = value(loop.operands[0]), ceiling(loop.operands[1]), value(loop.operands[2])
    if lower is None or upper is None or step is None:
        return None
    return max(0, -((lower - upper) // step)) if step > 0 else 0


def read_fuel(b: Builder) -> Value:
    return b.emit(f"load i64, {_place(b)}", i64)


def write_fuel(b: Builder, fuel: Value) -> None:
    b.perform(f"store {fuel}, {_place(b)}")


def spend(b: Builder, fuel: Value, ops: Value | int) -> Value:
    """The fuel that is left after `ops`. The kernel returns here if it has been interrupted."""

    def poll() -> Values:
        place = b.offset(Value("%run", u8, is_pointer=True), Run.POLL)
        function = b.emit(f"load ptr, {place}", u8, is_pointer=True)
        b.branch(b.emit(f"call i1 {function.name}(ptr %run)", i1), tuple, b.fail, is_likely=True)
        return [constant(i64, FUEL)]

    left = b.binary("sub", fuel, ops)
    return b.branch(b.compare("sge", left, 0), lambda: [left], poll, is_likely=True)[0]


def charge(b: Builder, ops: Value | int) -> None:
    write_fuel(b, spend(b, read_fuel(b), ops))


def _place(b: Builder) -> Value:
    return b.offset(Value("%memory", u8, is_pointer=True), FUEL_OFFSET)
