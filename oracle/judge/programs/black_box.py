"""Executors that show only their outputs, such as XLA or a user's subject.

No stage can be seen inside one, so a fault's site is the op that it first shows in.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from accy.ir import SCALAR_OPS, Array, Op, Program, Var
from oracle.executors.interface import Due, Executor
from oracle.executors.subject import Subject
from oracle.judge.comparison import Comparison, any_failed, native
from oracle.judge.diagnosis import bisection
from oracle.judge.diagnosis.blame import SEVERAL_OPS, Suspect
from oracle.judge.diagnosis.causes import FREEDOM_CAUSES, Model, explain
from oracle.judge.diagnosis.provenance import cell, part
from oracle.judge.outcomes import Fault, FaultError, Guard, SkipError, blaming, lines
from oracle.judge.tolerance import Tolerance
from oracle.truth import Enclosure
from oracle.truth.stepwise import alone, values_in
from reports import Finding
from reports.findings import Cause

_MOST_ULPS = 32


def refusals(executor: Executor, program: Program) -> list[str]:
    """For each output, why the executor cannot compute it, if it cannot."""
    why: dict[Var, str] = {}
    for op in program.body.ops:
        inner = (each for region in op.regions for each in region.walk())
        reasons = (*map(why.get, op.operands), *map(executor.refusal, (op, *inner)))
        why.update(dict.fromkeys(op.results, next(filter(None, reasons), "")))
    return [why.get(var, "") for var in program.body.yields]


def due(output: int, fault: Fault, truth: Enclosure) -> Due:
    assert fault.mismatch is not None
    index = fault.mismatch.index
    return Due(output, index, truth.map(lambda x: x[index]))


def run(executor: Executor, program: Program, inputs: Sequence[Array]) -> list[Array]:
    """Copies of the outputs, once they are known to have the program's formats and shapes."""
    what = "the program"
    with blaming(executor.name, what, SystemExit):
        returned = executor.run(program, inputs)
        outputs = [native(x) for x, _ in zip(returned, program.outputs, strict=True)]
    for port, x in zip(program.outputs, outputs, strict=True):
        if (x.dtype, x.shape) != (port.format.dtype, port.shape):
            cause = "wrong shape" if x.dtype == port.format.dtype else "wrong format"
            given = repr(x.item()) if x.dtype == object and not x.ndim else _type(x.dtype, x.shape)
            detail = f"{port.name} is {given}, but must be {_type(port.format.dtype, port.shape)}."
            raise FaultError(Fault("wrong_type", executor.name, cause, what, detail))
    return outputs


def _type(dtype: np.dtype[Any], shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"


def place(
    executor: Executor, tolerance: Tolerance, suspect: Suspect, wrong: Comparison, guard: Guard
) -> Fault:
    """The suspect's fault with its site. A subject computes just the one program."""
    fault, graph = replace(suspect.fault, stage=executor.name), suspect.part
    assert isinstance(graph, Program)
    if fault.cause in FREEDOM_CAUSES.values():
        return replace(fault, site=fault.cause)
    remarks = [fault.detail, _ulps_needed(tolerance, graph, suspect.inputs, wrong)]
    site = fault.what if fault.cause == Cause.UNKNOWN else fault.cause
    if not isinstance(executor, Subject):
        site = SEVERAL_OPS
        with suppress(FaultError, SkipError), guard(executor.name, "probing"):
            if found := _first_failing(executor, tolerance, graph, suspect.inputs):
                op, how, cause = found
                site = cause.value if cause in FREEDOM_CAUSES.values() else _site(op)
                remarks.append(f"{cell(op)} {how}.")
    return replace(fault, site=site, detail=lines(*remarks))


def _site(op: Op) -> str:
    return op.name if op.name in ("convert", "bitcast") else cell(op).op


def _first_failing(
    executor: Executor, tolerance: Tolerance, graph: Program, inputs: Sequence[Array]
) -> tuple[Op, str, Cause] | None:
    """Each op alone on the reference's values; then, for faults of fusion, with all before it."""
    values = values_in(graph, inputs)

    def failure(program: Program, operands: Sequence[Array]) -> tuple[Comparison, Model] | None:
        with suppress(FaultError, SkipError):
            (observed,) = run(executor, program, operands)
            model = Model.of(program, operands, tolerance)
            if (found := Comparison(model.predict(program), observed)).failed:
                return found, model
        return None

    def may_fail(ops: Sequence[Op]) -> bool:
        program = bisection.side_by_side(ops)
        operands = [values[var] for op in ops for var in op.operands]
        with suppress(FaultError, SkipError):
            observed = run(executor, program, operands)
            return any_failed([*map(Comparison, tolerance.evaluate(program, operands), observed)])
        return True

    ops = [op for op in graph.body.ops if op.name != "constant"]
    for op in bisection.suspects_alone(ops, may_fail):
        for output in range(len(op.results)):
            if found := failure(part(alone(op), output), [values[var] for var in op.operands]):
                return op, "alone fails too", explain(*found).cause
    failure_at = functools.cache(lambda var: failure(bisection.up_to(graph, var), inputs))
    first = bisection.first_wrong_value(graph, lambda var: failure_at(var) is not None)
    if first and (found := failure_at(first[1])):
        return first[0], "is the first op to be wrong, though right alone", explain(*found).cause
    return None


def _ulps_needed(
    tolerance: Tolerance, graph: Program, inputs: Sequence[Array], wrong: Comparison
) -> str:
    ops = (op.name for op in graph.body.walk() if op.name in SCALAR_OPS)
    names = sorted({name for name in ops if SCALAR_OPS[name].elementary})

    def allows(count: int) -> bool:
        (allowed,) = (tolerance | Tolerance(ulps=dict.fromkeys(names, count))).evaluate(
            graph, inputs
        )
        return not Comparison(allowed, wrong.observed).failed

    if not (names and allows(_MOST_ULPS)):
        return ""
    least = bisect.bisect(range(_MOST_ULPS), False, lo=1, key=allows)
    return f"On these inputs, ulps={dict.fromkeys(names, least)} would have allowed it."


def by_design(declared: Tolerance, compare: Callable[[Tolerance], Sequence[Comparison]]) -> str:
    """Which declared deviations an executor needed to pass. `compare` grants a subset."""
    if declared == Tolerance() or not any_failed(compare(Tolerance())):
        return ""
    enough = (words for words, clause in declared.clauses() if not any_failed(compare(clause)))
    return next(enough, "several things that it declares")


def drop_incidental(findings: Sequence[Finding]) -> list[Finding]:
    """A subject's findings over many inputs, less those that are only another's disguise.

    The one that most inputs showed comes first.
    """
    kept = (each for each in findings if not _is_incidental(each, findings))
    return sorted(kept, key=lambda each: -each.occurrences)


def _is_incidental(finding: Finding, findings: Sequence[Finding]) -> bool:
    others = [each for each in findings if each is not finding and each.what == finding.what]
    freedoms = set(finding.allowed_by)
    if finding.cause == Cause.UNKNOWN:
        # Two freedoms that are taken at once look like neither.
        named = (each for each in others if each.cause in FREEDOM_CAUSES.values())
        return bool(freedoms) and freedoms <= {name for each in named for name in each.allowed_by}
    # What is plainly wrong will, on some inputs, lose a NaN or happen to match a rounding mode.
    for plain in (each for each in others if each.cause == Cause.UNKNOWN):
        is_apart = plain.allowed_by and not freedoms <= set(plain.allowed_by)
        is_rarer = finding.occurrences < plain.occurrences and not is_apart
        if (is_rarer or finding.cause in Cause.incidental()) and not _is_incidental(
            plain, findings
        ):
            return True
    return False
