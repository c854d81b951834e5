"""Locating a fault: its stage, and its site in that stage. Together they make its signature."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from accy.ir import Array, Kernel, Op, Program
from accy.passes import plan as steps
from accy.passes.plan import Plan
from accy.runtime.interp import InterpreterDevice
from oracle.executors.device import DeviceExecutor
from oracle.judge.diagnosis import probes
from oracle.judge.diagnosis.probes import Probe
from oracle.judge.diagnosis.provenance import cell
from oracle.judge.diagnosis.stages import first_wrong, kernels, latest, lowered
from oracle.judge.outcomes import AUTHOR, Fault, FaultError, Guard, back_end, blaming, lines
from oracle.truth.stepwise import values_in
from properties import Launch
from reports.evidence import Listing
from reports.findings import Cause

SEVERAL_OPS = "several ops"

_EXPAND, _SCHEDULE = "expand", "schedule"
_INTERPRETER = back_end(InterpreterDevice.backend.language)
_LANGUAGES = {"llvm": "LLVM IR", "ptx": "PTX"}
_MOST_LISTED = 3

# For each executor, an interpreter of its target, which remembers what probes it has run.
_INSTRUMENTS: weakref.WeakKeyDictionary[DeviceExecutor, DeviceExecutor]
_INSTRUMENTS = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Suspect:
    """A fault not yet placed. `part` gave the wrong value from `inputs`, if that is known.

    `launches` are those that ran for it.
    """

    fault: Fault
    part: Program | Launch
    inputs: Sequence[Array] = ()
    launches: Sequence[steps.Launch] = ()


def place(
    executor: DeviceExecutor,
    function: Program | Launch,
    suspects: Sequence[Suspect],
    is_wrong: Callable[[Program | Plan], bool],
    guard: Guard,
) -> list[Fault]:
    """Each suspect's fault in the first stage whose output `is_wrong`, if not in its author's."""
    stage, symptom = AUTHOR, None
    if any(each.fault.stage != AUTHOR for each in suspects):
        stage, symptom = first_wrong(executor, function, is_wrong, guard)
    faults = []
    for suspect in suspects:
        fault = suspect.fault
        if fault.stage != AUTHOR:
            fault = replace(fault, stage=stage, site=symptom.cause if symptom else "")
        if fault.kind == "wrong_value":
            with suppress(FaultError), guard(executor.name, "probing"):
                fault = _probed(executor, replace(suspect, fault=fault))
        elif stage == back_end(executor.device.backend.language):
            fault = replace(fault, site=fault.kind)
        faults.append(replace(fault, code=tuple(_listings(executor, suspect))))
    return faults


def _listings(executor: DeviceExecutor, suspect: Suspect) -> Iterator[Listing]:
    launches = suspect.launches
    if isinstance(suspect.part, Launch):
        with suppress(FaultError), blaming("", "compiling"):
            launches = [lowered(executor, suspect.part)]
    for launch in launches[:_MOST_LISTED]:
        yield Listing.of(f"kernel IR of {launch.name}", str(launch.kernel))
        if (code := launch.lowered) and code.language in _LANGUAGES:
            yield Listing.of(f"{_LANGUAGES[code.language]} of {launch.name}", code.text)


def _probed(executor: DeviceExecutor, suspect: Suspect) -> Fault:
    fault, own = suspect.fault, back_end(executor.device.backend.language)
    if fault.stage not in (AUTHOR, _SCHEDULE, _EXPAND, own):
        return fault
    with blaming("", "compiling"):
        launches = kernels(executor, suspect.part)
    # The search ran kernels on the interpreter, which expands some ops itself, and may be wrong.
    if executor not in _INSTRUMENTS:
        _INSTRUMENTS[executor] = DeviceExecutor(InterpreterDevice(executor.device.target))
    instrument, written = _INSTRUMENTS[executor], _ops([step.kernel for step in launches])
    found = probes.first_failing(instrument, written)
    if not found and fault.stage == _SCHEDULE:
        found = _failing_here(instrument, suspect)
    if found:
        stage = _EXPAND if found[0].is_elementary else _INTERPRETER
        return _at(replace(fault, stage=stage), *found)
    if fault.stage in (AUTHOR, _SCHEDULE):
        return fault
    ops = written if fault.stage == _EXPAND else _ops([latest(step) for step in launches])
    if found := probes.first_failing(executor, ops):
        return _at(fault, *found)
    # Its cause can be shown in some programs and not in others, so that is no part of its name.
    return replace(fault, site=SEVERAL_OPS)


def _ops(kernels: Sequence[Kernel]) -> list[Op]:
    return [op for kernel in kernels for op in kernel.body.walk()]


def _at(fault: Fault, probe: Probe, cause: Cause) -> Fault:
    if probe == probes.COPY:
        site, alone = "load and store", "A kernel that only copies"
    else:
        site = cause.value if _is_pervasive(cause, probe) else probe.name
        alone = f"{cell(probe.program(1).body.ops[0])} alone"
    remark = "" if alone.startswith(fault.what) else f"{alone} fails too."
    return replace(fault, site=site, detail=lines(fault.detail, remark))


def _is_pervasive(cause: Cause, probe: Probe) -> bool:
    """Whether such a fault shows in many ops, of which a program may have any."""
    is_mode = cause is Cause.ROUNDING and probe.name != "convert"
    return is_mode or cause in (Cause.FLUSH, Cause.MISSING_WRAP)


def _failing_here(executor: DeviceExecutor, suspect: Suspect) -> tuple[Probe, Cause] | None:
    """An expansion may be wrong at only a few operands, so it is given those of this case."""
    for probe, operands in _elementary_calls(suspect):
        if operands[0].size and (cause := probes.failure(executor, probe, operands)):
            return probe, cause
    return None


def _elementary_calls(suspect: Suspect) -> Iterator[tuple[Probe, list[Array]]]:
    graph = suspect.part
    if isinstance(graph, Program):
        values = values_in(graph, suspect.inputs)
        for op in graph.body.ops:
            if probes.is_probed(op) and Probe.of(op).is_elementary:
                yield Probe.of(op), [values[var] for var in op.operands]
