"""How control and values flow through an entry: its runs, lifetimes, loops and writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from fakegpu.emulator.operands import Action, Input, Jump, Meeting, Operands
from fakegpu.emulator.syntax import Address, Register, Variable

_WRITES = ("st.", "atom.", "red.", "cp.")
_STRONG = ("atom.", ".relaxed", ".acquire", ".volatile")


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


def runs(code: Sequence[Decoded]) -> list[range]:
    """Stretches that lanes enter only at the start. A jump or a meeting stands alone."""
    starts = {0, len(code)}
    for i, (action, _, _) in enumerate(code):
        if isinstance(action, Jump | Meeting):
            starts.update((i, i + 1))
            if isinstance(action, Jump) and action.target is not None:
                starts.add(action.target)
    return [range(*ends) for ends in pairwise(sorted(starts))]


def lifetimes(
    code: Sequence[Decoded], runs: Sequence[range]
) -> tuple[list[list[Register]], Mapping[int, set[Register]]]:
    """The registers that die at each instruction, and those that are live where each run starts."""
    deaths: list[list[Register]] = [[] for _ in code]
    live_at: dict[int, set[Register]] = defaultdict(set)
    heads: set[int] = set()
    is_settled = False
    while not is_settled:
        is_settled = True
        for run in reversed(runs):
            successors = _successors(code[run[-1]], run.stop)
            heads.update(each for each in successors if each <= run.start)
            live = set[Register]().union(*(live_at[each] for each in successors))
            for i in reversed(run):
                _, guard, operands = code[i]
                deaths[i] = [x for x in (*operands.reads, *operands.writes) if x not in live]
                if guard is None:
                    live.difference_update(operands.writes)
                live.update(operands.reads)
            is_settled &= run.start not in heads or live == live_at[run.start]
            live_at[run.start] = live
    return deaths, live_at


def _successors(last: Decoded, following: int) -> list[int]:
    if not isinstance(last.action, Jump):
        return [following]
    targets = [] if last.action.target is None else [last.action.target]
    return targets if last.guard is None else [*targets, following]


def cycles(code: Sequence[Decoded], live_at: Mapping[int, set[Register]]) -> dict[int, Cycle]:
    """The loops, by their first instruction. One that another starts in runs to that one's end."""
    ends = {
        action.target: i + 1
        for i, (action, _, _) in enumerate(code)
        if isinstance(action, Jump) and action.target is not None and action.target <= i
    }
    for head in sorted(ends, reverse=True):
        ends[head] = max(end for start, end in ends.items() if head <= start < ends[head])
    return {head: _cycle(code, range(head, end), live_at[head]) for head, end in ends.items()}


def _cycle(code: Sequence[Decoded], body: range, live: set[Register]) -> Cycle:
    inside = [each.operands for each in code[body.start : body.stop]]
    jumps = [code[i].operands for i in body if isinstance(code[i].action, Jump)]
    deciding = _sources(jumps, inside)
    gauges = tuple(each.compared for each in deciding if each.compared)
    loads = [each for each in deciding if _touches_memory(each)]
    if loads:
        # What the loop writes may be what ends it.
        deciding = _sources([*jumps, *filter(_is_write, inside)], inside)
    state = live & {x for each in deciding for x in each.reads}
    return Cycle(
        body,
        tuple(state & {x for each in inside for x in each.writes}),
        gauges,
        reads_memory=bool(loads),
        polls=any(mark in each.opcode for each in loads for mark in _STRONG),
    )


def written(code: Sequence[Decoded]) -> frozenset[Variable]:
    """The parameters and variables whose addresses can reach a write, as its place or its value.

    An address can come out of memory only after it has gone in, so loads need not be followed.
    """
    everything = [each.operands for each in code]
    writes = [each for each in everything if _is_write(each) and not each.opcode.startswith("cp.")]
    sources = _sources(writes, (each for each in everything if not _touches_memory(each)))
    return frozenset(variable for each in sources for variable in each.variables)


def _is_write(operands: Operands) -> bool:
    return operands.opcode.startswith(_WRITES)


def _touches_memory(operands: Operands) -> bool:
    return ".param" not in operands.opcode and any(type(x) is Address for x in operands.all)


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
