"""Memory planning: a dead value's buffer is reused for the next value of its format and size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from accy.passes.plan import Branch, Copy, Launch, Loop, Plan, Slot, Step, map_steps, slots_of


def reuse(plan: Plan) -> Plan:
    fixed = {*plan.inputs, *plan.outputs}
    ranges = {
        s: r for s, r in _live_ranges(plan.steps).items() if s not in fixed and not s.contents
    }
    ends: dict[Slot, int] = {}
    buffers: dict[object, list[Slot]] = defaultdict(list)
    homes: dict[Slot, Slot] = {}
    for slot, (first, last) in sorted(ranges.items(), key=lambda item: item[1]):
        alike = buffers[slot.format, slot.count]
        homes[slot] = next((buffer for buffer in alike if ends[buffer] < first), slot)
        if homes[slot] is slot:
            alike.append(slot)
        ends[homes[slot]] = last
    return replace(plan, steps=map_steps(plan.steps, lambda step: _moved(step, homes)))


def _live_ranges(steps: Sequence[Step]) -> dict[Slot, tuple[int, int]]:
    """The first and last step, counting through nested ones, at which each slot must be kept."""
    ranges: dict[Slot, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []
    time = 0

    def visit(steps: Sequence[Step]) -> None:
        nonlocal time
        for step in steps:
            start = time = time + 1
            if isinstance(step, Loop):
                visit(step.test + step.body)
                loops.append((start, time))
            for slot in slots_of(step):
                first = ranges.get(slot, (start, time))[0]
                ranges[slot] = min(first, start), time
            if isinstance(step, Branch):
                visit(step.if_true + step.if_false)

    visit(steps)
    # What passes into or out of a loop must survive all of its trips.
    for start, end in loops:
        for slot, (first, last) in ranges.items():
            if first < start <= last or first <= end < last:
                ranges[slot] = min(first, start), max(last, end)
    return ranges


def _moved(step: Step, homes: dict[Slot, Slot]) -> Step:
    def home(slot: Slot) -> Slot:
        return homes.get(slot, slot)

    match step:
        case Launch(reads=reads, writes=writes, workspace=workspace):
            reads, writes, workspace = (tuple(map(home, s)) for s in (reads, writes, workspace))
            return replace(step, reads=reads, writes=writes, workspace=workspace)
        case Copy(to, source, stacked):
            return Copy(home(to), home(source), stacked and home(stacked))
        case Loop(flag=flag):
            return replace(step, flag=flag and home(flag))
        case Branch(flag):
            return replace(step, flag=home(flag))
