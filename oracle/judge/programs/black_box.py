"""Executors that show only their outputs, such as XLA or a user's subject.

No stage can be seen inside one, so a fault's site is the op that it first shows in.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from accy.interop.stablehlo.reading.outline import Outline
from accy.ir import SCALAR_OPS, AccyError, Array, Op, Program, Var
from oracle.executors.interface import Due, Executor
from oracle.executors.stablehlo import StableHloExecutor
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
_ALONE, _AFTER_OTHERS = "alone fails too", "is the first op to be wrong, though right alone"


class _Culprit(NamedTuple):
    op: Op
    site: str
    cause: Cause
    fails_alone: bool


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
    executor: Executor,
    tolerance: Tolerance,
    suspect: Suspect,
    wrong: Comparison,
    guard: Guard,
    source: tuple[Program, int],
) -> tuple[Fault, Op | None]:
    """The suspect's fault with its site, and the op there. A subject computes only one program.

    `source` is the program that ran, and which of its outputs is `wrong`.
    """
    fault, graph = replace(suspect.fault, stage=executor.name), suspect.part
    assert isinstance(graph, Program)
    if fault.cause in FREEDOM_CAUSES.values():
        return replace(fault, site=fault.cause), None
    found = None
    remarks = [fault.detail, _ulps_needed(tolerance, graph, suspect.inputs, wrong)]
    site = fault.what if fault.cause == Cause.UNKNOWN else fault.cause
    if not isinstance(executor, Subject):
        site = SEVERAL_OPS
        with suppress(FaultError, SkipError), guard(executor.name, "probing"):
            found = _first_failing(executor, tolerance, graph, values_in(graph, suspect.inputs))
            if found := found or _in_module(executor, tolerance, *source, suspect.inputs):
                is_freedom = found.cause in FREEDOM_CAUSES.values()
                site = found.cause.value if is_freedom else found.site
                how = _ALONE if found.fails_alone else _AFTER_OTHERS
                remarks.append(f"{cell(found.op)} {how}.")
    return replace(fault, site=site, detail=lines(*remarks)), found.op if found else None


def crash_site(
    executor: Executor, program: Program, inputs: Sequence[Array], fault: Fault, guard: Guard
) -> str:
    """Its cause. If the executor's own process died, the op that kills it alone is added.

    A fault with no stage killed the worker, and so would a probe.
    """
    if fault.kind != "crash" or not fault.stage or isinstance(executor, Subject):
        return fault.cause
    values = values_in(program, inputs)

    def crashes(ops: Sequence[Op]) -> bool:
        operands = [values[var] for op in ops for var in op.operands]
        try:
            with suppress(SkipError):
                run(executor, bisection.side_by_side(ops), operands)
        except FaultError as error:
            return error.fault.kind == "crash" or len(ops) > 1
        return False

    ops = [op for op in program.body.ops if op.name != "constant"]
    with suppress(FaultError, SkipError), guard(executor.name, "probing"):
        for op in bisection.suspects_alone(ops, crashes):
            if crashes([op]):
                return f"{fault.cause} in {_site(op)}"
    return fault.cause


def _site(op: Op) -> str:
    return op.name if op.name in ("convert", "bitcast") else cell(op).op


def _in_module(
    executor: Executor, tolerance: Tolerance, program: Program, output: int, inputs: Sequence[Array]
) -> _Culprit | None:
    """The same search among the ops of the module that `program` came with, if it ran as that."""
    if not (isinstance(executor, StableHloExecutor) and (outline := Outline.of(program))):
        return None
    graph, found = part(outline.graph, output), None
    with suppress(AccyError):  # a part may not import, as when another function calls `main`
        values = outline.values(inputs, values_in)
        found = _first_failing(
            executor, tolerance, graph, values, lambda each: executor.as_run(outline.program(each))
        )
    if found is None or found.op.name == "func.call":  # which may hold any ops
        return None
    # A compiler folds a producer into such ops, and each pair has its own code.
    first = set(found.op.operands[:1])
    makers = (op for op in graph.body.ops if op.operands and first.intersection(op.results))
    if not found.fails_alone and (maker := next(makers, None)):
        return found._replace(site=f"{found.site} after {maker.name.partition('.')[2]}")
    return found


def _first_failing(
    executor: Executor,
    tolerance: Tolerance,
    graph: Program,
    values: Mapping[Var, Array],
    runnable: Callable[[Program], Program] = lambda program: program,
) -> _Culprit | None:
    """Each op alone on the reference's `values`; then, for faults of fusion, with all before it."""
    inputs = [values[var] for var in graph.body.params]

    def failure(piece: Program, operands: Sequence[Array]) -> tuple[Comparison, Model] | None:
        program = runnable(piece)
        with suppress(FaultError, SkipError):
            (observed,) = run(executor, program, operands)
            model = Model.of(program, operands, tolerance)
            if (found := Comparison(model.predict(program), observed)).failed:
                return found, model
        return None

    def may_fail(ops: Sequence[Op]) -> bool:
        program = runnable(bisection.side_by_side(ops))
        operands = [values[var] for op in ops for var in op.operands]
        with suppress(FaultError, SkipError):
            observed = run(executor, program, operands)
            return any_failed([*map(Comparison, tolerance.evaluate(program, operands), observed)])
        return True

    ops = [op for op in graph.body.ops if op.name != "constant"]
    for op in bisection.suspects_alone(ops, may_fail):
        for output in range(len(op.results)):
            if found := failure(part(alone(op), output), [values[var] for var in op.operands]):
                return _Culprit(op, _site(op), explain(*found).cause, fails_alone=True)
    failure_at = functools.cache(lambda var: failure(bisection.up_to(graph, var), inputs))
    first = bisection.first_wrong_value(graph, lambda var: failure_at(var) is not None)
    if first and (found := failure_at(first[1])):
        return _Culprit(first[0], _site(first[0]), explain(*found).cause, fails_alone=False)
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
