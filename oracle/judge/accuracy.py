"""The statistical test of accuracy, as the judge applies it under either standard."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from accy.ir import Array, Op, Program, Shape
from oracle.accuracy import ACCUMULATORS, Failure, Model, OutputVerdict
from oracle.accuracy.estimates import ELEMENT_LIMIT
from oracle.accuracy.verdicts import Doubt
from oracle.judge.comparison import Comparison
from oracle.judge.diagnosis.mismatches import Label
from oracle.judge.diagnosis.provenance import reindex
from oracle.judge.outcomes import TOO_WIDE, Fault, Outcome, Trial, lines
from oracle.judge.tolerance import Tolerance
from oracle.truth import width
from oracle.truth.scalar_ops.rounding import unit_roundoff
from oracle.truth.verdicts import ulp_distance
from reports.evidence import Element, Mismatch, Spread
from reports.findings import Cause
from reports.model import Verdict

# In ULP. An enclosure that is wider than this has room for errors that no sound result makes.
_WIDE = 32
_AFTER_A_SUM = ("reshape", "transpose", "convert", "mul", "div")
_ONLY_NOISE = (
    "{} is zero but for rounding errors. "
    'Try standard="accuracy", which measures it against the other outputs.'
)
_ANOTHER_FORMULA = (
    "On these inputs it is as accurate as a sound implementation. "
    'If it may use another formula for the same function, judge it with standard="accuracy".'
)


class AccuracyTest:
    """Holds outputs to `program` on `inputs`. Executors share its models, and often its verdicts.

    `labels` are the names and shapes under which the outputs are reported.
    """

    def __init__(
        self, trial: Trial, program: Program, inputs: Sequence[Array], labels: Sequence[Label]
    ) -> None:
        self._trial, self._program, self._inputs, self._labels = trial, program, inputs, labels
        self._models: dict[Tolerance, Model] = {}
        self._last: dict[Tolerance, tuple[Sequence[Array], Sequence[OutputVerdict]]] = {}

    def alone(
        self, tolerance: Tolerance, outputs: Sequence[Array], fault: Callable[[int], Fault]
    ) -> Outcome:
        """The accuracy standard. `fault` gives what is at fault, and where, if an output fails."""
        judged = self._judged(tolerance, outputs)
        verdicts = [Verdict(each.status) for each in judged]
        return self._noted(Outcome(verdicts), dict(enumerate(judged)), outputs, fault)

    def where_wide(
        self,
        tolerance: Tolerance,
        whole: Sequence[Comparison],
        outcome: Outcome,
        fault: Callable[[int], Fault],
    ) -> Outcome:
        """The default standard, whose exact rules gave `outcome` and found no fault.

        Inputs that are extreme on purpose may bring out the worst case that the contract allows,
        so on those this test can settle an output only in its favour.
        """
        may_fail = self._trial.is_realistic
        wanted = [
            at
            for at, (verdict, each) in enumerate(zip(outcome.verdicts, whole, strict=True))
            if verdict is Verdict.INCONCLUSIVE or (may_fail and _is_wide(each))
        ]
        if not wanted:
            return outcome
        outputs, verdicts = [each.observed for each in whole], list(outcome.verdicts)
        judged, deciding = self._judged(tolerance, outputs), {}
        for at in wanted:
            verdict = Verdict(judged[at].status)
            is_open = verdicts[at] is Verdict.INCONCLUSIVE
            if is_open and verdict is Verdict.PASSED and _is_only_noise(judged[at]):
                outcome = replace(outcome, reason=_ONLY_NOISE.format(self._labels[at].name))
            elif (
                is_open
                and verdict is Verdict.PASSED
                and (hiding := _hides_a_term(self._program, at, whole[at], judged[at]))
            ):
                outcome = replace(outcome, reason=str(Doubt("long_sum", hiding)))
            elif may_fail if verdict is Verdict.FAILED else is_open:
                verdicts[at], deciding[at] = verdict, judged[at]
        return self._noted(replace(outcome, verdicts=verdicts), deciding, outputs, fault)

    def with_advice(
        self, tolerance: Tolerance, outputs: Sequence[Array], outcome: Outcome
    ) -> Outcome:
        """`outcome`, whose plain wrong values say so if only the formula may be at fault."""
        if not any(fault.cause == Cause.UNKNOWN for fault in outcome.faults):
            return outcome
        verdict = self._model(tolerance).judge(self._shaped(outputs), explain=False)
        if verdict.status != "passed":
            return outcome
        faults = [
            replace(fault, detail=lines(fault.detail, _ANOTHER_FORMULA))
            if fault.cause == Cause.UNKNOWN
            else fault
            for fault in outcome.faults
        ]
        return replace(outcome, faults=faults)

    def _model(self, tolerance: Tolerance) -> Model:
        if tolerance not in self._models:
            allow, seed = tolerance.freedoms, self._trial.seed
            self._models[tolerance] = Model(
                self._program, self._inputs, allow=allow, seed=seed, ulps=tolerance.ulps
            )
        return self._models[tolerance]

    def _shaped(self, outputs: Sequence[Array]) -> list[Array]:
        """A kernel's buffer may have another shape than its reference gives."""
        pairs = zip(outputs, self._program.outputs, strict=True)
        return [x.reshape(port.shape) for x, port in pairs]

    def _judged(self, tolerance: Tolerance, outputs: Sequence[Array]) -> Sequence[OutputVerdict]:
        last = self._last.get(tolerance)
        if last is None or not all(map(_has_same_bits, last[0], outputs)):
            last = outputs, self._model(tolerance).judge(self._shaped(outputs)).outputs
            self._last[tolerance] = last
        return last[1]

    def _noted(
        self,
        outcome: Outcome,
        judged: dict[int, OutputVerdict],
        outputs: Sequence[Array],
        fault: Callable[[int], Fault],
    ) -> Outcome:
        """`outcome` with the faults, reason and notes of the outputs that this test decided."""
        faults, doubts, notes, shaped = [], [], [], self._shaped(outputs)
        for at, each in judged.items():
            name = f"{self._labels[at].name} of {self._trial.group}"
            if each.failure:
                faults.append(_described(fault(at), each, shaped[at], self._labels[at]))
            elif each.status == "inconclusive":
                doubts.append(str(each.doubt))
            elif each.doubt and self._trial.is_informative:
                notes.append(f"{name} passed, but for a few elements: {each.doubt}")
            if each.coverage:
                notes.append(f"{name}: {each.coverage}")
        reason = outcome.reason
        if doubts:
            reason = doubts[0] if reason in ("", TOO_WIDE) else f"{reason}; {doubts[0]}"
        return replace(
            outcome, faults=faults, reason=reason, notes=notes, is_statistical=bool(judged)
        )


def _has_same_bits(a: Array, b: Array) -> bool:
    bits = f"u{a.itemsize}"
    return np.array_equal(a.view(bits), b.view(bits))


def _is_only_noise(judged: OutputVerdict) -> bool:
    """Such an output passes the test only by being small beside the others."""
    return bool((np.abs(judged.expected) < judged.sigma / 16).all())


def _hides_a_term(program: Program, at: int, whole: Comparison, judged: OutputVerdict) -> Op | None:
    """The sum or mean that an output is, if the test would pass it with a usual term missing."""
    producers = program.body.producers()
    op = producers.get(program.body.yields[at])
    while op and op.name in _AFTER_A_SUM:
        sources = (producers.get(var) for var in op.operands)
        op = next((x for x in sources if x and x.name in (*_AFTER_A_SUM, "reduce", "dot")), None)
    if op is None or not (op.name == "dot" or (op.name, op.attrs.get("op")) == ("reduce", "add")):
        return None
    if not op.result.format.is_float or whole.expected.format.is_narrow:
        return None
    shape = op.operands[0].shape
    count = math.prod(shape[axis] for axis in op.attrs.get("axes", [-1]))
    with np.errstate(all="ignore"):
        # A sum's enclosure reaches count * u * (the sum of the terms' sizes) to either side.
        reach = np.median(whole.expected.hi.astype(np.float64) - whole.expected.lo) / 2
        term = reach / (count * count * unit_roundoff(op.result.format))
    return op if ELEMENT_LIMIT * np.median(judged.sigma) > term > 0 else None


def _is_wide(whole: Comparison) -> bool:
    """Near a zero any enclosure has many ULP, so it must also be wide beside the usual element."""
    allowed = whole.expected
    if not allowed.format.is_float or allowed.lo is allowed.hi:
        return False
    with np.errstate(all="ignore"):
        lo, hi = allowed.lo.astype(np.float64), allowed.hi.astype(np.float64)
        sizes = np.abs(lo + hi)[np.isfinite(lo + hi)] / 2
        ulp = 2 * unit_roundoff(allowed.format) * (np.median(sizes) if sizes.size else 0)
        return bool(((width(allowed) > _WIDE) & (hi - lo > _WIDE * ulp)).any())


def _cause(failure: Failure) -> Cause:
    if failure.pattern == "not_finite":
        return Cause.NOT_FINITE
    if failure.explained_by in ACCUMULATORS:
        return Cause.ACCUMULATOR
    return Cause.TF32 if failure.explained_by == "tf32" else Cause.INACCURATE


def _described(fault: Fault, judged: OutputVerdict, output: Array, label: Label) -> Fault:
    failure = judged.failure
    assert failure is not None
    cause, sentence = _cause(failure), str(failure)
    return replace(
        fault,
        cause=cause.value,
        # An overflow is seldom the same bug as a loss of precision.
        site=cause.value if cause is Cause.NOT_FINITE else fault.site,
        detail=lines(fault.detail, sentence[0].upper() + sentence[1:], judged.coverage),
        mismatch=_mismatch(judged, failure.index, output, label),
        allowed_by=(failure.explained_by,) if failure.explained_by else (),
    )


def _mismatch(judged: OutputVerdict, index: Shape, output: Array, label: Label) -> Mismatch:
    """The worst element beside its true value. Of a sampled output, the map shows the sample."""
    observed, at = output, index
    if judged.sample is not None:
        observed = output[np.ix_(*judged.sample)]
        at = tuple(int(np.searchsorted(*pair)) for pair in zip(judged.sample, index, strict=True))
    with np.errstate(all="ignore"):
        true = np.asarray(judged.expected).astype(output.dtype)
        distance = ulp_distance(true, observed)
    is_nan = bool(true[at] != true[at])
    return Mismatch(
        output=label.name,
        index=reindex(index, output.shape, label.shape),
        operands=(),
        expected=None if is_nan else (Element.at(true, at),) * 2,
        may_be_nan=is_nan,
        observed=Element.at(output, index),
        ulps=int(distance[at]) if np.isfinite(distance[at]) else None,
        count=int(judged.failed.sum()),
        total=judged.failed.size,
        spread=Spread.of(judged.failed, distance),
    )
