"""Control-flow and data-flow analysis of an entry: basic blocks, liveness, loops and writes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from accy.limits import check
from fakegpu.emulator import limits
from fakegpu.emulator.instructions.operands import Action, Input, Jump, Operands, SyncPoint
from fakegpu.emulator.parsing.syntax import Address, Register, Variable

_WRITES = ("st.", "atom.", "red.", "cp.", "stmatrix.", "wmma.store.", "tensormap.")
# These copies write only shared memory.
_LOADING_COPY = re.compile(r"cp\.(?!.*\.bulk_group)")
_STRONG = ("atom.", ".relaxed", ".acquire", ".volatile", "mbarrier.")
_MBARRIER_TEST = re.compile(r"mbarrier\.(test|try)_wait")
_COUNTING = re.compile(r"(add|sub|setp|mov|st)\..*(32|64)$|.*\.pred$|bra")
_ARITHMETIC = re.compile(r"(mov|cvta?|add|sub|mul|mad|sh[lr]|and|x?or|setp|selp|ld\.param)\.")
_MOVES_POINTER = re.compile(r"(mov|add|sub|mad|selp|and|or)\.|cvta.*\.global")
_MAKES_OFFSET = re.compile(r"(cvt|mul|shl)\.")
_ASYNCHRONOUS = re.compile(r"\b(async|mbarrier|wgmma|cluster)")
_BLOCK_BARRIER = re.compile(r"bar(rier)?\.(?!warp)")
# The most instructions that are followed back from an address.
_ADDRESS_STEPS = 256


class Decoded(NamedTuple):
    action: Action
    guard: Input | None
    operands: Operands


@dataclass(frozen=True, eq=False)
class Cycle:
    """A loop, and what decides whether it goes on: registers, comparisons and perhaps memory."""

    body: range
    state: tuple[Register, ...]
    gauges: tuple[tuple[Input, ...], ...]
    reads_memory: bool
    polls: bool
    only_counts: bool
    tests_mbarrier: bool
    slicer: Slicer


class Slice(NamedTuple):
    """The registers that some of a loop's instructions carry between trips, and their accesses."""

    state: tuple[Register, ...]
    accesses: frozenset[Operands]


class _Fork(NamedTuple):
    """Jumps inside a loop, and the instructions that they may skip or repeat."""

    jumps: list[Operands]
    reach: set[Operands]


def runs(code: Sequence[Decoded]) -> list[range]:
    """The basic blocks. A jump or a synchronising instruction is a block of its own."""
    starts = {0, len(code)}
    for i, (action, _, _) in enumerate(code):
        if isinstance(action, Jump | SyncPoint):
            starts.update((i, i + 1))
            if isinstance(action, Jump) and action.target is not None:
                starts.add(action.target)
    return [range(*ends) for ends in pairwise(sorted(starts))]


def lifetimes(
    code: Sequence[Decoded], runs: Sequence[range]
) -> tuple[list[list[Register]], Mapping[int, Sequence[Register]], int]:
    """The registers that die at each instruction, those live at each run, and the most live."""
    deaths: list[list[Register]] = [[] for _ in code]
    live_at: dict[int, tuple[Register, ...]] = defaultdict(tuple)
    heads: set[int] = set()
    is_settled, most = False, 0
    while not is_settled:
        is_settled, total = True, 0
        for run in reversed(runs):
            following = successors(code[run[-1]], run.stop)
            heads.update(each for each in following if each <= run.start)
            live = set[Register]().union(*(live_at[each] for each in following))
            for i in reversed(run):
                _, guard, operands = code[i]
                deaths[i] = [x for x in (*operands.reads, *operands.writes) if x not in live]
                if guard is None:
                    live.difference_update(operands.writes)
                live.update(operands.reads)
                most = max(most, len(live))
            total += len(live)
            check("registers that hold a value at once", most, limits.LIVE_REGISTERS)
            check("values held across branches", total, limits.LIVE_REGISTERS_AT_BRANCHES)
            # What is live only grows from pass to pass.
            is_settled &= run.start not in heads or len(live) == len(live_at[run.start])
            live_at[run.start] = tuple(live)
    return deaths, live_at, most


def successors(last: Decoded, following: int) -> list[int]:
    if not isinstance(last.action, Jump):
        return [following]
    targets = [] if last.action.target is None else [last.action.target]
    return targets if last.guard is None else [*targets, following]


def loops(code: Sequence[Decoded]) -> list[range]:
    """The entry's loops. If a loop starts inside another, the outer one extends to its end."""
    ends = {
        action.target: i + 1
        for i, (action, _, _) in enumerate(code)
        if isinstance(action, Jump) and action.target is not None and action.target <= i
    }
    check("loops in a kernel", len(ends), limits.LOOPS)
    for head in sorted(ends, reverse=True):
        ends[head] = max(end for start, end in ends.items() if head <= start < ends[head])
    total = sum(end - head for head, end in ends.items())
    check("instructions in a kernel's loops", total, limits.INSTRUCTIONS)
    return [range(*each) for each in ends.items()]


class Slicer:
    """Finds what parts of one loop depend on."""

    def __init__(self, code: Sequence[Decoded], body: range, live: Sequence[Register]) -> None:
        self._code = code[body.start : body.stop]
        self.inside = [each.operands for each in self._code]
        self.exits, self._forks = _jumps(code, body)
        self.carried = {x for each in self.inside for x in each.writes}.intersection(live)
        self.writes = [*filter(_is_write, self.inside)]

    def decided_by(self, roots: list[Operands]) -> list[Operands]:
        """What `roots` depend on, with the jumps that decide whether any of it runs."""
        while True:
            found = _sources(roots, self.inside)
            reached = set(found)
            forks = (jumps for jumps, reach in self._forks if not reach.isdisjoint(reached))
            more = [each for jumps in forks for each in jumps if each not in reached]
            if not more:
                return found
            roots = [*roots, *more]

    def state(self, deciding: Iterable[Operands]) -> tuple[Register, ...]:
        return tuple(self.carried & {x for each in deciding for x in each.reads})

    def slice(self, writes: Sequence[Operands]) -> Slice:
        """What decides `writes`, and whether a lane leaves the loop, traps or calls out."""
        calls = [each for each in self.inside if each.opcode.startswith(("trap", "call"))]
        deciding = self.decided_by([*self.exits, *calls, *writes])
        return Slice(self.state(deciding), frozenset(filter(_touches_memory, deciding)))

    @cached_property
    def exit(self) -> Slice:
        return self.slice(())

    @cached_property
    def is_asynchronous(self) -> bool:
        return any(_ASYNCHRONOUS.search(each.opcode) for each in self.inside)

    @cached_property
    def meets(self) -> Literal["block", "warp"] | None:
        """The largest group of threads that it synchronises with."""
        if any(_BLOCK_BARRIER.match(each.opcode) for each in self.inside):
            return "block"
        return "warp" if any(isinstance(each.action, SyncPoint) for each in self._code) else None

    @cached_property
    def _makers(self) -> Mapping[Register, list[Decoded]]:
        makers = defaultdict(list)
        for each in self._code:
            for register in each.operands.writes:
                makers[register].append(each)
        return makers

    def invariant(self, base: Register) -> list[Action] | None:
        """Steps that compute a register, if it is the same on every trip."""
        steps: list[Action] = []
        wanted = [base]
        for register in wanted:
            if not (makers := self._makers.get(register)):
                continue
            (action, guard, operands), *others = makers
            varies = register in self.carried or others or guard or _touches_memory(operands)
            if varies or not _ARITHMETIC.match(operands.opcode) or len(steps) > _ADDRESS_STEPS:
                return None
            steps.append(action)
            wanted += operands.reads
        return steps[::-1]

    def pointers(self, base: Register) -> list[Register] | None:
        """The invariant or carried registers of which a 64-bit address is one plus an offset."""
        found, wanted = [], [base]
        for register in wanted:
            is_invariant = self.invariant(register) is not None
            if is_invariant or register in self.carried:
                found.append(register)
            for *_, operands in () if is_invariant else self._makers[register]:
                if _MAKES_OFFSET.match(operands.opcode):
                    continue
                is_known = _MOVES_POINTER.match(operands.opcode) and not operands.variables
                if not is_known or len(wanted) > _ADDRESS_STEPS:
                    return None
                wanted += [x for x in operands.reads if x.bits == 64 and x not in wanted]
        return found


def cycle(code: Sequence[Decoded], body: range, live: Sequence[Register]) -> Cycle:
    slicer = Slicer(code, body, live)
    inside, carried = slicer.inside, slicer.carried
    deciding = slicer.decided_by(slicer.exits)
    loads = polled = [each for each in deciding if _touches_memory(each)]
    if loads:
        # What the loop writes may be what ends it.
        deciding = slicer.decided_by([*slicer.exits, *slicer.writes])
    if slicer.meets and any(".shared" in each.opcode for each in loads):
        # One thread may poll, and pass on what it finds through shared memory.
        stores = [each for each in slicer.writes if each.opcode.startswith("st.shared")]
        polled = [*loads, *filter(_touches_memory, _sources(stores, inside))]
    if loads and (inner := _inner_ends(code, body)):
        # A flag may be read under a lock.
        polled = [*polled, *filter(_touches_memory, _sources(inner, inside))]
    polls = any(mark in each.opcode for each in polled for mark in _STRONG)
    mixed = _sources([each for each in deciding if not _COUNTING.match(each.opcode)], inside)
    changing = {x for each in filter(_touches_memory, deciding) for x in each.writes} | carried
    return Cycle(
        body,
        slicer.state(deciding),
        tuple(each.compared for each in deciding if each.compared),
        reads_memory=bool(loads),
        polls=polls,
        only_counts=not polls and all(changing.isdisjoint(each.reads) for each in mixed),
        tests_mbarrier=any(map(_MBARRIER_TEST.match, (each.opcode for each in loads))),
        slicer=slicer,
    )


def _inner_ends(code: Sequence[Decoded], body: range) -> list[Operands]:
    """The backward jumps of the loops inside a loop."""
    jumps = ((i, code[i].action) for i in body)
    return [
        code[i].operands
        for i, jump in jumps
        if isinstance(jump, Jump) and jump.target is not None and body.start < jump.target <= i
    ]


def _jumps(code: Sequence[Decoded], body: range) -> tuple[list[Operands], list[_Fork]]:
    """The jumps that end a trip of a loop, and the others, grouped where their spans overlap."""
    exits, spans = [], []
    for i in body:
        action, _, operands = code[i]
        if not isinstance(action, Jump):
            continue
        if action.target is not None and action.target in body[1:]:
            spans.append((min(i, action.target), max(i + 1, action.target), i))
        else:
            exits.append(operands)
    forks: list[_Fork] = []
    reached = 0
    for start, stop, i in sorted(spans):
        if start >= reached:
            forks.append(_Fork([], set()))
        forks[-1].jumps.append(code[i].operands)
        forks[-1].reach.update(each.operands for each in code[max(start, reached) : stop])
        reached = max(reached, stop)
    return exits, forks


def written(code: Sequence[Decoded]) -> frozenset[Variable]:
    """The parameters and variables whose addresses can reach a write, as its place or its value.

    An address can come out of memory only after it has gone in, so loads need not be followed.
    """
    everything = [each.operands for each in code]
    writes = [
        each for each in everything if _is_write(each) and not _LOADING_COPY.match(each.opcode)
    ]
    sources = _sources(writes, (each for each in everything if not _touches_memory(each)))
    return frozenset(
        variable for each in sources for variable in (*each.variables, *each.addressed)
    )


def _is_write(operands: Operands) -> bool:
    return operands.opcode.startswith(_WRITES)


def _touches_memory(operands: Operands) -> bool:
    is_plain = ".param" in operands.opcode or operands.opcode.startswith(("mov", "cvta", "mapa"))
    return not is_plain and any(type(x) is Address for x in operands.all)


def _sources(roots: Sequence[Operands], among: Iterable[Operands]) -> list[Operands]:
    """`roots`, and all of `among` that write a register on which they depend."""
    makers: dict[Register, list[Operands]] = defaultdict(list)
    for operands in among:
        for register in operands.writes:
            makers[register].append(operands)
    found = list(roots)
    for operands in found:
        for register in operands.reads:
            found += makers.pop(register, ())
    return found
