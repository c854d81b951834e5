"""An entry's instructions, decoded once into nodes that a batch of lanes can run."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from accy.ir import AccyError, Array, Source
from accy.ir.targets import TensorCore
from accy.sanitizer import require_initialized
from fakegpu.emulator.errors import at_line, unmodelled
from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.instructions import (
    atomics,
    barriers,
    bits,
    bulk_copies,
    calls,
    clusters,
    comparisons,
    conversions,
    floats,
    hints,
    integers,
    loads_stores,
    matrices,
    mbarriers,
    mma,
    moves,
    proxies,
    warps,
    wgmma,
)
from fakegpu.emulator.instructions.forms import FormRow, apply_form, read_form
from fakegpu.emulator.instructions.operands import (
    Action,
    Input,
    Jump,
    KernelInfo,
    Modifiers,
    Operands,
    Row,
    SyncPoint,
)
from fakegpu.emulator.linking import flow, wgmma_registers
from fakegpu.emulator.linking.access_idioms import find_idioms
from fakegpu.emulator.linking.idioms import fuse, modernized
from fakegpu.emulator.linking.linker import link
from fakegpu.emulator.linking.provenance import Provenance
from fakegpu.emulator.parsing.syntax import Function, Instruction, Register, Unit, Variable
from fakegpu.emulator.policy import ACCY, Policy, foreign_policy

ROWS: dict[str, Row] = {
    name: row
    for family in (
        loads_stores,
        atomics,
        barriers,
        bits,
        calls,
        comparisons,
        hints,
        integers,
        matrices,
        moves,
        mma,
        warps,
        mbarriers,
        proxies,
        bulk_copies,
        clusters,
        wgmma,
    )
    for name, row in family.ROWS.items()
}
FORMS: dict[str, FormRow] = {
    name: row
    for family in (floats, bits, comparisons, conversions, integers, moves)
    for name, row in family.FORMS.items()
}

# The instructions whose order takes vector clocks.
_ASYNCHRONOUS = re.compile(r"wgmma|tensormap|mapa|getctarank|.*\b(mbarrier|bulk|proxy|cluster)")


class Straight(NamedTuple):
    """A basic block: its steps, each with the registers that die at it."""

    steps: list[tuple[Step, Sequence[Register]]]


class Control(NamedTuple):
    """A jump, whose target is now a node, or a synchronising instruction.

    `loop` is the one that the jump goes round, and `leaves` has the loops that are left by lanes
    that do not take it, and by lanes that do.
    """

    action: Jump | SyncPoint
    guard: Input | None
    site: Source
    loop: flow.Cycle | None
    leaves: tuple[list[flow.Cycle], ...]


@dataclass(frozen=True, eq=False)
class Program:
    """`undefined` may be read before they are written. `written` may be stored through.

    `filler` has those of `undefined` that count as initialised.
    `opcodes` has those of each node, as they were written. `variables` has the parameters
    only if their addresses are taken, and `most_live` is the most registers in use at once.
    `traced_nodes` gives nodes that also keep the provenance of each value.
    `wgmma_registers` are those that a `wgmma` uses, and their copies.
    `code` has each instruction, and `loops` the registers that are live at the head of each loop.
    """

    function: Function
    policy: Policy
    params: Sequence[Variable]
    nodes: Sequence[Straight | Control]
    traced_nodes: Callable[[], Sequence[Straight | Control]]
    opcodes: Sequence[Sequence[str]]
    variables: Sequence[Variable]
    written: frozenset[Variable]
    undefined: Sequence[Register]
    filler: frozenset[Register]
    waits_on_memory: bool
    most_live: int
    is_asynchronous: bool
    wgmma_registers: Sequence[Register]
    code: Sequence[flow.Decoded]
    loops: Mapping[range, Sequence[Register]]
    # Its `Compilation` for each model of tensor core.
    compilations: dict[TensorCore, Any] = field(default_factory=dict)

    def bytes_in(self, space: str) -> int:
        return sum(variable.nbytes for variable in self.variables if variable.space == space)


def decode(unit: Unit, function: Function, is_structured: bool) -> Program:
    """With `is_structured`, the code is accy's own, in which no 64-bit index may wrap."""
    written = link(unit, function)
    modern = written if unit.sm >= 20 else list(map(modernized, written))
    policy = ACCY if is_structured else foreign_policy(unit, function)
    instructions = [*fuse(modern), Instruction("ret", (), None, 0, ())]
    provenance = Provenance()
    idioms = find_idioms(instructions, policy)
    around = KernelInfo(policy, idioms, provenance, workspace=unit.workspace)
    decoded = _decoded(instructions, unit.sites(instructions), around)
    decoded = wgmma_registers.watched(decoded, around.wgmma_registers)
    runs = flow.runs(decoded)
    loops = flow.loops(decoded)
    deaths, live_at, most_live = flow.lifetimes(decoded, runs)
    cycles = {body.start: flow.cycle(decoded, body, live_at[body.start]) for body in loops}
    # A loop's watch reads these after their last use.
    if gauged := {key for cycle in cycles.values() for pair in cycle.gauges for key, *_ in pair}:
        deaths = [[x for x in each if x not in gauged] for each in deaths]
    used = [v for *_, each in decoded for v in each.variables if v.space != "param"]
    never_written = set(live_at[0]).difference(*(each.writes for *_, each in decoded))

    @functools.cache
    def traced_nodes() -> list[Straight | Control]:
        traced, dying = provenance.trace(decoded, deaths)
        return _nodes(traced, runs, cycles, dying)

    return Program(
        function,
        policy,
        [param for param in function.params if isinstance(param, Variable)],
        _nodes(decoded, runs, cycles, deaths),
        traced_nodes,
        [[each.opcode for each in written[run.start : run.stop]] for run in runs],
        [*dict.fromkeys([*used, *(v for *_, each in decoded for v in each.addressed)])],
        flow.written(decoded),
        [*live_at[0]],
        frozenset(never_written if policy.allows_unwritten_registers else ()),
        any(cycle.reads_memory for cycle in cycles.values()),
        most_live,
        any(map(_ASYNCHRONOUS.match, {each.opcode for each in written})),
        [*around.wgmma_registers],
        decoded,
        {body: live_at[body.start] for body in loops},
    )


def _decoded(
    instructions: Sequence[Instruction], sites: Sequence[Source], around: KernelInfo
) -> list[flow.Decoded]:
    decoded = []
    for instruction, site in zip(instructions, sites, strict=True):
        operands = Operands(instruction, site, around)
        try:
            guard = operands.source(instruction.guard, "pred") if instruction.guard else None
            decoded.append(flow.Decoded(_action(operands), guard, operands))
        except AccyError as error:
            raise at_line(instruction.line, error) from None
        is_scaling = instruction.opcode in ("mad.lo.s64", "mad.lo.u64")
        if is_scaling and not around.policy.allows_wrapping_indices:
            around.indices[operands.writes[0]] = instruction.operands[1], instruction.opcode[-3:]
    return decoded


def _nodes(
    decoded: Sequence[flow.Decoded],
    runs: Sequence[range],
    cycles: Mapping[int, flow.Cycle],
    deaths: Sequence[Sequence[Register]],
) -> list[Straight | Control]:
    node_at = {run.start: i for i, run in enumerate(runs)}
    nodes: list[Straight | Control] = []
    for run in runs:
        action, guard, operands = decoded[run.start]
        if isinstance(action, Jump) and action.target is not None:
            enclosing = [cycle for cycle in cycles.values() if run.start in cycle.body]
            leaves = tuple(
                [cycle for cycle in enclosing if to not in cycle.body]
                for to in (run.stop, action.target)
            )
            loop = cycles[action.target] if action.target <= run.start else None
            nodes.append(Control(Jump(node_at[action.target]), guard, operands.site, loop, leaves))
        elif isinstance(action, Jump | SyncPoint):
            nodes.append(Control(action, guard, operands.site, None, ([], [])))
        else:
            nodes.append(Straight([(_guarded(decoded[i]), deaths[i]) for i in run]))
    return nodes


@functools.lru_cache(maxsize=4096)
def form_row(opcode: str) -> FormRow | None:
    name, *modifiers = opcode.split(".")
    if name in floats.FORMS and any(each in floats.TYPES for each in modifiers):
        return floats.FORMS[name]
    return None if "cc" in modifiers and name in ROWS else FORMS.get(name)


def _action(operands: Operands) -> Action:
    if row := form_row(operands.opcode):
        return apply_form(read_form(row, operands.opcode), operands)
    modifiers = Modifiers(operands.opcode)
    words = operands.opcode.split(".")
    # A row's name may have several words, and the longest that fits wins.
    names = (".".join(words[:count]) for count in (3, 2, 1))
    if (name := next((each for each in names if each in ROWS), None)) is None:
        raise unmodelled(operands.opcode)
    action = ROWS[name](modifiers, operands)
    modifiers.finish()
    return action


def _guarded(decoded: flow.Decoded) -> Step:
    step, guard, site = decoded.action, decoded.guard, decoded.operands.site
    assert callable(step)
    if guard is None:
        return step

    def where_it_holds(frame: Frame) -> None:
        holds = read_guard(frame, guard, site)
        if holds is True:
            step(frame)
        elif holds is not False:
            part = frame.part(np.flatnonzero(holds))
            step(part)
            part.close()

    return where_it_holds


def read_guard(frame: Frame, guard: Input, site: Source) -> bool | Array:
    """A Python bool if the lanes agree, and otherwise a flag for each."""
    holds = guard.read(frame)
    if guard.key in frame.taint:
        require_initialized(frame.access(site), frame.taint_of(guard.key), "branches on")
    if not holds.ndim:
        return bool(holds)
    count = np.count_nonzero(holds)
    return holds if 0 < count < len(holds) else bool(count)
