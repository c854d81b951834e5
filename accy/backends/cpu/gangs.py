"""LLVM for a *gang*: neighbouring threads of one row, as the lanes of vectors under a mask.

A value that is the same for the whole gang stays a scalar, and so does a branch on one. No region
runs with every lane off, so its scalar loads are safe.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from accy.backends.cpu import memory
from accy.backends.cpu.arithmetic import RULES, compute, sign_of
from accy.backends.cpu.builder import Value, Values, constant, iota
from accy.backends.cpu.streams import is_global
from accy.backends.cpu.threads import Thread, has_trips, may_spin
from accy.backends.cpu.varying import is_scratch
from accy.ir import Kernel, Op, Region, Var, i1, i64, u32

_GANG_SIZE = 16
# Each access is a branch, and LLVM's time grows faster than their number.
_MOST_ACCESSES = 512


def gang_size(kernel: Kernel) -> int:
    """The threads that run as one vector: 1 if they are uniform, use vectors or must diverge."""
    ops = list(kernel.body.walk())
    differ = any(op.name == "thread_id" and op.attrs["axis"] == "x" for op in ops)
    use_vectors = any(var.shape for op in ops for var in op.results)
    part = any(op.name == "active_mask" or may_spin(op) for op in ops)
    is_long = sum(op.name in ("load", "store") for op in ops) > _MOST_ACCESSES
    return _GANG_SIZE if differ and not (use_vectors or part or is_long) else 1


@dataclass(frozen=True)
class Ramp:
    """If it `holds`, a vector's lanes are `first`, `first + 1` and so on, wrapping as they do."""

    first: Value
    holds: Value = field(default=constant(i1, True))


@dataclass(kw_only=True)
class Gang(Thread):
    """`exists` has a flag for each lane that is a thread, and `mask` for those that are running."""

    exists: Value
    mask: Value
    varying: set[Var]
    ramps: dict[Var, Ramp]
    receivers: dict[Region, tuple[Var, ...]] = field(default_factory=dict)

    @property
    def lanes(self) -> int:
        return self.exists.shape[0]

    def widen(self, x: Value) -> Value:
        return self.b.splat(x, self.exists.shape)

    def fit(self, values: Values, vars: tuple[Var, ...]) -> list[Value]:
        pairs = zip(values, vars, strict=True)
        return [self.widen(x) if var in self.varying else x for x, var in pairs]

    def region(self, region: Region, *arguments: Value) -> Values:
        yields = super().region(region, *arguments)
        return self.fit(yields, self.receivers[region]) if region in self.receivers else yields

    def masked(self, mask: Value, region: Region, *arguments: Value) -> Values:
        outer, self.mask = self.mask, mask
        yields = self.region(region, *arguments)
        self.mask = outer
        return yields

    def op(self, op: Op, operands: list[Value]) -> Values:
        if op.name in RULES and op.result in self.varying:
            self.follow_ramp(op, operands)
            return [compute(self.b, op.name, op.attrs, [self.widen(x) for x in operands])]
        if op.name in _STATEMENTS:
            return _STATEMENTS[op.name](self, op, *operands)
        return super().op(op, operands)

    def follow_ramp(self, op: Op, operands: list[Value]) -> None:
        ramps = [self.ramps.get(var) for var in op.operands]
        if op.name == "add" and ramps[1]:
            ramps, operands = ramps[::-1], operands[::-1]
        ramp, format = ramps[0], op.result.format
        if ramp is None or not format.is_integer:
            return
        if op.name in ("add", "sub") and not operands[1].shape:
            first = self.b.binary(op.name, ramp.first, operands[1])
            self.ramps[op.result] = replace(ramp, first=first)
        elif op.name in ("convert", "bitcast"):
            ramp = self.unwrapped(ramp) if format.bits > ramp.first.format.bits else ramp
            self.ramps[op.result] = replace(ramp, first=self.b.resize(ramp.first, format))

    def unwrapped(self, ramp: Ramp) -> Ramp:
        """`ramp`, holding only if it does not wrap, so that it can be widened."""
        format = ramp.first.format
        if format.bits == 64:
            return ramp
        fits = self.b.compare(f"{sign_of(format)}le", ramp.first, format.max - self.lanes + 1)
        return Ramp(ramp.first, self.b.both(ramp.holds, fits))

    def access(self, op: Op, mask: Value | None, move: Callable[[Value, Value], Values]) -> Values:
        """Call `move(index, mask)`, with a scalar index wherever the lanes' are adjacent."""
        b, (buffer, index_var) = self.b, op.operands[:2]
        index = self.values[index_var]
        mask = self.mask if mask is None else b.binary("and", self.mask, self.widen(mask))
        if is_scratch(buffer):
            # The gang's scratch memories are interleaved, element by element.
            index = b.binary("mul", b.resize(index, i64), self.lanes)
            if index.shape:
                index = b.binary("add", index, iota(i64, self.lanes))
            return move(index, mask)
        if index_var not in self.ramps:
            return move(self.widen(index), mask)
        ramp, kept = self.unwrapped(self.ramps[index_var]), mask
        if is_global(buffer):
            memory.prefetch(b, self.values[buffer], ramp.first, self.lanes, self.ahead)
        if not b.target.has_mask_registers:
            # Masks are slow here, so only a whole gang takes the quick way.
            ramp = replace(ramp, holds=b.both(ramp.holds, b.all(mask)))
            kept = mask.full(True)
        adjacent, apart = partial(move, ramp.first, kept), partial(move, index, mask)
        return b.branch(ramp.holds, adjacent, apart, is_likely=True)

    def each_lane(self, flags: Value, initial: Values, work: Callable[..., Values]) -> Values:
        """Fold `work(thread, lane, *carries)` over the lanes whose flags are set, in order."""
        b = self.b
        bits = b.resize(flags, u32)

        def trip(lane: Value, *carries: Value) -> tuple[Value, Values]:
            rank = b.binary("add", self.rank, lane)
            alone = Thread(b, self.values, self.sites, self.block_id, rank, self.next_thread)
            is_set = b.compare("ne", b.extract(bits, lane), 0)
            following = b.branch(is_set, lambda: work(alone, lane, *carries), lambda: carries)
            lane = b.binary("add", lane, 1)
            return b.compare("ult", lane, self.lanes), (lane, *following)

        loop = partial(b.loop, (constant(u32, 0), *initial), trip)
        return b.branch(b.any(flags), lambda: loop()[1:], lambda: initial)

    def _states(self, state: int) -> Values:
        return self.rank, constant(u32, state, self.exists.shape), self.exists


def _load(gang: Gang, op: Op, buffer: Value, index: Value, *guard: Value) -> Values:
    if op.result not in gang.varying:
        return Thread.op(gang, op, [buffer, index, *guard])
    other = gang.widen(guard[1]) if guard else None

    def move(index: Value, mask: Value) -> Values:
        return [memory.load(gang.b, buffer, index, mask, other, shape=mask.shape)]

    return gang.access(op, guard[0] if guard else None, move)


def _store(gang: Gang, op: Op, buffer: Value, index: Value, value: Value, *guard: Value) -> Values:
    if not is_scratch(op.operands[0]) and gang.varying.isdisjoint(op.operands):
        return Thread.op(gang, op, [buffer, index, value, *guard])

    def move(index: Value, mask: Value) -> Values:
        memory.store(gang.b, buffer, index, gang.widen(value), mask)
        return ()

    return gang.access(op, guard[0] if guard else None, move)


def _one_by_one(gang: Gang, op: Op, *operands: Value, flags: Value | None = None) -> Values:
    b = gang.b

    def work(thread: Thread, lane: Value, *vectors: Value) -> Values:
        results = thread.op(op, [b.extract(x, lane) if x.shape else x for x in operands])
        return [b.insert(vector, x, lane) for vector, x in zip(vectors, results, strict=True)]

    zeros = [constant(var.format, 0, gang.exists.shape) for var in op.results]
    return gang.each_lane(flags or gang.mask, zeros, work)


def _atomic_load(gang: Gang, op: Op, *operands: Value) -> Values:
    varies = op.result in gang.varying
    return _one_by_one(gang, op, *operands) if varies else Thread.op(gang, op, list(operands))


def _assert(gang: Gang, op: Op, holds: Value) -> Values:
    failing = gang.b.binary("and", gang.mask, gang.b.invert(gang.widen(holds)))
    return _one_by_one(gang, op, holds, flags=failing)


def _barrier(gang: Gang, op: Op) -> Values:
    b = gang.b

    def fail(thread: Thread, lane: Value) -> Values:
        thread.fail_if(constant(i1, True), op)
        return ()

    if gang.mask is not gang.exists:
        is_split = b.any(b.binary("xor", gang.mask, gang.exists))
        b.branch(is_split, lambda: gang.each_lane(gang.mask, (), fail))
    return Thread.op(gang, op, [])


def _merge(gang: Gang, mask: Value, new: Values, old: Values) -> Values:
    return [gang.b.select(mask, x, y) for x, y in zip(new, old, strict=True)]


def _if(gang: Gang, op: Op, predicate: Value, *operands: Value) -> Values:
    b = gang.b
    gang.receivers.update(dict.fromkeys(op.regions, op.results))
    if not predicate.shape:
        return Thread.op(gang, op, [predicate, *operands])
    zeros = [constant(var.format, 0, predicate.shape) for var in op.results]

    def side(flags: Value, region: Region) -> Values:
        if not region.ops:
            return gang.region(region, *operands)
        mask = b.binary("and", gang.mask, flags)
        return b.branch(b.any(mask), lambda: gang.masked(mask, region, *operands), lambda: zeros)

    if_true = side(predicate, op.regions[0])
    return _merge(gang, predicate, if_true, side(b.invert(predicate), op.regions[1]))


def _while(gang: Gang, op: Op, *operands: Value) -> Values:
    b, (test, body), initial = gang.b, op.regions, gang.fit(operands, op.results)
    gang.receivers[body] = op.results
    if test.yields[0] not in gang.varying:
        return Thread.op(gang, op, initial)

    def check(mask: Value, *carries: Value) -> tuple[Value, Values]:
        mask = b.binary("and", mask, gang.masked(mask, test, *carries)[0])
        return b.any(mask), (mask, *carries)

    def trip(mask: Value, *carries: Value) -> Values:
        return mask, *_merge(gang, mask, gang.masked(mask, body, *carries), carries)

    return gang.loop(op, (gang.mask, *initial), check, trip)[1:]


def _for(gang: Gang, op: Op, lower: Value, upper: Value, step: Value, *operands: Value) -> Values:
    b, (body,), initial = gang.b, op.regions, gang.fit(operands, op.results)
    gang.receivers[body] = op.results
    if gang.varying.isdisjoint(op.operands[:3]):
        return Thread.op(gang, op, [lower, upper, step, *initial])
    lowers, uppers, steps = map(gang.widen, (lower, upper, step))
    ramp = None if step.shape else gang.ramps.get(op.operands[0])

    def trip(mask: Value, counter: Value, first: Value, *carries: Value) -> Values:
        if ramp:
            gang.ramps[body.params[0]] = replace(ramp, first=first)
        following = _merge(gang, mask, gang.masked(mask, body, counter, *carries), carries)
        has_more = b.compare("ugt", b.binary("sub", uppers, gang.widen(counter)), steps)
        counter = b.binary("add", counter, steps if counter.shape else step)
        first = b.binary("add", first, step) if ramp else first
        return b.binary("and", mask, has_more), counter, first, *following

    mask = b.binary("and", gang.mask, has_trips(b, lowers, uppers, steps))
    start = mask, *gang.fit([lower], body.params[:1]), ramp.first if ramp else constant(u32, 0)
    return gang.loop(op, (*start, *initial), lambda *xs: (b.any(xs[0]), xs), trip)[3:]


_STATEMENTS: dict[str, Callable[..., Values]] = {
    "if": _if,
    "while": _while,
    "for": _for,
    "load": _load,
    "store": _store,
    "prefetch": lambda gang, op, *operands: (),
    "atomic": _one_by_one,
    "atomic_load": _atomic_load,
    "print": _one_by_one,
    "assert": _assert,
    "barrier": _barrier,
    "warp_barrier": _barrier,
}
