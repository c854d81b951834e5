"""An entry's instructions, decoded once into nodes that a batch of lanes can run."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from accy.ir import AccyError, Array, Source
from fakegpu.emulator import (
    accesses,
    atomics,
    barriers,
    bits,
    calls,
    comparisons,
    conversions,
    floats,
    flow,
    hints,
    integers,
    matrices,
    moves,
    products,
    warps,
)
from fakegpu.emulator.forms import FormRow, apply_form, read_form
from fakegpu.emulator.frames import Frame, Step
from fakegpu.emulator.idioms import fuse, modernized, padding_stores, relax_guesses
from fakegpu.emulator.linker import link
from fakegpu.emulator.operands import (
    Action,
    Input,
    Jump,
    Meeting,
    Modifiers,
    Operands,
    Row,
    Surroundings,
)
from fakegpu.emulator.refusals import at_line, unmodelled
from fakegpu.emulator.syntax import Dialect, Function, Instruction, Register, Unit, Variable

ROWS: dict[str, Row] = {
    name: row
    for family in (
        accesses,
        atomics,
        barriers,
        bits,
        calls,
        comparisons,
        hints,
        integers,
        matrices,
        moves,
        products,
        warps,
    )
    for name, row in family.ROWS.items()
}
FORMS: dict[str, FormRow] = {
    name: row
    for family in (floats, bits, comparisons, conversions, integers, moves)
    for name, row in family.FORMS.items()
}


class Straight(NamedTuple):
    """Steps with no way in or out between them, each with the registers that die at it."""

    steps: list[tuple[Step, Sequence[Register]]]


class Control(NamedTuple):
    """A jump, whose target is now a node, or a meeting.

    `loop` is the one that the jump goes round, and `leaves` has the loops that are left by lanes
    that do not take it, and by lanes that do.
    """

    action: Jump | Meeting
    guard: Input | None
    site: Source
    loop: flow.Cycle | None
    leaves: tuple[list[flow.Cycle], ...]


@dataclass(frozen=True)
class Program:
    """`undefined` may be read before they are written. `written` may be stored through.

    `opcodes` has those of each node, as they were written. `variables` has the parameters
    only if their addresses are taken, and `most_live` is the most registers in use at once.
    """

    function: Function
    dialect: Dialect
    params: Sequence[Variable]
    nodes: Sequence[Straight | Control]
    opcodes: Sequence[Sequence[str]]
    variables: Sequence[Variable]
    written: frozenset[Variable]
    undefined: Sequence[Register]
    waits_on_memory: bool
    most_live: int

    def bytes_in(self, space: str) -> int:
        return sum(variable.nbytes for variable in self.variables if variable.space == space)


def decode(unit: Unit, function: Function, is_structured: bool) -> Program:
    """With `is_structured`, the code is accy's own, in which no 64-bit index may wrap."""
    written = link(unit, function)
    modern = written if unit.sm >= 20 else list(map(modernized, written))
    understood = fuse(modern if is_structured else relax_guesses(modern))
    instructions = [*understood, Instruction("ret", (), None, 0, ())]
    dialect = "accy" if is_structured else unit.dialect_of(function)
    decoded = _decoded(instructions, unit.sites(instructions), dialect)
    runs = flow.runs(decoded)
    loops = flow.loops(decoded)
    deaths, live_at, most_live = flow.lifetimes(decoded, runs)
    cycles = {body.start: flow.cycle(decoded, body, live_at[body.start]) for body in loops}
    # A loop's watch reads these after their last use.
    if gauged := {key for cycle in cycles.values() for pair in cycle.gauges for key, *_ in pair}:
        deaths = [[x for x in each if x not in gauged] for each in deaths]
    used = [v for *_, each in decoded for v in each.variables if v.space != "param"]
    return Program(
        function,
        dialect,
        [param for param in function.params if isinstance(param, Variable)],
        _nodes(decoded, runs, cycles, deaths),
        [[each.opcode for each in written[run.start : run.stop]] for run in runs],
        [*dict.fromkeys([*used, *(v for *_, each in decoded for v in each.addressed)])],
        flow.written(decoded),
        [*live_at[0]],
        any(cycle.reads_memory for cycle in cycles.values()),
        most_live,
    )


def _decoded(
    instructions: Sequence[Instruction], sites: Sequence[Source], dialect: Dialect
) -> list[flow.Decoded]:
    around = Surroundings(dialect, padding_stores(instructions) if dialect == "other" else ())
    decoded = []
    for instruction, site in zip(instructions, sites, strict=True):
        operands = Operands(instruction, site, around)
        try:
            guard = operands.source(instruction.guard, "pred") if instruction.guard else None
            decoded.append(flow.Decoded(_action(operands), guard, operands))
        except AccyError as error:
            raise at_line(instruction.line, error) from None
        if dialect == "accy" and instruction.opcode in ("mad.lo.s64", "mad.lo.u64"):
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
        elif isinstance(action, Jump | Meeting):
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
    if modifiers.name not in ROWS:
        raise unmodelled(operands.opcode)
    action = ROWS[modifiers.name](modifiers, operands)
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
    if guard.key in frame.marks:
        frame.access(site).require_initialized(frame.marks_of(guard.key), "branches on")
    if not holds.ndim:
        return bool(holds)
    count = np.count_nonzero(holds)
    return holds if 0 < count < len(holds) else bool(count)
