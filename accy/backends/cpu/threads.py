"""LLVM for the work of one thread: control flow, memory, reports and waiting."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from accy.backends.cpu import memory, polling
from accy.backends.cpu.abi import MASKS_OFFSET, WAIT_BITS, WORD, Run, Wait
from accy.backends.cpu.arithmetic import RULES, compute, sign_of
from accy.backends.cpu.builder import BasicBlock, Builder, Value, Values, constant, literal
from accy.backends.cpu.streams import moved_lanes
from accy.ir import WARP, AccyError, Op, Region, Var, f64, i64, u8, u32, u64

RUN = Value("%run", u8, is_pointer=True)
MEMORY = Value("%memory", u8, is_pointer=True)
WORDS = Value("%words", u64, is_pointer=True)

# Giving way at every trip would make a compare-and-swap loop lose each race in its own block.
_TRIPS_BEFORE_GIVING_WAY = 16


def may_spin(op: Op) -> bool:
    """Whether `op` is a loop that could be waiting for another thread."""
    inside = (each.name for region in op.regions for each in region.walk())
    return op.name == "while" and any(name in ("atomic", "atomic_load") for name in inside)


def suspends(op: Op) -> bool:
    return op.name in ("barrier", "warp_barrier", "active_mask") or may_spin(op)


@dataclass
class Thread:
    """Emits ops for the thread of `rank`. `values` starts with parameters, ids and buffers."""

    b: Builder
    values: dict[Var, Value]
    sites: Mapping[Op, int]
    block_id: Values
    rank: Value
    next_thread: BasicBlock
    trip_costs: Mapping[Op, int] = field(default_factory=dict)
    resumes: dict[int, BasicBlock] = field(default_factory=dict)
    streams: Set[Op] = frozenset()
    lookups: Mapping[Op, Sequence[Var]] = field(default_factory=dict)
    ahead: Value = field(default=constant(i64, 0))

    def region(self, region: Region, *arguments: Value) -> Values:
        self.values.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            if not op.results or op.results[0] not in self.values:
                results = self.op(op, [self.values[var] for var in op.operands])
                self.values.update(zip(op.results, results, strict=True))
        return [self.values[var] for var in region.yields]

    def op(self, op: Op, operands: list[Value]) -> Values:
        if op.name in RULES:
            return [compute(self.b, op.name, op.attrs, operands)]
        if op.name not in STATEMENTS:
            raise AccyError("unsupported", f"a CPU cannot run {op.name}", op.source)
        if op in self.streams:
            lanes = moved_lanes(op)
            memory.prefetch(self.b, operands[0], operands[1], lanes, self.ahead)
        return STATEMENTS[op.name](self, op, *operands) or ()

    def write_state(self, state: int) -> None:
        memory.store(self.b, Value(MEMORY.name, u32, is_pointer=True), *self._states(state))

    def _states(self, state: int) -> Values:
        """The index, value and mask that store `state` for the threads that are running."""
        return self.rank, constant(u32, state)

    def suspend(self, op: Op, wait: Wait) -> None:
        """Go on to the next thread, and continue here once the scheduler has cleared `wait`."""
        ready = self.sites[op] << WAIT_BITS
        self.write_state(ready | wait)
        self.b.jump(self.next_thread)
        self.resumes[ready] = resume = self.b.block("resume")
        resume.follows_suspension = True
        self.b.suspensions += 1
        self.b.blocks.append(resume)

    def report(self, op: Op) -> None:
        b = self.b
        callback = b.emit(f"load ptr, {b.offset(RUN, Run.REPORT)}", u8, is_pointer=True)
        arguments = RUN, constant(u32, self.sites[op]), *self.block_id, self.rank, WORDS
        b.perform(f"call void {callback.name}({', '.join(map(str, arguments))})")

    def fail_if(self, flag: Value, op: Op) -> None:
        def fail() -> Values:
            self.report(op)
            return self.b.fail()

        self.b.branch(flag, fail)

    def loop(
        self,
        op: Op,
        initial: Values,
        head: Callable[..., tuple[Value, Values]],
        tail: Callable[..., Values],
    ) -> Values:
        """`Builder.loop` for `op`. Each trip spends fuel, unless there are known to be few."""
        b, cost = self.b, self.trip_costs.get(op)
        if cost is None:
            return b.loop(initial, head, tail)

        def charged(*carries: Value) -> Values:
            polling.charge(b, cost)
            return tail(*carries)

        inside = (each for region in op.regions for each in region.walk())
        if may_spin(op) or any(suspends(each) or each in self.trip_costs for each in inside):
            return b.loop(initial, head, charged)

        # Nothing else spends fuel while an innermost loop runs, so it can stay in a register.
        def check(fuel: Value, *carries: Value) -> tuple[Value, Values]:
            goes_on, results = head(*carries)
            return goes_on, (fuel, *results)

        def trip(fuel: Value, *carries: Value) -> Values:
            following = tail(*carries)
            return polling.spend(b, fuel, cost), *following

        fuel, *results = b.loop((polling.read_fuel(b), *initial), check, trip)
        polling.write_fuel(b, fuel)
        return results


def _if(thread: Thread, op: Op, predicate: Value, *operands: Value) -> Values:
    first, second = op.regions
    return thread.b.branch(
        predicate, lambda: thread.region(first, *operands), lambda: thread.region(second, *operands)
    )


def _while(thread: Thread, op: Op, *initial: Value) -> Values:
    b, (test, body) = thread.b, op.regions
    if not may_spin(op):
        return thread.loop(
            op,
            initial,
            lambda *carries: (thread.region(test, *carries)[0], carries),
            lambda *carries: thread.region(body, *carries),
        )

    def give_way() -> Values:
        thread.suspend(op, Wait.SPIN)
        return ()

    def trip(trips: Value, *carries: Value) -> Values:
        following = thread.region(body, *carries)
        is_due = b.compare("eq", b.binary("urem", trips, _TRIPS_BEFORE_GIVING_WAY), 0)
        b.branch(is_due, give_way)
        return b.binary("add", trips, 1), *following

    def check(trips: Value, *carries: Value) -> tuple[Value, Values]:
        return thread.region(test, *carries)[0], (trips, *carries)

    return thread.loop(op, (constant(u32, 1), *initial), check, trip)[1:]


def _is_positive(x: Value) -> bool:
    """Whether `x` is a constant above zero."""
    return x.bits is not None and 0 < x.bits <= x.format.max


def has_trips(b: Builder, lower: Value, upper: Value, step: Value) -> Value:
    sign = sign_of(lower.format)
    is_ahead = b.compare(f"{sign}lt", lower, upper)
    if _is_positive(step):
        return is_ahead
    return b.both(is_ahead, b.compare(f"{sign}gt", step, 0))


def _load(thread: Thread, op: Op, buffer: Value, index: Value, *masking: Value) -> Values:
    if parts := thread.lookups.get(op):
        start, index = (thread.values[var] for var in parts)
        buffer = memory.address(thread.b, buffer, start)
    return [memory.load(thread.b, buffer, index, *masking, shape=op.attrs["shape"])]


def _for(
    thread: Thread, op: Op, lower: Value, upper: Value, step: Value, *initial: Value
) -> Values:
    b = thread.b

    def trip(left: Value, counter: Value, *carries: Value) -> tuple[Value, Values]:
        following = thread.region(op.regions[0], counter, *carries)
        # This can wrap only after the last trip, when nothing reads it.
        counter = b.binary(f"add n{sign_of(counter.format)}w", counter, step)
        left = b.binary("sub", left, 1)
        return b.compare("ne", left, 0), (left, counter, *following)

    def run() -> Values:
        trips = upper if lower.bits == 0 else b.binary("sub", upper, lower)
        if step.bits != 1:
            trips = b.binary("add", b.binary("udiv", b.binary("sub", trips, 1), step), 1)
        if op not in thread.trip_costs:
            return b.loop((trips, lower, *initial), trip)[2:]
        # The loop runs in strips and spends fuel between them, so that a trip does no more work.
        cost = thread.trip_costs[op]

        def cut(left: Value, most: int) -> Values:
            now = b.intrinsic("umin", left, left.full(min(most, left.format.max)))
            return b.binary("sub", left, now), now

        def strip(left: Value, *state: Value) -> tuple[Value, Values]:
            state = tuple(b.loop(state, trip)[1:])
            return b.compare("ne", left, 0), (left, *state)

        def following(left: Value, *state: Value) -> Values:
            left, now = cut(left, max(polling.LONGEST_STRETCH // cost, 1))
            polling.charge(b, b.binary("mul", b.resize(now, i64), cost))
            return left, now, *state

        first = cut(trips, polling.prepaid_trips(cost))
        return b.loop((*first, lower, *initial), strip, following, is_brief=True)[2:]

    if lower.bits == 0 and _is_positive(upper) and _is_positive(step):
        return run()
    return b.branch(has_trips(b, lower, upper, step), run, lambda: initial, is_likely=True)


def _print(thread: Thread, op: Op, *values: Value) -> None:
    b = thread.b
    for position, value in enumerate(values):
        format = f64 if value.format.is_float else i64
        word = compute(b, "convert", {"to": format}, [value])
        b.perform(f"store {word}, {b.offset(WORDS, WORD * position)}")
    thread.report(op)


def _active_mask(thread: Thread, op: Op) -> Values:
    b = thread.b
    thread.suspend(op, Wait.CONVERGE)
    masks = b.offset(MEMORY, MASKS_OFFSET, u32)
    return [memory.load(b, masks, b.binary("udiv", thread.rank, WARP))]


def _prefetch(thread: Thread, op: Op, buffer: Value, index: Value) -> None:
    memory.fetch_line(thread.b, memory.address(thread.b, buffer, index), level=2)


def _fence(thread: Thread, op: Op) -> None:
    # All the threads of a block share one processor thread.
    if op.attrs["scope"] != "block":
        thread.b.perform("fence seq_cst")


STATEMENTS: dict[str, Callable[..., Values | None]] = {
    "constant": lambda thread, op: [literal(op.attrs["value"])],
    "if": _if,
    "while": _while,
    "for": _for,
    "load": _load,
    "store": lambda thread, op, *xs: memory.store(thread.b, *xs),
    "prefetch": _prefetch,
    "atomic": lambda thread, op, *xs: [memory.atomic(thread.b, *xs, **op.attrs)],
    "atomic_load": lambda thread, op, *xs: [memory.atomic_load(thread.b, *xs, **op.attrs)],
    "fence": _fence,
    "assert": lambda thread, op, holds: thread.fail_if(thread.b.invert(holds), op),
    "print": _print,
    "barrier": lambda thread, op: thread.suspend(op, Wait.BLOCK),
    "warp_barrier": lambda thread, op: thread.suspend(op, Wait.WARP),
    "active_mask": _active_mask,
}
