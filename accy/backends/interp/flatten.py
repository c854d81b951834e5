"""A kernel's regions as one list of instructions with jumps, and a register for each value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from accy.backends.interp.loops import analyze_loop
from accy.ir import Kernel, Op, Region, Type, Var, i1, kernel_ops
from accy.sanitizer import Loop

# These have one value for a whole batch, which is set before it starts.
FIXED = frozenset({"constant", "shared", "dynamic_shared", "scratch", "global", *kernel_ops.ID_OPS})
# The whole warp, or for "barrier" the whole block, must reach these together.
_COLLECTIVE = frozenset({"barrier", "warp_barrier", "ballot", "shuffle", "mma"})


@dataclass(eq=False)
class Instruction:
    """An op without regions, or a piece of the control flow of `op`.

    - "move" copies its operands to its results, all at one instant.
    - "yield" does so for lanes bound for `target`; a last operand is the branch's predicate.
    - "branch" sends lanes whose operand is false to `target`, and "jump" sends all.
    - "test" is the branch of a loop. The lanes that leave take the other operands as results.
    - "gather" holds lanes until their block or warp is complete.
    - "enter" starts a loop; for a `for` it counts the trips, which "advance" counts down.
    """

    name: str
    op: Op
    operands: tuple[Var, ...] = ()
    results: tuple[Var, ...] = ()
    target: int = -1
    loop: Loop | None = None


@dataclass
class Listing:
    instructions: list[Instruction] = field(default_factory=list)
    fixed: list[Op] = field(default_factory=list)
    registers: dict[Var, int] = field(default_factory=dict)


def flatten(kernel: Kernel) -> Listing:
    flattener = _Flattener()
    flattener.region(kernel.body, kernel.body.params)
    listing = flattener.listing
    pinned = [*kernel.body.params, *(op.result for op in listing.fixed), *flattener.gauges]
    listing.registers = _allocate(flattener, pinned)
    listing.registers |= {var: listing.registers[same] for var, same in flattener.same.items()}
    return listing


class _Flattener:
    def __init__(self) -> None:
        self.listing = Listing()
        self.same: dict[Var, Var] = {}
        self.gauges: list[Var] = []
        # The first and last instruction that each value must survive.
        self.spans: dict[Var, list[int]] = {}
        self._open_loops: list[tuple[int, set[Var]]] = []

    @property
    def _here(self) -> int:
        return len(self.listing.instructions)

    def region(self, region: Region, arguments: Sequence[Var]) -> Sequence[Var]:
        self.same.update(zip(region.params, self._resolve(arguments), strict=True))
        for op in region.ops:
            if op.name in FIXED:
                self.listing.fixed.append(op)
            elif op.name == "splat":
                # Values broadcast, so a scalar already stands for a vector of it.
                (self.same[op.result],) = self._resolve(op.operands)
            elif op.name == "if":
                self._if(op)
            elif op.regions:
                self._loop(op)
            else:
                if op.name in _COLLECTIVE:
                    self._add("gather", op)
                self._add(op.name, op, op.operands, op.results)
        return region.yields

    def _if(self, op: Op) -> None:
        predicate, *operands = op.operands
        branch = self._add("branch", op, [predicate])
        exits: list[Instruction] = []
        for is_second, region in enumerate(op.regions):
            if is_second and (region.ops or op.results):
                exits.append(self._add("jump", op))
            branch.target = self._here
            yields = self.region(region, operands)
            if yields:
                exits.append(self._add("yield", op, [*yields, predicate], op.results))
        for each in exits:
            each.target = self._here

    def _loop(self, op: Op) -> None:
        body = op.regions[-1]
        params = [Var(param.type) for param in body.params]
        carries = params[len(params) - len(op.results) :]
        bounds = op.operands[:3] if op.name == "for" else ()
        # `control` exists only for its taint, which is that of every test so far.
        control, left = Var(Type(i1)), Var(Type(bounds[0].format.unsigned if bounds else i1))
        start = self._here
        self._add("move", op, [*bounds[:1], *op.operands[len(bounds) :]], params)
        self._add("enter", op, bounds, [control, left])
        head = self._here
        self._open_loops.append((head, set()))
        (flag,) = [left] if bounds else self.region(op.regions[0], params)
        test = self._add("test", op, [flag, control, *carries], op.results)
        test.loop = analyze_loop(op, params, left)
        yields = self.region(body, params)
        self._add("move", op, yields, carries)
        if bounds:
            self._add("advance", op, [params[0], bounds[2], left], [params[0], left])
        self._add("jump", op).target = head
        test.target = self._here
        self.gauges += self._resolve(var for pair in test.loop.gauges for var in pair)
        for var in (*self._open_loops.pop()[1], *op.results):
            self.spans[var] = [min(self.spans[var][0], start), self._here]

    def _resolve(self, vars: Iterable[Var]) -> tuple[Var, ...]:
        return tuple(self.same.get(var, var) for var in vars)

    def _add(
        self, name: str, op: Op, operands: Sequence[Var] = (), results: Sequence[Var] = ()
    ) -> Instruction:
        instruction = Instruction(name, op, self._resolve(operands), tuple(results))
        for var in (*instruction.operands, *results):
            span = self.spans.setdefault(var, [self._here, self._here])
            span[1] = max(span[1], self._here)
            for head, outsiders in self._open_loops:
                if span[0] < head:
                    outsiders.add(var)
        self.listing.instructions.append(instruction)
        return instruction


def _allocate(flattener: _Flattener, pinned: Sequence[Var]) -> dict[Var, int]:
    """Values of one type share a register when their spans are apart, which frees dead arrays."""
    registers = {var: number for number, var in enumerate(dict.fromkeys(pinned))}
    count = len(registers)
    changes = [
        (time, is_end, order, var)
        for order, (var, span) in enumerate(flattener.spans.items())
        if var not in registers
        for is_end, time in enumerate(span)
    ]
    free: dict[object, list[int]] = defaultdict(list)
    for _, is_end, _, var in sorted(changes):
        if is_end:
            free[var.type].append(registers[var])
        elif free[var.type]:
            registers[var] = free[var.type].pop()
        else:
            registers[var], count = count, count + 1
    return registers
